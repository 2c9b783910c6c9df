#!/usr/bin/env python3
"""Whether a change to weft has altered its work, its results or its memory plan.

Two builds train each small model for two steps under many settings, with --log-ops, and plan each
workload of bench/workloads on an H100 node. It prints what differs.
"""

import argparse
import hashlib
import itertools
import json
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

WORKLOADS = Path(__file__).resolve().parent / "workloads"
LAYOUTS = ["dp=2,zero=1", "dp=2,zero=3", "tp=2", "tp=2,sp=1", "pp=2", "dp=2,ep=2"]


def settings(model: Path) -> Iterator[list[str]]:
    """Every mix of these on one device, and two of them in each layout."""
    recomputes, ranks = ["none", "selective", "full"], ["0", "16"]
    for recompute, lora, precision in itertools.product(recomputes, ranks, ["bf16", "fp8"]):
        yield ["--recompute", recompute, "--lora", lora, "--precision", precision]
    has_experts = "experts" in (model / "config.json").read_text()
    for layout in LAYOUTS if has_experts else LAYOUTS[:-1]:
        for recompute, lora in [("none", "16"), ("full", "0")]:
            options = ["--recompute", recompute, "--lora", lora, "--precision", "bf16"]
            yield [*options, "--layout", layout]


def run(*command: object) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    return subprocess.run(words, capture_output=True, text=True, check=True)


def train(weft: Path, model: Path, data: Path, options: list[str]) -> tuple[Counter[str], str]:
    """Each operation of the second step by its name and shapes, and a checksum of the result."""
    with tempfile.TemporaryDirectory() as out:
        job = ["--model", model, "--data", data, "--out", out, "--device=cpu", "--threads=1"]
        shape = ["--steps=2", "--batch=2", "--accum=2", "--seq=16"]
        ranks = ["--ranks=2"] if "--layout" in options else []
        log = run(weft, "train", *job, *shape, *ranks, *options, "--log-ops").stderr
        weights = next(Path(out).glob("checkpoints/*/shard-00000.safetensors")).read_bytes()
    operations = Counter(
        " ".join([name, *re.findall(r"\w+\[.*?\]", arguments)])
        for name, arguments in re.findall(r"^step-2/(?:\S+/)?(\w+): (.*)", log, re.M)
    )
    assert operations, log
    return operations, hashlib.sha256(weights).hexdigest()


def plan(weft: Path, model: Path, options: list[str]) -> float:
    layout = [] if "--layout" in options else ["--layout=dp=1"]
    job = ["--model", model, "--machine=dgx-h100", "--batch=4", "--accum=2", "--seq=1024"]
    planned = json.loads(run(weft, "simulate", *job, *layout, *options, "--json").stdout)
    return float(planned["peak_gib"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path, help="a weft program")
    parser.add_argument("new", type=Path)
    parser.add_argument("--train", type=Path, nargs="*", default=[], help="small models' folders")
    parser.add_argument("--data", type=Path, help="what to train them on")
    parser.add_argument("--plan", type=Path, nargs="*", default=sorted(WORKLOADS.iterdir()))
    args = parser.parse_args()

    for model in args.train:
        for options in settings(model):
            old, old_sum = train(args.old, model, args.data, options)
            new, new_sum = train(args.new, model, args.data, options)
            changes = [f"-{n} {op}" for op, n in (old - new).items()]
            changes += [f"+{n} {op}" for op, n in (new - old).items()]
            result = "the same bytes" if old_sum == new_sum else "other bytes"
            counts = f"{old.total()} -> {new.total()} operations"
            print(model.name, *options[1::2], f": {result}, {counts}", flush=True)
            print(*(f"    {change}\n" for change in changes), sep="", end="")
    for model in args.plan:
        for options in settings(model):
            before, after = (plan(weft, model, options) for weft in (args.old, args.new))
            change = f"{before:.4f} -> {after:.4f} GiB, {after / before - 1:+.3%}"
            print(model.name, *options[1::2], f": {change}", flush=True)


if __name__ == "__main__":
    main()
