"""Tiny random models of each family, and what Transformers and PyTorch make of them."""

import copy
import json
import random

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

torch.set_num_threads(1)  # At these sizes, more only wait for each other.

VOCAB = 300
GPT2 = {"n_embd": 48, "n_head": 4, "n_layer": 4, "n_positions": 128}
NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.05}
QWEN_EXPERTS = {**LLAMA, **EXPERTS, "num_experts": 4, "moe_intermediate_size": 24}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


TRAINED_ON_32 = {"factor": 4.0, "original_max_position_embeddings": 32}
GEMMA3 = {
    **LLAMA,
    "head_dim": 32,
    "bos_token_id": None,  # With one, rows would not be the shard's tokens as they are.
    "query_pre_attn_scalar": 20,
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
LFM2 = {
    **LLAMA,
    "full_attn_idxs": [2],
    "conv_bias": True,
    "block_multiple_of": 16,
    "block_ffn_dim_multiplier": 1.3,
}
DEEPSEEK = {
    **LLAMA,
    **rope("yarn", **TRAINED_ON_32, mscale=1.0, mscale_all_dim=0.7),
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "n_shared_experts": 2,
}
DELTA_NET = {
    **LLAMA,
    **rope("default", partial_rotary_factor=0.25),
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    # A head's result may be near zero, where a norm with a smaller eps would magnify its rounding.
    "rms_norm_eps": 1e-4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
}
DELTA_NET_EXPERTS = {**QWEN_EXPERTS, **DELTA_NET, "shared_expert_intermediate_size": 40}
GEMMA = {**LLAMA, "head_dim": 32, "bos_token_id": None, "sliding_window": 9}
GEMMA4 = {**GEMMA, "head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 2.0}
# As the small ones are: the last three layers borrow k and v.
GEMMA4_EDGE = {
    **GEMMA4,
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
}
GEMMA4_LARGE = {
    **GEMMA4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_key_value_heads": 4,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
}
GEMMA4_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24}
GPT_OSS = {
    **LLAMA,
    **EXPERTS,
    **rope("yarn", **TRAINED_ON_32, truncate=False),
    "head_dim": 16,
    "intermediate_size": 64,  # As wide as the model, so that no shape shows a missed transpose.
    "num_local_experts": 4,
    "sliding_window": 9,
}
GLM = {**LLAMA, "head_dim": 24, "pad_token_id": 7}
SIGMOID_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
# Rows of 40 tokens are long, and packed examples are of both kinds.
PHI3 = {
    **LLAMA,
    **rope(
        "longrope",
        partial_rotary_factor=0.75,
        short_factor=[1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
        long_factor=[1.5, 2.0, 3.0, 4.0, 5.0, 6.0],
    ),
    "original_max_position_embeddings": 24,
    "sliding_window": 30,
    "pad_token_id": 7,
}
GRANITE = {
    **LLAMA,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.3,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
}
GRANITE_HYBRID = {
    **GRANITE,
    "router_aux_loss_coef": 0.0,  # Transformers' balance loss is always 0 for this family.
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "intermediate_size": 24,
    "shared_intermediate_size": 40,
    "num_local_experts": 4,
    "mamba_n_heads": 8,
    "mamba_d_state": 12,
    "time_step_limit": [0.9, 1.8],
    "mamba_chunk_size": 16,
}
OLMO3 = {
    **LLAMA,
    "sliding_window": 9,
    "rope_parameters": {
        "full_attention": {"rope_type": "yarn", "rope_theta": 500.0, **TRAINED_ON_32},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    },
}
NEMOTRON = {
    **{key: value for key, value in LLAMA.items() if key != "num_hidden_layers"},
    **SIGMOID_EXPERTS,
    "hybrid_override_pattern": "M*-ME",
    "head_dim": 16,
    "mamba_num_heads": 6,
    "mamba_head_dim": 10,
    "n_groups": 2,
    "ssm_state_size": 12,
    "chunk_size": 16,
    "moe_shared_expert_intermediate_size": 40,
    "moe_latent_size": 32,
    "routed_scaling_factor": 1.5,
}
FAMILIES = {
    "gpt2": ("gpt2", {**GPT2, **NO_DROPOUT}),
    "llama": ("llama", {**LLAMA, "tie_word_embeddings": True, "pad_token_id": 7}),
    "llama-linear": (
        "llama",
        {**LLAMA, **rope("linear", factor=2.0), "attention_bias": True, "mlp_bias": True},
    ),
    "llama3": (
        "llama",
        {**LLAMA, **rope("llama3", **TRAINED_ON_32, low_freq_factor=1.0, high_freq_factor=4.0)},
    ),
    "llama-yarn": ("llama", {**LLAMA, **rope("yarn", **TRAINED_ON_32), "head_dim": 10}),
    "mistral": ("mistral", {**LLAMA, "sliding_window": 9}),
    "qwen2": (
        "qwen2",
        {**LLAMA, "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2},
    ),
    # A multiple of 16, as real heads are: cuDNN takes another path for others.
    "qwen3": ("qwen3", {**LLAMA, "head_dim": 32, "tie_word_embeddings": True}),
    "mixtral": ("mixtral", {**LLAMA, **EXPERTS, "num_local_experts": 4}),
    "qwen2-moe": (
        "qwen2_moe",
        {**QWEN_EXPERTS, "shared_expert_intermediate_size": 40, "mlp_only_layers": [1]},
    ),
    "qwen3-moe": ("qwen3_moe", {**QWEN_EXPERTS, "norm_topk_prob": True, "head_dim": 16}),
    "gemma3": ("gemma3_text", GEMMA3),
    "lfm2": ("lfm2", LFM2),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK),
    "qwen3.5": ("qwen3_5_text", DELTA_NET),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA_NET_EXPERTS),
    "qwen3-next": ("qwen3_next", DELTA_NET_EXPERTS),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "gemma4": ("gemma4_text", GEMMA4_EDGE),
    "gemma4-moe": (
        "gemma4_text",
        {
            **GEMMA4_LARGE,
            **GEMMA4_EXPERTS,
            "enable_moe_block": True,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4_LARGE),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "glm": ("glm", GLM),
    "glm4": ("glm4", GLM),
    "glm4-moe": (
        "glm4_moe",
        {**GLM, **SIGMOID_EXPERTS, "attention_bias": True, "use_qk_norm": True},
    ),
    "glm4-moe-lite": ("glm4_moe_lite", {**DEEPSEEK, **rope("default"), "v_head_dim": 32}),
    "ministral": (
        "ministral",
        {**LLAMA, "head_dim": 16, "sliding_window": 9, "layer_types": GEMMA3["layer_types"]},
    ),
    "ministral3": (
        "ministral3",
        {**LLAMA, **rope("yarn", **TRAINED_ON_32, llama_4_scaling_beta=0.5), "head_dim": 16},
    ),
    "phi3": ("phi3", PHI3),
    "granite": ("granite", GRANITE),
    "granite-hybrid": ("granitemoehybrid", GRANITE_HYBRID),
    "olmo2": ("olmo2", LLAMA),
    "olmo3": ("olmo3", OLMO3),
    "smollm3": ("smollm3", {**LLAMA, "pad_token_id": 7}),
    "nemotron-h": ("nemotron_h", NEMOTRON),
}


def stored_buffers(model):
    """DeepSeek's selection biases and Gemma 4's layer scalars, which get no gradient."""
    kinds = ("correction_bias", "layer_scalar")
    return [tensor for name, tensor in model.named_buffers() if name.endswith(kinds)]


def make_model(folder, family, **changes):
    """Writes the model, with norms and biases moved off the ones and zeros that hide faults."""
    kind, settings = FAMILIES[family]
    settings = {"vocab_size": VOCAB, "bos_token_id": 256, "eos_token_id": 256, **settings}
    settings = copy.deepcopy({**settings, "initializer_range": 0.08, **changes})
    if kind == "gemma4_text":
        settings["vocab_size_per_layer_input"] = settings["vocab_size"]
    config = transformers.AutoConfig.for_model(kind, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in [*model.parameters(), *stored_buffers(model)]:
            if parameter.dim() == 1:
                parameter += 0.1 * torch.randn_like(parameter)
        for name, parameter in model.named_parameters():
            if name.endswith("proj_bias"):  # gpt-oss's experts', large enough to reach its clamps.
                parameter.normal_(0, 4 if "gate_up" in name else 0.1)
            if name.endswith("A_log"):  # Some heads then remember all of a row.
                parameter.copy_(torch.linspace(-4, 2, len(parameter)))
            if name.endswith("conv1d.weight"):
                parameter.normal_(0, 0.5)
    model.save_pretrained(folder)
    write_byte_tokenizer(folder)
    return folder


def write_byte_tokenizer(folder):
    import tokenizers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    end = "<|endoftext|>"
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=end)
    wrapped.save_pretrained(folder)


def load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    return with_its_step_limits(model)


def with_its_step_limits(model):
    """For Nemotron-H, Transformers 5.17 ignores the configuration's."""
    for module in model.modules():
        if hasattr(module, "time_step_limit"):
            module.time_step_limit = model.config.time_step_limit
    return model


class InDouble(torch.overrides.TorchFunctionMode):
    """Keeps a model in fp64 where Transformers would cast to fp32."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widened, args), **{k: widened(v) for k, v in (kwargs or {}).items()})


def write_shard(path, tokens):
    header = np.zeros(256, np.int32)
    header[:3] = 20240520, 1, len(tokens)
    path.write_bytes(header.tobytes() + np.asarray(tokens, np.uint16).tobytes())
    return path


def random_tokens(count, vocab=VOCAB):
    return np.random.default_rng(1).integers(0, vocab, count)


def rows_of(tokens, seq):
    """[rows, seq + 1]: each row's inputs and, one further on, its targets."""
    return torch.as_tensor(tokens).unfold(0, seq + 1, seq)


def token_loss(model, rows):
    """The next-token loss, and the objective: that plus any weighted balance loss."""
    balance = getattr(model.config, "router_aux_loss_coef", 0)
    output = model(rows[:, :-1], **({"output_router_logits": True} if balance else {}))
    loss = torch.nn.functional.cross_entropy(
        output.logits.flatten(0, 1).float(), rows[:, 1:].flatten()
    )
    return loss, loss + (balance * output.aux_loss if balance else 0)


def write_examples(folder, lengths):
    """Prompts and completions of random letters, with these pairs of lengths."""
    rng = random.Random(0)
    texts = [["".join(rng.choices("abcdefg hij", k=k)) for k in pair] for pair in lengths]
    records = [{"prompt": f"p{prompt}", "completion": f"c{reply}"} for prompt, reply in texts]
    (folder / "examples.json").write_text(json.dumps(records))
    return folder / "examples.json"


def losses_alone(model, shown):
    """Each example's share of the mean loss, from a forward pass of its own."""
    supervised = sum(sum(example["learned"]) for example in shown)
    for example in shown:
        ids, learned = (torch.tensor(example[key]).to(model.device) for key in ("ids", "learned"))
        logits = model(ids[None, :-1], use_cache=False).logits[0]
        losses = torch.nn.functional.cross_entropy(logits.float(), ids[1:], reduction="none")
        yield (losses * learned[1:]).sum() / supervised


def torch_steps(model, batches, loss_of, lr, weight_decay=0.0, clip=1.0, eps=1e-8):
    """AdamW at a constant rate. Gives each step's loss and gradient norm."""
    trained = [p for p in model.parameters() if p.requires_grad]
    vectors = {p for name, p in model.named_parameters() if p.dim() == 1 or name.endswith("bias")}
    groups = [
        {"params": [p for p in trained if p not in vectors], "weight_decay": weight_decay},
        {"params": [p for p in trained if p in vectors], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=lr, eps=eps)
    history = []
    for batch in batches:
        loss, objective = loss_of(model, batch)
        objective.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, clip)
        optimizer.step()
        optimizer.zero_grad()
        history.append((loss.item(), norm.item()))
    return history


def magnifies_rounding(family):
    """In these families' gradient norms, which reach 20, PyTorch's own fp32 strays from fp64 by
    3e-4 over ten steps. With Adam's usual eps it strays by 2e-2, since a gradient that is only
    rounding is then scaled up to the full rate."""
    return family.startswith(("qwen3.5", "qwen3-next", "gemma4"))


def adam_eps(family):
    return 1e-4 if magnifies_rounding(family) else 1e-8


def assert_same_history(actual, expected, family):
    """Losses within 1e-4, and so the gradient norms, or for those families within 1e-4 of them."""
    loss_error, norm_error = abs(np.array(actual) - expected).max(0)
    assert loss_error <= 1e-4
    assert norm_error <= 1e-4 * (np.max(expected, 0)[1] if magnifies_rounding(family) else 1)


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def history(folder):
    return [(line["loss"], line["grad_norm"]) for line in metrics(folder)]


def weights(folder):
    (file,) = folder.glob("*model.safetensors")
    return load_file(file)


# One step with these moves each weight by minus its gradient: the update is lr * g / (|g| + eps).
GRADIENT_STEP = ["--steps", 1, "--lr", 2**30, "--eps", 2**30, "--clip", 0, "--schedule", "constant"]


def gradients_from(before, after):
    start, end = weights(before), weights(after)
    assert start.keys() == end.keys()
    return {name: start[name] - end[name] for name in start}


def stored_gradients(model, folder):
    """The model's gradients, under the names and in the layout that its files use."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.copy_(parameter.grad)
        for bias in stored_buffers(model):
            bias.zero_()
    model.save_pretrained(folder)
    return weights(folder)


def assert_close(actual, expected, tolerance=1e-4, floor=2e-7):
    """Each tensor within `tolerance` of its largest value. `floor` is the fp32 rounding of a weight
    near 1, through which a gradient is read. A recurrent layer's rates and steps reach 8."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        error = (actual[name] - wanted).abs().max().item()
        rounding = max(floor, 8 * 2e-7) if name.endswith(("A_log", "dt_bias")) else floor
        assert error <= tolerance * wanted.abs().max().item() + rounding, name


def master_weights(out, like):
    """The fp32 weights in a one-rank run's last checkpoint, laid out as those of `like`."""
    checkpoint = max((out / "checkpoints").iterdir())
    flat = load_file(checkpoint / "shard-00000.safetensors")
    transposed = json.loads((out / "config.json").read_text())["model_type"] == "gpt2"
    result = {name: torch.full_like(tensor, torch.nan) for name, tensor in like.items()}
    for r in json.loads((checkpoint / "shard-00000.json").read_text())["regions"]:
        whole = torch.atleast_2d(result[r["name"]]).flatten(1)
        if transposed and ".h." in r["name"] and like[r["name"]].dim() == 2:
            whole = whole.T
        part = whole[r["row"] : r["row"] + r["rows"], r["col"] : r["col"] + r["cols"]]
        part.copy_(flat[f"{r['bucket']}.master"][r["offset"] :][: part.numel()].view(part.shape))
    return result
