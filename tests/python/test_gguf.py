"""GGUF files, as the `gguf` package reads them, and as llama.cpp runs them if it is here."""

import json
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
from transformers import AutoTokenizer

REFUSED = list(families.FAMILIES)[list(families.FAMILIES).index("gemma3") :]
WRITTEN = [family for family in families.FAMILIES if family not in REFUSED]
# llama.cpp has no sliding window for these, and no dense layers among experts.
CHANGES = {
    "mistral": {"sliding_window": 100},
    "qwen2": {"use_sliding_window": False},
    "qwen2-moe": {"mlp_only_layers": []},
    "llama-yarn": {"head_dim": 16},
}
ARCHITECTURES = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}
TOKENIZERS = {
    "gpt2": "gpt-2",
    "smollm": "smollm",
    "llama3": "llama-bpe",
    "qwen": "qwen2",
    "tekken": "tekken",
    "llama2": None,
    "mistral": None,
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


@pytest.fixture
def model(tmp_path, family):
    return families.make_model(tmp_path / "model", family, **CHANGES.get(family, {}))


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


@pytest.mark.parametrize("family", REFUSED)
def test_other_blocks_are_refused(weft, tiny, tmp_path, family):
    message = weft.refusal("export", "--model", tiny(family), "--out", tmp_path / "model.gguf")
    assert "writes no GGUF" in message


@pytest.mark.parametrize("family", WRITTEN)
def test_every_tensor_and_size(export, model, family):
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


@pytest.mark.parametrize("family", WRITTEN)
def test_llama_cpp_gives_the_same_logits(export, model, tmp_path, family):
    export(model)
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1]
    saving = ["--save-logits", "--logits-output-dir", tmp_path]
    prompt = "A prompt of some length, so that positions and their scaling matter to the result."
    llama_cpp("llama-debug", "-m", tmp_path / "model.gguf", "-p", prompt, *exact, *saving)
    ids = np.fromfile(tmp_path / "llamacpp-model-tokens.bin", np.int32)
    assert len(ids) == len(prompt)
    expected = families.load(model)(torch.tensor(ids)[None].long()).logits[0, -1].detach()
    # Its GELU looks fp16 values up in a table, which errs by 2^-11 of each.
    tolerance = 2**-11 * 4 * expected.abs().max() if family == "gpt2" else 1e-4
    actual = np.fromfile(tmp_path / "llamacpp-model.bin", np.float32)
    np.testing.assert_allclose(actual, expected, atol=float(tolerance), rtol=0)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_llama_cpp_gives_the_same_ids(export, tmp_path, name):
    tokenizer = with_tokenizer(tmp_path / "model", name)
    export(tmp_path / "model")
    text = "The weaver's loom, 4567 threads!?\n\nWE'LL  don't café 日本語 🧶 Ω warp"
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
