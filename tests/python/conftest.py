import functools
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


@pytest.fixture(scope="session")
def working(weft):
    """The names of `weft doctor`'s checks that pass, such as "cuda:0"."""
    return {check["name"] for check in weft("doctor")["checks"] if check["ok"]}


@pytest.fixture(params=["cpu", "cuda", "sycl"])
def device(request, working):
    if request.param != "cpu" and f"{request.param}:0" not in working:
        pytest.skip(f"there is no {request.param} device")
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family)` is the folder of a tiny random model, which tests leave as it is."""
    from families import make_model

    return functools.cache(lambda family: make_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def shard(tmp_path_factory):
    """2,001 random tokens."""
    from families import random_tokens, write_shard

    return write_shard(tmp_path_factory.mktemp("data") / "tokens.bin", random_tokens(2001))
