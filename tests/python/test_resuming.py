"""A resumed run gives the same bytes, and notices damage and changes."""

import json
import random
import resource
import shutil
import signal
import time

import families
import numpy as np
import pytest
from families import metrics
from runs import assert_same_run, checkpoints, contents, running
from safetensors.torch import save_file

# The shard has 50 rows, so an epoch is 16⅔ steps.
THREE_EPOCHS = ["--epochs", 3, "--save-every", 2, "--eval-every", 5, "--eval-steps", 1]


@pytest.fixture(scope="module")
def long_job(job, shard):
    return lambda out, *options: job(out, *THREE_EPOCHS, "--eval-data", shard, *options)


@pytest.fixture(scope="module")
def unbroken(weft, long_job, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    weft(*long_job(out, "--keep", 100))
    return out


@pytest.fixture
def interrupted(unbroken, tmp_path):
    """As that run stood in the middle of its second epoch, with checkpoints 22 and 24."""
    out = tmp_path / "out"
    for name in ["step-00000022", "step-00000024"]:
        shutil.copytree(unbroken / "checkpoints" / name, out / "checkpoints" / name)
    lines = (unbroken / "metrics.jsonl").read_text().splitlines(keepends=True)
    (out / "metrics.jsonl").write_text("".join(lines[:25]) + lines[25][:30])
    return out


@pytest.mark.parametrize("seed", range(3))
def test_kill_9_at_random_moments(weft, long_job, unbroken, tmp_path, seed):
    rng = random.Random(seed)
    endings = []
    for step in sorted(rng.sample(range(51), 7)):
        with running(weft, long_job(tmp_path, "--resume"), tmp_path, step) as process:
            time.sleep(rng.uniform(0, 0.02))
        endings.append(process.returncode)
    assert set(endings) - {0} == {-signal.SIGKILL}
    weft(*long_job(tmp_path, "--resume"))
    assert_same_run(tmp_path, unbroken)
    assert checkpoints(tmp_path)[-2:] == ["step-00000048", "step-00000050"]


def test_resuming_in_the_middle_of_the_second_epoch(weft, long_job, unbroken, interrupted):
    assert 1.4 < metrics(unbroken)[23]["epoch"] < 1.6
    assert "resuming after step 24" in weft.run(*long_job(interrupted, "--resume")).stderr
    assert_same_run(interrupted, unbroken)


def test_nothing_is_overwritten_unasked(weft, job, tiny, interrupted):
    assert "unfinished run" in weft.refusal(*job(interrupted))
    assert "--seed changed" in weft.refusal(*job(interrupted, "--resume", "--seed", 1))
    assert "--seq changed" in weft.refusal(*job(interrupted, "--resume", "--seq", 20))
    assert "own folder" in weft.refusal(*job(tiny("llama"), "--overwrite"))
    weft(*job(interrupted, "--steps", 2, "--overwrite"))
    assert (len(metrics(interrupted)), checkpoints(interrupted)) == (2, ["step-00000002"])
    before = contents(interrupted)
    assert "finished model" in weft.refusal(*job(interrupted))
    assert weft(*job(interrupted, "--steps", 2, "--resume"))["step"] == 2
    assert contents(interrupted) == before


@pytest.mark.parametrize("lora", [0, 4])
def test_a_resume_on_another_model_is_refused(weft, job, tiny, tmp_path, lora):
    other = shutil.copytree(tiny("llama"), tmp_path / "other")
    weft(*job(tmp_path / "out", "--lora", lora, "--steps", 1))
    resume = job(tmp_path / "out", "--lora", lora, "--steps", 2, "--resume", "--model", other)
    assert "stays the earlier one" in weft.run(*resume).stderr  # A copy is the same model.

    weights = families.weights(other)
    weights["model.layers.0.self_attn.v_proj.weight"] *= 1.001
    save_file(weights, other / "tuned")
    (other / "tuned").replace(other / "model.safetensors")
    assert "the weights of --model changed" in weft.refusal(*resume)
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps({**config, "hidden_act": "relu"}))
    assert "configuration changed" in weft.refusal(*resume)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama3", {"low_freq_factor": 2.0}),
        ("llama-yarn", {"attention_factor": 1.5}),
        ("gpt2", {"scale_attn_weights": False}),
    ],
)
def test_a_resume_notices_every_setting_of_the_model(weft, job, tiny, tmp_path, family, change):
    model = shutil.copytree(tiny(family), tmp_path / "model")
    call = job(tmp_path / "out", "--model", model, "--resume", "--steps")
    weft(*call, 1)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({**config, "use_cache": False}))
    weft(*call, 2)
    config.get("rope_parameters", config).update(change)
    (model / "config.json").write_text(json.dumps(config))
    assert "configuration changed" in weft.refusal(*call, 3)


def test_a_resume_notices_an_adapters_scale(weft, job, tmp_path):
    weft(*job(tmp_path / "adapter", "--lora", 4, "--steps", 1))
    call = job(tmp_path / "out", "--model", tmp_path / "adapter", "--resume", "--steps")
    weft(*call, 1)
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "use_rslora": True}))
    assert "--lora options changed" in weft.refusal(*call, 2)


def test_a_resume_notices_the_end_of_a_long_shard(weft, tiny, tmp_path):
    tokens = np.zeros(2**25 + 99, np.uint16)
    data = ["--data", families.write_shard(tmp_path / "tokens.bin", tokens), "--seq", 8]
    call = ["train", "--model", tiny("llama"), *data, "--out", tmp_path / "out", "--resume"]
    weft(*call, "--steps", 1)
    tokens[-50] = 1
    families.write_shard(tmp_path / "tokens.bin", tokens)
    assert "--data changed" in weft.refusal(*call, "--steps", 2)
    assert weft(*call, "--steps", 2, "--new-data")["step"] == 2


def test_a_stopped_run_becomes_a_model_only_at_its_last_step(weft, long_job, interrupted):
    assert "weft export" in weft.refusal(*long_job(interrupted, "--resume", "--steps", 22))
    assert weft(*long_job(interrupted, "--resume", "--steps", 24))["step"] == 24
    written = families.weights(interrupted)
    families.assert_close(written, families.master_weights(interrupted, written), 0, 0)


def test_a_finished_model_outlasts_its_damaged_checkpoints(weft, job, tmp_path):
    weft(*job(tmp_path, "--steps", 1))
    (tmp_path / "checkpoints/step-00000001/checkpoint.json").unlink()
    model = (tmp_path / "model.safetensors").read_bytes()
    assert "finished model" in weft.refusal(*job(tmp_path, "--steps", 2, "--resume"))
    assert (tmp_path / "model.safetensors").read_bytes() == model


def test_keep_best_may_be_added_on_resuming(weft, long_job, interrupted):
    """The best step so far has no checkpoint, so the best is sought among the steps to come."""
    weft(*long_job(interrupted, "--resume", "--keep-best", "--steps", 26, "--lr", 1))
    assert families.load(interrupted).config.model_type == "llama"


DAMAGE = {
    "a flipped bit": ("shard-00000.safetensors", lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]),
    "a cut shard": ("shard-00000.safetensors", lambda b: b[: len(b) // 2]),
    "an empty index": ("shard-00000.json", lambda b: b""),
    "another position": ("checkpoint.json", lambda b: b.replace(b'"position":7', b'"position":6')),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(
    weft, long_job, unbroken, interrupted, kind
):
    name, damage = DAMAGE[kind]
    file = interrupted / "checkpoints/step-00000024" / name
    file.write_bytes(damage(file.read_bytes()))
    said = weft.run(*long_job(interrupted, "--resume")).stderr
    assert str(file) in said
    assert "resuming after step 22" in said
    assert_same_run(interrupted, unbroken)


def test_a_resume_with_no_whole_checkpoint_changes_nothing(weft, long_job, interrupted):
    for file in interrupted.rglob("shard-00000.json"):
        file.write_text("")
    before = contents(interrupted)
    assert "no whole checkpoint" in weft.refusal(*long_job(interrupted, "--resume"))
    assert contents(interrupted) == {**before, interrupted / ".lock": b""}


def test_a_checkpoint_that_cannot_be_opened_is_not_damaged(weft, long_job, interrupted):
    """A link to itself fails to open even for root, as a stale mount would."""
    file = interrupted / "checkpoints/step-00000024/shard-00000.safetensors"
    file.unlink()
    file.symlink_to(file)
    assert str(file) in weft.refusal(*long_job(interrupted, "--resume"), status=1)
    assert checkpoints(interrupted) == ["step-00000022", "step-00000024"]


@pytest.mark.parametrize(("limit", "file"), [(6000, "metrics.jsonl"), (10**6, "safetensors")])
def test_a_full_disk_loses_nothing(weft, long_job, unbroken, interrupted, limit, file):
    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    before = contents(interrupted / "checkpoints")
    call = long_job(interrupted, "--resume")
    message = weft.refusal(*call, "--save-every", 40, status=1, preexec_fn=fill_disk)
    assert file in message
    assert "Free some space" in message
    assert contents(interrupted / "checkpoints") == before
    weft(*call)
    assert_same_run(interrupted, unbroken)
