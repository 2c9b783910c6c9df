"""A run's life: stopping, resuming, its folder, its memory and what it prints."""

import contextlib
import json
import os
import pty
import random
import re
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import families
import numpy as np
import pytest
import torch
import transformers
from conftest import from_hub
from families import metrics
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).parents[1] / "fixtures"
# The shard has 50 rows, so an epoch is 16⅔ steps.
THREE_EPOCHS = ["--epochs", 3, "--save-every", 2, "--eval-every", 5, "--eval-steps", 1]
ENDLESS = ["--steps", 10**6, "--schedule", "constant", "--save-every", 0]


@pytest.fixture(scope="module")
def job(tiny, shard):
    def arguments(out, *options):
        model = ["--model", tiny("llama"), "--device", "cpu", "--precision", "fp32"]
        step = ["--data", shard, "--batch", 3, "--seq", 40, "--lr", 1e-3, "--threads", 1]
        return ["train", *model, *step, "--out", out, *options]

    return arguments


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


@pytest.mark.parametrize("ending", ["a signal", "divergence"])
def test_overwrite_keeps_the_earlier_model_until_the_new_one_is_whole(weft, job, tmp_path, ending):
    weft(*job(tmp_path, "--steps", 2))
    record = (tmp_path / "metrics.jsonl").read_bytes()
    model = {p: data for p, data in contents(tmp_path).items() if p.parent == tmp_path}
    del model[tmp_path / "metrics.jsonl"], model[tmp_path / "run.json"]
    if ending == "a signal":
        with running(weft, job(tmp_path, *ENDLESS, "--overwrite"), tmp_path, 5) as process:
            process.terminate()
            process.wait()
        assert checkpoints(tmp_path) == [f"step-{len(metrics(tmp_path)):08}"]
    else:
        weft.refusal(*job(tmp_path, "--overwrite", "--lr", 1e38, "--weight-decay", 1e3), status=1)
        assert checkpoints(tmp_path) == ["step-00000002.replaced"]
    assert model.items() <= contents(tmp_path).items()
    assert (tmp_path / "metrics.jsonl.replaced").read_bytes() == record
    weft(*job(tmp_path, "--steps", 1, "--overwrite"))
    assert not list(tmp_path.rglob("*.replaced"))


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


@pytest.mark.parametrize("ending", [["--overwrite"], ["--resume", "--keep", 0]])
def test_only_wefts_own_checkpoints_are_removed(weft, job, tiny, tmp_path, ending):
    base = shutil.copytree(tiny("llama"), tmp_path / "checkpoints/base")
    for name in ["epoch3.ckpt", "step-5", "step-00000001.txt", "notes.partial"]:
        (tmp_path / "checkpoints" / name).write_text("mine")
    before = contents(tmp_path / "checkpoints")
    weft(*job(tmp_path, "--model", base, "--steps", 1))
    weft(*job(tmp_path, "--model", base, "--steps", 2, *ending))
    assert before.items() <= contents(tmp_path / "checkpoints").items()
    ours = [name for name in checkpoints(tmp_path) if re.fullmatch(r"step-\d{8}", name)]
    assert ours == ([] if "--keep" in ending else ["step-00000002"])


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


def test_a_run_may_lie_among_its_data(weft, job, shard, tiny, tmp_path):
    shutil.copy(shard, tmp_path)
    call = ["train", "--model", tiny("llama"), "--data", tmp_path, "--seq", 40, "--resume"]
    for steps in [1, 2]:
        assert weft(*call, "--out", tmp_path / "run", "--steps", steps)["step"] == steps
    assert "data's own folder" in weft.refusal(*call, "--out", tmp_path)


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


@pytest.mark.parametrize(("keep", "steps"), [(1, [7]), (3, [4, 6, 7])])
def test_the_last_checkpoints_are_kept(weft, job, tmp_path, keep, steps):
    weft(*job(tmp_path, "--steps", 7, "--save-every", 2, "--keep", keep))
    assert checkpoints(tmp_path) == [f"step-{step:08}" for step in steps]


def test_keep_best_may_be_added_on_resuming(weft, long_job, interrupted):
    """The best step so far has no checkpoint, so the best is sought among the steps to come."""
    weft(*long_job(interrupted, "--resume", "--keep-best", "--steps", 26, "--lr", 1))
    assert families.load(interrupted).config.model_type == "llama"


def test_the_best_step_must_be_whole_and_comparable(weft, job, shard, tmp_path):
    # One step learns, and the others don't, so the first validation stays the best.
    best = ["--eval-data", shard, "--eval-every", 1, "--eval-steps", 1, "--resume", "--no-shuffle"]
    weft(*job(tmp_path, *best, "--keep-best", "--steps", 1))
    best += ["--lr", 0]
    weft(*job(tmp_path, *best, "--keep-best", "--steps", 3))
    model = (tmp_path / "model.safetensors").read_bytes()
    longer = job(tmp_path, *best, "--keep-best", "--steps", 4)
    assert "other rows" in weft.refusal(*longer, "--eval-steps", 2)

    file = tmp_path / "checkpoints/step-00000001/shard-00000.safetensors"
    file.write_bytes(file.read_bytes()[:9000] + bytes(file.stat().st_size - 9000))
    assert "model of step 4" in weft.run(*longer).stderr
    assert (tmp_path / "model.safetensors").read_bytes() == model
    assert "step-00000001.damaged" in checkpoints(tmp_path)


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


def test_a_disk_too_small_is_refused_before_the_first_step(weft, job, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))

    out = tmp_path / "out"
    assert "ulimit" in weft.refusal(*job(out), preexec_fn=limit_files)
    assert not out.exists()

    def on_disk_of(size):
        mount = f'mount -t tmpfs -o size={size} none {tmp_path} && exec "$@"'
        call = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
        return subprocess.run([*call, *weft.command(*job(out))], capture_output=True, text=True)

    # A checkpoint takes 1.6 MiB, and the model 0.5.
    small = on_disk_of("2m")
    if small.returncode != 0 and "weft" not in small.stderr:
        pytest.skip(f"no file system can be mounted here: {small.stderr}")
    assert (small.returncode, "step 1/" in small.stderr) == (2, False)
    assert "Free some space" in small.stderr
    assert on_disk_of("2400k").returncode == 0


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


def test_sampling(weft, tiny, device):
    def sample(*options):
        model = ["--model", tiny("llama"), "--device", device, "--precision", "fp32"]
        return weft("generate", *model, "--prompt", "A", "--max-tokens", 100, *options)["ids"]

    def ranks_and_masses(ids, temperature):
        """For each token: how many were likelier, and their probability together."""
        inputs = torch.tensor([[ord("A") - ord("!"), *ids]])
        odds = (families.load(tiny("llama"))(inputs).logits[0, :-1] / temperature).softmax(-1)
        likelier = odds > odds.gather(1, inputs[0, 1:, None])
        return likelier.sum(1), (odds * likelier).sum(1)

    first = sample("--temperature", 1, "--seed", 1)
    assert first == sample("--temperature", 1, "--seed", 1) != sample("--temperature", 1)
    assert sample("--top-k", 1) == sample("--top-p", 0) == sample()
    assert set(ranks_and_masses(sample("--top-k", 3), 1)[0].tolist()) == {0, 1, 2}
    masses = ranks_and_masses(sample("--top-p", 0.4, "--temperature", 0.7), 0.7)[1]
    assert 0.3 < masses.max() < 0.4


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


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_models_give_the_greedy_text_of_transformers(weft, name):
    wanted = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
    folder = from_hub(name, *wanted)
    prompt = "A loom is a machine that"
    options = ["--prompt", prompt, "--max-tokens", 20, "--precision", "fp32"]
    actual = weft("generate", "--model", folder, *options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = families.load(folder).generate(**inputs, max_new_tokens=20, do_sample=False)[0]
    assert actual["ids"] == ids[inputs.input_ids.size(1) :].tolist()
    assert prompt + actual["text"] == tokenizer.decode(ids)
