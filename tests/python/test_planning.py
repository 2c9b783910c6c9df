"""`weft probe`, `simulate`, `plan` and `--layout auto`, as a user calls them."""

import json
import re
import shlex
import subprocess

import numpy as np
import pytest
from conftest import ROOT

LLAMA = ROOT / "bench/workloads/llama3.1-8b"
MACHINE = ROOT / "tests/fixtures/machines/version-1.ini"


@pytest.fixture
def machine(tmp_path):
    (tmp_path / "cpu.ini").write_text(MACHINE.read_text().replace("= cuda", "= cpu"))
    return tmp_path / "cpu.ini"


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
@pytest.mark.parametrize("lora", [0, 4])
def test_predicted_memory_is_what_a_run_takes(weft, tiny, machine, recompute, lora):
    """`used_gib` counts the arena only as far as the real step reached."""
    job = ["--model", tiny("llama"), "--seq", 32, "--batch", 3, "--accum", 3, "--lora", lora]
    job += ["--recompute", recompute, "--precision", "fp32"]
    predicted = weft("simulate", "--machine", machine, *job)
    measured = weft("bench", "train", "--device", "cpu", "--steps", 1, "--warmup", 0, *job)
    assert predicted["peak_gib"] == measured["used_gib"] == measured["peak_gib"]
    assert sum(predicted["memory_gib"].values()) == pytest.approx(predicted["peak_gib"])


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_the_process_grows_as_the_plan_does(weft, tiny, machine, recompute):
    """By the kernel's count of resident pages, which leaves out what is never written. The growth
    from one row to many leaves out the program's own memory."""

    def planned_and_resident_mib(batch):
        job = ["--model", tiny("llama"), "--seq", 128, "--batch", batch, "--precision", "fp32"]
        job += ["--recompute", recompute]
        bench = ["bench", "train", "--device", "cpu", "--threads", 1, "--steps", 1, "--warmup", 0]
        timed = ["time", "-f", "%M", *weft.command(*bench, *job)]
        done = subprocess.run(timed, capture_output=True, text=True, check=True)
        planned = weft("simulate", "--machine", machine, *job)["peak_gib"]
        return np.array([planned * 2**10, int(done.stderr.split()[-1]) / 2**10])

    planned, resident = planned_and_resident_mib(256) - planned_and_resident_mib(1)
    print(f"{planned:.1f} MiB planned, and {resident:.1f} resident")
    assert planned > 100
    # Outside the plan are the tokens on the host, about 1 MiB, and oneDNN's buffers and code. Each
    # of a few mappings may also be rounded up to a huge page of 2 MiB.
    assert resident == pytest.approx(planned, abs=8)


def test_dpo_is_planned_with_both_sides_of_a_pair(weft, tiny, machine, tmp_path):
    pairs = tmp_path / "pairs.json"
    pairs.write_text(json.dumps([{"prompt": "q", "chosen": "a" * 40, "rejected": "b" * 40}] * 3))
    job = ["--model", tiny("llama"), "--seq", 32, "--precision", "fp32"]
    predicted = weft("simulate", "--machine", machine, *job, "--batch", 3, "--objective", "dpo")
    command = shlex.split(predicted["command"])[1:]
    done = weft.run(
        *command, "--device", "cpu", "--data", pairs, "--out", tmp_path / "out", "--json"
    )
    assert re.search(r"peak memory: (.*) predicted, \1 measured", done.stderr), done.stderr
    measured = json.loads(done.stdout)
    assert measured["tokens"] == 3 * 2 * 32
    assert predicted["peak_gib"] == measured["peak_gib"]
    assert json.loads((tmp_path / "out/run.json").read_text())["seq"] == 32

    def script(*data):
        train = ["train", *job, "--batch", 4096, "--out", "o", "--data", *data]
        text = weft.run("deploy", "slurm", "--gpus-per-node", 0, "--", *train).stdout
        return float(re.search(r"needs ([\d.]+) GiB", text)[1])

    assert script(pairs) == script("/absent", "--objective", "dpo") > 1.9 * script("/absent")


def test_a_simulation_adds_up(weft, tmp_path):
    job = ["--model", LLAMA, "--machine", "dgx-h100", "--devices", 16, "--seq", 2048]
    job += ["--layout", "tp=2,pp=2,zero=1", "--batch", 1, "--accum", 4]
    trace = tmp_path / "trace.json"
    result = weft("simulate", *job, "--tokens", 1e9, "--price", 2, "--timeline", trace)
    assert result["fits"]
    assert sum(result["time_s"].values()) == pytest.approx(result["step_s"])
    assert result["tokens_per_s"] == pytest.approx(4 * 4 * 2048 / result["step_s"])
    assert result["cost"] == pytest.approx(1e9 / result["tokens_per_s"] / 3600 * 16 * 2)
    spans = [e for e in json.loads(trace.read_text())["traceEvents"] if e["ph"] == "X"]
    assert max(e["ts"] + e["dur"] for e in spans) == pytest.approx(1e6 * result["step_s"], rel=1e-3)
    assert {"forward", "attention", "all_reduce", "all_gather", "send"} <= {
        e["name"] for e in spans
    }
    assert weft("simulate", *job, "--attention", "unfused")["step_s"] > result["step_s"]
    assert not weft("simulate", "--model", LLAMA, "--machine", "dgx-h100")["fits"]


def test_nvidias_layout_for_qwen3_30b_fits(weft):
    job = ["--model", ROOT / "bench/workloads/qwen3-30b-a3b", "--machine", "dgx-h100"]
    job += ["--devices", 16, "--layout", "pp=2,ep=8,zero=1", "--recompute", "none"]
    assert weft("simulate", *job, "--seq", 4096, "--batch", 2, "--accum", 32)["fits"]


def test_a_plan_is_what_its_own_command_simulates(weft, tmp_path):
    machine = ["--machine", "aws-p5", "--devices", 16]
    job = ["--model", LLAMA, "--seq", 1024, "--global-batch", 32]
    plans = weft("plan", *machine, *job, "--out", tmp_path)["plans"]
    assert [p["step_s"] for p in plans] == sorted(p["step_s"] for p in plans)
    assert json.loads((tmp_path / "plan.json").read_text())["plans"] == plans
    for plan in plans[::4]:
        again = weft("simulate", *machine, *shlex.split(plan["command"])[2:])
        assert (again["step_s"], again["peak_gib"]) == (plan["step_s"], plan["peak_gib"])
        assert again["fits"]


def test_bad_calls_are_refused(weft, tmp_path):
    job = ["--model", LLAMA, "--machine"]
    assert "dgx-h100" in weft.refusal("simulate", *job, "dgx-h1000")
    assert "only 8" in weft.refusal("simulate", *job, MACHINE, "--devices", 16)
    assert "--devices" in weft.refusal(
        "simulate", *job, MACHINE, "--devices", 3, "--layout", "tp=2"
    )
    assert "fewest" in weft.refusal("plan", *job, MACHINE, "--devices", 1, "--global-batch", 8)
    assert "--seq" in weft.refusal("plan", *job, MACHINE, "--seq", 2**22, "--global-batch", 8)
    bare = tmp_path / "bare.ini"
    bare.write_text("version = 1\n")
    assert "--machine-device" in weft.refusal("simulate", *job, bare)
    assert weft("simulate", *job, bare, "--machine-device", "a100")["step_s"] > 0


def test_a_transfer(weft):
    """A NIC of 400 Gbit/s is the narrowest link between two nodes' GPUs."""
    ends = ["--machine", "dgx-h100", "--from", "gpu:0", "--to", "gpu:8"]
    empty, full = (weft("simulate", "transfer", *ends, "--bytes", n) for n in (0, "1e9"))
    assert full["seconds"] - empty["seconds"] == pytest.approx(1e9 / 50e9)


def test_an_automatic_layout_trains_as_one_rank_does(weft, tiny, shard, tmp_path):
    job = ["train", "--model", tiny("llama"), "--data", shard, "--seq", 16, "--steps", 3]
    job += ["--device", "cpu", "--precision", "fp32"]
    alone = weft(*job, "--batch", 8, "--out", tmp_path / "one")
    auto = ["--layout", "auto", "--machine", MACHINE, "--ranks", 2, "--out", tmp_path / "two"]
    done = weft.run(*job, *auto, "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["loss"] == pytest.approx(alone["loss"], abs=1e-4)
    assert all("predicted" in line and "measured" in line for line in done.stderr.splitlines()[-2:])


def test_a_probe_writes_a_machine_that_plans(weft, tiny, tmp_path):
    machine = tmp_path / "here.ini"
    probe = ["probe", "--device", "cpu", "--ranks", 2, "--out", machine]
    assert weft(*probe, env={"WEFT_PROBE_MODELS": "1"})["devices_per_node"] == 2
    assert all(section in machine.read_text() for section in ("[peer]", "[measured]"))
    job = ["--model", tiny("llama"), "--seq", 16, "--global-batch", 4]
    best = weft("plan", "--machine", machine, *job)["plans"][0]
    default = weft("bench", "train", "--device", "cpu", *job[:4])["precision"]
    assert f"--precision {default}" in best["command"]


def test_a_prediction_has_a_range_that_is_wider_for_an_assumed_device(weft):
    def predict(device):
        model = ["--model", ROOT / "bench/workloads/qwen3-0.6b", "--layout", "dp=2"]
        plan = weft("simulate", *model, "--machine", "dgx-h100", "--machine-device", device)
        least, most = plan["range_s"]
        assert least < plan["step_s"] < most
        return most / least, plan["range_basis"]

    measured, basis = predict("h100")
    assert "assumed" not in basis
    for device in "rtx4090", "rtx5090", "l40s", "b200", "mi300x", "max1550", "gaudi3":
        width, basis = predict(device)
        assert width > measured and "assumed" in basis
