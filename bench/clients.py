"""Clients that stream completions from an OpenAI-compatible server on this machine.

Each is a process of its own, so that Python doesn't limit the rate, and sends its next request as
soon as a reply ends.
"""

import http.client
import json
import multiprocessing
import random
import re
import statistics
import time
from contextlib import closing
from dataclasses import dataclass

from train_speed import Failure

HOST = "127.0.0.1"
MODEL = "model"
PATIENCE = 300  # Seconds.
PROMPT_IDS = range(32, 256)  # Any vocabulary has these.
# After random tokens, a model may write tokens without text, which aren't streamed, or broken
# UTF-8, which llama-server refuses. So replies repeat this id, a letter in byte-level vocabularies.
LETTER = 70


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int


@dataclass(frozen=True)
class Lengths:
    """Means. Each request's own are drawn evenly from half of these to one and a half times."""

    prompt: int
    reply: int

    def longest(self) -> int:
        return self.prompt + self.prompt // 2 + self.reply + self.reply // 2

    def requests(self, clients: int, each: int, seed: str) -> list[list[Request]]:
        """Prompts are random, so no server finds them in its cache."""
        rng = random.Random(seed)

        def around(mean: int) -> int:
            return rng.randint(mean - mean // 2, mean + mean // 2)

        def request() -> Request:
            return Request(rng.choices(PROMPT_IDS, k=around(self.prompt)), around(self.reply))

        return [[request() for _ in range(each)] for _ in range(clients)]


@dataclass(frozen=True)
class Reply:
    tokens: int
    sent: float
    events: list[float]  # When each came. A server may put several tokens into one.

    def tokens_by(self, moment: float) -> float:
        return self.tokens * sum(event <= moment for event in self.events) / len(self.events)


@dataclass(frozen=True)
class Speed:
    tokens_per_s: float  # Generated, over a time that includes the prompts.
    first_token_s: float  # The median.


def stream(port: int, request: Request) -> Reply:
    body = {
        "model": MODEL,
        "prompt": request.prompt,
        "max_tokens": request.max_tokens,
        "temperature": 0,
        "logit_bias": {LETTER: 100},
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    text = bytearray()
    events: list[float] = []
    with closing(http.client.HTTPConnection(HOST, port, timeout=PATIENCE)) as connection:
        sent = time.monotonic()
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        response = connection.getresponse()
        while piece := response.read1():
            events += [time.monotonic()] * piece.count(b"data:")
            text += piece
    usage = re.findall(rb'"completion_tokens": ?(\d+)', text)
    if response.status != 200 or not usage or int(usage[-1]) != request.max_tokens:
        ending = text[-400:].decode(errors="replace")
        raise Failure(f"asked for {request.max_tokens} tokens, and got {response.status}: {ending}")
    return Reply(request.max_tokens, sent, events)


def converse(port: int, start: float, requests: list[Request]) -> list[Reply]:
    time.sleep(max(0, start - time.monotonic()))
    return [stream(port, request) for request in requests]


def measure(port: int, clients: list[list[Request]]) -> Speed:
    """Only the time while all clients are busy counts, which ends when the first is done."""
    with multiprocessing.get_context("fork").Pool(len(clients)) as pool:
        start = time.monotonic() + 0.2
        work = [(port, start, requests) for requests in clients]
        conversations = pool.starmap(converse, work, chunksize=1)
    end = min(replies[-1].events[-1] for replies in conversations)
    counted = [reply for replies in conversations for reply in replies if reply.sent < end]
    return Speed(
        sum(reply.tokens_by(end) for reply in counted) / (end - start),
        statistics.median(reply.events[0] - reply.sent for reply in counted),
    )
