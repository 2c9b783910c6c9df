"""Each family against Transformers."""

import json
import shutil

import families
import numpy as np
import pytest
import torch
import transformers
from families import FAMILIES, GRADIENT_STEP

BATCH, SEQ = 3, 40
SHAPE = ["--batch", BATCH, "--seq", SEQ]
ROWS = families.rows_of(families.random_tokens(2001), SEQ)

each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture
def train(weft, tiny, shard, tmp_path, device):
    def run(family, *options, precision="fp32"):
        model = ["--model", tiny(family), "--device", device, "--precision", precision]
        weft("train", *model, "--data", shard, "--no-shuffle", "--out", tmp_path / "out", *options)
        return tmp_path / "out"

    return run


def torch_gradients(folder, scratch, device="cpu", autocast=False):
    model = families.load(folder).to(device)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        families.token_loss(model, ROWS[:BATCH].to(device))[1].backward()
    return families.stored_gradients(model, scratch)


@each_family
def test_logits(weft, tiny, tmp_path, device, family):
    data = families.write_shard(tmp_path / "row.bin", ROWS[0])
    options = ["--device", device, "--precision", "fp32", "--seq", SEQ, "--data", data]
    dump = ["--dump", tmp_path / "dump", "--dump-names", "head/matmul"]
    weft("eval", "--model", tiny(family), *options, *dump)
    (file,) = (tmp_path / "dump").rglob("*.npy")
    model = families.load(tiny(family))
    model.config.final_logit_softcapping = None  # Weft applies it inside the loss.
    expected = model(ROWS[:1, :-1]).logits[0].detach()
    np.testing.assert_allclose(np.load(file)[:, : families.VOCAB], expected, atol=1e-4, rtol=0)


@each_family
def test_every_gradient(train, tiny, tmp_path, family):
    actual = families.gradients_from(tiny(family), train(family, *SHAPE, *GRADIENT_STEP))
    families.assert_close(actual, torch_gradients(tiny(family), tmp_path / "torch"))


@each_family
def test_packed_examples_equal_those_run_singly(weft, tiny, tmp_path, device, family):
    """No window, convolution, recurrent state or length of one example reaches the next."""
    lengths = [(1, 1), (20, 30), (2, 3), (9, 2), (5, 70), (3, 1)]
    job = ["--model", tiny(family), "--data", families.write_examples(tmp_path, lengths)]
    job += ["--seq", 128, "--batch", 2]
    shown = weft("data", *job[:-2], "--show", 9)["shown"]
    on_device = ["--device", device, "--precision", "fp32"]
    model = families.load(tiny(family))
    expected = sum(loss.item() for loss in families.losses_alone(model, shown))
    assert len(shown) == len(lengths)
    assert weft("eval", *job, *on_device)["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("activation", ["gelu", "relu"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_other_activations(weft, shard, tmp_path, device, family, activation):
    """GPT-2's MLP is plain, and Llama's is gated."""
    key = "activation_function" if family == "gpt2" else "hidden_act"
    model = families.make_model(tmp_path / "model", family, **{key: activation})
    job = ["--model", model, "--device", device, "--precision", "fp32", *SHAPE, *GRADIENT_STEP]
    weft("train", *job, "--data", shard, "--no-shuffle", "--out", tmp_path / "out")
    actual = families.gradients_from(model, tmp_path / "out")
    families.assert_close(actual, torch_gradients(model, tmp_path / "torch"))
    # The tolerance is fine enough to tell GELU from its approximation by tanh.
    approximate = families.make_model(tmp_path / "approximate", family, **{key: "gelu_new"})
    with pytest.raises(AssertionError):
        families.assert_close(actual, torch_gradients(approximate, tmp_path / "other"))


@each_family
def test_ten_steps_and_the_saved_model(train, tiny, family):
    options = ["--steps", 10, "--lr", 1e-3, "--schedule", "constant", "--weight-decay", 0.1]
    eps = families.adam_eps(family)
    out = train(family, *SHAPE, *options, "--eps", eps)
    model, batches = families.load(tiny(family)), ROWS[:30].split(BATCH)
    expected = families.torch_steps(model, batches, families.token_loss, 1e-3, 0.1, eps=eps)
    families.assert_same_history(families.history(out), expected, family)
    losses = [families.token_loss(m, ROWS[30:])[0].item() for m in (families.load(out), model)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


# A mixture is left out: rounding changes which experts a token gets, in PyTorch too.
@pytest.mark.parametrize(
    "family",
    ["gpt2", "llama", "llama3", "mistral", "qwen2", "qwen3", "gemma3", "lfm2", "qwen3.5", "gemma4"],
)
def test_bf16_errs_at_most_twice_as_much_as_autocast(train, tiny, tmp_path, device, family):
    out = train(family, *SHAPE, *GRADIENT_STEP, precision="bf16")
    exact = torch_gradients(tiny(family), tmp_path / "exact")
    peer = torch_gradients(tiny(family), tmp_path / "peer", device.replace("sycl", "cpu"), True)
    start = families.weights(tiny(family))
    ours = {name: start[name] - end for name, end in families.master_weights(out, start).items()}

    def error(gradients):
        return torch.cat([(gradients[name] - exact[name]).flatten() for name in exact]).norm()

    print(f"bf16 error over autocast's: {error(ours) / error(peer):.2f}")
    assert error(ours) <= 2 * error(peer)


@each_family
def test_greedy_generation(weft, tiny, device, family):
    prompt = "A prompt that is longer than a window."
    options = ["--device", device, "--precision", "fp32", "--max-tokens", 24]
    actual = weft("generate", "--model", tiny(family), "--prompt", prompt, *options)
    ids = transformers.PreTrainedTokenizerFast.from_pretrained(tiny(family))(prompt).input_ids
    model = families.load(tiny(family))
    # Each token is the one that a whole forward pass over those before it prefers.
    whole = torch.tensor([ids + actual["ids"][:-1]])
    expected = model(whole, use_cache=False).logits[0, len(ids) - 1 :].argmax(-1).tolist()
    assert actual["ids"] == expected
    assert len(expected) == 24 or expected[-1] == model.config.eos_token_id


@pytest.mark.parametrize(
    "family",
    [
        "gpt2",
        "qwen2-moe",
        "lfm2",
        "deepseek-v3",
        "qwen3.5",
        "gemma4",
        "gemma4-moe",
        "granite-hybrid",
        "olmo2",
    ],
)
@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_accumulation_and_recomputation_change_nothing(train, tiny, tmp_path, family, recompute):
    shape = ["--batch", 1, "--accum", BATCH, "--seq", SEQ, "--recompute", recompute]
    actual = families.gradients_from(tiny(family), train(family, *shape, *GRADIENT_STEP))
    families.assert_close(actual, torch_gradients(tiny(family), tmp_path / "torch"))


def evaluate(weft, model, shard):
    return weft("eval", "--model", model, "--data", shard, *SHAPE, "--precision", "fp32")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_sharded_files_of_each_type(weft, tiny, shard, tmp_path, dtype):
    model = families.load(tiny("qwen2")).to(dtype)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    result = evaluate(weft, tmp_path, shard)
    expected = families.token_loss(families.load(tmp_path), ROWS)[0].item()
    assert result["loss"] == pytest.approx(expected, abs=1e-4)
    assert result["tokens"] == 2000


@pytest.mark.parametrize("family", ["llama3", "llama-yarn", "llama-linear"])
def test_the_spellings_of_transformers_4(weft, tiny, shard, tmp_path, family):
    old = shutil.copytree(tiny(family), tmp_path / "old")
    config = json.loads((old / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    scaling["type"] = scaling.pop("rope_type")
    config.update(rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling)
    (old / "config.json").write_text(json.dumps(config))
    assert evaluate(weft, old, shard) == evaluate(weft, tiny(family), shard)


def test_gemma_3_as_it_was_published(weft, tiny, shard, tmp_path):
    old = shutil.copytree(tiny("gemma3"), tmp_path / "old")
    config = json.loads((old / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    config.update(rope_theta=500, rope_local_base_freq=50, sliding_window_pattern=2)
    config["rope_scaling"] = {"rope_type": "linear", "factor": 2.0}
    (old / "config.json").write_text(json.dumps(config))
    assert evaluate(weft, old, shard) == evaluate(weft, tiny("gemma3"), shard)


def test_gemma_sees_its_bos_at_the_start_of_each_row(weft, shard, tmp_path):
    model = families.make_model(tmp_path, "gemma3", bos_token_id=5)
    rows = ROWS.clone()
    rows[:, 0] = 5
    expected = families.token_loss(families.load(model), rows)[0].item()
    assert abs(expected - families.token_loss(families.load(model), ROWS)[0].item()) > 1e-3
    assert evaluate(weft, model, shard)["loss"] == pytest.approx(expected, abs=1e-4)
    shown = weft("data", "--model", model, "--data", shard, "--seq", SEQ, "--show", 2)["shown"]
    assert [row["ids"][0] for row in shown] == [5, 5]


def changed(model, folder, **settings):
    """A copy of the model with other settings, written as Python writes JSON."""
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, **settings}))
    return folder


def test_nemotron_as_it_was_published(weft, tiny, tmp_path):
    own_code = {"AutoConfig": "configuration_nemotron_h.NemotronHConfig"}
    old = {"time_step_limit": [0.0, float("inf")], "auto_map": own_code, "layers_block_type": None}
    model = changed(tiny("nemotron-h"), tmp_path / "old", **old, hybrid_override_pattern="M*-ME")
    assert ", Infinity]" in (model / "config.json").read_text()
    job = ["--data", families.write_examples(tmp_path, [(9, 9)]), "--precision", "fp32"]
    expected = weft("eval", "--model", tiny("nemotron-h"), *job)["loss"]
    assert weft("eval", "--model", model, *job)["loss"] == expected
    weft("export", "--model", model, "--out", tmp_path / "out")
    assert not {"auto_map", "time_step_limit"} & set(
        json.loads((tmp_path / "out/config.json").read_text())
    )


def test_gpt_oss_gets_its_published_balance_weight_only_if_asked(weft, tiny, shard, tmp_path):
    def norm(name, **settings):
        model = changed(tiny("gpt-oss"), tmp_path / name, **settings)
        job = ["--model", model, "--data", shard, *SHAPE, "--precision", "fp32", "--steps", 1]
        weft("train", *job, "--out", model / "out")
        return families.history(model / "out")[0][1]

    published = norm("published", router_aux_loss_coef=0.9)
    assert published == norm("none", router_aux_loss_coef=0)
    assert published != norm("asked", router_aux_loss_coef=0.9, output_router_logits=True)


def test_latent_attention_in_its_other_forms(weft, shard, tmp_path):
    other = {"q_lora_rank": None, "rope_interleave": False, "v_head_dim": 32, "n_group": 1}
    other |= {"topk_group": 1, "norm_topk_prob": False, "attention_bias": True}
    model = families.make_model(tmp_path / "model", "deepseek-v3", **other)
    job = ["--model", model, "--data", shard, "--no-shuffle", "--precision", "fp32", *SHAPE]
    weft("train", *job, *GRADIENT_STEP, "--out", tmp_path / "out")
    actual = families.gradients_from(model, tmp_path / "out")
    families.assert_close(actual, torch_gradients(model, tmp_path / "torch"))


def test_a_routers_selection_bias_keeps_every_bit(train, tiny):
    """In bf16 it would send tokens to other experts."""
    out = train("deepseek-v3", *SHAPE, "--steps", 2, "--weight-decay", 0.1, precision="bf16")
    before, after = families.weights(tiny("deepseek-v3")), families.weights(out)
    biases = [name for name in before if name.endswith("e_score_correction_bias")]
    assert len(biases) == 3
    assert all(torch.equal(before[name], after[name]) for name in biases)


def test_rotary_angles_keep_their_precision_far_out(weft, tmp_path):
    """In bf16, positions past 256 would fall together."""
    model = families.make_model(tmp_path / "model", "llama", num_hidden_layers=1)
    tokens = families.random_tokens(3001)
    data = ["--data", families.write_shard(tmp_path / "long.bin", tokens), "--seq", 3000]
    actual = weft("eval", "--model", model, *data, "--precision", "fp32")["loss"]
    expected = families.token_loss(families.load(model), families.rows_of(tokens, 3000))[0].item()
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "bert"}, ["model_type", "bert", "llama"]),
        ({"hidden_size": 32}, ["model.safetensors", "embed_tokens", "[300, 64]", "[300, 32]"]),
        ({"num_hidden_layers": 5}, ["no tensor", "layers.4"]),
        ({"hidden_size": "wide"}, ["config.json", "hidden_size", "whole number"]),
        ({"num_key_value_heads": 3}, ["num_key_value_heads", "divide"]),
        ({"rope_parameters": {"rope_type": "dynamic"}}, ["rope_parameters.rope_type", "yarn"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"hidden_act": "mish"}, ["hidden_act", "silu"]),
        ({"quantization_config": {"bits": 4}}, ["quantization_config"]),
    ],
)
def test_a_bad_configuration_is_named(weft, tiny, shard, tmp_path, change, words):
    model = changed(tiny("llama"), tmp_path / "model", **change)
    message = weft.refusal("eval", "--model", model, "--data", shard)
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek-v3", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek-v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek-v3", {"n_routed_experts": 256, "n_group": 128}, "n_group"),
        ("deepseek-v3", {"routed_scaling_factor": 1e300}, "routed_scaling_factor"),
        ("deepseek-v3", {"q_lora_rank": 2**24, "qk_nope_head_dim": 2**24}, "q_b_proj"),
        ("qwen3.5", {"output_gate_type": "relu"}, "output_gate_type"),
        ("qwen3.5", {"linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim"),
        ("qwen3.5", {"num_attention_heads": 2**24}, "num_attention_heads"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 5}, "num_kv_shared_layers"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 3}}}, "1.sliding_window"),
        ("gpt-oss", {"swiglu_limit": 5}, "swiglu_limit"),
        ("olmo3", families.rope("yarn", factor=4.0), "rope_parameters.rope_type"),
        ("phi3", families.rope("longrope", long_factor=[2], short_factor=[1]), "long_factor"),
        ("nemotron-h", {"layers_block_type": ["mamba", "rwkv"]}, "layers_block_type"),
    ],
)
def test_what_weft_lacks_of_a_family_is_named(weft, tiny, shard, tmp_path, family, change, named):
    model = changed(tiny(family), tmp_path / "model", **change)
    assert named in weft.refusal("eval", "--model", model, "--data", shard)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_gpt2_to_llmc_and_back_bit_for_bit(weft, tiny, tmp_path, precision):
    file, back = tmp_path / "gpt2.bin", tmp_path / "back"
    wanted = ["--precision", precision]
    weft("export", "--model", tiny("gpt2"), "--format", "llmc", "--out", file, *wanted)
    weft("export", "--model", file, "--out", back, *wanted)
    header = np.frombuffer(file.read_bytes()[:32], np.int32).tolist()
    assert header == [20240326, 3 if precision == "fp32" else 5, 128, 300, 4, 4, 48, 384]
    actual = families.weights(back)
    for name, original in families.weights(tiny("gpt2")).items():
        assert torch.equal(actual[name], original.to(actual[name].dtype)), name
    assert families.load(back).config.n_embd == 48

    file.write_bytes(file.read_bytes()[:-10])
    assert "cut short" in weft.refusal("export", "--model", file, "--out", tmp_path / "again")


def test_export_goes_by_the_name_and_keeps_weights_finite(weft, tmp_path):
    model = families.make_model(tmp_path / "model", "gpt2")
    call = ["export", "--model", model, "--out"]
    weft(*call, tmp_path / "a.bin")
    assert (tmp_path / "a.bin").is_file()
    assert "no folder" in weft.refusal(*call, tmp_path / "absent/a.bin")
    large = families.load(model)
    large.transformer.wpe.weight.data[3, 4] = 1e5
    large.save_pretrained(model)
    weft(*call, tmp_path / "old")
    assert "Use bf16" in weft.refusal(*call, tmp_path / "old", "--precision", "fp16", "--overwrite")
    assert families.load(tmp_path / "old").transformer.wpe.weight[3, 4] == 1e5


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("arch", ["", "80"])
def test_planned_memory_covers_packed_examples_on_a_gpu(weft, working, tmp_path, family, arch):
    """cuDNN's workspace is far larger for a ragged batch, most of all with few key heads."""
    if "cuda:0" not in working:
        pytest.skip("there is no cuda device")
    heads = {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 128}
    model = families.make_model(tmp_path / "model", family, **heads)
    records = [{"prompt": "q", "completion": "a" * (50 + i % 90)} for i in range(400)]
    (tmp_path / "data.json").write_text(json.dumps(records))
    job = ["--model", model, "--seq", 1024, "--batch", 9, "--precision", "bf16"]
    job += ["--objective", "sft"]
    plan = weft("simulate", *job, "--machine", "dgx-h100")
    job += ["--data", tmp_path / "data.json", "--out", tmp_path / "out"]
    through_cudnn = {"WEFT_CUDA_ARCH": arch, "WEFT_CUDA_SHORT_ATTENTION": "0"}
    held = weft("train", *job, env=through_cudnn)["peak_gib"]
    # All but the workspace is allocated as planned. That is as large as cuDNN asks.
    planned = plan["memory_gib"]["workspace"]
    taken = held - (plan["peak_gib"] - planned)
    assert 0 < taken <= planned
    if not arch and torch.cuda.get_device_capability()[0] in (9, 10):  # These take ragged batches.
        assert taken >= planned / 2


def test_attention_that_cudnn_refuses_is_said_once(weft, tiny, working):
    if "cuda:0" not in working:
        pytest.skip("there is no cuda device")
    heads_of_10 = ["--model", tiny("llama-yarn"), "--device", "cuda", "--precision", "bf16"]
    done = weft.run("bench", "train", *heads_of_10, *SHAPE)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("a slower kernel takes over") == 1
