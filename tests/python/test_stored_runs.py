"""Runs that earlier releases stored still resume and export."""

import json
import re
import shutil
from pathlib import Path

import families
import numpy as np
import pytest
import torch
import transformers
from families import metrics

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("optimizer", ["adamw8", "muon"])
def test_a_stored_run_of_version_3_resumes(weft, tmp_path, optimizer):
    """A loss is logged before its update, so step 6's is the first that the moments decide. Another
    processor rounds Muon's bf16 matmuls otherwise, by some percent of a step."""
    fixture = FIXTURES / "run-version-3" / optimizer
    out = shutil.copytree(fixture, tmp_path / "run")
    data = families.write_shard(tmp_path / "tokens.bin", [i * i % 31 for i in range(73)])
    model = ["--model", fixture / "checkpoints/step-00000004/model", "--from-scratch"]
    step = ["--precision", "fp32", "--batch", 3, "--seq", 8, "--steps", 6, "--lr", 0.01]
    job = [*model, *step, "--device", "cpu", "--data", data, "--schedule", "constant"]
    done = weft.run("train", *job, "--optimizer", optimizer, "--out", out, "--resume")
    assert "after step 4" in done.stderr
    losses, old = ([line["loss"] for line in metrics(run)] for run in (out, fixture))
    tolerance = 0.02 * abs(old[4] - old[5]) if optimizer == "muon" else 1e-5
    assert losses == pytest.approx(old, abs=tolerance)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_resumes(weft, tmp_path, version):
    """The fixtures are never made again. Their metrics go on past the checkpoint, to the end."""
    fixture = FIXTURES / f"run-version-{version}"
    out = shutil.copytree(fixture / "run", tmp_path / "run")
    data = families.write_shard(tmp_path / "tokens.bin", [i * i % 31 for i in range(73)])
    model = [
        "--model",
        FIXTURES / "run-version-1/model",
        "--from-scratch",
        "--device",
        "cpu",
        "--data",
        data,
    ]
    step = ["--precision", "fp32", "--batch", 3, "--seq", 8, "--steps", 9, "--lr", 0.01]
    assert "after step 4" in weft.run("train", *model, *step, "--out", out, "--resume").stderr
    for line, old in zip(metrics(out), metrics(fixture / "run"), strict=True):
        del old["tokens_per_s"], old["peak_gib"]
        assert {key: line[key] for key in old} == pytest.approx(old, abs=1e-5)


def test_a_run_of_version_1_goes_on_when_its_data_reads_otherwise(weft, tmp_path):
    fixture = FIXTURES / "run-version-1"
    out = shutil.copytree(fixture / "run", tmp_path / "run")
    tokens = [i * i % 31 for i in range(73)]
    data = families.write_shard(tmp_path / "tokens.bin", [*tokens, 5])
    model = ["--model", fixture / "model", "--from-scratch", "--device", "cpu", "--data", data]
    step = ["--precision", "fp32", "--batch", 3, "--seq", 8, "--steps", 9, "--lr", 0.01]
    call = ["train", *model, *step, "--out", out, "--resume"]
    assert re.search("this release reads that data .* --new-data", weft.refusal(*call))
    weft(*call, "--new-data")  # The rows are the same, so only the same moments give these losses.
    np.testing.assert_allclose(families.history(out), families.history(fixture / "run"), atol=1e-5)


def test_a_checkpoint_of_version_1_is_a_model(weft, tmp_path):
    fixture = FIXTURES / "run-version-1"
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    (run / "run.json").write_text(json.dumps({"model": str(fixture / "model"), "lora": 0}))
    weft("export", "--model", run / "checkpoints/step-00000004", "--out", tmp_path / "model")
    shutil.copy(tmp_path / "model/config.json", run)
    written = families.weights(tmp_path / "model")
    families.assert_close(written, families.master_weights(run, written), 0, 0)


def test_version_1_knows_a_base_model_by_these_fingerprints(weft, tmp_path):
    """The fixture's run has no base. Were these to change, no stored LoRA run would resume."""
    config = transformers.AutoConfig.from_pretrained(FIXTURES / "run-version-1/model")
    base = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in base.named_parameters():
        weight.data = (torch.arange(weight.numel()) % len(name) / 64).reshape(weight.shape)
    base.save_pretrained(tmp_path / "base")
    data = families.write_shard(tmp_path / "tokens.bin", range(9))
    job = ["--model", tmp_path / "base", "--data", data, "--seq", 8, "--lora", 2]
    weft("train", *job, "--out", tmp_path)
    stored = json.loads((tmp_path / "checkpoints/step-00000001/checkpoint.json").read_text())["job"]
    assert (stored["weights"], stored["lora"]) == ("39d6dd4d8a56cef5", "9127e5cafc800430 4")
