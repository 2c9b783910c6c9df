"""Adapters on experts, DoRA, dropout, saved modules and ranks by pattern, against PEFT."""

import json

import families
import numpy as np
import peft
import pytest
import torch
import transformers
from byte_model import jsonl
from families import GRADIENT_STEP
from safetensors.torch import save_file

pytestmark = [
    pytest.mark.filterwarnings("ignore:fan_in_fan_out|Model has `tie_word|Setting `save_embedding"),
    pytest.mark.filterwarnings("error:Found missing adapter keys"),
]

BATCH, SEQ = 2, 24
ROWS = families.rows_of(families.random_tokens(2001), SEQ)
TOKENS = ROWS[:1, :-1]
SHAPE = ["--batch", BATCH, "--seq", SEQ, "--no-shuffle"]
TWO_STEPS = ["--steps", 2, "--lr", 1e-2, "--schedule", "constant"]
BOTH_PROJECTIONS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture
def on_device(device):
    return ["--device", device, "--precision", "fp32", "--threads", 1]


@pytest.fixture
def train(weft, shard, tmp_path, on_device):
    def run(model, *options, out="out"):
        job = ["--model", model, "--data", shard, "--out", tmp_path / out]
        weft("train", *job, *on_device, *SHAPE, *options)
        return tmp_path / out

    return run


@pytest.fixture
def assert_logits(weft, tmp_path, on_device):
    """Weft's with the adapter, and Transformers' with weft's merge of it, are `model`'s."""

    def check(adapter, model):
        expected = model(TOKENS).logits.detach()
        data = ["--data", families.write_shard(tmp_path / "row.bin", ROWS[0]), "--seq", SEQ]
        dump = ["--dump", tmp_path / "dump", "--dump-names", "head/matmul"]
        weft("eval", "--model", adapter, *on_device, *data, *dump)
        (file,) = (tmp_path / "dump").rglob("*.npy")
        actual = torch.as_tensor(np.load(file))[None, :, : expected.shape[-1]]
        if cap := getattr(model.config, "final_logit_softcapping", None):
            actual = cap * torch.tanh(actual / cap)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
        weft("export", "--model", adapter, "--out", tmp_path / "merged")
        merged = families.load(tmp_path / "merged")
        torch.testing.assert_close(merged(TOKENS).logits, expected, atol=1e-4, rtol=0)

    return check


def with_adapter(base, adapter):
    return peft.PeftModel.from_pretrained(families.load(base), adapter, is_trainable=True).eval()


def write_adapter(model, folder, **settings):
    """By PEFT, with all that it trains moved off its start."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.03 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def assert_gradients(start, out, model):
    families.token_loss(model, ROWS[:BATCH])[1].backward()
    expected = families.stored_gradients(model, out.with_name("torch"))
    families.assert_close(families.gradients_from(start, out), expected)


PEFTS_ADAPTERS = {
    "experts": ("mixtral", {"target_modules": [], "target_parameters": BOTH_PROJECTIONS}),
    "all-linear mixture": ("qwen2-moe", {"target_modules": "all-linear"}),
    "one projection": (
        "deepseek-v3",
        {
            "target_modules": ["o_proj"],
            "target_parameters": ["1.mlp.experts.gate_up_proj", "2.mlp.experts.down_proj"]
            + ["1.mlp.gate.weight"],
            "modules_to_save": ["3.mlp.gate", "kv_a_layernorm"],
            "rank_pattern": {"down_proj": 3},
            "alpha_pattern": {"gate.weight": 11},
        },
    ),
    "patterns": (
        "llama-linear",
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {r"^model\.layers\.1\..*_proj": 2, "k_proj": 7},
            "alpha_pattern": {r"[23]\.mlp\.up_proj": 1.5},
        },
    ),
    "alternating experts": (
        "gpt-oss",
        {"target_modules": "all-linear", "target_parameters": BOTH_PROJECTIONS},
    ),
    "linear routers": ("gemma4-moe", {"target_modules": "all-linear", "use_dora": True}),
    "dora": ("gpt2", {"target_modules": "all-linear", "use_dora": True}),
    "dora on some": (
        "llama-linear",
        {
            "target_modules": ["q_proj", "up_proj", "down_proj"],
            "modules_to_save": ["v_proj", "o_proj", "norm", "lm_head"],
            "use_dora": True,
        },
    ),
    "tied": (
        "qwen3",
        {
            "target_modules": ["q_proj", "v_proj"],
            "modules_to_save": ["embed_tokens", "k_norm", "1.mlp"],
            "ensure_weight_tying": True,
        },
    ),
    "untied": ("gpt2", {"target_modules": ["c_fc"], "modules_to_save": ["lm_head", "c_attn"]}),
}


@pytest.mark.parametrize("name", PEFTS_ADAPTERS)
def test_going_on_from_pefts_adapter(train, assert_logits, tiny, tmp_path, name):
    family, settings = PEFTS_ADAPTERS[name]
    model = write_adapter(families.load(tiny(family)), tmp_path / "adapter", **settings)
    out = train(tmp_path / "adapter", *GRADIENT_STEP)
    assert_gradients(tmp_path / "adapter", out, model)
    assert_logits(out, with_adapter(tiny(family), out))


def test_modules_that_an_earlier_peft_saved_by_the_end_of_a_word(assert_logits, tiny, tmp_path):
    norms = ["input_layernorm", "post_attention_layernorm", "norm"]
    settings = {"target_modules": ["q_proj"], "modules_to_save": norms}
    model = write_adapter(families.load(tiny("llama")), tmp_path / "adapter", **settings)
    config = tmp_path / "adapter" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"modules_to_save": ["norm"]}))
    assert_logits(tmp_path / "adapter", model)


WEFTS_ADAPTERS = [
    ("mixtral", "--lora-targets all,experts,gate --lora-ranks experts=2,k_proj=3"),
    ("llama", "--dora --modules-to-save lm_head,input_layernorm,k_proj"),
    ("qwen3.5", "--dora --modules-to-save conv1d"),
    ("qwen3-next", "--lora-targets all,experts"),
    ("gemma4", "--modules-to-save embed_tokens_per_layer,post_per_layer_input_norm"),
    ("granite-hybrid", "--lora-targets all,experts.down_proj,router"),
    ("nemotron-h", "--lora-targets all,experts"),
]


@pytest.mark.parametrize(("family", "options"), WEFTS_ADAPTERS)
def test_peft_goes_on_from_our_adapter(
    weft, train, assert_logits, tiny, on_device, family, options
):
    out = train(tiny(family), "--lora", 4, *options.split(), *TWO_STEPS)
    start = families.token_loss(families.load(tiny(family)), ROWS[:BATCH])[0].item()
    assert families.history(out)[0][0] == pytest.approx(start, abs=1e-4)
    model = with_adapter(tiny(family), out)
    assert_logits(max((out / "checkpoints").iterdir()), model)

    reply = weft("generate", "--model", out, "--prompt", "A prompt", "--max-tokens", 6, *on_device)
    ids = transformers.PreTrainedTokenizerFast.from_pretrained(out)("A prompt").input_ids
    greedy = model(torch.tensor([ids + reply["ids"]])).logits[0, len(ids) - 1 : -1].argmax(-1)
    assert reply["ids"] == greedy.tolist()
    assert_gradients(out, train(out, *GRADIENT_STEP, out="next"), model)


def test_an_adapter_for_each_expert_is_joined(assert_logits, tiny, tmp_path):
    """As Transformers 4 had them. PEFT converts those too."""
    base, adapter = tiny("mixtral"), tmp_path / "adapter"
    peft.LoraConfig(
        r=2, lora_alpha=3, target_modules=["w1", "w2", "w3"], base_model_name_or_path=str(base)
    ).save_pretrained(adapter)
    torch.manual_seed(1)
    factors = {}
    for name, weight in families.weights(base).items():
        if ".experts." in name:
            module = "base_model.model." + name.removesuffix(".weight")
            factors[f"{module}.lora_A.weight"] = 0.1 * torch.randn(2, weight.shape[1])
            factors[f"{module}.lora_B.weight"] = 0.1 * torch.randn(weight.shape[0], 2)
    save_file(factors, adapter / "adapter_model.safetensors")
    assert_logits(adapter, with_adapter(base, adapter))


def test_saved_tables_have_their_own_vocabulary(train, assert_logits, tiny, tmp_path):
    base = families.load(tiny("mistral"))
    base.resize_token_embeddings(families.VOCAB + 3, mean_resizing=False)
    tables = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}
    assert_logits(tmp_path / "adapter", write_adapter(base, tmp_path / "adapter", **tables))

    tokens = [f"<{i}>" for i in range(50)]  # The tokenizer has 257.
    out = train(tmp_path / "adapter", "--add-tokens", *tokens, *TWO_STEPS)
    assert json.loads((out / "adapter_config.json").read_text())["trainable_token_indices"] is None
    assert peft.AutoPeftModelForCausalLM.from_pretrained(out)(TOKENS).logits.shape[-1] == 307


def mixed(x):
    """core/random.h, on arrays of uint64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def bits(key, *positions):
    key = np.array(key, np.uint64, ndmin=1)
    for position in positions:
        step = np.array(position, np.uint64, ndmin=1) + np.uint64(1)
        key = mixed(mixed(key) + step * np.uint64(0x9E3779B97F4A7C15))
    return key


class WeftsDropout(torch.nn.Module):
    """With the mask that weft gives this module in its first step."""

    def __init__(self, module, seed, rate):
        super().__init__()
        self.key, self.rate = bits(seed, *b"dropout", 1, bits(0, *module.encode())), rate

    def forward(self, x):
        uniform = (bits(self.key, np.arange(x.numel())) >> np.uint64(40)) * 2.0**-24
        return x * torch.as_tensor(uniform >= self.rate).view(x.shape) / (1 - self.rate)


@pytest.mark.parametrize(("dora", "recompute"), [(False, "selective"), (True, "full")])
def test_dropout(train, assert_logits, tiny, tmp_path, dora, recompute):
    targets = ["q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    settings = {"target_modules": targets, "lora_dropout": 0.25, "use_dora": dora}
    model = write_adapter(families.load(tiny("llama-linear")), tmp_path / "adapter", **settings)
    assert_logits(tmp_path / "adapter", model)  # Evaluation has none.
    for name, module in list(model.get_base_model().named_modules()):
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.lora_dropout["default"] = WeftsDropout(name, 5, 0.25)
    halves = ["--batch", 1, "--accum", 2, "--recompute", recompute]
    out = train(tmp_path / "adapter", "--seed", 5, *halves, *GRADIENT_STEP)
    assert_gradients(tmp_path / "adapter", out, model.train())
    assert json.loads((out / "adapter_config.json").read_text())["lora_dropout"] == 0.25


def test_dpos_reference_has_no_dropout(weft, tiny, tmp_path):
    """So the policy, which has, starts with margins. And with packed pairs, DoRA starts at none."""
    pairs = [{"prompt": "ab" * i, "chosen": "cd" * i, "rejected": "e"} for i in range(1, 5)]
    (tmp_path / "pairs.jsonl").write_text(jsonl(pairs))
    job = ["train", "--data", tmp_path / "pairs.jsonl", "--device", "cpu", "--precision", "fp32"]
    job += ["--threads", 1, "--batch", 4, *TWO_STEPS]
    first, second = tmp_path / "first", tmp_path / "second"
    weft(*job, "--model", tiny("llama"), "--lora", 4, "--dora", "--out", first)
    weft(*job, "--model", first, "--lora-dropout", 0.5, "--lr", 0, "--out", second)
    assert families.metrics(first)[0]["margin"] == 0 < families.metrics(first)[1]["margin"]
    assert len({0, *(line["margin"] for line in families.metrics(second))}) == 3


@pytest.mark.parametrize(
    ("family", "options", "layout"),
    [
        ("qwen2-moe", "--lora-targets all,experts --modules-to-save gate", "dp=2,ep=2,tp=2,zero=3"),
        (
            "llama",
            "--dora --lora-dropout 0.2 --modules-to-save embed_tokens,norm,k_proj",
            "dp=2,tp=2,sp=1,zero=3",
        ),
        ("gemma4", "--dora --lora-dropout 0.2", "pp=2,tp=2,sp=1"),
    ],
)
def test_a_run_resumes_under_another_layout(weft, tiny, shard, tmp_path, family, options, layout):
    job = ["train", "--model", tiny(family), "--data", shard, "--lora", 4, *options.split()]
    job += ["--device", "cpu", "--precision", "fp32", "--threads", 1, "--seq", SEQ - 1]
    # See test_parallel.py for this eps.
    job += ["--lr", 3e-3, "--eps", 1e-4, "--weight-decay", 0.1, "--schedule", "constant"]
    alone, shared = tmp_path / "alone", tmp_path / "shared"
    weft(*job, "--steps", 3, "--batch", 4, "--out", alone)
    ranks = ["--ranks", 4, "--layout", layout, "--batch", 1, "--accum", 2 if "dp" in layout else 4]
    weft(*job, "--steps", 2, *ranks, "--recompute", "full", "--out", shared)
    weft(*job, "--steps", 3, "--batch", 4, "--resume", "--out", shared)
    np.testing.assert_allclose(families.history(shared), families.history(alone), atol=1e-4)
    families.assert_close(families.weights(shared), families.weights(alone), 0, floor=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        "--lora-targets all,experts --modules-to-save v_proj,o_proj",
        "--dora --lora-targets q_proj,gate_proj,up_proj",
        "--dora --lora-dropout 0.1 --lora-targets down_proj,shared_expert_gate",
    ],
)
def test_in_fp8_it_learns_as_in_fp32_with_the_planned_memory(weft, shard, tmp_path, options):
    sizes = {"intermediate_size": 96, "shared_expert_intermediate_size": 48, "num_hidden_layers": 2}
    model = families.make_model(tmp_path / "model", "qwen2-moe", **sizes)
    job = ["--model", model, "--lora", 4, *options.split(), "--device", "cpu", "--threads", 1]
    job += ["--batch", BATCH, "--seq", SEQ, "--steps", 2]
    runs = []
    for precision in ("fp8", "fp32"):
        out = tmp_path / precision
        weft("train", *job, "--precision", precision, "--data", shard, "--lr", 1e-2, "--out", out)
        runs.append(families.history(out))
    # A gradient in e5m2 is good to 2^-3, and its norm is a mean over many such errors.
    np.testing.assert_allclose(*runs, rtol=2**-3)
    result = weft("bench", "train", *job, "--precision", "fp8", "--accum", 3)
    assert result["used_gib"] == result["peak_gib"] == result["planned_gib"]


def test_what_cannot_be_adapted_is_refused(weft, tiny, shard, tmp_path):
    call = ["train", "--data", shard, "--out", tmp_path / "out", "--model"]
    for options, reason in [
        ("--dora", "--lora RANK"),
        ("--lora 4 --lora-targets gate_up_proj", "experts, gate, k_proj"),
        ("--lora 4 --lora-targets experts --dora", "--dora doesn't work"),
        ("--lora 4 --lora-targets gate --lora-dropout 0.1", "--lora-dropout doesn't work"),
        ("--lora 4 --lora-ranks experts=2", "no such layer"),
        ("--lora 4 --lora-ranks q_proj", "experts=4"),
        ("--lora 4 --modules-to-save head", "lm_head"),
        ("--lora 4 --modules-to-save mlp", "routed experts"),
        ("--lora 4 --modules-to-save self_attn", "leaves no layer"),
    ]:
        assert reason in weft.refusal(*call, tiny("mixtral"), *options.split())

    adapter = tmp_path / "adapter"
    write_adapter(families.load(tiny("llama")), adapter, target_modules=["q_proj", "embed_tokens"])
    assert "embed_tokens" in weft.refusal(*call, adapter)
    config = json.loads((adapter / "adapter_config.json").read_text())
    for change, reason in [
        ({"rank_pattern": {"q_proj(": 2}}, "no regular expression"),
        ({"rank_pattern": {"q_proj": 2}}, "has the shape"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"lora_dropout": 1}, "less than 1"),
    ]:
        (adapter / "adapter_config.json").write_text(json.dumps(config | change))
        assert reason in weft.refusal(*call, adapter)
    assert not (tmp_path / "out").exists()
