"""Python functions as a job's reward command.

Each rank starts `_relay.py`, which joins its input and output to a socket. A thread here reads a
round's completions from that, calls the functions as TRL would, and answers. So it works alike for
a job in this process and for ranks in others.
"""

import asyncio
import inspect
import json
import math
import shlex
import socketserver
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ._errors import Error, InputError

Function = Callable[..., Any]
# Functions, and the names of built-in rewards. A mapping gives each a weight.
Rewards = Function | str | Sequence[Function | str] | Mapping[Any, float]

ADDED_FIELDS = ["completion", "completion_ids", "completion_index", "completion_count"]


class RewardServer(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder / "rewards"), Connection)
        self.functions: dict[str, Function] = {}
        self.state = SimpleNamespace(global_step=0, max_steps=0)
        self.failure: Exception | None = None
        self.one_at_a_time = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def command(self) -> str:
        relay = Path(__file__).with_name("_relay.py")
        return shlex.join([sys.executable, "-IS", str(relay), str(self.server_address)])

    def name_of(self, reward: Function | str) -> str:
        """Takes a function into service."""
        if isinstance(reward, str):
            return reward
        if not callable(reward):
            raise InputError(f"a reward is a function or a name, and not {reward!r}.")
        for name, known in self.functions.items():
            if known is reward:
                return name
        own = getattr(reward, "func", reward)  # Of a partial.
        name = getattr(own, "__name__", type(own).__name__).strip("<>")
        while name in self.functions or name in ("exact", "number", "json", "format", "length"):
            name += "_"
        self.functions[name] = reward
        return name

    def score(self, records: list[dict[str, Any]]) -> Iterable[dict[str, float | None]]:
        names = {name for record in records for name in record}.difference(ADDED_FIELDS)
        arguments: dict[str, Any] = {name: [r.get(name) for r in records] for name in names}
        field = next((name for name in ("prompt", "messages", "question") if name in names), None)
        prompts = [record.get(field or "") for record in records]
        arguments.pop("prompt", None)
        arguments |= {
            "prompts": prompts,
            "completions": [
                [{"role": "assistant", "content": r["completion"]}]
                if isinstance(prompt, list)
                else r["completion"]
                for r, prompt in zip(records, prompts, strict=True)
            ],
            "completion_ids": [record["completion_ids"] for record in records],
            "trainer_state": self.state,
        }
        columns = [scores_by(name, f, arguments) for name, f in self.functions.items()]
        return [dict(zip(self.functions, row, strict=True)) for row in zip(*columns, strict=True)]


def scores_by(name: str, function: Function, arguments: dict[str, Any]) -> list[float | None]:
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    given = function(**{k: v for k, v in arguments.items() if takes_all or k in parameters})
    if inspect.iscoroutine(given):
        given = asyncio.run(given)
    scores = [None if score is None else float(score) for score in given]
    if len(scores) != (count := len(arguments["completions"])):
        raise Error(f"the reward {name} gave {len(scores)} scores for {count} completions.")
    if not all(score is None or math.isfinite(score) for score in scores):
        raise Error(f"the reward {name} gave a score that isn't finite. For no score, give None.")
    return scores


class Connection(socketserver.StreamRequestHandler):
    server: RewardServer

    def handle(self) -> None:
        came: list[dict[str, Any]] = []
        for line in self.rfile:
            came.append(json.loads(line))
            if len(came) < came[0]["completion_count"]:
                continue
            try:
                with self.server.one_at_a_time:
                    scores = list(
                        self.server.score(sorted(came, key=lambda r: r["completion_index"]))
                    )
            except Exception as error:
                self.server.failure = error  # The job sees its command end, and saves.
                return
            answers = [json.dumps(scores[record["completion_index"]]) + "\n" for record in came]
            self.wfile.write("".join(answers).encode())
            came = []
