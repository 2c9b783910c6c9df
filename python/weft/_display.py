"""A job's notes and progress, on a terminal or in a notebook."""

import html
import re
import sys
import time
from typing import Any


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def show(value: object) -> Any:
    """In a notebook. Returns the handle with which it can be replaced."""
    from IPython.display import display

    return display(value, display_id=True)


class Bar:
    def __init__(self, line: str) -> None:
        self.line = line

    def __repr__(self) -> str:
        return self.line

    def _repr_html_(self) -> str:
        counts = re.search(r"(\d+)/(\d+)", self.line)
        amount = f' value="{counts[1]}" max="{counts[2]}"' if counts else ""
        return self.line and f"<progress{amount}></progress> <code>{html.escape(self.line)}</code>"


class Display:
    QUIET_SECONDS = 5  # Between lines of progress, in a file or a pipe.

    def __init__(self) -> None:
        self.bar: Any = None
        self.is_mid_line = False
        self.shown_at = -float("inf")

    def note(self, line: str) -> None:
        if in_notebook():  # It would draw standard error as a failure.
            print(line, flush=True)
        else:
            self.write(line + "\n")

    def progress(self, line: str) -> None:
        """An empty line says that a task has ended."""
        if in_notebook():
            if self.bar is not None and (line or not self.is_mid_line):
                self.bar.update(Bar(line))
            elif line:
                self.bar = show(Bar(line))
            self.is_mid_line = line.startswith("step ") or (self.is_mid_line and not line)
        elif sys.stderr.isatty():
            self.write(line)
        elif line and time.monotonic() - self.shown_at > self.QUIET_SECONDS:
            self.shown_at = time.monotonic()
            self.write(line + "\n")

    def write(self, text: str) -> None:
        erase = "\r\033[K" if self.is_mid_line else ""
        self.is_mid_line = bool(text) and not text.endswith("\n")
        print(erase + text, end="", file=sys.stderr, flush=True)
