"""Times many small bf16 matmuls in weft's gemm_batch and in torch.bmm, in turns on one device."""

import argparse
import json
import statistics
import subprocess
import time

import torch

ROUNDS = 3


def weft_gflops(program: str, device: str, batch: int, size: int) -> float:
    shape = ["--batch", str(batch), "--size", str(size), "--types", "bf16", "--transb", "n"]
    command = [program, "bench", "gemm", "--device", device, *shape, "--json"]
    return float(json.loads(subprocess.check_output(command))["results"][0]["gflops"])


def torch_gflops(device: str, batch: int, size: int) -> float:
    """Timed as weft times itself: the median of seven runs of calls queued back to back."""
    a, b, c = torch.empty(3, batch, size, size, dtype=torch.bfloat16, device=device).uniform_(-1, 1)

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            torch.bmm(a, b, out=c)
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / calls

    seconds(1)
    calls = max(1, min(1000, int(0.05 / seconds(1))))
    return 2e-9 * batch * size**3 / statistics.median(seconds(calls) for _ in range(7))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of weft")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--size", type=int, default=32)
    args = parser.parse_args()
    job = (args.device, args.batch, args.size)
    rounds = [(weft_gflops(args.program, *job), torch_gflops(*job)) for _ in range(ROUNDS)]
    ours, theirs = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(f"{args.batch} matmuls of {args.size}^3 in bf16 on {args.device}")
    print(f"gemm_batch {ours:10.1f} GFLOP/s\ntorch.bmm  {theirs:10.1f} GFLOP/s")
    print(f"ratio      {ours / theirs:10.2f}")


if __name__ == "__main__":
    main()
