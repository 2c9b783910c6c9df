"""GGUF files, as the `gguf` package reads them, and as llama.cpp runs them if it is here."""

import functools
import json
import re
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import families
import gguf
import numpy as np
import pytest
import tokenizer_families
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import save_file
from test_chat_turns import TOOL, assistant, call, prompt_of, read, result, user
from tokenizers import Tokenizer
from transformers import AutoTokenizer

YARN = families.TRAINED_ON_32
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_value_head_dim": 12,
}
DEEPSEEK_YARN = families.rope("yarn", **YARN, mscale=0.7, mscale_all_dim=0.7)
# What each tiny family must change for llama.cpp to run it. The prompt is shorter than 100 tokens.
CHANGES = {
    "mistral": {"sliding_window": 100},
    "qwen2": {"use_sliding_window": False},
    "qwen2-moe": {"mlp_only_layers": []},
    "llama-yarn": {"head_dim": 16},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3": {"query_pre_attn_scalar": 32},
    "lfm2": {"conv_bias": False},
    "deepseek-v3": DEEPSEEK_YARN,
    "qwen3.5": DELTA_NET,
    "qwen3.5-moe": DELTA_NET,
    "qwen3-next": DELTA_NET,
    "gpt-oss": families.rope("yarn", **YARN, truncate=True),
    "glm": {"head_dim": 16},
    "glm4": {"head_dim": 16},
    "granite-hybrid": {"mamba_d_state": 8, "time_step_limit": [0.0, float("inf")]},
    "ministral": {"sliding_window": 100},
    "phi3": {"sliding_window": 100},
    "nemotron-h": {"hybrid_override_pattern": "ME*EM"},
}
# Settings that take another path through the exporter, on top of those.
VARIANTS = {
    "deepseek-v3 with plain queries and halves": {"q_lora_rank": None, "rope_interleave": False},
    "gemma3 as deep as the 27B": {
        "num_hidden_layers": 62,
        "layer_types": None,
        "query_pre_attn_scalar": 16,
    },
    "gemma4 without a cap": {"final_logit_softcapping": None, "tie_word_embeddings": False},
    "granite-hybrid without experts": {
        "num_local_experts": 0,
        "mamba_conv_bias": False,
        "position_embedding_type": "rope",
    },
    "granite-hybrid without Mamba": {"layer_types": ["full_attention"] * 4},
    "ministral3 as published": families.rope(
        "yarn", **YARN, llama_4_scaling_beta=0.5, mscale=1.0, mscale_all_dim=1.0
    ),
    "nemotron-h without experts": {"hybrid_override_pattern": "M-*-M", "mlp_bias": True},
    "olmo2 tied": {"tie_word_embeddings": True},
    "phi3 in a short context": {
        "original_max_position_embeddings": 256,
        "max_position_embeddings": 1024,
        "sliding_window": None,
    },
}
PROMPT = "A prompt of some length, so that positions and their scaling matter to the result."
# The families whose tensors the `gguf` package's table of names is enough to find.
PLAIN = list(families.FAMILIES)[: list(families.FAMILIES).index("gemma3")]
ARCHITECTURES = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}
TOKENIZERS = {
    "gpt2": "gpt-2",
    "smollm": "smollm",
    "llama3": "llama-bpe",
    "qwen": "qwen2",
    "tekken": "tekken",
    "qwen3.5": "qwen35",
    "gpt-oss": "gpt-4o",
    "granite": "dbrx",
    "deepseek": "deepseek-v3",
    "llama2": None,
    "mistral": None,
    "gemma": None,
}


@pytest.fixture
def export(weft, tmp_path):
    def run(model, *options):
        file = tmp_path / "model.gguf"
        weft("export", "--model", model, "--format", "gguf", "--out", file, *options)
        reader = gguf.GGUFReader(file)
        fields = {key: field.contents() for key, field in reader.fields.items()}
        return fields, {tensor.name: tensor for tensor in reader.tensors}

    return run


@pytest.fixture(scope="module")
def runnable(tiny, tmp_path_factory):
    """`runnable(case)` is a tiny model that llama.cpp can run, of a family or of a variant."""

    @functools.cache
    def make(case):
        family = case.split()[0]
        changes = CHANGES.get(family, {}) | VARIANTS.get(case, {})
        if not changes:
            return tiny(family)
        return families.make_model(tmp_path_factory.mktemp(family), family, **changes)

    return make


def with_tokenizer(folder, name):
    families.make_model(folder, "llama", vocab_size=760, num_hidden_layers=1)
    tokenizer = tokenizer_families.family(name)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer


def expected_tensors(folder, architecture):
    """By the `gguf` package's own table of names."""
    config = families.load(folder).config
    table = gguf.get_tensor_name_map(ARCHITECTURES[architecture], config.num_hidden_layers)
    found = {}
    for name, values in sorted(families.weights(folder).items()):
        if architecture == "gpt2" and ".h." in name and values.dim() == 2:
            values = values.T
        if architecture == "llama" and (".q_proj" in name or ".k_proj" in name):
            halves = values.unflatten(0, (-1, 2, 8))  # Heads are 16 wide.
            values = halves.transpose(1, 2).flatten(0, 2)
        if ".experts." in name:
            block, rest = name.split(".experts.")
            name = f"{block}.experts.{rest.split('.', 1)[1]}"
            name = name.replace("model.", "").replace("block_sparse_moe", "feed_forward")
            name = name if "feed_forward" in name else f"model.{name}"
        found.setdefault(table.get_name(name, [".weight", ".bias"]), []).append(values)
    return {name: torch.stack(parts).squeeze().numpy() for name, parts in found.items()}


def llama_cpp(program, *arguments):
    if not shutil.which(program):
        pytest.skip("llama.cpp is not installed")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def llama_cpp_logits(file, *options):
    """The prompt's ids, and the logits of its last token."""
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "-c", 256]
    saving = ["--save-logits", "--logits-output-dir", file.parent]
    llama_cpp("llama-debug", "-m", file, "-p", PROMPT, *exact, *saving, *options)
    ids = np.fromfile(file.parent / f"llamacpp-{file.stem}-tokens.bin", np.int32)
    logits = np.fromfile(file.parent / f"llamacpp-{file.stem}.bin", np.float32)
    return torch.tensor(ids)[None].long(), logits


def assert_same_logits(file, model, *options):
    ids, actual = llama_cpp_logits(file, *options)
    assert ids.shape[1] == len(PROMPT)
    expected = model(ids).logits[0, -1].detach()
    # llama.cpp looks GELU up in a table, from fp16 to fp16. What that rounding does to these logits
    # is measured by rounding in the same way here. Its own errors are another draw of the same
    # noise, so four times as much is allowed.
    for module in model.modules():
        if "GELU" in type(module).__name__:
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].half().float())
            module.register_forward_hook(lambda _, inputs, output: output.half().float())
    rounded = model(ids).logits[0, -1].detach()
    rounding = (rounded - expected).abs().max().item()
    np.testing.assert_allclose(actual, expected, atol=1e-4 + 4 * rounding, rtol=0)


@pytest.mark.parametrize("family", PLAIN)
def test_every_tensor_and_size(export, runnable, family):
    model = runnable(family)
    fields, tensors = export(model)
    architecture = fields["general.architecture"]
    if family == "llama3":
        plain = 500.0 ** -(np.arange(8) / 8)
        scaled = families.load(model).model.rotary_emb.inv_freq
        np.testing.assert_allclose(plain / tensors.pop("rope_freqs.weight").data, scaled, rtol=1e-6)
    np.testing.assert_equal(
        {name: np.array(tensor.data) for name, tensor in tensors.items()},
        expected_tensors(model, architecture),
    )
    config = families.load(model).config
    sizes = {
        "block_count": 4,
        "context_length": 100 if family == "mistral" else 128,
        "embedding_length": config.hidden_size,
        "attention.head_count_kv": getattr(config, "num_key_value_heads", 4),
        "expert_used_count": getattr(config, "num_experts_per_tok", None),
        "rope.freq_base": getattr(config, "rope_parameters", {}).get("rope_theta"),
        "rope.scaling.factor": {"llama-linear": 2, "llama-yarn": 4}.get(family),
    }
    assert {key: fields.get(f"{architecture}.{key}") for key in sizes} == sizes


@pytest.mark.parametrize("precision", ["f16", "bf16", "q8_0"])
def test_each_precision_rounds_as_gguf_does(export, tiny, precision):
    fields, tensors = export(tiny("mixtral"), "--precision", precision)
    assert fields["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{precision.upper()}"]
    for name, values in expected_tensors(tiny("mixtral"), "llama").items():
        kind = Type[precision.upper()]
        if values.ndim == 1 or "gate_inp" in name:
            kind = Type.F32
        elif kind == Type.Q8_0 and values.shape[-1] % 32:
            kind = Type.F16
        assert tensors[name].tensor_type == kind, name
        assert tensors[name].data.tobytes() == gguf.quantize(values, kind).tobytes(), name


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_tokenizer_and_the_template(export, tmp_path, name):
    tokenizer = with_tokenizer(tmp_path / "model", name)
    template = "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    (tmp_path / "model/chat_template.jinja").write_text(template)
    fields = export(tmp_path / "model")[0]
    assert fields["tokenizer.chat_template"] == template
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in fields.items()}
    assert own.get("pre") == TOKENIZERS[name]
    for token, i in tokenizer.get_vocab(with_added_tokens=False).items():
        assert own["tokens"][i] == (f"[PAD{i}]" if "\0" in token else token)
    assert len(set(own["tokens"])) == 760
    types = dict(zip(own["tokens"], own["token_type"], strict=True))
    assert [types[token] for token in ["a", "<s>", "<think>", "[PAD759]"]] == [1, 3, 4, 5]
    ends = [own["tokens"][own[f"{role}_token_id"]] for role in ["bos", "eos", "eot"]]
    assert ends == ["<s>", "</s>", "<|im_end|>"]
    assert own["add_bos_token"] == (tokenizer.encode("").tokens[:1] == ["<s>"])
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    if TOKENIZERS[name]:
        assert own["merges"] == [" ".join(pair) for pair in merges]
    else:
        made = list(dict.fromkeys(tokenizer.token_to_id("".join(pair)) for pair in merges))
        assert np.all(np.diff(np.array(own["scores"])[made]) < 0)
        assert types["<0x0A>"] == 6


def test_what_llama_cpp_would_get_wrong_is_refused(weft, tiny, tmp_path):
    def refusal(model, *options):
        call = ["export", "--model", model, "--format", "gguf", "--out", tmp_path / "a.gguf"]
        return weft.refusal(*call, *options)

    assert "dense layers" in refusal(tiny("qwen2-moe"))
    assert "activation" in refusal(families.make_model(tmp_path / "a", "llama", hidden_act="relu"))
    with_tokenizer(tmp_path / "b", "splits")
    assert "splits words" in refusal(tmp_path / "b")
    huge = shutil.copytree(tiny("llama"), tmp_path / "c")
    save_file({k: 1e6 * v for k, v in families.weights(huge).items()}, huge / "model.safetensors")
    assert "Use bf16" in refusal(huge, "--precision", "f16")
    assert "needs --format gguf" in refusal(huge, "--format", "hf", "--precision", "q8_0")
    assert "is a folder" in refusal(huge, "--out", tmp_path)
    assert not list(tmp_path.glob("*.gguf*"))


# With its tiny configuration as it is, or with these changes to one that llama.cpp can run.
@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("gemma3", None, "query_pre_attn_scalar but 32"),
        ("lfm2", None, "conv_bias"),
        ("deepseek-v3", None, "mscale"),
        ("qwen3.5", None, "linear_value_head_dim"),
        ("granite-hybrid", None, "time_step_limit"),
        ("granite-hybrid", {"mamba_d_state": 12}, "mamba_d_state"),
        ("glm4", None, "head_dim"),
        ("nemotron-h", None, "dense layers"),
        ("qwen3.5", {"layer_types": families.DELTA_NET["layer_types"]}, "layer_types"),
        ("qwen3-next", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("gemma4", {"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ("gpt-oss", {"layer_types": ["full_attention", "sliding_attention"] * 2}, "layer_types"),
        ("gpt-oss", families.rope("yarn", **YARN, beta_slow=0.1), "beta_slow"),
        ("glm4-moe-lite", {"mlp_layer_types": ["sparse", "dense"] * 2}, "dense layers"),
        ("granite-hybrid", {"mamba_n_groups": 2}, "mamba_n_groups"),
        ("olmo2", {"attention_bias": True}, "attention_bias"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}, "no_rope_layers"),
        ("qwen3", families.rope("longrope", short_factor=[1] * 16, long_factor=[2] * 16), "rope_"),
    ],
)
def test_a_setting_that_llama_cpp_lacks_is_refused(weft, tiny, tmp_path, family, changes, named):
    model = tiny(family)
    if changes:
        model = families.make_model(tmp_path / "m", family, **CHANGES.get(family, {}) | changes)
    message = weft.refusal("export", "--model", model, "--out", tmp_path / "model.gguf")
    assert "can't be a GGUF" in message and named in message


@pytest.mark.parametrize("case", [*families.FAMILIES, *VARIANTS])
def test_llama_cpp_gives_the_same_logits(weft, runnable, tmp_path, case):
    weft("export", "--model", runnable(case), "--out", tmp_path / "model.gguf")
    assert_same_logits(tmp_path / "model.gguf", families.load(runnable(case)))


def test_a_wrapper_exports_its_text_model(weft, runnable, tmp_path):
    text = runnable("gemma4")
    wrapper = shutil.copytree(text, tmp_path / "wrapper")
    config = {"model_type": "gemma4", "text_config": json.loads((text / "config.json").read_text())}
    (wrapper / "config.json").write_text(json.dumps(config))
    stored = families.weights(text).items()
    stored = {name.replace("model.", "model.language_model.", 1): t for name, t in stored}
    save_file({**stored, "model.vision_tower.weight": torch.ones(3)}, wrapper / "model.safetensors")
    for folder in (text, wrapper):
        weft("export", "--model", folder, "--out", tmp_path / f"{folder.name}.gguf")
    assert (tmp_path / "wrapper.gguf").read_bytes() == (tmp_path / f"{text.name}.gguf").read_bytes()


def test_gpt_oss_is_written_with_the_ramp_that_llama_cpp_has(weft, tiny, runnable, tmp_path):
    done = weft.run("export", "--model", tiny("gpt-oss"), "--out", tmp_path / "model.gguf")
    assert "warning" in done.stderr and "truncate" in done.stderr
    assert_same_logits(tmp_path / "model.gguf", families.load(runnable("gpt-oss")))


@pytest.mark.parametrize(
    "family",
    ["qwen3.5-moe", "gemma4", "gemma4-moe", "gpt-oss", "deepseek-v3", "nemotron-h", "lfm2"],
)
def test_llama_cpp_runs_other_blocks_in_8_bits(export, runnable, tmp_path, family):
    exact = {name: np.array(tensor.data) for name, tensor in export(runnable(family))[1].items()}
    for name, tensor in export(runnable(family), "--precision", "q8_0", "--overwrite")[1].items():
        kind = Type.F16 if exact[name].shape[-1] % 32 else Type.Q8_0
        if exact[name].ndim == 1 or re.search(r"gate_inp|bias|norm|conv(1d)?.weight|_[ad]$", name):
            kind = Type.F32
        assert tensor.tensor_type == kind, name
        assert tensor.data.tobytes() == gguf.quantize(exact[name], kind).tobytes(), name
    assert np.isfinite(llama_cpp_logits(tmp_path / "model.gguf")[1]).all()


@pytest.mark.parametrize("name", TOKENIZERS)
def test_llama_cpp_gives_the_same_ids(export, tmp_path, name):
    tokenizer = with_tokenizer(tmp_path / "model", name)
    export(tmp_path / "model")
    text = "The weaver's loom, 4567 threads!?\n\nWE'LL  don't café 日本語 🧶 Ω warp"
    ids = llama_cpp("llama-tokenize", "-m", tmp_path / "model.gguf", "-p", text, "--ids")
    assert json.loads(ids) == tokenizer.encode(text).ids


def rewrite_tokenizer(folder, change):
    file = folder / "tokenizer.json"
    spec = json.loads(file.read_text())
    change(spec)
    file.write_text(json.dumps(spec))
    return Tokenizer.from_file(str(file))


@pytest.mark.parametrize("adds_bos", [True, False])
def test_gemmas_tokenizer_merges_by_rank(export, tmp_path, adds_bos):
    def as_gemma(spec):
        """Newlines merge only with each other, and a run of spaces is an added token too."""
        model = spec["model"]
        model["merges"] = [[a, b] for a, b in model["merges"] if (a[-1] == "\n") == (b[0] == "\n")]
        spaces = {"id": model["vocab"]["▁▁"], "content": "▁▁", "special": False}
        spec["added_tokens"].append(spec["added_tokens"][0] | spaces)
        spec["post_processor"] = spec["post_processor"] if adds_bos else None

    with_tokenizer(tmp_path / "model", "gemma")
    tokenizer = rewrite_tokenizer(tmp_path / "model", as_gemma)
    (tmp_path / "model/chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    assert export(tmp_path / "model")[0]["tokenizer.ggml.model"] == "gemma4"
    pool = [piece for piece in tokenizer_families.FRAGMENTS if piece not in "\0▁"] + ["Ω"]
    text = tokenizer_families.random_text(1, 500, pool)
    with llama_server(tmp_path / "model.gguf") as post:
        prompt = post("/apply-template", messages=[user(text)])["prompt"]
        ids = post("/tokenize", content=prompt, add_special=True)["tokens"]
        assert ids == tokenizer.encode("<s>" + text, add_special_tokens=False).ids
        bias = [[tokenizer.token_to_id("▁▁"), 100]]
        assert post("/completion", prompt="a", n_predict=1, logit_bias=bias)["content"] == "  "


def test_phi3s_added_tokens_strip_the_whitespace_after_them(export, tmp_path):
    def as_phi3(spec):
        spec["added_tokens"] = [token for token in spec["added_tokens"] if token["special"]]
        for token in spec["added_tokens"]:
            token["rstrip"] = token["content"] not in ["<unk>", "<s>", "<|endoftext|>"]

    with_tokenizer(tmp_path / "model", "llama2")
    tokenizer = rewrite_tokenizer(tmp_path / "model", as_phi3)
    export(tmp_path / "model")
    text = "<|im_start|>\nthe loom<|im_end|>\n<|im_start|>\nwarp<|endoftext|>\nweft"
    ids = llama_cpp("llama-tokenize", "-m", tmp_path / "model.gguf", "-p", text, "--ids")
    assert json.loads(ids) == tokenizer.encode(text).ids


def test_the_name_of_the_file_changes_nothing(weft, tmp_path):
    """llama.cpp would take a model with phi3 in its name for Phi-3."""
    tokenizer = with_tokenizer(tmp_path / "model", "qwen")
    file = tmp_path / "delphi3.gguf"
    weft("export", "--model", tmp_path / "model", "--format", "gguf", "--out", file)
    ids = llama_cpp("llama-tokenize", "-m", file, "-p", "<|im_end|> a", "--ids")
    assert json.loads(ids) == tokenizer.encode("<|im_end|> a").ids


@contextmanager
def llama_server(file):
    """Gives a function that posts JSON to a server on this machine."""
    if not shutil.which("llama-server"):
        pytest.skip("llama.cpp is not installed")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        with opener.open(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode()) as answer:
            return json.load(answer)

    command = ["llama-server", "-m", file, "--port", port, "-t", 1, "-c", 128, "-np", 1]
    log = file.with_suffix(".log")
    with log.open("w") as out, subprocess.Popen(map(str, command), stderr=out) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    post("/tokenize", content="")
                    break
                time.sleep(0.05)
            assert server.poll() is None, log.read_text()[-2000:]
            yield post
        finally:
            server.kill()


def test_llama_cpp_stops_at_every_end_token(weft, export, tmp_path):
    with_tokenizer(tmp_path / "model", "gpt2")
    ends = [300, 301, 302, 303, 304]
    generation = tmp_path / "model/generation_config.json"
    generation.write_text(json.dumps({"eos_token_id": ends}))
    assert export(tmp_path / "model")[0]["tokenizer.ggml.eom_token_id"] == 301
    with llama_server(tmp_path / "model.gguf") as post:
        for token in [*ends, 305]:
            forced = post("/completion", prompt="a", n_predict=3, logit_bias=[[token, 100]])
            assert forced["stop_type"] == ("eos" if token in ends else "limit")
    generation.write_text(json.dumps({"eos_token_id": [*ends, 305]}))
    arguments = ["--model", tmp_path / "model", "--format", "gguf", "--out", tmp_path / "b.gguf"]
    assert "end tokens" in weft.refusal("export", *arguments)


def test_llama_cpp_shows_an_added_token_in_a_reply(weft, export, tmp_path):
    size = with_tokenizer(tmp_path / "base", "gpt2").get_vocab_size()
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "a", "completion": "<yes>"}))
    job = ["--model", tmp_path / "base", "--data", tmp_path / "data.jsonl", "--device", "cpu"]
    weft("train", *job, "--add-tokens", "<yes>", "--out", tmp_path / "model")
    export(tmp_path / "model")
    with llama_server(tmp_path / "model.gguf") as post:
        assert post("/tokenize", content="<yes>")["tokens"] == [size]
        forced = post("/completion", prompt="a", n_predict=1, logit_bias=[[size, 100]])
        assert forced["content"] == "<yes>"


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
INSTRUCTIONS = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}{% endfor %}"
)


# llama-server sets both of these variables itself.
SETTINGS = "{{ date_string | default('1 May') }}{{ 'quick' if enable_thinking is false }}"


@pytest.mark.parametrize(
    ("name", "template", "config"),
    [
        ("llama3", SETTINGS + CHATML, {}),  # The tokenizer adds BOS, and the template doesn't.
        ("mistral", "<s>" + INSTRUCTIONS, {}),
        ("mistral", "Chat:" + INSTRUCTIONS, {}),
        ("llama2", "<s>" + INSTRUCTIONS, {}),
        ("llama2", "<s>" + INSTRUCTIONS, {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
    ],
)
def test_llama_server_prompts_with_the_ids_of_training(
    weft, export, tmp_path, name, template, config
):
    folder = tmp_path / "model"
    with_tokenizer(folder, name)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    (folder / "chat_template.jinja").write_text(template)
    messages = [{"role": "system", "content": "Be brief."}, user("the loom")]
    messages += [assistant("", tool_calls=[call("Oslo")]), result("3"), assistant("warp")]
    record = {"messages": [*messages, user("and"), assistant("weft")], "tools": [TOOL]}
    found = read(weft, folder, [record], "--template-arg", "enable_thinking=false")
    (folder / "chat_template.jinja").write_text(found["chat_template"])
    expected = prompt_of(AutoTokenizer.from_pretrained(folder), record, 6)
    assert found["shown"][-1]["ids"][: len(expected)] == expected

    export(folder)
    with llama_server(tmp_path / "model.gguf") as post:
        text = post("/apply-template", messages=record["messages"][:6], tools=[TOOL])["prompt"]
        assert post("/tokenize", content=text, add_special=True)["tokens"] == expected
