#!/usr/bin/env python3
"""Training speed and memory of weft beside its peers, one after the other on the same machine.

Ratios are to the fastest peer in bf16 or fp32. A trainer that fails or runs out of time is
reported, and the rest go on.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
Result = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    model: str  # A folder in workloads/, or the absolute path of another.
    batch: int
    seq: int
    accum: int = 1
    lora: int = 0
    lora_targets: str = ""  # By default, all dense linear layers.

    def folder(self) -> Path:
        return HERE / "workloads" / self.model

    def suits(self, peer: str) -> bool:
        """Unsloth is timed with LoRA, and torchao without. torchao has no fp8 for GPT-2."""
        if peer == "torchao":
            config = json.loads((self.folder() / "config.json").read_text())
            return not self.lora and config["model_type"] != "gpt2"
        return peer != "unsloth" or self.lora > 0

    def options(self) -> list[str]:
        sizes = {"batch": self.batch, "seq": self.seq, "accum": self.accum, "lora": self.lora}
        targets = [f"--lora-targets={self.lora_targets}"] if self.lora_targets else []
        return [f"--{name}={value}" for name, value in sizes.items()] + targets


WORKLOADS = {
    "cpu": [Workload("gpt2-124m", 4, 256)],
    "cuda": [
        Workload("gpt2-124m", 64, 1024, 8),
        Workload("qwen2.5-0.5b", 32, 1024, 4),
        Workload("qwen2.5-1.5b", 16, 1024, 8),
        Workload("llama3.1-8b", 2, 2048, 4, lora=16),
        Workload("qwen3.5-9b", 2, 2048, 4, lora=16),
        Workload("gemma4-default", 2, 2048, 4, lora=16),
        Workload("gpt-oss-20b", 2, 2048, 4, lora=16),
    ],
}
PEERS = {
    "eager": ["torch_train.py"],
    "compile": ["torch_train.py", "--compile"],
    "torchao": ["torch_train.py", "--compile", "--fp8"],
    "unsloth": ["unsloth_train.py"],
}


class Failure(Exception):
    """A command gave no result."""


def result_of(*command: object, limit: float | None = None) -> Result:
    """The last line of JSON that it prints. The processes that it starts end with it."""
    words = [str(word) for word in command]
    with subprocess.Popen(
        words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, process_group=0
    ) as process:
        try:
            output, _ = process.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            raise Failure(f"stopped after {limit:g} s") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    lines = [line for line in output.splitlines() if line.startswith('{"')]
    if process.returncode != 0 or not lines:
        raise Failure(f"failed with status {process.returncode}")
    result: Result = json.loads(lines[-1])
    return result


def add_workload_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weft", type=Path, default=HERE.parent / "build/bin/weft")
    parser.add_argument("--device", choices=WORKLOADS, default="cpu")
    parser.add_argument("--models", nargs="+", help="only these workloads, or other folders")
    parser.add_argument("--batch", type=int, help="in place of each workload's own")
    parser.add_argument("--seq", type=int, help="likewise")
    parser.add_argument("--accum", type=int, help="likewise")
    parser.add_argument("--lora", type=int, help="likewise")
    parser.add_argument("--lora-targets", help="likewise")


def chosen_workloads(args: argparse.Namespace) -> list[Workload]:
    """Another folder takes the sizes of the device's last workload."""
    known = {workload.model: workload for workload in WORKLOADS[args.device]}
    given = {
        name: getattr(args, name) for name in ("batch", "seq", "accum", "lora", "lora_targets")
    }
    changes = {name: value for name, value in given.items() if value is not None}
    chosen = []
    for name in args.models or known:
        folder = Path(name) if Path(name).is_dir() else HERE / "workloads" / name
        if not folder.is_dir():
            sys.exit(f"{name} is no folder, and none of {HERE / 'workloads'}.")
        other = replace(WORKLOADS[args.device][-1], model=str(folder.resolve()))
        chosen.append(replace(known.get(name, other), **changes))
    return chosen


def commands_for(workload: Workload, args: argparse.Namespace) -> Iterator[tuple[str, list[Any]]]:
    on_gpu = args.device == "cuda"
    options = [*workload.options(), f"--steps={args.steps}", f"--device={args.device}"]
    for precision in args.precisions or ["bf16" if on_gpu or args.autocast else "fp32"]:
        ours = [args.weft, "bench", "train", "--model", workload.folder(), "--json", *options]
        ours += ["--warmup=4"] if on_gpu else []  # Until its matmuls are tuned.
        yield f"weft, {precision}", [*ours, "--precision", precision]
    for peer in ["compile" if on_gpu else "eager"] if args.peers is None else args.peers:
        script, *flags = PEERS[peer]
        if not workload.suits(peer):
            continue
        flags += ["--autocast"] if args.autocast and peer != "unsloth" else []
        yield peer, [sys.executable, HERE / script, workload.folder(), *options, *flags]


def utilization_per_rate(workload: Workload, args: argparse.Namespace) -> float | None:
    """The MFU of one token a second, if there is a machine and the simulator takes the job."""
    if args.machine:
        job = ["--model", workload.folder(), *workload.options(), "--machine", args.machine]
        with contextlib.suppress(Failure):
            plan = result_of(args.weft, "simulate", *job, "--devices=1", "--json")
            return float(plan["utilization"] / plan["tokens_per_s"])
    return None


def print_rows(workload: Workload, results: dict[str, Result], args: argparse.Namespace) -> None:
    peers = [row for name, row in results.items() if name in PEERS and name != "torchao"]
    best = max(peers, key=lambda result: result["tokens_per_s"], default={})
    per_rate = utilization_per_rate(workload, args)
    for trainer, row in results.items():
        cells = [Path(workload.model).name, row.get("peer", trainer)]
        for key, form in (("tokens_per_s", ",.0f"), ("peak_gib", ".1f")):
            cells.append(format(row[key], form) if row[key] else "")
            cells.append(f"{row[key] / best[key]:.2f}" if row[key] and best.get(key) else "")
        cells.append(f"{per_rate * row['tokens_per_s']:.1%}" if per_rate else "")
        cells += [f"{row['trained_parameters']:,}", f"{row['first_step_s']:.1f}"]
        print("| " + " | ".join(cells) + " |", flush=True)


def print_ceilings(workload: Workload, results: dict[str, Result], limit: float) -> None:
    shape = [f"--batch={workload.batch}", f"--seq={workload.seq}"]
    shape += ["--frozen"] if workload.lora else []
    ceilings = result_of(sys.executable, HERE / "floor.py", workload.folder(), *shape, limit=limit)
    for precision in ("bf16", "fp8"):
        if ours := results.get(f"weft, {precision}"):
            for kind, rate in ceilings[precision].items():
                cells = f"{kind} ceiling, {precision} | {rate:,}"
                share = f"weft has {ours['tokens_per_s'] / rate:.1%}"
                print(f"| {Path(workload.model).name} | {cells} | {share} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_options(parser)
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="compile on a GPU, or else eager")
    parser.add_argument("--precisions", nargs="+", help="weft's; by default the peer's")
    parser.add_argument("--autocast", action="store_true", help="bf16 on the CPU too")
    parser.add_argument("--ceilings", action="store_true", help="floor.py's, for dense models")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--limit", type=float, default=600, help="seconds for each trainer")
    parser.add_argument("--machine", help="a preset or a probe's file, whose peak gives the MFU")
    args = parser.parse_args()
    workloads = chosen_workloads(args)

    columns = ["Workload", "Trainer", "Tokens/s", "Ratio", "Peak GiB", "Ratio", "MFU", "Trained"]
    print("| " + " | ".join(columns) + " | First step, s |\n" + "|---" * 9 + "|", flush=True)
    complete = True
    for workload in workloads:
        results = {}
        for trainer, command in commands_for(workload, args):
            try:
                results[trainer] = result_of(*command, limit=args.limit)
                print(trainer, json.dumps(results[trainer]), file=sys.stderr, flush=True)
            except Failure as failure:
                print(f"| {Path(workload.model).name} | {trainer} | {failure} |", flush=True)
                complete = False
        print_rows(workload, results, args)
        if args.ceilings:
            print_ceilings(workload, results, args.limit)
    sys.exit(0 if complete else 1)


if __name__ == "__main__":
    main()
