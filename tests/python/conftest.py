import json
import os
import subprocess
from pathlib import Path

import pytest
from byte_model import byte_model  # noqa: F401 (a fixture)

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("WEFT_BUILD", ROOT / "build"))


class Weft:
    """Runs the program. `weft(...)` gives the --json result of a call that must succeed."""

    program = BUILD / "bin" / "weft"

    def command(self, *arguments):
        return [str(self.program), *map(str, arguments)]

    def run(self, *arguments, env=None, **options):
        options.setdefault("timeout", 600)
        return subprocess.run(
            self.command(*arguments),
            env={**os.environ, **(env or {})},
            capture_output=True,
            encoding="utf-8",
            **options,
        )

    def __call__(self, *arguments, **options):
        done = self.run(*arguments, "--json", **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def refusal(self, *arguments, status=2, **options):
        """The message of a call that must fail."""
        done = self.run(*arguments, **options)
        assert done.returncode == status, done.stderr
        message = done.stderr.splitlines()[-1]
        assert message.startswith("weft: "), done.stderr
        return message


@pytest.fixture(scope="session")
def weft():
    return Weft()
