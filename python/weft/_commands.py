"""The commands that take options and give a result."""

import contextlib
import html
import os
from pathlib import Path
from typing import Any

from . import _program
from ._call import Call
from ._data import Data, Place
from ._options import Result


def run(command: str, options: dict[str, Any]) -> Result:
    with contextlib.closing(Call(options)) as call:
        return _program.run([command], call)


def evaluate(model: Place, data: Data, **options: Any) -> Result:
    """`weft eval`: the loss, or with `metric` the scores of replies. A metric may be a function."""
    return run("eval", {"model": model, "data": data, **options})


def export(model: Place, out: Place, **options: Any) -> Result:
    """`weft export`: the model with its adapter merged, or in another format."""
    return run("export", {"model": model, "out": out, **options})


def plan(model: Place, machine: Place, global_batch: int, **options: Any) -> Result:
    """`weft plan`: the best layouts for a job."""
    return run(
        "plan", {"model": model, "machine": machine, "global_batch": global_batch, **options}
    )


def simulate(model: Place, machine: Place, **options: Any) -> Result:
    """`weft simulate`: a job's time and memory."""
    return run("simulate", {"model": model, "machine": machine, **options})


class Report:
    """A page of HTML, which a notebook draws."""

    def __init__(self, page: str) -> None:
        self.html = page

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" style="width:100%;height:720px;border:0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html)}"></iframe>'


def report(*folders: Place, out: Place | None = None) -> Report:
    """`weft report`, of runs and plans. With `out`, the page is also written there."""
    with contextlib.closing(Call({})) as call:
        page = Path(out or Path(call.folder.name) / "report.html")
        call.keywords["out"] = [str(page)]
        _program.run(["report", *map(os.path.abspath, folders)], call)
        return Report(page.read_text(encoding="utf-8"))
