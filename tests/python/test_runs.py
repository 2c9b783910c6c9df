"""A run's steps: signals, steps that aren't finite, schedules, progress and config files."""

import os
import pty
import re
import shutil
import signal
import subprocess

import families
import numpy as np
import pytest
import torch
import transformers
from families import metrics
from runs import ENDLESS, assert_same_run, checkpoints, running
from safetensors.torch import load_file, save_file


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_and_stops(weft, job, tmp_path, number):
    out = tmp_path / "out"
    with running(weft, job(out, *ENDLESS), out, 3) as process:
        assert "in use by another run" in weft.refusal(*job(out, "--overwrite"))
        process.send_signal(number)
        assert "--resume" in process.communicate()[1].splitlines()[-1]
    assert process.returncode == 1
    done = len(metrics(out))
    assert checkpoints(out) == [f"step-{done:08}"]
    for folder in [out, tmp_path / "whole"]:
        weft(*job(folder, *ENDLESS, "--steps", done + 3, "--resume"))
    assert_same_run(out, tmp_path / "whole")


@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_saves_when_the_reader_of_the_log_has_gone(weft, job, tmp_path, ranks):
    """As in `weft train 2>&1 | tee log`, where tee gets the signal too."""
    with running(weft, job(tmp_path, *ENDLESS, "--ranks", ranks), tmp_path, 3) as process:
        process.stderr.close()
        process.send_signal(signal.SIGINT if ranks == 1 else signal.SIGHUP)
        assert process.wait() == 1
    assert checkpoints(tmp_path) == [f"step-{len(metrics(tmp_path)):08}"]


def test_a_step_that_is_not_finite_reaches_no_weight(weft, tmp_path, device):
    model = families.make_model(tmp_path / "model", "gpt2", tie_word_embeddings=False)
    weights = families.weights(model)
    # Any row that has token 299 overflows.
    weights["transformer.wte.weight"][299] = 3e38
    save_file(weights, model / "model.safetensors")

    def train(name, rows):
        tokens = [token for row in rows for token in (1, *row, 2)]
        data = ["--data", families.write_shard(tmp_path / f"{name}.bin", [*tokens, 1])]
        step = ["--batch", 1, "--seq", 4, "--no-shuffle", "--schedule", "constant"]
        saving = ["--save-every", 1, "--keep", 9, "--out", tmp_path / name]
        return ["train", "--model", model, "--device", device, *data, *step, *saving]

    weft(*train("clean", [(3, 4), (5, 6)]))
    weft(*train("dirty", [(3, 4), (299, 4), (5, 6)]))
    assert [line.get("skipped") for line in metrics(tmp_path / "dirty")] == [None, True, None]
    assert checkpoints(tmp_path / "dirty") == ["step-00000001", "step-00000003"]
    families.assert_close(*(families.weights(tmp_path / name) for name in ["dirty", "clean"]), 0, 0)

    message = weft.refusal(*train("lost", [(3, 4)] + [(299, 4)] * 9), status=1)
    assert "not finite at step 6" in message
    assert checkpoints(tmp_path / "lost") == ["step-00000001"]


def test_a_signal_during_a_skipped_step_saves(weft, tmp_path):
    """Four steps in five are skipped, and the signal is sent until it meets one of those."""
    model = families.make_model(tmp_path / "model", "gpt2", tie_word_embeddings=False)
    weights = families.weights(model)
    weights["transformer.wte.weight"][299] = 3e38
    save_file(weights, model / "model.safetensors")
    data = families.write_shard(tmp_path / "data.bin", [1, 2] + [299, 2] * 4 + [1])
    job = ["train", "--model", model, "--device", "cpu", "--data", data, *ENDLESS, "--overwrite"]
    out = tmp_path / "out"
    for _ in range(20):
        shutil.rmtree(out, ignore_errors=True)
        call = [*job, "--batch", 1, "--seq", 2, "--no-shuffle", "--out", out]
        with running(weft, call, out, 2) as process:
            process.terminate()
            process.communicate()
        if metrics(out)[-1].get("skipped"):
            break
    assert metrics(out)[-1]["skipped"]
    assert checkpoints(out) == [f"step-{len(metrics(out)):08}"]


def test_overflowed_weights_reach_no_checkpoint(weft, job, tmp_path):
    options = ["--steps", 9, "--save-every", 1, "--lr", 1e38, "--weight-decay", 1e3]
    assert "Lower --lr" in weft.refusal(*job(tmp_path, *options), status=1)
    for file in tmp_path.rglob("*.safetensors"):
        assert all(tensor.isfinite().all() for tensor in load_file(file).values())
    assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize(
    ("ours", "theirs", "more"),
    [
        ("constant", "constant_with_warmup", {}),
        ("linear", "linear", {}),
        ("cosine", "cosine", {}),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 5, "decay_type": "linear"}),
    ],
)
def test_schedules(weft, job, tmp_path, ours, theirs, more):
    """After the warm-up they are Transformers'. Ours starts above 0, so that no step is wasted."""
    weft(*job(tmp_path, "--steps", 20, "--warmup", 4, "--schedule", ours, "--min-lr", 2e-4))
    optimizer = torch.optim.SGD([torch.zeros(1)])
    (share,) = transformers.get_scheduler(theirs, optimizer, 4, 20, more).lr_lambdas
    expected = [2.5e-4, 5e-4, 7.5e-4, 1e-3, *(2e-4 + 8e-4 * share(i) for i in range(4, 20))]
    np.testing.assert_allclose([line["lr"] for line in metrics(tmp_path)], expected, rtol=1e-12)


def test_the_rate_never_passes_its_peak(weft, job, tmp_path):
    assert "--min-lr 0.1 is above" in weft.refusal(*job(tmp_path, "--min-lr", 0.1))


def test_progress_is_one_line_on_a_terminal_and_plain_elsewhere(weft, job, tmp_path):
    progress = r"step 3/3  loss \d\.\d{4}  \S+ tokens/s  \S+ GiB"
    plain = weft.run(*job(tmp_path / "plain", "--steps", 3))
    assert re.search(f"\n{progress}\n", plain.stderr)
    assert "\x1b" not in plain.stderr
    assert re.fullmatch(r"step 3, loss \S+\n", plain.stdout)

    ours, theirs = pty.openpty()
    command = weft.command(*job(tmp_path / "terminal", *ENDLESS))
    with subprocess.Popen(command, stderr=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        while b" left" not in shown:
            shown += os.read(ours, 4096)
        process.kill()
    os.close(ours)
    assert re.search(rb"step 1/1000000 [^\n]*\r\x1b\[Kstep \d+/1000000 [^\n]* left", shown)


@pytest.mark.parametrize(
    "text",
    [
        "steps: 3\nweight_decay: 0.5  # A comment.\nno-shuffle: true\nlr: 9\n",
        '\ufeffsteps = 3\r\nweight-decay = "0.5"\r\nno_shuffle = true\r\n',
        '{"steps": 3, "weight_decay": 0.5, "no_shuffle": true}',
    ],
    ids=["yaml", "toml", "json"],
)
def test_a_config_file_gives_options_that_the_command_line_overrides(weft, job, tmp_path, text):
    (tmp_path / "config").write_text(text)
    weft(*job(tmp_path / "file", "--config", tmp_path / "config"))
    weft(*job(tmp_path / "line", "--steps", 3, "--weight-decay", 0.5, "--no-shuffle"))
    assert_same_run(tmp_path / "file", tmp_path / "line")


def test_a_mistake_in_a_config_file_is_named(weft, job, tmp_path):
    (tmp_path / "job.yaml").write_text("steps: 3\nwarm: 2\n")
    assert "job.yaml line 2" in weft.refusal(*job(tmp_path, "--config", tmp_path / "job.yaml"))
