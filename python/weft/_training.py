import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _program
from ._call import Call, NativeObject
from ._commands import report
from ._data import Data, Place
from ._display import in_notebook, show
from ._errors import InputError
from ._options import Result
from .lib import _native

if TYPE_CHECKING:
    from ._rewards import Rewards

Callback = Callable[[Result], object]


class Job(NativeObject):
    """A training run on one device, which its caller steps. It takes train()'s keywords."""

    def __init__(self, model: Place, data: Data, out: Place, **options: Any) -> None:
        super().__init__(_native.Session, {"model": model, "data": data, "out": out, **options})

    @property
    def steps_done(self) -> int:
        return int(self._run("steps_done"))

    @property
    def total_steps(self) -> int:
        return int(self._run("total_steps"))

    def __iter__(self) -> Iterator[Result]:
        """Takes the steps that are left, and gives each one's metrics."""
        while not self._run("done"):
            if self._call.rewards is not None:
                state = self._call.rewards.state
                state.global_step, state.max_steps = self.steps_done, self.total_steps
            yield self._result("step")

    def evaluate(self) -> Result:
        """The validation's metrics for the model as it is now."""
        return self._result("evaluate")

    def save(self) -> None:
        """Writes a checkpoint."""
        self._run("save")

    def finish(self) -> Result:
        """Writes the model, even before the last step, and gives that step's metrics."""
        return self._result("finish")

    def _result(self, method: str) -> Result:
        result: Result = json.loads(self._run(method))
        return result


def train(
    model: Place,
    data: Data,
    out: Place,
    *,
    reward: "Rewards | None" = None,
    callbacks: Sequence[Callback] = (),
    ranks: int = 1,
    **options: Any,
) -> Result:
    """`weft train`. Each callback gets every step's metrics.

    Ctrl-C, or an exception from a callback or a reward, saves a checkpoint and is then raised.
    """
    options |= {"model": model, "data": data, "out": out, "reward": reward}
    if ranks == 1:
        result = train_here(options, callbacks)
    else:
        result = train_on_ranks({**options, "ranks": ranks}, callbacks)
    if in_notebook():
        show(report(out))
    return result


def train_here(options: dict[str, Any], callbacks: Sequence[Callback]) -> Result:
    with Job(**options) as job:
        try:
            for metrics in job:
                for callback in callbacks:
                    callback(metrics)
        except BaseException:
            with contextlib.suppress(InputError):  # A step that has failed saved what it could.
                job.save()
            raise
        result: Result = job.finish()
        return result


def train_on_ranks(options: dict[str, Any], callbacks: Sequence[Callback]) -> Result:
    """The ranks are other processes, so the callbacks follow the run's metrics.jsonl."""
    first = offset = 0

    def catch_up(step: int) -> None:
        nonlocal first, offset
        first = first or step
        with (Path(options["out"]) / "metrics.jsonl").open("rb") as file:
            file.seek(offset)
            lines = [line for line in file if line.endswith(b"\n")]
        offset += sum(map(len, lines))
        for metrics in map(json.loads, lines):
            if call.rewards is not None:
                call.rewards.state.global_step = metrics["step"]
            for callback in callbacks if metrics["step"] >= first else ():
                callback(metrics)

    with contextlib.closing(Call(options)) as call:
        result = _program.run(["train"], call, catch_up)
        if first:
            catch_up(first)
        return result
