#!/usr/bin/env python3
"""Data-parallel scaling on the CPU: N ranks of one thread against one, in weft and PyTorch's DDP.

Each rank takes the same batch, so N times the tokens a second would be perfect. Run it on a quiet
machine with at least N cores. One JSON line comes out for each of the two.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=ROOT / "bench/workloads/gpt2-124m")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seq", type=int, default=256)
    parser.add_argument("--accum", type=int, default=2)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--only", choices=["weft", "torch"])
    parser.add_argument("--weft", type=Path, default=ROOT / "build/bin/weft")
    parser.add_argument("--torch-rank", nargs=3, help=argparse.SUPPRESS)
    return parser.parse_args()


def weft_rate(args: argparse.Namespace, ranks: int) -> float:
    command = [str(args.weft), "bench", "train", "--json", f"--ranks={ranks}", "--warmup=1"]
    command += ["--device=cpu", "--precision=fp32", "--threads=1"]
    command += [
        f"--{name}={vars(args)[name]}" for name in ("model", "batch", "seq", "accum", "steps")
    ]
    return float(json.loads(subprocess.check_output(command))["tokens_per_s"])


def torch_rate(_: argparse.Namespace, ranks: int) -> float:
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *sys.argv, "--torch-rank", f"file://{folder}/store", str(ranks)]
        started = [
            subprocess.Popen([*command, str(rank)], env=env, stdout=subprocess.PIPE)
            for rank in range(ranks)
        ]
        return min(float(process.communicate()[0].split()[-1]) for process in started)


def run_torch_rank(args: argparse.Namespace, store: str, ranks: int, rank: int) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(args.model, use_cache=False)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()  # No dropout.
    if ranks > 1:
        torch.distributed.init_process_group("gloo", store, world_size=ranks, rank=rank)
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    seconds = []
    for _ in range(1 + args.steps):
        start = time.perf_counter()
        for micro in range(args.accum):
            tokens = torch.randint(config.vocab_size, (args.batch, args.seq + 1))
            with model.no_sync() if ranks > 1 and micro + 1 < args.accum else nullcontext():
                logits = model(input_ids=tokens[:, :-1].contiguous()).logits.flatten(0, 1)
                loss = torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())
                (loss / args.accum).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    print(ranks * args.batch * args.seq * args.accum / statistics.median(seconds[1:]))
    if ranks > 1:
        torch.distributed.destroy_process_group()


def main() -> None:
    args = parse_args()
    if args.torch_rank:
        store, ranks, rank = args.torch_rank
        run_torch_rank(args, store, int(ranks), int(rank))
        return
    for name, rate in (("weft", weft_rate), ("torch", torch_rate)):
        if args.only not in (None, name):
            continue
        one, many = rate(args, 1), rate(args, args.ranks)
        rates = {"one_rank_tokens_per_s": round(one, 1), "tokens_per_s": round(many, 1)}
        line = {"trainer": name, "ranks": args.ranks, **rates, "speedup": round(many / one, 2)}
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
