#!/usr/bin/env python3
"""Probes this machine, and sets the simulator's time and memory beside real runs'."""

import argparse
import tempfile
from pathlib import Path

from train_speed import Failure, Workload, add_workload_options, chosen_workloads, result_of

# Small enough to run under each kind of recomputation.
MEMORY_WORKLOADS = {
    "cpu": [Workload("gpt2-124m", 1, 128, lora=lora) for lora in (0, 16)],
    "cuda": [Workload("qwen2.5-1.5b", 8, 1024, lora=lora) for lora in (0, 16)],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_options(parser)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--machine", type=Path, help="the probe's file, made unless it exists")
    args = parser.parse_args()
    where = [f"--device={args.device}", f"--ranks={args.ranks}", "--json"]
    steps = f"--steps={args.steps}"
    jobs = [(workload, "none") for workload in chosen_workloads(args)]
    if args.ranks == 1 and not args.models:
        modes = ("none", "selective", "full")
        jobs += [(workload, mode) for workload in MEMORY_WORKLOADS[args.device] for mode in modes]

    with tempfile.TemporaryDirectory() as folder:
        machine = args.machine or Path(folder) / "machine.ini"
        if not machine.exists():
            result_of(args.weft, "probe", "--out", machine, *where)
        print("| Workload | Recompute | Step, s | Predicted | Error | GiB | Predicted | Error |")
        print("|---|---|---|---|---|---|---|---|")
        for workload, mode in jobs:
            job = ["--model", workload.folder(), *workload.options()]
            job.append(f"--recompute={mode}")
            on = ["--machine", machine, f"--devices={args.ranks}", "--json"]
            name = f"{workload.folder().name}, {workload.batch} × {workload.seq} × {workload.accum}"
            cells = [name + (f", LoRA {workload.lora}" if workload.lora else ""), mode]
            try:
                predicted = result_of(args.weft, "simulate", *job, *on)
                measured = result_of(args.weft, "bench", "train", *job, steps, *where)
            except Failure as failure:
                print("| " + " | ".join([*cells, str(failure)]) + " |", flush=True)
                continue
            for real, ours in (
                (measured["step_ms"] / 1e3, predicted["step_s"]),
                (measured["used_gib"], predicted["peak_gib"]),
            ):
                cells += [f"{real:.3f}", f"{ours:.3f}", f"{ours / real - 1:+.1%}"]
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
