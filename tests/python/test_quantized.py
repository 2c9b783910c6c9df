"""--quantize, and checkpoints of bitsandbytes, against that library and PEFT."""

import functools
import json
import shutil

import bitsandbytes
import families
import numpy as np
import peft
import pytest
import torch
import transformers
from conftest import ROOT
from families import GRADIENT_STEP
from safetensors.torch import load_file, save_file

BATCH, SEQ = 2, 24
ROWS = families.rows_of(families.random_tokens(2001), SEQ)
ON_CPU = ["--device", "cpu", "--precision", "fp32", "--threads", 1]
# Rows are whole blocks of 64, also in halves. The MLP's matrices have several groups of scales.
WIDE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
WIDER = {
    "llama": {**WIDE, "head_dim": 32, "tie_word_embeddings": False},
    "qwen2": {**WIDE, "intermediate_size": 96},  # But for these, in which blocks cross rows.
    "qwen2-moe": {**WIDE, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128},
}
EXPERTS = ["--lora-targets", "all,experts"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    def make(family):
        return families.make_model(tmp_path_factory.mktemp(family), family, **WIDER[family])

    return functools.cache(make)


@pytest.fixture
def train(weft, shard, tmp_path):
    def run(model, *options, out="out", on=ON_CPU):
        job = ["--model", model, "--data", shard, "--out", tmp_path / out, "--no-shuffle"]
        weft("train", *job, "--batch", BATCH, "--seq", SEQ, *on, *options)
        return tmp_path / out

    return run


def in_four_bits(folder, kind="nf4", nested=True, skip=None):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=nested,
        llm_int8_skip_modules=skip,
    )
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )


def test_the_codes_are_those_of_bitsandbytes(weft, tiny, wide, tmp_path):
    """Equal values have equal codes. The tiny model's blocks cross from row to row."""
    for model in (tiny("llama"), wide("llama")):
        weft("export", "--model", model, "--quantize", "nf4", "--out", tmp_path, "--overwrite")
        actual = families.weights(tmp_path)
        for name, weight in families.weights(model).items():
            if not name.endswith("_proj.weight"):
                assert torch.equal(actual[name], weight)
                continue
            codes, state = bitsandbytes.functional.quantize_4bit(weight, quant_type="nf4")
            # Its CPU kernel rounds the scales through a coarse table. This is its rule on a GPU.
            levels = bitsandbytes.functional.create_dynamic_map()
            offset = state.absmax.double().mean().float()
            groups = (state.absmax - offset).split(256)
            nearest = [(g[:, None] / g.abs().max() - levels).abs().argmin(1) for g in groups]
            scales = [levels[i] * g.abs().max() for i, g in zip(nearest, groups, strict=True)]
            state.absmax = torch.cat(scales) + offset
            expected = bitsandbytes.functional.dequantize_4bit(codes, state)
            torch.testing.assert_close(actual[name], expected, rtol=1e-6, atol=0)


def test_fp8_has_a_scale_for_each_row(weft, tiny, tmp_path):
    weft("export", "--model", tiny("llama"), "--quantize", "fp8", "--out", tmp_path / "out")
    expected = families.weights(tiny("llama"))
    for name, weight in expected.items():
        if name.endswith("_proj.weight"):
            scales = weight.abs().amax(1, keepdim=True) / 448
            expected[name] = (weight / scales).to(torch.float8_e4m3fn).float() * scales
    torch.testing.assert_close(families.weights(tmp_path / "out"), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "nested", "skip"),
    [("nf4", True, None), ("fp4", False, ["lm_head", "model.layers.1.self_attn.k_proj"])],
)
def test_qlora_on_a_checkpoint_of_bitsandbytes(train, wide, tmp_path, device, kind, nested, skip):
    in_four_bits(wide("llama"), kind, nested, skip).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "base", dtype=torch.float32, device_map="cpu"
    )
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(base, config).train()
    model.save_pretrained(tmp_path / "start")

    on = ["--device", device, "--precision", "fp32"]
    out = train(tmp_path / "start", *GRADIENT_STEP, on=on)
    loss = families.token_loss(model, ROWS[:BATCH])[1]
    loss.backward()
    assert families.history(out)[0][0] == pytest.approx(loss.item(), abs=1e-4)
    expected = families.stored_gradients(model, tmp_path / "torch")
    families.assert_close(families.gradients_from(tmp_path / "start", out), expected)


@pytest.mark.parametrize(
    ("how", "family", "options"),
    [
        ("nf4", "llama", ["--dora", "--modules-to-save", "v_proj", "--recompute", "full"]),
        ("nf4", "llama", ["--ranks", 4, "--layout", "dp=2,tp=2,zero=3"]),
        ("nf4", "qwen2-moe", [*EXPERTS, "--ranks", 2, "--layout", "dp=2,ep=2"]),
        ("nf4", "qwen2", ["--ranks", 2, "--layout", "tp=2"]),
        ("fp8", "qwen2-moe", [*EXPERTS, "--ranks", 2, "--layout", "tp=2"]),
    ],
)
def test_packed_weights_train_as_their_values_do(weft, train, wide, tmp_path, how, family, options):
    steps = ["--lora", 4, "--steps", 3, "--lr", 1e-2, *options]
    packed = train(wide(family), "--quantize", how, *steps, out="packed")
    rounded = tmp_path / "rounded"
    weft("export", "--model", wide(family), "--quantize", how, "--out", rounded)
    if "v_proj" in options:  # What is trained isn't rounded.
        saved = {k: v for k, v in families.weights(wide(family)).items() if "v_proj" in k}
        save_file(families.weights(rounded) | saved, rounded / "model.safetensors")
    plain = train(rounded, *steps, out="plain")
    np.testing.assert_allclose(families.history(packed), families.history(plain), atol=1e-5)


@pytest.mark.parametrize("how", ["nf4", "fp8"])
def test_an_adapter_remembers_how_its_base_was_held(weft, train, wide, shard, tmp_path, how):
    out = train(wide("llama"), "--quantize", how, "--lora", 4, "--steps", 3, "--lr", 1e-2)
    weft("export", "--model", out, "--out", tmp_path / "merged")

    def loss(model, *options):
        data = ["--data", shard, "--seq", SEQ]
        return weft("eval", "--model", model, *data, *ON_CPU, *options)["loss"]

    assert loss(out) == loss(out, "--quantize", how) != loss(out, "--quantize", "none")
    assert loss(out) == loss(max((out / "checkpoints").iterdir()))
    assert loss(tmp_path / "merged") == pytest.approx(loss(out), abs=1e-5)
    serve = ["serve", "--port", 0, "--model", wide("llama"), "--adapter", f"q={out}"]
    assert f"--quantize {how}" in weft.refusal(*serve, timeout=60)
    prompt = ["--prompt", "A loom", "--max-tokens", 12, *ON_CPU]
    merged = weft("generate", "--model", tmp_path / "merged", *prompt)
    assert weft("generate", "--model", out, *prompt) == merged


def test_a_resume_gives_the_same_bytes_and_needs_the_same_rounding(weft, train, wide, shard):
    steps = ["--lora", 4, "--schedule", "constant", "--warmup", 0, "--steps"]
    whole = train(wide("llama"), "--quantize", "nf4", *steps, 4, out="whole")
    out = train(wide("llama"), "--quantize", "nf4", *steps, 2)
    job = ["--model", wide("llama"), "--data", shard, "--out", out, "--no-shuffle", "--resume"]
    call = ["train", *job, "--batch", BATCH, "--seq", SEQ, *ON_CPU, *steps, 4]
    assert "can't be resumed" in weft.refusal(*call)
    weft(*call, "--quantize", "nf4")
    file = "adapter_model.safetensors"
    assert (out / file).read_bytes() == (whole / file).read_bytes()


@pytest.mark.parametrize(("how", "bits"), [("nf4", 4.127), ("fp8", 8.01)])
def test_the_plan_counts_the_bits(weft, how, bits):
    model = ["--model", ROOT / "bench/workloads/llama3.1-8b", "--lora", 16, "--recompute", "full"]
    job = ["simulate", *model, "--machine", "dgx-h100", "--devices", 1, "--batch", 1]
    plain, packed = (weft(*job, "--quantize", each)["peak_gib"] for each in ("none", how))
    matrices, largest = 6.979e9 / 2**30, 2 * 28672 * 4096 / 2**30
    assert packed == pytest.approx(plain - matrices * (16 - bits) / 8, abs=1.5 * largest)


def test_what_cannot_be_held_in_four_bits_is_refused(weft, wide, shard, tmp_path):
    job = ["train", "--data", shard, "--out", tmp_path / "out", "--device", "cpu", "--model"]
    assert "Add --lora" in weft.refusal(*job, wide("llama"), "--quantize", "nf4")

    in_four_bits(wide("llama")).save_pretrained(whole := tmp_path / "whole")
    tensors = load_file(whole / "model.safetensors")
    name = "model.layers.1.mlp.up_proj.weight.nested_absmax"
    for broken in ({name: tensors[name][:1]}, {name: tensors[name].int()}):
        folder = shutil.copytree(whole, tmp_path / "broken", dirs_exist_ok=True)
        save_file(tensors | broken, folder / "model.safetensors")
        assert name in weft.refusal(*job, folder, "--lora", 4)
    config = json.loads((whole / "config.json").read_text())
    config["quantization_config"] |= {"load_in_4bit": False, "load_in_8bit": True}
    (whole / "config.json").write_text(json.dumps(config))
    assert "eight bits" in weft.refusal(*job, whole, "--lora", 4)
