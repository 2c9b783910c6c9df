"""Runs a command of the native program, which the package holds."""

import json
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from ._call import Call
from ._options import Result

PROGRAM = str(Path(__file__).parent / "bin" / "weft")
BAD_INPUT = 2


def run(command: Sequence[str], call: Call, on_step: Callable[[int], None] | None = None) -> Result:
    """`on_step` is told of some of a run's steps, the first among them."""
    options = [
        f"--{k.replace('_', '-')}={v}" for k, values in call.keywords.items() for v in values
    ]
    failure = ""
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            [PROGRAM, *command, "--json", *options],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.PIPE,
            errors="replace",
        ) as process,
    ):
        assert process.stderr is not None
        try:
            for line in map(str.rstrip, process.stderr):
                if line.startswith("weft: "):
                    failure = line.removeprefix("weft: ")
                elif step := re.match(r"step (\d+)/", line):
                    call.display.progress(line)
                    if on_step is not None:
                        on_step(int(step[1]))
                else:
                    call.display.note(call.worded(line))
        except BaseException:
            process.send_signal(signal.SIGTERM)  # A run then saves a checkpoint.
            process.stderr.read()
            process.wait()
            raise
        finally:
            call.display.progress("")
        if status := process.wait():
            raise call.error(failure or f"weft ended with status {status}.", status == BAD_INPUT)
        output.seek(0)
        result: Result = json.load(output)
        return result
