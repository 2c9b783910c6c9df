#!/usr/bin/env python3
"""Generation on the CPU beside llama.cpp, whose llama-bench must be on PATH. They take turns."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from train_speed import HERE, result_of

TOKENS = 128


def llama_rate(model: Path, threads: int) -> float:
    options = ["-p", "0", "-n", str(TOKENS), "-r", "1", "-t", str(threads), "-o", "json"]
    done = subprocess.run(["llama-bench", "-m", model, *options], capture_output=True, check=True)
    return float(json.loads(done.stdout)[0]["avg_ts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weft", type=Path, default=HERE.parent / "build/bin/weft")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    print("| Precision | Tokens/s | llama.cpp | Ratio |\n|---|---|---|---|")
    for precision in ("fp32", "bf16"):
        with tempfile.TemporaryDirectory() as folder:
            gguf = Path(folder) / "model.gguf"
            model = ["--model", args.model, "--precision", precision, "--json"]
            result_of(args.weft, "export", *model, "--format=gguf", "--out", gguf)
            bench = [args.weft, "bench", "generate", *model, "--device=cpu", "--prompt-tokens=1"]
            bench += [f"--max-tokens={TOKENS}", f"--threads={args.threads}"]
            rounds = [
                (result_of(*bench)["tokens_per_s"], llama_rate(gguf, args.threads))
                for _ in range(args.rounds)
            ]
        ours, theirs = (statistics.median(rates) for rates in zip(*rounds, strict=True))
        print(f"| {precision} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
