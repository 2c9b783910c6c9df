"""What a run keeps, replaces and needs in its --out folder."""

import re
import resource
import shutil
import subprocess

import pytest
from families import metrics
from runs import ENDLESS, checkpoints, contents, running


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


def test_a_run_may_lie_among_its_data(weft, job, shard, tiny, tmp_path):
    shutil.copy(shard, tmp_path)
    call = ["train", "--model", tiny("llama"), "--data", tmp_path, "--seq", 40, "--resume"]
    for steps in [1, 2]:
        assert weft(*call, "--out", tmp_path / "run", "--steps", steps)["step"] == steps
    assert "data's own folder" in weft.refusal(*call, "--out", tmp_path)


@pytest.mark.parametrize(("keep", "steps"), [(1, [7]), (3, [4, 6, 7])])
def test_the_last_checkpoints_are_kept(weft, job, tmp_path, keep, steps):
    weft(*job(tmp_path, "--steps", 7, "--save-every", 2, "--keep", keep))
    assert checkpoints(tmp_path) == [f"step-{step:08}" for step in steps]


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
