"""Published formats of quantization, against their definitions written out in PyTorch."""

import functools
import json
import re
import shutil

import families
import numpy as np
import peft
import pytest
import torch
from conftest import ROOT
from families import GRADIENT_STEP
from safetensors.torch import save_file
from test_quantized import BATCH, ON_CPU, ROWS, SEQ, train  # noqa: F401 (the last is a fixture)
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

# Half of an MLP's columns ends inside a group of 64.
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
MORE = {"qwen3-moe": {"moe_intermediate_size": 192}, "llama": {"tie_word_embeddings": False}}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(integers, bits, order=None):
    """Packs the last dimension into int32, lowest bits first."""
    fields = integers.unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def spread(scales, tile, shape):
    tiled = scales.float().repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)
    return tiled[: shape[0], : shape[1]]


def integers(shape, bits, group, reordered, dtype):
    """Random codes, zero points, scales and groups of columns, and the values that they make."""
    rows, cols = shape
    groups = torch.arange(cols) // (group if group > 0 else cols)
    groups = groups[torch.randperm(cols)] if reordered else groups
    codes = torch.randint(2**bits, shape)
    zeros = torch.randint(2**bits, (rows, int(groups.max()) + 1))
    scales = ((torch.rand(zeros.shape) + 1) / 2 ** (bits + 3)).to(dtype)
    return codes, zeros, scales, groups, (codes - zeros[:, groups]) * scales.float()[:, groups]


def awq():
    def pack(shape):
        codes, zeros, scales, _, values = integers(shape, 4, 64, False, torch.half)
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        parts = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order)}
        return parts | {"scales": scales.T}, values

    return {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}, pack


def gptq(bits, group, layout, desc_act=False):
    def pack(shape):
        codes, zeros, scales, groups, values = integers(shape, bits, group, desc_act, torch.half)
        less = words(torch.ones_like(zeros.T), bits) if layout == "gptq" else 0
        parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits) - less}
        parts["bias"] = torch.zeros(shape[0]).half()
        return parts | {"scales": scales.T, "g_idx": groups.int()}, values

    settings = {"bits": bits, "group_size": group, "desc_act": desc_act}
    return {"quant_method": "gptq", "checkpoint_format": layout, **settings}, pack


def compressed(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    settings = {"format": layout, "config_groups": groups, "ignore": ["lm_head", "re:.*mlp.gate$"]}
    return {"quant_method": "compressed-tensors", **settings}


def compressed_integers(bits, group, symmetric, reordered=False, is_packed=True):
    def pack(shape):
        codes, zeros, scales, groups, values = integers(
            shape, bits, group, reordered, torch.bfloat16
        )
        middle, parts = 2 ** (bits - 1), {"weight_scale": scales}
        if symmetric:
            values = (codes - middle) * scales.float()[:, groups]
        else:
            packed = words(zeros.T, bits).T
            parts["weight_zero_point"] = packed if is_packed else (zeros - middle).to(torch.int8)
        if reordered:
            parts["weight_g_idx"] = groups.int()
        if not is_packed:
            return parts | {"weight": (codes - middle).to(torch.int8)}, values
        parts |= {"weight_packed": words(codes, bits), "weight_shape": torch.tensor(shape)}
        return parts, values

    strategy = {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    layout = "pack-quantized" if is_packed else "int-quantized"
    return compressed(layout, num_bits=bits, type="int", symmetric=symmetric, **strategy), pack


def e4m3(shape, tile):
    codes = (torch.randn(shape) * 2 ** (14 * torch.rand(shape) - 8)).to(torch.float8_e4m3fn)
    scales = (torch.rand(-(shape[0] // -tile[0]), -(shape[1] // -tile[1])) + 1) / 300
    return codes, scales, codes.float() * spread(scales, tile, shape)


def compressed_fp8(strategy):
    def pack(shape):
        tile = {"tensor": shape, "channel": (1, shape[1]), "block": (48, 128)}[strategy]
        codes, scales, values = e4m3(shape, tile)
        scales = scales[0] if strategy == "tensor" else scales
        return {"weight": codes, "weight_scale": scales, "input_scale": torch.ones(1)}, values

    weights = {"strategy": strategy, "block_structure": [48, 128] if strategy == "block" else None}
    return compressed("float-quantized", num_bits=8, type="float", **weights), pack


def block_fp8():
    def pack(shape):
        codes, scales, values = e4m3(shape, (128, 128))
        return {"weight": codes, "weight_scale_inv": scales}, values

    return {"quant_method": "fp8", "weight_block_size": [128, 128]}, pack


def compressed_fp4(kind, group):
    def pack(shape):
        codes, grid = torch.randint(16, shape), (shape[0], shape[1] // group)
        parts = {"weight_packed": (codes[:, ::2] | codes[:, 1::2] << 4).byte()}
        if kind == "nvfp4":
            scales = (torch.rand(grid) * 400).to(torch.float8_e4m3fn)
            parts["weight_global_scale"] = 10000 * (torch.rand(1) + 1)
            factors = scales.float() / parts["weight_global_scale"]
        else:
            scales = torch.randint(120, 123, grid).byte()
            factors = 2 ** (scales - 127.0)
        return parts | {"weight_scale": scales}, E2M1[codes] * spread(factors, (1, group), shape)

    weights = {"strategy": "tensor_group" if kind == "nvfp4" else "group", "group_size": group}
    return compressed(f"{kind}-pack-quantized", num_bits=4, type="float", **weights), pack


FORMATS = {
    "awq": awq(),
    "gptq": gptq(4, 64, "gptq"),
    "gptq act-order": gptq(4, 64, "gptq", desc_act=True),
    "gptq_v2": gptq(4, -1, "gptq_v2"),
    "gptq int8": gptq(8, 32, "gptq"),
    "int4": compressed_integers(4, 32, symmetric=True),
    "int4 act-order": compressed_integers(4, 64, symmetric=False, reordered=True),
    "int8": compressed_integers(8, 64, symmetric=False),
    "plain int8": compressed_integers(8, -1, symmetric=False, is_packed=False),
    "fp8 tensor": compressed_fp8("tensor"),
    "fp8 channel": compressed_fp8("channel"),
    "fp8 block": compressed_fp8("block"),
    "block fp8": block_fp8(),
    "nvfp4": compressed_fp4("nvfp4", 16),
    "compressed mxfp4": compressed_fp4("mxfp4", 32),
}


def write(folder, tensors, quantization=None):
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    if quantization:
        config["quantization_config"] = quantization
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """`twins(format, family)` is a quantized model, and a plain one with the same values."""

    @functools.cache
    def base(family):
        folder = tmp_path_factory.mktemp(family)
        return families.make_model(folder, family, **SIZES, **MORE.get(family, {}))

    @functools.cache
    def make(kind, family="llama"):
        quantization, pack = FORMATS.get(kind, ({"quant_method": "mxfp4"}, None))
        plain, stored = families.weights(base(family)), {}
        torch.manual_seed(2)
        for name, tensor in plain.items():
            if pack and name.endswith("_proj.weight"):
                parts, plain[name] = pack(tensor.shape)
                stored |= {name.removesuffix("weight") + k: v for k, v in parts.items()}
            elif re.fullmatch(r".*experts\.\w+_proj", name):
                experts, inputs, outputs = tensor.shape
                blocks = torch.randint(256, (experts, outputs, inputs // 32, 16)).byte()
                scales = torch.randint(120, 123, blocks.shape[:-1]).byte()
                stored |= {name + "_blocks": blocks, name + "_scales": scales}
                plain[name] = convert_moe_packed_tensors(blocks, scales).float()
            else:
                stored[name] = tensor
        folder = tmp_path_factory.mktemp("twins")
        return (
            write(shutil.copytree(base(family), folder / "quantized"), stored, quantization),
            write(shutil.copytree(base(family), folder / "plain"), plain),
        )

    return make


@pytest.mark.parametrize("kind", FORMATS)
def test_an_export_and_the_packed_weights_have_the_defined_values(weft, twins, tmp_path, kind):
    quantized, plain = twins(kind)
    done = weft.run("export", "--model", quantized, "--out", tmp_path / "out")
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    expected = families.weights(plain)
    torch.testing.assert_close(families.weights(tmp_path / "out"), expected, rtol=0, atol=0)

    row = families.write_shard(tmp_path / "row.bin", families.random_tokens(41))
    dump = ["--dump", tmp_path / "dump", "--dump-names", "unpack"]
    weft("eval", "--model", quantized, "--data", row, "--seq", 40, *ON_CPU, *dump)
    unpacked = [np.load(file) for file in (tmp_path / "dump").rglob("*.npy")]
    assert len(unpacked) == 8
    for stack in ["q k v", "o", "gate up", "down"]:
        names = [n for m in stack.split() for n in expected if re.search(rf"1\..*\.{m}_proj\.w", n)]
        values = torch.cat([expected[name] for name in names])
        assert any(np.array_equal(values, matrix) for matrix in unpacked), stack


@pytest.mark.parametrize(
    ("kind", "family"),
    [("awq", "llama"), ("gptq act-order", "llama"), ("block fp8", "llama"), ("mxfp4", "gpt-oss")],
)
def test_lora_matches_peft_on_the_dequantized_model(train, twins, tmp_path, device, kind, family):  # noqa: F811
    quantized, plain = twins(kind, family)
    torch.manual_seed(1)
    targets = "all-linear" if family == "llama" else ["q_proj", "o_proj"]
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(families.load(plain), config)
    model.save_pretrained(tmp_path / "start")

    on = ["--device", device, "--precision", "fp32"]
    out = train(tmp_path / "start", "--base", quantized, *GRADIENT_STEP, on=on)
    loss, objective = families.token_loss(model, ROWS[:BATCH])
    objective.backward()
    assert families.history(out)[0][0] == pytest.approx(loss.item(), abs=1e-4)
    expected = families.stored_gradients(model, tmp_path / "torch")
    families.assert_close(families.gradients_from(tmp_path / "start", out), expected)


@pytest.mark.parametrize(
    ("kind", "family", "layout"),
    [
        ("awq", "llama", "tp=2"),
        ("gptq act-order", "llama", "tp=2"),
        ("fp8 block", "llama", "tp=2"),
        ("int8", "llama", "pp=2"),
        ("nvfp4", "qwen3-moe", "dp=2,zero=3"),
        ("mxfp4", "gpt-oss", "dp=2,ep=2"),
    ],
)
def test_ranks_hold_their_parts(train, twins, kind, family, layout):  # noqa: F811
    steps = ["--lora", 4, "--steps", 3, "--lr", 1e-2, "--ranks", 2, "--layout", layout]
    packed, plain = (train(model, *steps, out=model.name) for model in twins(kind, family))
    np.testing.assert_allclose(families.history(packed), families.history(plain), atol=1e-5)


@pytest.mark.parametrize(("kind", "family"), [("awq", "llama"), ("mxfp4", "gpt-oss")])
def test_generation_multiplies_by_the_packed_weights(weft, train, twins, tmp_path, kind, family):  # noqa: F811
    quantized, plain = twins(kind, family)
    targets = ["--lora-targets", "all,experts"] if family == "gpt-oss" else []
    adapter = train(quantized, "--lora", 4, *targets, "--steps", 2, "--lr", 1e-2)
    call = ["generate", "--model", adapter, "--prompt", "A loom", "--max-tokens", 12, *ON_CPU]
    results = {}
    for how in ("auto", "none"):
        dump = ["--dump", tmp_path / how, "--dump-names", "packed_matmul"]
        results[how] = weft(*call, "--quantize", how, *dump)
        assert any((tmp_path / how).rglob("*.npy")) == (how == "auto")
    assert results["auto"] == results["none"] == weft(*call, "--base", plain)


def test_full_fine_tuning_dequantizes(train, twins):  # noqa: F811
    steps = ["--steps", 2, "--lr", 1e-3]
    quantized, plain = (train(model, *steps, out=model.name) for model in twins("gptq"))
    torch.testing.assert_close(families.weights(quantized), families.weights(plain), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("workload", "quantization", "weights", "bits", "largest"),
    [
        ("llama3.1-8b", {"quant_method": "awq"}, 6.979e9, 4 + 24 / 128, 28672 * 4096),
        ("llama3.1-8b", FORMATS["nvfp4"][0], 6.979e9, 4.5, 28672 * 4096),
        ("llama3.1-8b", FORMATS["block fp8"][0], 6.979e9, 8.25, 28672 * 4096),
        ("gpt-oss-20b", {"quant_method": "mxfp4"}, 19.11e9, 4.25, 32 * 5760 * 2880),
    ],
)
def test_the_plan_needs_only_the_config(
    weft, tmp_path, workload, quantization, weights, bits, largest
):
    config = json.loads((ROOT / "bench/workloads" / workload / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": quantization})
    )
    job = ["simulate", "--model", tmp_path, "--lora", 16, "--recompute", "full", "--batch", 1]
    job += ["--machine", "dgx-h100", "--devices", 1]
    plain, packed = (weft(*job, "--quantize", how)["peak_gib"] * 2**30 for how in ("none", "auto"))
    # The peak may also have one matrix unpacked.
    assert packed == pytest.approx(plain - weights * (16 - bits) / 8, abs=1.5 * 2 * largest)


UP = "model.layers.1.mlp.up_proj."


@pytest.mark.parametrize(
    ("kind", "settings", "parts", "message"),
    [
        ("awq", {"version": "gemv"}, {}, 'version` is "gemv"'),
        ("awq", {"quant_method": "hqq"}, {}, 'quant_method` is "hqq"'),
        ("awq", {"group_size": 32}, {}, ".scales` is F16"),
        ("awq", {}, {"qzeros": None}, f"`{UP}qzeros` is missing"),
        ("gptq", {"bits": 3}, {}, "bits` is 3"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, 'checkpoint_format` is "marlin"'),
        ("gptq", {}, {"g_idx": torch.full([128], 2).int()}, "names the group 2"),
        ("int4", {"format": "marlin-24"}, {}, 'format` is "marlin-24"'),
        ("int4", {"transform_config": {"config_groups": {}}}, {}, "transform_config"),
        ("int4", {"sparsity_config": {"format": "sparse-bitmask"}}, {}, "sparse-bitmask"),
        ("int4", {}, {"weight_shape": torch.tensor([192, 1 << 40])}, f"`{UP}weight_packed` is I32"),
        ("int8", {}, {"weight_zero_point": None}, f"`{UP}weight_scale` is BF16"),
        ("nvfp4", {}, {"weight_global_scale": None}, f"`{UP}weight_global_scale` is missing"),
        ("fp8 channel", {}, {"weight_scale": None}, f"{UP}weight is stored as F8_E4M3"),
        (
            "fp8 channel",
            {},
            {"weight": torch.full((192, 128), torch.nan).to(torch.float8_e4m3fn)},
            "holds NaN",
        ),
    ],
)
def test_what_is_not_supported_is_refused(
    weft, twins, shard, tmp_path, kind, settings, parts, message
):
    model = shutil.copytree(twins(kind)[0], tmp_path / "model")
    tensors = families.weights(model) | {UP + name: part for name, part in parts.items()}
    write(model, {k: v for k, v in tensors.items() if v is not None}, FORMATS[kind][0] | settings)
    assert message in weft.refusal("eval", "--model", model, "--data", shard, "--seq", SEQ, *ON_CPU)
