#!/usr/bin/env python3
"""`weft serve` beside llama-server, or beside weft's engine without HTTP. They take turns.

Both servers get the same streamed requests of uneven lengths. The engine gets one batch of their
mean lengths, through `weft bench generate`. All rates are of generated tokens, over a time that
includes the prompts. Only the standard library is needed, and llama-server on PATH if it is asked
for.
"""

import argparse
import http.client
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from clients import HOST, MODEL, PATIENCE, Lengths, Request, Speed, measure
from train_speed import HERE, Failure, result_of

DEFAULTS = {
    "cpu": {
        "against": "llama-server",
        "precisions": ["fp32", "bf16"],
        "clients": [1, 8],
        "prompt_tokens": 64,
        "max_tokens": 64,
        "requests": 3,
    },
    "cuda": {
        "against": "engine",
        "precisions": ["bf16"],
        "clients": [64],
        "prompt_tokens": 128,
        "max_tokens": 256,
        "requests": 6,
    },
}

# Takes each client's requests.
Contender = Callable[[list[list[Request]]], Speed]


def is_ready(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection(HOST, port, timeout=5)) as health:
        health.request("GET", "/health")
        return health.getresponse().status == 200
    return False


@contextmanager
def server(*command: object) -> Iterator[Contender]:
    """Runs the command on a free port."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    words = [str(word) for word in (*command, "--host", HOST, "--port", port)]
    keyless = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(words, stdout=log, stderr=log, env=keyless) as process,
    ):
        try:
            deadline = time.monotonic() + PATIENCE
            while not is_ready(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise Failure(f"{words[0]} didn't start:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield partial(measure, port)
        finally:
            process.kill()


def model_options(args: argparse.Namespace, precision: str) -> list[str]:
    options = {"model": args.model, "precision": precision, "device": args.device}
    return [f"--{name}={value}" for name, value in options.items()] + [f"--threads={args.threads}"]


@contextmanager
def weft_server(args: argparse.Namespace, precision: str, lengths: Lengths) -> Iterator[Contender]:
    options = model_options(args, precision)
    options += [f"--name={MODEL}", f"--sequences={max(args.clients)}"]
    options += [f"--seq={lengths.longest()}"]
    if args.tokenizer:
        options += ["--from-scratch", f"--tokenizer={args.tokenizer}"]
    with server(args.weft, "serve", *options) as contender:
        yield contender


@contextmanager
def llama_server(args: argparse.Namespace, precision: str, lengths: Lengths) -> Iterator[Contender]:
    slots = max(args.clients)
    with tempfile.TemporaryDirectory() as folder:
        gguf = Path(folder) / "model.gguf"
        export = [f"--model={args.model}", f"--precision={precision}", "--format=gguf", "--json"]
        result_of(args.weft, "export", *export, "--out", gguf)
        options = ["--threads", args.threads, "--parallel", slots]
        options += ["--ctx-size", slots * (lengths.longest() + 1)]
        options += ["--device", "none"] if args.device == "cpu" else []
        with server("llama-server", "--model", gguf, "--alias", MODEL, *options) as contender:
            yield contender


@contextmanager
def engine(args: argparse.Namespace, precision: str, lengths: Lengths) -> Iterator[Contender]:
    def generate(clients: list[list[Request]]) -> Speed:
        options = model_options(args, precision) + [f"--batch={len(clients)}", "--json"]
        options += [f"--prompt-tokens={lengths.prompt}", f"--max-tokens={lengths.reply}"]
        result = result_of(args.weft, "bench", "generate", *options)
        seconds = result["prefill_s"] + len(clients) * (lengths.reply - 1) / result["tokens_per_s"]
        return Speed(len(clients) * lengths.reply / seconds, result["prefill_s"])

    yield generate


BASELINES = {"llama-server": llama_server, "engine": engine}


def compare(args: argparse.Namespace, precision: str) -> None:
    lengths = Lengths(args.prompt_tokens, args.max_tokens)
    warm_up = Lengths(lengths.prompt, min(lengths.reply, 8))
    with ExitStack() as stack:
        sides = [
            stack.enter_context(start(args, precision, lengths))
            for start in (weft_server, BASELINES[args.against])
        ]
        for clients in args.clients:
            for side in sides:
                side(warm_up.requests(clients, 1, f"warm-up of {clients}"))
            rounds = [
                [side(lengths.requests(clients, args.requests, f"{clients} {n}")) for side in sides]
                for n in range(args.rounds)
            ]
            rates = [statistics.median(r[i].tokens_per_s for r in rounds) for i in (0, 1)]
            waits = [statistics.median(r[i].first_token_s for r in rounds) for i in (0, 1)]
            print(
                f"| {precision} | {clients} | {rates[0]:,.1f} | {rates[1]:,.1f} "
                f"| {rates[0] / rates[1]:.2f} | {waits[0] * 1e3:,.0f} | {waits[1] * 1e3:,.0f} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weft", type=Path, default=HERE.parent / "build/bin/weft")
    parser.add_argument("--device", choices=DEFAULTS, default="cpu", help="sets other defaults")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokenizer", help="serve random weights, with this folder's tokenizer")
    parser.add_argument("--against", choices=BASELINES)
    parser.add_argument("--precisions", nargs="+")
    parser.add_argument("--clients", type=int, nargs="+")
    parser.add_argument("--prompt-tokens", type=int, help="on average")
    parser.add_argument("--max-tokens", type=int, help="likewise")
    parser.add_argument("--requests", type=int, help="of each client in each round")
    parser.add_argument("--rounds", type=int, default=3, help="of which the median is taken")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.set_defaults(**DEFAULTS[parser.parse_args().device])
    args = parser.parse_args()

    print(
        f"| Precision | Clients | Tokens/s | {args.against} | Ratio "
        f"| First token, ms | {args.against} |\n|---|---|---|---|---|---|---|"
    )
    try:
        for precision in args.precisions:
            compare(args, precision)
    except (Failure, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
