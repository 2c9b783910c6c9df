"""--precision fp8, against the same roundings written in PyTorch."""

import functools
import json
import os

import families
import numpy as np
import pytest
import torch
from families import GRADIENT_STEP

BATCH, SEQ = 3, 40
ROWS = families.rows_of(families.random_tokens(2001), SEQ)[:BATCH]


@pytest.fixture(scope="module")
def aligned(tmp_path_factory):
    """Tiny models whose every product has sizes that fp8 takes."""

    def make(family):
        sizes = {} if family == "gpt2" else {"intermediate_size": 96}
        return families.make_model(tmp_path_factory.mktemp(family), family, **sizes)

    return functools.cache(make)


def has_fp8(device):
    """Known without asking weft, so that a wrong refusal fails the tests and skips none."""
    if device != "cuda":
        return device == "cpu"
    major, minor = torch.cuda.get_device_capability()
    return int(os.environ.get("WEFT_CUDA_ARCH") or 10 * major + minor) >= 89


def test_only_a_device_without_fp8_refuses_it(weft, aligned, device):
    job = ["--model", aligned("llama"), "--device", device, "--precision", "fp8", "--seq", SEQ]
    done = weft.run("bench", "train", *job, "--steps", 1, "--warmup", 0)
    expected = (0, False) if has_fp8(device) else (2, True)
    assert (done.returncode, "has no fp8" in done.stderr) == expected, done.stderr


@pytest.fixture
def train(weft, aligned, shard, tmp_path_factory, device):
    if not has_fp8(device):
        pytest.skip(f"this {device} device has no fp8")

    def run(family, *options, precision="fp8", out=None):
        out = out or tmp_path_factory.mktemp("out")
        job = [
            "--model",
            aligned(family),
            "--device",
            device,
            "--precision",
            precision,
            "--seq",
            SEQ,
        ]
        weft("train", *job, "--data", shard, "--no-shuffle", "--out", out, *options)
        return out

    return run


def rounded(x, dtype):
    step = 2 if dtype == torch.float8_e4m3fn else 8
    exponent = torch.log2(x.abs().max().float() / torch.finfo(dtype).max)
    scale = 2 ** (step * (exponent / step).ceil())
    return (x.float() / scale).to(dtype).float() * scale


def takes_fp8(weight):
    return all(size % 16 == 0 for size in weight.shape)


class RoundedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        x, weight = rounded(x, torch.float8_e4m3fn), rounded(weight, torch.float8_e4m3fn)
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        grad = rounded(grad, torch.float8_e5m2)
        return grad @ weight.T, x.flatten(0, 1).T @ grad.flatten(0, 1)


class RoundedHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, table):
        ctx.save_for_backward(x, table)
        return x @ table.T

    @staticmethod
    def backward(ctx, grad):
        x, table = ctx.saved_tensors
        units = grad.abs().amax(-1, keepdim=True)
        grad = rounded(grad / units, torch.float8_e5m2)
        x, table = rounded(x * units, torch.float8_e4m3fn), rounded(table, torch.float8_e4m3fn)
        return grad @ table * units, grad.flatten(0, 1).T @ x.flatten(0, 1)


def torch_gradients(folder, rows, scratch, in_fp8):
    model = families.load(folder)
    if in_fp8 and model.config.hidden_size > 768:
        model.lm_head.forward = lambda x: RoundedHead.apply(x, model.lm_head.weight)
    for module in model.base_model.modules() if in_fp8 else ():
        if type(module).__name__ in {"Linear", "Conv1D"} and takes_fp8(module.weight):

            def forward(x, own=module):
                weight = own.weight.T if isinstance(own, torch.nn.Linear) else own.weight
                return RoundedProduct.apply(x, weight) + (0 if own.bias is None else own.bias)

            module.forward = forward
    families.token_loss(model, rows)[1].backward()
    return families.stored_gradients(model, scratch)


def expect_the_roundings_error(model, rows, out, scratch):
    start = families.weights(model)
    ours = {name: start[name] - end for name, end in families.master_weights(out, start).items()}
    exact = torch_gradients(model, rows, scratch / "exact", False)
    peer = torch_gradients(model, rows, scratch / "peer", True)

    def error(gradients):
        return torch.cat([(gradients[name] - exact[name]).flatten() for name in exact]).norm()

    # bf16's roundings are 16 times finer, and add nothing that shows; less would not be fp8.
    print(f"fp8 error over the emulation's: {error(ours) / error(peer):.2f}")
    assert error(peer) / 2 <= error(ours) <= 2 * error(peer)


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2"])
def test_gradients_err_as_much_as_the_roundings_must(train, aligned, tmp_path, family):
    out = train(family, "--batch", BATCH, *GRADIENT_STEP)
    expect_the_roundings_error(aligned(family), ROWS, out, tmp_path)


def test_gradients_at_a_published_width_on_a_gpu(weft, working, shard, tmp_path):
    """With so many rows, Hopper rounds inside its matmuls."""
    if "cuda:0" not in working or not has_fp8("cuda"):
        pytest.skip("there is no cuda device with fp8")
    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14}
    sizes |= {"num_key_value_heads": 2, "max_position_embeddings": 256, "initializer_range": 0.02}
    model = families.make_model(tmp_path / "model", "qwen2", **sizes)
    job = ["--model", model, "--data", shard, "--no-shuffle", "--seq", 200, "--batch", BATCH]
    out = tmp_path / "out"
    weft("train", *job, "--device", "cuda", "--precision", "fp8", *GRADIENT_STEP, "--out", out)
    rows = families.rows_of(families.random_tokens(2001), 200)[:BATCH]
    expect_the_roundings_error(model, rows, out, tmp_path)


@pytest.mark.parametrize("tied, options", [(False, []), (True, ["--offload", "weights"])])
def test_a_wide_heads_backward_is_in_fp8(weft, device, tmp_path, tied, options):
    """No other layer has sizes that fp8 takes. The tokens make two unequal chunks of logits."""
    if not has_fp8(device):
        pytest.skip(f"this {device} device has no fp8")
    sizes = {"hidden_size": 784, "intermediate_size": 20, "num_hidden_layers": 1, "head_dim": 10}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.02}
    model = families.make_model(tmp_path / "model", "llama", tie_word_embeddings=tied, **sizes)
    tokens = families.random_tokens(210 * SEQ + 1)
    job = ["--model", model, "--data", families.write_shard(tmp_path / "tokens.bin", tokens)]
    job += ["--seq", SEQ, "--batch", 210, "--device", device, "--precision", "fp8", *options]
    weft("train", *job, *GRADIENT_STEP, "--out", tmp_path / "out")
    expect_the_roundings_error(model, families.rows_of(tokens, SEQ), tmp_path / "out", tmp_path)


@pytest.mark.parametrize("lora", [0, 8])
def test_recomputation_and_sharding_change_nothing(train, device, lora):
    if device != "cpu":
        pytest.skip("only the CPU repeats its results exactly")
    job = ["--lora", lora, "--batch", 2, "--steps", 3, "--lr", 1e-2, "--clip", 0, "--threads", 1]
    plain = families.history(train("qwen2", *job))
    for mode in ("selective", "full"):
        assert families.history(train("qwen2", *job, "--recompute", mode)) == plain
    whole, sharded = (train("qwen2", *job, "--ranks", 2, "--layout", f"zero={z}") for z in (1, 3))
    np.testing.assert_array_equal(families.history(whole), families.history(sharded))


def test_frozen_weights_take_no_more_memory_than_in_bf16(weft, aligned):
    job = ["--model", aligned("llama"), "--machine", "dgx-h100", "--devices", 1, "--lora", 8]
    narrow, wide = (weft("simulate", *job, "--seq", SEQ, "--precision", p) for p in ("fp8", "bf16"))
    assert narrow["memory_gib"]["weights"] == wide["memory_gib"]["weights"]


def test_dora_still_finds_its_norms(train):
    job = ["--lora", 8, "--dora", "--batch", 10, "--steps", 2]
    narrow, wide = (families.history(train("llama", *job, precision=p)) for p in ("fp8", "bf16"))
    np.testing.assert_allclose(np.array(narrow)[:, 0], np.array(wide)[:, 0], rtol=0.02)


# The high rate makes the tensors' largest values, and so their scales, move from step to step.
MOVING = ["--batch", 2, "--lr", 3e-2, "--schedule", "constant", "--threads", 1]


@pytest.mark.parametrize("lora", [0, 8])
def test_a_resume_gives_the_same_bytes(train, lora):
    job = [*MOVING, "--lora", lora, "--deterministic", "--steps"]
    whole = train("llama", *job, 8)
    resumed = train("llama", *job, 4)
    train("llama", *job, 8, "--resume", out=resumed)
    assert families.history(resumed) == families.history(whole)
    name = "adapter_model.safetensors" if lora else "model.safetensors"
    assert (resumed / name).read_bytes() == (whole / name).read_bytes()


def test_validation_does_not_change_training(train, shard):
    job = [*MOVING, "--deterministic", "--steps", 8]
    job += ["--eval-data", shard, "--eval-steps", 4, "--eval-every"]
    assert families.history(train("llama", *job, 1)) == families.history(train("llama", *job, 8))


@pytest.mark.parametrize("lora", [0, 8])
def test_it_learns_as_bf16_does(train, lora):
    job = ["--lora", lora, "--batch", 10, "--steps", 20, "--lr", 3e-3, "--schedule", "constant"]
    runs = (train("llama", *job, precision=p) for p in ("fp8", "bf16"))
    narrow, wide = ([loss for loss, _ in families.history(run)] for run in runs)
    assert wide[-1] < 0.96 * wide[0]
    np.testing.assert_allclose(narrow, wide, rtol=0.02)


def test_the_profile_gives_fp8_products_their_own_ceiling(train):
    out = train("llama", "--steps", 2, "--profile")
    rows = {
        row["name"]: row for row in json.loads((out / "profile.json").read_text())["operations"]
    }
    assert rows["matmul_fp8"]["calls"] > rows["matmul"]["calls"] > 0  # The head stays in bf16.
    assert rows["matmul_fp8"]["flops_per_s"] > 0 and "flops_per_s" not in rows["matmul"]
