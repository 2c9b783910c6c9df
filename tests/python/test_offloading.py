"""Offloading, tiles and recomputation by layer, and how a job chooses among them."""

import functools
import json
import re

import families
import pytest
from conftest import ROOT
from families import GRADIENT_STEP
from runs import assert_same_run, running

EVERYTHING = ["--offload", "activations,optimizer,weights"]
LENGTHS = [(3, 20), (1, 1), (9, 30), (5, 12), (2, 33), (14, 7), (4, 4)]
H100 = ["simulate", "--machine", "dgx-h100"]
QLORA = ["--lora", 16, "--quantize", "nf4"]


def workload(name):
    return ["--model", ROOT / "bench/workloads" / name]


@pytest.fixture(scope="module")
def train(weft, tiny, tmp_path_factory):
    examples = families.write_examples(tmp_path_factory.mktemp("examples"), LENGTHS)

    @functools.cache
    def run(family, *options):
        out = tmp_path_factory.mktemp("run")
        job = ["--model", tiny(family), "--data", examples, "--seq", 48, "--batch", 2, "--accum", 2]
        job += ["--device", "cpu", "--precision", "fp32", "--threads", 1, "--epochs", 3]
        weft("train", *job, "--lr", 3e-3, "--eps", 1e-4, *options, "--out", out)
        return out

    return run


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", []),
        ("llama", ["--device", "reference", "--precision", "bf16"]),
        ("llama", ["--device", "reference", "--lora", 4, "--quantize", "nf4"]),
        ("qwen2", ["--precision", "fp8", "--optimizer", "adamw8"]),
        ("gpt2", ["--precision", "bf16", "--optimizer", "muon"]),
        ("gemma4", ["--lora", 4, "--dora", "--modules-to-save", "v_proj"]),
        ("qwen3-next", ["--precision", "bf16"]),
        ("llama", ["--lora", 4, "--ranks", 2, "--layout", "dp=2,zero=3"]),
        ("llama", ["--precision", "bf16", "--ranks", 2, "--layout", "dp=2,zero=1"]),
        ("gpt2", ["--precision", "bf16", "--ranks", 4, "--layout", "tp=2,sp=1,pp=2"]),
    ],
)
def test_offloading_gives_the_same_bytes(train, family, options):
    plain, offloaded = (
        train(family, *options, *more) for more in [["--recompute", "full"], EVERYTHING]
    )
    assert families.history(offloaded) == families.history(plain)
    families.assert_close(families.weights(offloaded), families.weights(plain), 0, 0)


@pytest.mark.parametrize(
    ("family", "job", "saving"),
    [
        ("gpt2", [], ["--mlp-tile", 7]),
        ("gemma2", [], ["--mlp-tile", 32, "--recompute", "full"]),
        ("llama", ["--lora", 4, "--lora-dropout", 0.3], ["--mlp-tile", 9, *EVERYTHING]),
        ("llama", ["--ranks", 2, "--layout", "tp=2,sp=1"], ["--mlp-tile", 9]),
        ("gemma4", [], ["--recompute-layers", 3, "--offload", "activations"]),
        ("qwen2-moe", [], ["--recompute", "selective", "--recompute-layers", 1, "--mlp-tile", 50]),
    ],
)
def test_tiles_and_recomputed_layers_change_only_rounding(train, family, job, saving):
    plain, saved = train(family, *job), train(family, *job, *saving)
    families.assert_same_history(families.history(saved), families.history(plain), family)
    families.assert_close(families.weights(saved), families.weights(plain), tolerance=0, floor=1e-4)


def test_gradients_on_each_device(train, tiny, device):
    def gradients(*options):
        return families.gradients_from(tiny("llama"), train("llama", *GRADIENT_STEP, *options))

    families.assert_close(gradients("--device", device, "--mlp-tile", 40, *EVERYTHING), gradients())


def test_a_killed_run_resumes_with_its_tiles(weft, job, tmp_path):
    options = ["--precision", "bf16", "--steps", 30, "--save-every", 2, "--resume", *EVERYTHING]
    weft(*job(tmp_path / "whole", *options, "--mlp-tile", 50))
    out = tmp_path / "out"
    with running(weft, job(out, *options, "--mlp-tile", 50), out, 5):
        pass
    assert "resuming after" in weft.run(*job(out, *options)).stderr
    assert_same_run(out, tmp_path / "whole")


def test_each_saving_is_planned_to_the_byte(weft, tiny):
    job = ["--model", tiny("gemma4"), "--precision", "bf16", "--batch", 2, "--seq", 200]
    sizes = []
    for options in [
        [],
        ["--recompute-layers", 2],
        ["--recompute", "full"],
        ["--offload", "activations"],
        ["--offload", "activations,optimizer"],
        EVERYTHING,
    ]:
        run = weft("bench", "train", *job, *options, "--device", "cpu", "--steps", 1)
        assert run["used_gib"] == run["peak_gib"] == run["planned_gib"]
        assert run["host_gib"] == weft(*H100, *job, *options)["host_gib"]
        sizes.append(run["used_gib"])
    assert sizes == sorted(set(sizes), reverse=True)


def test_a_limit_gets_the_fewest_layers_that_fit(weft, job, tiny, tmp_path):
    model = ["--model", tiny("gemma4"), "--batch", 2, "--seq", 200, "--device", "cpu"]
    model += ["--precision", "fp32"]

    def needs(*options):
        return weft("bench", "train", *model, *options, "--steps", 1)["planned_gib"]

    limit = (needs("--recompute", "selective") + needs("--recompute", "full")) / 2
    done = weft.run(*job(tmp_path, *model, "--steps", 1, "--memory-limit", limit, "--json"))
    assert json.loads(done.stdout)["peak_gib"] <= limit
    layers = int(re.search(r"--recompute full, --recompute-layers (\d+)", done.stderr)[1])
    assert needs("--recompute-layers", layers - 1) > 0.97 * limit
    assert "--offload" not in done.stderr  # On a CPU it would save nothing.


@pytest.mark.parametrize(
    ("job", "limit", "chosen", "host"),
    [
        ([*workload("llama3.1-8b"), *QLORA, "--batch", 2, "--seq", 2048], 7, "full", 2),
        ([*workload("llama3.1-8b"), *QLORA, "--batch", 1, "--seq", 131072], 24, "activations", 40),
        ([*workload("llama3.1-8b"), *QLORA, "--batch", 1, "--seq", 400000], 78, "--mlp-tile", 120),
        ([*workload("llama3.1-8b"), "--seq", 4096, "--accum", 16], 78, "--offload optimizer", 90),
        ([*workload("llama3.1-8b"), "--lora", 16], 8, "weights", 17),
    ],
)
def test_large_jobs_are_planned_within_a_limit(weft, job, limit, chosen, host):
    plan = weft(*H100, *job, "--memory-limit", limit)
    assert plan["fits"]
    assert plan["peak_gib"] <= limit
    assert plan["host_gib"] <= host
    assert chosen in plan["command"]


def test_the_bus_is_priced(weft):
    def seconds(*options):
        return weft(*H100, *workload("llama3.1-8b"), "--recompute", "full", *options)["step_s"]

    parameters, bus = 8.03e9, 0.8 * 63e9
    assert seconds("--offload", "optimizer") - seconds() == pytest.approx(
        12 * parameters / bus, rel=0.01
    )
    # Inputs hide behind the blocks, and so do weights if there are enough tokens.
    assert seconds("--offload", "activations") == pytest.approx(seconds(), rel=0.01)
    lora = ["--lora", 16, "--offload", "weights"]
    assert seconds(*lora, "--batch", 1) > 2 * 2 * 0.9 * parameters / bus
    assert seconds(*lora, "--batch", 32) < 1.05 * seconds("--lora", 16, "--batch", 32)


def test_quantizing_is_named_and_never_chosen(weft):
    model = [*workload("llama3.1-8b"), "--lora", 16, "--device", "cpu", "--precision", "bf16"]
    message = weft.refusal("bench", "train", *model, "--memory-limit", 8)
    assert float(re.search(r"--quantize nf4 \(([\d.]+)\)", message)[1]) <= 8


def test_what_cant_be_is_refused(weft, job, save, tiny, tmp_path):
    out = tmp_path / "out"
    assert "activations, optimizer and weights" in weft.refusal(*job(out, "--offload", "cpu"))
    assert "--recompute full" in weft.refusal(*job(out, *EVERYTHING, "--recompute", "none"))
    assert "Leave one" in weft.refusal(*job(out, "--recompute-layers", 1, "--recompute", "none"))
    rl = ["train", "--model", tiny("llama"), "--data", save([{"prompt": "p"}]), "--out", out]
    assert "`weights`" in weft.refusal(*rl, "--reward", "length", "--offload", "weights")
    rows = ["--batch", 64, "--seq", 131072, "--offload", "activations", "--device", "cpu"]
    assert "host's memory" in weft.refusal("bench", "train", *workload("llama3.1-8b"), *rows)
