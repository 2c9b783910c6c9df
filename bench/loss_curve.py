#!/usr/bin/env python3
"""Trains one model in weft and in PyTorch, from the same random weights on the same rows in the
same order, and compares each curve with the one before. PyTorch uses bf16 autocast on a GPU."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

HERE = Path(__file__).resolve().parent
WINDOW = 50


def torch_losses(args: argparse.Namespace, start: Path) -> list[float]:
    tokens = torch.from_numpy(np.fromfile(args.shard, np.uint16, offset=1024).astype(np.int64))
    rows = tokens.unfold(0, args.seq + 1, args.seq).to(args.device)
    model = transformers.AutoModelForCausalLM.from_pretrained(start).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0, fused=True)
    losses = []
    for step in range(args.steps):
        batch = rows[(step * args.batch + torch.arange(args.batch)) % len(rows)]
        with torch.autocast(args.device, torch.bfloat16, enabled=args.device == "cuda"):
            logits = model(batch[:, :-1], use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = args.lr * min(1, (step + 1) / args.warmup)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def weft_losses(args: argparse.Namespace, start: Path, precision: str) -> list[float]:
    out = start.parent / precision
    names = ["device", "batch", "seq", "steps", "lr", "warmup"]
    command = [f"--{name}={getattr(args, name)}" for name in names]
    command += [f"--model={start}", f"--data={args.shard}", f"--out={out}", "--no-shuffle"]
    command += [f"--precision={precision}", "--schedule=constant", "--beta2=0.95", "--keep=0"]
    subprocess.run([args.weft, "train", *command], check=True)
    return [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]


def compare(name: str, losses: list[float], other_name: str, others: list[float]) -> None:
    gaps = np.abs(np.divide(losses, others) - 1)
    sums, other_sums = (np.convolve(curve, np.ones(WINDOW), "valid") for curve in (losses, others))
    print(
        f"{name}: from {losses[0]:.3f} to {losses[-1]:.3f}; gap to {other_name}: "
        f"{gaps.mean():.2%} on average, {gaps.max():.2%} at most in a step, and "
        f"{np.abs(sums / other_sums - 1).max():.2%} at most over {WINDOW} steps",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shard", type=Path, help="GPT-2 tokens, from `weft tokenize --out`")
    parser.add_argument("--weft", type=Path, default=HERE.parent / "build/bin/weft")
    parser.add_argument("--model", type=Path, default=HERE / "workloads/gpt2-124m")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precisions", nargs="+", default=["bf16"])
    parser.add_argument("--twice", action="store_true", help="PyTorch too drifts from run to run")
    for name, value in {"batch": 4, "seq": 1024, "steps": 500, "warmup": 100}.items():
        parser.add_argument(f"--{name}", type=int, default=value)
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        start = Path(folder) / "start"
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(args.model)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        model.save_pretrained(start)
        first = before = ("PyTorch", torch_losses(args, start))
        for precision in args.precisions:
            own = (f"weft, {precision}", weft_losses(args, start, precision))
            compare(*own, *before)
            before = own
        if args.twice:
            compare("PyTorch again", torch_losses(args, start), *first)


if __name__ == "__main__":
    main()
