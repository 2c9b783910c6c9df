"""What train and export write keeps the update, knows its base, and arrives whole."""

import json
import resource
import shutil
import signal
import subprocess
import time

import families
import gguf
import peft
import pytest
import torch
from runs import contents
from safetensors.torch import load_file, save_file

CPU = ["--device", "cpu", "--threads", 1]
NAME = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """In bf16, as models on the hub are."""
    folder = families.make_model(tmp_path_factory.mktemp("bf16"), "llama", intermediate_size=512)
    families.load(folder).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture
def train(weft, shard, tmp_path):
    def run(model, *options, out="out"):
        job = ["--data", shard, "--seq", 16, "--steps", 2, "--schedule", "constant", *CPU]
        weft("train", "--model", model, *job, "--out", tmp_path / out, *options)
        return tmp_path / out

    return run


def share_kept(rounded, exact, base):
    """The rounded update's projection on the exact one, and that figure's standard deviation.
    Stochastic rounding adds to each value a variance of at most the gap times its update."""
    update = (exact - base).double()
    gap = base.double().abs() * 2**-7
    deviation = (update**2 * gap * update.abs()).sum().sqrt() / (update**2).sum()
    return ((rounded - base) * update).sum() / (update**2).sum(), deviation


def read_export(path):
    if path.is_dir():
        return families.weights(path)[NAME].float()
    (found,) = (t for t in gguf.GGUFReader(path).tensors if t.name == "blk.1.ffn_up.weight")
    return torch.tensor(gguf.quants.dequantize(found.data, found.tensor_type))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("target", ["merged", "model.gguf"])
@pytest.mark.parametrize("lora", [0, 4])
def test_a_small_update_survives_16_bits(weft, train, published, tmp_path, lora, target, precision):
    tuned = train(published, "--precision", "fp32", "--lora", lora, "--lr", 3e-6)
    weft("export", "--model", tuned, "--out", tmp_path / "exact")
    weft("export", "--model", tuned, "--precision", precision, "--out", tmp_path / target)
    base, exact = read_export(published), read_export(tmp_path / "exact")
    nearest = exact.to(torch.bfloat16 if precision == "bf16" else torch.float16).float()
    share, deviation = share_kept(read_export(tmp_path / target), exact, base)
    assert abs(share - 1) < 4 * deviation < 1 - share_kept(nearest, exact, base)[0]


def test_a_short_bf16_run_writes_its_update(train, published):
    out = train(published, "--precision", "bf16", "--lr", 3e-6)
    exact = families.master_weights(out, {k: w.float() for k, w in families.weights(out).items()})
    share, deviation = share_kept(read_export(out), exact[NAME], read_export(published))
    assert abs(share - 1) < 4 * deviation < 0.5


def test_an_fp32_fine_tune_keeps_its_update_when_loaded_in_bf16(
    weft, train, published, shard, tmp_path
):
    tuned = train(published, "--precision", "fp32", "--lr", 3e-6)
    weft("export", "--model", tuned, "--precision", "bf16", "--out", tmp_path / "narrow")
    evaluate = ["eval", "--data", shard, "--precision", "bf16", *CPU, "--model"]
    assert weft(*evaluate, tuned) == weft(*evaluate, tmp_path / "narrow")


def test_weights_that_were_never_in_16_bits_round_to_nearest(weft, tiny, tmp_path):
    weft("export", "--model", tiny("llama"), "--precision", "bf16", "--out", tmp_path)
    expected = {name: w.bfloat16() for name, w in families.weights(tiny("llama")).items()}
    families.assert_close(families.weights(tmp_path), expected, 0, 0)


@pytest.mark.parametrize("change", ["one weight", "a setting"])
def test_an_adapter_refuses_a_base_that_has_changed(weft, train, tiny, shard, tmp_path, change):
    base = shutil.copytree(tiny("llama"), tmp_path / "base")
    adapter = train(base, "--lora", 2, "--lr", 0.01)
    evaluate = ["eval", "--model", adapter, "--data", shard, *CPU]
    before = weft(*evaluate)
    if change == "one weight":
        weights = {name: w.clone() for name, w in families.weights(base).items()}
        weights[NAME][3, 5] += 1
        save_file(weights, base / "model.safetensors")
    else:
        config = json.loads((base / "config.json").read_text())
        (base / "config.json").write_text(json.dumps({**config, "rms_norm_eps": 0.1}))
    for call in [evaluate, ["export", "--model", adapter, "--out", tmp_path / "merged"]]:
        assert "Give the right one as --base" in weft.refusal(*call)
    assert not (tmp_path / "merged").exists()
    assert weft(*evaluate, "--base", tiny("llama")) == before
    assert "warning" in weft.run(*evaluate, "--base", base).stderr
    shutil.rmtree(base)
    assert "--base" in weft.refusal(*evaluate)
    weft("export", "--model", adapter, "--base", tiny("llama"), "--out", tmp_path / "merged")


def test_a_model_beside_an_adapter_is_its_base(weft, tiny, shard, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(families.load(tiny("llama")), config)
    model.save_pretrained(tmp_path / "alone")
    model.peft_config["default"].base_model_name_or_path = str(tiny("qwen2"))
    model.save_pretrained(shutil.copytree(tiny("llama"), tmp_path / "both"))
    evaluate = ["eval", "--data", shard, *CPU, "--model"]
    assert weft(*evaluate, tmp_path / "both") == weft(*evaluate, tmp_path / "alone")


@pytest.mark.parametrize("lora", [0, 4])
def test_any_checkpoint_is_a_model(weft, train, tiny, tmp_path, lora):
    options = ["--precision", "fp32", "--lora", lora, "--lr", 0.01, "--save-every", 1]
    one = train(tiny("llama"), *options, "--steps", 1, out="one")
    two = train(tiny("llama"), *options, out="two")
    moved = shutil.move(two / "checkpoints/step-00000001", tmp_path / "moved")
    for name, model in [("expected", one), ("actual", moved)]:
        weft("export", "--model", model, "--out", tmp_path / name)
    expected, actual = (
        {path.name: data for path, data in contents(tmp_path / name).items()}
        for name in ["expected", "actual"]
    )
    del expected["README.md"]  # The card is the finished run's.
    assert actual == expected


def limit_files_to(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("target", ["merged", "model.gguf"])
def test_a_failed_export_leaves_the_earlier_one(weft, tiny, tmp_path, target):
    call = ["export", "--out", tmp_path / target, "--overwrite", "--model"]
    weft(*call, tiny("llama"))
    before = contents(tmp_path)
    weft.refusal(*call, tiny("qwen2"), status=1, preexec_fn=limit_files_to(10**5))
    assert contents(tmp_path) == before


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Large enough that an export can be caught while it writes."""
    folder = tmp_path_factory.mktemp("large")
    return families.make_model(folder, "llama", hidden_size=512, intermediate_size=2048)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_export_leaves_a_whole_model(weft, tiny, large, tmp_path, number):
    call = ["export", "--out", tmp_path, "--overwrite", "--precision", "bf16", "--model"]
    weft(*call, tiny("llama"))
    before = contents(tmp_path)
    with subprocess.Popen(weft.command(*call, large), stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(tmp_path.rglob("*safetensors*.partial")):
            time.sleep(0.001)
        process.send_signal(number)
    if process.returncode != 0:
        assert before.items() <= contents(tmp_path).items()
        assert number == signal.SIGKILL or contents(tmp_path) == before
    weft(*call, tiny("llama"))
    assert contents(tmp_path) == before


def test_a_publication_that_was_killed_among_its_renames_is_completed(weft, tiny, shard, tmp_path):
    out = shutil.copytree(tiny("llama"), tmp_path / "out")
    draft = shutil.copytree(tiny("qwen2"), out / ".publishing")
    (draft / ".plan").write_text("config.json\nstale.json\n")
    (out / "stale.json").write_text("{}")
    (out / "config.json").unlink()
    (draft / "model.safetensors").rename(out / "model.safetensors")
    evaluate = ["eval", "--data", shard, *CPU, "--model"]
    assert weft(*evaluate, out) == weft(*evaluate, tiny("qwen2"))
    assert {p.name for p in out.iterdir()} == {p.name for p in tiny("qwen2").iterdir()}


@pytest.mark.parametrize("name", ["../mine.txt", "link/mine.txt"])
def test_a_strangers_publication_removes_nothing_elsewhere(weft, tiny, shard, tmp_path, name):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    shutil.copytree(tiny("llama"), model / ".publishing")
    (model / ".publishing/.plan").write_text(f"config.json\n{name}\n")
    (model / "link").symlink_to(tmp_path)
    (tmp_path / "mine.txt").write_text("mine")
    assert "outside its folder" in weft.refusal("eval", "--data", shard, "--model", model)
    assert (tmp_path / "mine.txt").exists()


def test_all_shards_of_an_earlier_model_are_replaced(weft, tiny, tmp_path):
    families.load(tiny("qwen2")).save_pretrained(tmp_path, max_shard_size="200KB")
    (tmp_path / "notes.txt").write_text("mine")
    weft("export", "--model", tiny("llama"), "--out", tmp_path, "--overwrite")
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"notes.txt", *(path.name for path in tiny("llama").iterdir())}
    assert (
        load_file(tmp_path / "model.safetensors").keys() == families.weights(tiny("llama")).keys()
    )


def test_two_exports_to_one_file_leave_one_of_them(weft, large, tmp_path):
    def call(precision, name):
        out = ["--out", tmp_path / name / "m.gguf", "--overwrite"]
        (tmp_path / name).mkdir(exist_ok=True)
        return weft.command("export", "--model", large, "--precision", precision, *out)

    kinds = ["bf16", "q8_0"]
    for process in [subprocess.Popen(call(kind, "both")) for kind in kinds]:
        assert process.wait() == 0
    for kind in kinds:
        subprocess.run(call(kind, kind), check=True)
    (result,) = contents(tmp_path / "both").values()
    assert result in [(tmp_path / kind / "m.gguf").read_bytes() for kind in kinds]


def test_a_report_replaces_only_a_report(weft, train, tiny, tmp_path):
    call = ["report", train(tiny("llama")), "--out", tmp_path / "index.html"]
    assert weft(*call) == weft(*call)
    (tmp_path / "index.html").write_text("<!doctype html>\n<title>Mine</title>")
    assert "is not a report" in weft.refusal(*call)
    assert (tmp_path / "index.html").read_text().endswith("Mine</title>")
