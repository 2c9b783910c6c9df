import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ._call import NativeObject
from ._data import Place, plain
from ._errors import InputError
from ._options import keywords_of, text_of
from .lib import _native

Messages = Sequence[Mapping[str, Any]]
# A text, a conversation, an object with `messages` and `tools`, or token ids.
Prompt = str | Messages | Mapping[str, Any] | Sequence[int]


class Sample(NamedTuple):
    text: str
    prompt_ids: list[int]
    ids: list[int]  # With the end token, if one came.
    logprobs: list[float]  # Of `ids`, at the sampling's temperature.
    stop: str  # "end", "stop" or "length"


class Generating(NativeObject):
    def sample(self, prompts: Iterable[Prompt], **options: Any) -> list[list[Sample]]:
        """For each prompt, its `n` replies. The keywords are those of `weft generate`."""
        if isinstance(prompts, str | Mapping):
            raise InputError("give a list of prompts, even for one.")
        given = json.dumps(list(prompts), default=plain)
        answers = json.loads(self._run("generate", given, keywords_of(options)))
        return [[Sample(**reply) for reply in replies] for replies in answers]

    def generate(self, prompts: Iterable[Prompt], **options: Any) -> list[str]:
        """The replies' texts, in order. A text is continued as it is, unless `chat` is true."""
        return [reply.text for replies in self.sample(prompts, **options) for reply in replies]

    def chat(self, messages: str | Messages, **options: Any) -> str:
        """The reply to a user's message, or to a conversation."""
        return self.generate([messages], **{**options, "chat": True})[0]


class Model(Generating):
    """A model that generates. See load()."""


def load(model: Place, **options: Any) -> Model:
    """Loads a model or an adapter, with a cache for replies of up to `seq` tokens in all."""
    return Model(_native.Model, {"model": model, **options})


class Loop(Generating):
    """A model for a training loop of your own, on one device. It samples from its own weights."""

    def __init__(self, model: Place, **options: Any) -> None:
        super().__init__(_native.Loop, {"model": model, **options})

    def encode(self, text: str) -> list[int]:
        return list(self._run("encode", text))

    def logprobs(self, ids: Iterable[Sequence[int]]) -> list[list[float]]:
        """Of each sequence's tokens, from the second on."""
        return list(self._run("run", [(list(map(int, row)), []) for row in ids], False))

    def forward_backward(
        self, ids: Iterable[Sequence[int]], weights: Iterable[Sequence[float]]
    ) -> list[list[float]]:
        """Adds the gradient of the sum of -weight × log-probability, and gives logprobs(ids).

        Each id has a weight, and the first one's is unused. Calls add up until step().
        """
        pairs = zip(ids, weights, strict=True)
        examples = [(list(map(int, row)), list(map(float, own))) for row, own in pairs]
        return list(self._run("run", examples, True))

    def step(self, lr: float) -> float:
        """Updates the weights, and gives the gradient's norm before clipping."""
        return float(self._run("update", lr))

    def save(self, out: Place, overwrite: bool = False) -> None:
        """Writes the model, or its adapter, as train() does."""
        self._run("save", text_of(out), overwrite)
