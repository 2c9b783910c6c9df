#!/usr/bin/env python3
"""The rate of one mixture of experts, forward and backward, with all its weights trained.

It trains a model of one block, and reads the time of the mixture from the timeline. That time
includes the router and all that moves tokens. Only the experts' matmuls count as arithmetic.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from train_speed import HERE, result_of

WARMUP, STEPS = 30, 10  # The router's matmuls are tuned in the first 27 steps.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weft", type=Path, default=HERE.parent / "build/bin/weft")
    parser.add_argument("--model", type=Path, default=HERE / "workloads/one-mixture")
    parser.add_argument("--tokens", type=int, default=32768)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        timeline = Path(folder) / "timeline.json"
        job = ["--model", args.model, "--seq=1024", f"--batch={args.tokens // 1024}"]
        job += [f"--warmup={WARMUP}", f"--steps={STEPS}", "--timeline", timeline]
        result_of(args.weft, "bench", "train", *job, "--json")
        events = json.loads(timeline.read_text())["traceEvents"]
    micros = [event["dur"] for event in events if event["name"] == "mixture"][2 * WARMUP :]
    forward, backward = statistics.median(micros[::2]), statistics.median(micros[1::2])

    config = json.loads((args.model / "config.json").read_text())
    weights = 3 * config["hidden_size"] * config["moe_intermediate_size"]
    flops = 2 * args.tokens * config["num_experts_per_tok"] * weights
    print("| Pass | ms | TFLOP/s |\n|---|---|---|")
    passes = [("forward", forward, 1), ("backward", backward, 2), ("both", forward + backward, 3)]
    for name, time, times in passes:
        print(f"| {name} | {time / 1e3:.2f} | {times * flops / time / 1e6:.0f} |")


if __name__ == "__main__":
    main()
