#!/usr/bin/env python3
"""Training speed and memory of weft beside PyTorch, one after the other on the same machine."""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Workload:
    model: str
    batch: int
    seq: int
    accum: int = 1
    lora: int = 0

    def options(self) -> list[str]:
        sizes = {"batch": self.batch, "seq": self.seq, "accum": self.accum, "lora": self.lora}
        return [f"--{name}={value}" for name, value in sizes.items()]


WORKLOADS = {
    "cpu": [Workload("gpt2-124m", 4, 256)],
    "cuda": [
        Workload("gpt2-124m", 64, 1024, 8),
        Workload("qwen2.5-0.5b", 32, 1024, 4),
        Workload("qwen2.5-1.5b", 16, 1024, 8),
        Workload("llama3.1-8b", 2, 2048, 4, lora=16),
    ],
}


def result_of(*command: object) -> dict[str, Any]:
    output = subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, check=True)
    result: dict[str, Any] = json.loads(output.stdout.splitlines()[-1])
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weft", type=Path, default=HERE.parent / "build/bin/weft")
    parser.add_argument("--device", choices=WORKLOADS, default="cpu")
    parser.add_argument("--models", nargs="+", help="only these workloads")
    parser.add_argument("--precisions", nargs="+", help="weft's; by default the peer's")
    parser.add_argument("--autocast", action="store_true", help="bf16 on the CPU too")
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    peer_options = ["--compile"] if on_gpu else ["--autocast"] if args.autocast else []

    print("| Workload | Trainer | Tokens/s | Ratio | Peak GiB | Ratio | First step, s |")
    print("|---|---|---|---|---|---|---|")
    for workload in WORKLOADS[args.device]:
        if args.models and workload.model not in args.models:
            continue
        model = HERE / "workloads" / workload.model
        options = [*workload.options(), f"--steps={args.steps}", f"--device={args.device}"]
        peer = result_of(sys.executable, HERE / "torch_train.py", model, *options, *peer_options)
        rows = {peer["peer"]: peer}
        for precision in args.precisions or ["bf16" if peer_options else "fp32"]:
            ours = [args.weft, "bench", "train", "--model", model, "--precision", precision]
            ours += ["--warmup=4"] if on_gpu else []  # Until its matmuls are tuned.
            rows[f"weft, {precision}"] = result_of(*ours, *options, "--json")
        for trainer, row in rows.items():
            memory = " | "
            if peer["peak_gib"]:
                memory = f"{row['peak_gib']:.1f} | {row['peak_gib'] / peer['peak_gib']:.2f}"
            speed = f"{row['tokens_per_s']:,.0f} | {row['tokens_per_s'] / peer['tokens_per_s']:.2f}"
            line = f"{workload.model} | {trainer} | {speed} | {memory} | {row['first_step_s']:.1f}"
            print(f"| {line} |", flush=True)


if __name__ == "__main__":
    main()
