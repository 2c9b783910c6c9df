"""Times the gated delta rule in weft and in flash-linear-attention, and compares their errors.

Build weft's side with `cmake --build build --target bench_delta_rule`, and install fla-core.
"""

import argparse
import statistics
import subprocess
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from fla.ops.gated_delta_rule import chunk_gated_delta_rule

DIM = 128
RESULTS = ["out", "dq", "dk", "dv", "dg", "dbeta"]
Tensors = Sequence[torch.Tensor]


def make_inputs(batch: int, length: int, key_heads: int, heads: int, alike: float = 0) -> Tensors:
    """q, k, v, g, beta and the output's gradient. `alike` is how much the keys have in common."""
    torch.manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(batch, length, *shape, device="cuda")

    q, v, grad = normal(key_heads, DIM), normal(heads, DIM), normal(heads, DIM)
    k = normal(key_heads, DIM) + alike * normal(key_heads, DIM)[0, 0]
    g = -torch.logspace(-3, 1, heads, device="cuda") * F.softplus(normal(heads))
    return q.bfloat16(), k.bfloat16(), v.bfloat16(), g, normal(heads).sigmoid(), grad.bfloat16()


def run_weft(program: str, inputs: Tensors) -> tuple[Tensors, list[float]]:
    """The results, and the seconds of the forward and of the backward."""
    q, v = inputs[0], inputs[2]
    sizes = [q.shape[2], v.shape[2], DIM, DIM, *[q.shape[1]] * q.shape[0]]
    given = b"".join(x.cpu().view(torch.uint8).numpy().tobytes() for x in inputs)
    written = subprocess.check_output([program, "cuda", "delta", *map(str, sizes)], input=given)
    models = [v, *inputs[:5], torch.empty(2)]
    pieces = torch.frombuffer(bytearray(written), dtype=torch.uint8).split(
        [x.nbytes for x in models]
    )
    *results, seconds = (p.view(x.dtype).view(x.shape) for p, x in zip(pieces, models, strict=True))
    return [x.cuda() for x in results], seconds.tolist()


def fla(*inputs: torch.Tensor) -> torch.Tensor:
    out: torch.Tensor = chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0]
    return out


def token_by_token(*inputs: torch.Tensor) -> torch.Tensor:
    q, k, v, g, beta = inputs
    group = v.shape[2] // q.shape[2]
    q, k = (
        (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(group, 2)
        for x in (q, k)
    )
    state = v.new_zeros(v.shape[0], v.shape[2], DIM, DIM)
    outs = []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        missed = v[:, t, :, None] - k[:, t, :, None] @ state
        state = state + (beta[:, t, :, None] * k[:, t])[..., None] * missed
        outs.append((q[:, t, :, None] @ state).squeeze(2) / DIM**0.5)
    return torch.stack(outs, 1)


def results_of(function: Callable[..., torch.Tensor], inputs: Tensors) -> Tensors:
    leaves = [x.detach().requires_grad_() for x in inputs[:5]]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, inputs[5])]


def time_fla(inputs: Tensors) -> list[float]:
    """The time that the GPU is busy, so that Python's own doesn't count against the peer."""
    leaves = [x.detach().requires_grad_() for x in inputs[:5]]
    out = fla(*leaves)

    def seconds(call: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(50_000_000)  # The calls are queued meanwhile.
        start.record()
        for _ in range(10):
            call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e4

    calls = [
        lambda: fla(*leaves),
        lambda: torch.autograd.grad(out, leaves, inputs[5], retain_graph=True),
    ]
    return [statistics.median(seconds(call) for _ in range(7)) for call in calls]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of bench_delta_rule")
    parser.add_argument("--key-heads", type=int, default=16)
    parser.add_argument("--value-heads", type=int, default=32)
    args = parser.parse_args()
    heads = args.key_heads, args.value_heads

    print(f"{'ms':24}{'forward':>9}{'backward':>9}")
    for batch, length in [(1, 8192), (2, 2048)]:
        inputs = make_inputs(batch, length, *heads)
        for name, times in [("weft", run_weft(args.program, inputs)[1]), ("fla", time_fla(inputs))]:
            print(f"{f'{batch} x {length}, {name}':24}" + "".join(f"{1e3 * t:9.3f}" for t in times))

    print(f"\n{'relative error':24}" + "".join(f"{name:>9}" for name in RESULTS))
    for keys, alike in [("random", 0), ("similar", 3)]:
        inputs = make_inputs(1, 512, *heads, alike)
        exact = results_of(token_by_token, [x.double() for x in inputs])
        found = {"weft": run_weft(args.program, inputs)[0], "fla": results_of(fla, inputs)}
        for name, results in found.items():
            errors = ((x - y).norm() / y.norm() for x, y in zip(results, exact, strict=True))
            print(f"{f'{keys} keys, {name}':24}" + "".join(f"{e:9.4f}" for e in errors))


if __name__ == "__main__":
    main()
