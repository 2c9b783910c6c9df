import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from byte_model import byte_model, jsonl  # noqa: F401 (the first is a fixture)

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("WEFT_BUILD", ROOT / "build"))
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
TOOLS = Path(os.environ.get("WEFT_TOOLS", CACHE / "weft"))  # Where ./run installs.

# Between them they have both norms, both kinds of position, biases and experts.
BRIEF_FAMILIES = {"gpt2", "qwen2-moe"}


def pytest_addoption(parser):
    parser.addoption(
        "--brief-sycl",
        action="store_true",
        help="on SYCL, run each test for two families, or else only its first case",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--brief-sycl"):
        return
    on_sycl = {}
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("device") == "sycl":
            on_sycl.setdefault(item.function, []).append(item)
    left_out = []
    for cases in on_sycl.values():
        kept = [case for case in cases if case.callspec.params.get("family") in BRIEF_FAMILIES]
        left_out += [case for case in cases if case not in (kept or cases[:1])]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session", autouse=True)
def own_mpi_folder():
    """Two mpiruns that share a folder race to make and remove it. Its path must be short."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMPI_MCA_orte_tmpdir_base", folder)
        yield


def from_hub(name, *files):
    """The folder of a model's files. Skips the test only if the hub is absent or withholds them."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(files)))
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        pytest.skip(f"the hub doesn't give {name}: {error}")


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


@pytest.fixture(scope="session")
def oneccl():
    if not (BUILD / "lib/weft/libweft-oneccl.so").exists():
        pytest.skip("weft was built without oneCCL; ./run install-oneccl brings it")


@pytest.fixture(params=["cpu", "cuda", "sycl"])
def device(request, working):
    if request.param != "cpu" and f"{request.param}:0" not in working:
        pytest.skip(f"there is no {request.param} device")
    return request.param


@pytest.fixture
def save(tmp_path):
    def write(records, name="data.jsonl"):
        (tmp_path / name).write_text(jsonl(records))
        return tmp_path / name

    return write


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


@pytest.fixture(scope="session")
def job(tiny, shard):
    """`job(out, *options)` is the command line of a small training run on the CPU."""

    def arguments(out, *options):
        model = ["--model", tiny("llama"), "--device", "cpu", "--precision", "fp32"]
        step = ["--data", shard, "--batch", 3, "--seq", 40, "--lr", 1e-3, "--threads", 1]
        return ["train", *model, *step, "--out", out, *options]

    return arguments
