"""For tests that stop a run, resume it, or look into its folder."""

import contextlib
import subprocess
import time

from families import metrics

ENDLESS = ["--steps", 10**6, "--schedule", "constant", "--save-every", 0]


@contextlib.contextmanager
def running(weft, arguments, out, until_step):
    """The process, once it has logged that step or has ended."""
    log = out / "metrics.jsonl"
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(weft.command(*arguments), **pipes) as process:
        try:
            while process.poll() is None:
                if log.exists() and log.read_text().count("\n") >= until_step:
                    break
                time.sleep(0.001)
            yield process
        finally:
            process.kill()


def assert_same_run(out, expected):
    def lasting(folder):
        return [{**line, "tokens_per_s": 0, "peak_gib": 0} for line in metrics(folder)]

    assert lasting(out) == lasting(expected)
    assert [line["step"] for line in metrics(out)] == list(range(1, len(metrics(out)) + 1))
    assert (out / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()


def checkpoints(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
