#!/usr/bin/env python3
"""Keeps `weft serve` busy with clients of which some leave midway. Fails if a request is lost, a
place is not given back, or memory grows. Options after -- go to the server."""

import argparse
import contextlib
import http.client
import json
import os
import random
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
WORDS = ["warp", "weft", "loom", "shuttle", "thread", "spindle", "héddle", "織"]
# The allocator's own slack, which doesn't depend on the number of requests.
ALLOWED_GROWTH_MIB = 16


def random_request(rng: random.Random, most_tokens: int) -> dict[str, Any]:
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, 8)))
    streams = rng.random() < 0.7
    return {
        "messages": [{"role": "user", "content": text}],
        "max_tokens": rng.randint(1, most_tokens),
        "ignore_eos": True,
        "n": rng.choice([1, 1, 1, 2]),
        "logprobs": rng.random() < 0.2,
        "stream": streams,
        "stream_options": {"include_usage": True} if streams else None,
    }


def check_response(request: dict[str, Any], response: http.client.HTTPResponse) -> None:
    body = response.read().decode()
    assert response.status == 200, body
    if request["stream"]:
        *events, last = [event.removeprefix("data: ") for event in body.split("\n\n")[:-1]]
        assert last == "[DONE]", last
        objects = [json.loads(event) for event in events]
    else:
        objects = [json.loads(body)]
    ends = [c["finish_reason"] for o in objects for c in o["choices"] if c["finish_reason"]]
    assert ends == ["length"] * request["n"], ends
    assert objects[-1]["usage"]["completion_tokens"] == request["n"] * request["max_tokens"]


def client(number: int, port: int, until: float, most_tokens: int) -> Counter[str]:
    rng, tally = random.Random(number), Counter[str]()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as link:
        while time.monotonic() < until:
            request = random_request(rng, most_tokens)
            headers = {"Content-Type": "application/json"}
            link.request("POST", "/v1/chat/completions", json.dumps(request), headers)
            tally["choices"] += request["n"]
            if rng.random() < 0.8:
                check_response(request, link.getresponse())
                tally.update(answered=1, tokens=request["n"] * request["max_tokens"])
                continue
            if request["stream"] and rng.random() < 0.7:
                with link.getresponse() as response:
                    response.readline()
            else:
                time.sleep(rng.random() * 0.05)
            link.close()  # The next request opens another.
            tally["left"] += 1
    return tally


def metrics(port: int) -> Counter[str]:
    """Each metric, summed over its labels."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as link:
        link.request("GET", "/metrics")
        text = link.getresponse().read().decode()
    totals = Counter[str]()
    for name, value in re.findall(r"^weft_(\w+)\S* (\d+)$", text, re.M):
        totals[name] += int(value)
    return totals


def resident_mib(pid: int) -> float:
    return (
        int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
    )


def soak(pid: int, port: int, args: argparse.Namespace) -> dict[str, float]:
    def descriptors() -> int:
        return len(os.listdir(f"/proc/{pid}/fd"))

    metrics(port)
    at_rest, memory = descriptors(), []
    until = time.monotonic() + args.seconds
    with ThreadPoolExecutor(args.clients) as pool:
        clients = [pool.submit(client, i, port, until, args.tokens) for i in range(args.clients)]
        while time.monotonic() < until:
            wait(clients, timeout=args.seconds / 60)
            memory.append(resident_mib(pid))
    tally = sum((one.result() for one in clients), Counter[str]())

    def is_at_rest() -> bool:
        is_closed, now = descriptors() <= at_rest, metrics(port)
        is_idle = now["requests_running"] == now["requests_waiting"] == 0
        return is_closed and is_idle and now["requests_finished_total"] == tally["choices"]

    patience = time.monotonic() + 30
    while not is_at_rest():
        assert time.monotonic() < patience, f"of {tally}, the server has counted {metrics(port)}"
        time.sleep(0.1)
    third = max(len(memory) // 3, 1)  # The first third warms up.
    return {
        **tally,
        "middle_mib": statistics.median(memory[-2 * third : -third]),
        "last_mib": statistics.median(memory[-third:]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weft", type=Path, default=HERE.parent / "build/bin/weft")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--tokens", type=int, default=32, help="the most that a reply has")
    parser.add_argument("options", nargs="*")
    args = parser.parse_args()

    command = [args.weft, "serve", "--model", args.model, "--port", "0", "--json", *args.options]
    keyless = {**os.environ, "WEFT_API_KEY": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=keyless) as server:
        try:
            assert server.stdout
            result = soak(server.pid, json.loads(server.stdout.readline())["port"], args)
            server.terminate()
            assert server.wait(timeout=60) == 0
        finally:
            server.kill()
    print(json.dumps(result))
    if result["last_mib"] > result["middle_mib"] + ALLOWED_GROWTH_MIB:
        sys.exit("The server's memory has grown.")


if __name__ == "__main__":
    main()
