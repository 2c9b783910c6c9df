"""What the peers' scripts share: their options, LoRA's targets, and the timed training steps."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

UNTIMED_STEPS = 2  # In which kernels are compiled and tuned.


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", type=Path, help="folder with a config.json")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--seq", type=int, required=True)
    parser.add_argument("--accum", type=int, default=1, help="micro-batches a step")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--lora", type=int, default=0, help="rank")
    parser.add_argument("--lora-targets", default="all", help="as weft takes them")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def lora_targets(model: torch.nn.Module, names: str) -> dict[str, list[str]]:
    """PEFT's arguments for them. Stacked experts are parameters, and not modules."""
    linear = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D") and name != "lm_head"
    }
    stacked = {
        ".".join(name.split(".")[-2:])
        for name, parameter in model.named_parameters()
        if parameter.ndim == 3 and ".experts." in name
    }
    wanted = set(names.split(","))
    return {
        "target_modules": sorted(name for name in linear if wanted & {name, "all"}),
        "target_parameters": sorted(name for name in stacked if wanted & {name, "experts"}),
    }


def time_steps(
    args: argparse.Namespace,
    peer: str,
    model: torch.nn.Module,
    loss_of_random_batch: Callable[[], torch.Tensor],
) -> None:
    """Trains with clipping and fused AdamW, and prints one line of JSON."""
    on_gpu = args.device == "cuda"
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    seconds = []
    for step in range(UNTIMED_STEPS + args.steps):
        if on_gpu and step == UNTIMED_STEPS:
            torch.cuda.reset_peak_memory_stats()  # Loading and tuning may have taken more.
        start = time.perf_counter()
        for _ in range(args.accum):
            loss = loss_of_random_batch()
            (loss / args.accum).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    if not loss.isfinite():
        raise SystemExit(f"{peer}'s loss is {loss.item()}, so its speed means nothing.")

    step_s = statistics.median(seconds[UNTIMED_STEPS:])
    result = {
        "model": args.model.name,
        "peer": peer,
        "batch": args.batch,
        "seq": args.seq,
        "accum": args.accum,
        "lora": args.lora,
        "trained_parameters": sum(p.numel() for p in trained),
        "first_step_s": round(seconds[0], 1),
        "step_ms": round(step_s * 1e3, 1),
        "tokens_per_s": round(args.batch * args.seq * args.accum / step_s),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1) if on_gpu else None,
        "loss": round(loss.item(), 3),
    }
    print(json.dumps(result), flush=True)
