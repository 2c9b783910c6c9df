"""A job's memory: the plan, what is really used, and a job that doesn't fit."""

import json
import re
import subprocess

import families
import pytest


def test_a_job_too_big_is_refused_with_settings_that_fit(weft, job, tmp_path):
    out = tmp_path / "out"
    # The batch is a prime, so the advice is the same on any machine, and takes little memory.
    step = ["--seq", 2000, "--steps", 1]
    message = weft.refusal(*job(out, "--batch", 16381, *step))
    needed, available = map(float, re.findall(r"(?:needs|has) ([\d.]+\d)", message))
    assert needed > available
    assert not out.exists()
    advice, size = re.search(r"It fits with (.*?) \(([\d.]+)\)", message).groups()
    assert float(size) <= available
    assert advice == "--batch 1 --accum 16381"
    assert weft(*job(out, *advice.split(), *step))["tokens"] == 2000
    assert "--accum 65537" not in weft.refusal(*job(out, "--batch", 65537, *step, "--overwrite"))


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "qwen2-moe"])
@pytest.mark.parametrize(
    "options",
    [[], ["--recompute", "full", "--accum", 3], ["--lora", 4, "--precision", "bf16"]],
    ids=["plain", "recompute", "lora"],
)
def test_planned_memory_is_measured_memory(weft, tiny, family, options):
    step = ["--device", "cpu", "--batch", 2, "--seq", 50, "--steps", 1]
    result = weft("bench", "train", "--model", tiny(family), *step, *options)
    assert result["used_gib"] == result["peak_gib"] == result["planned_gib"]


@pytest.mark.parametrize("lora", [0, 4])
def test_a_cpu_run_holds_what_it_reports(weft, job, tiny, tmp_path, lora):
    """Beside a tiny model's run, whose memory is the program's own. The file of weights has 100
    MiB, and while they are loaded or saved, one layer's 12 MiB may be held once more."""

    def beyond_its_report(model, out):
        call = job(out, "--model", model, "--lora", lora, "--save-every", 1, "--resume", "--json")
        weft.run(*call, "--steps", 1)
        timed = ["time", "-f", "%M", *weft.command(*call, "--steps", 3)]
        done = subprocess.run(timed, capture_output=True, text=True, check=True)
        return int(done.stderr.split()[-1]) / 2**10 - json.loads(done.stdout)["peak_gib"] * 2**10

    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8}
    large = families.make_model(tmp_path / "large", "llama", **sizes)
    own = beyond_its_report(tiny("llama"), tmp_path / "tiny")
    assert beyond_its_report(large, tmp_path / "out") < own + 2 * 12
