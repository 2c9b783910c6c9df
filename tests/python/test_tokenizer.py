import json
import random
from pathlib import Path

import families
import pytest
from tokenizer_families import (
    FAMILIES,
    FRAGMENTS,
    TEKKEN_WORDS,
    family,
    hub_tokenizer,
    random_text,
    write_folder,
)
from tokenizers import Tokenizer
from transformers import AutoTokenizer

# The start of a text is treated in its own way, so there are several.
TEXTS = ["", " ", " the", "<s>the", "<s> a  1", "▁a", *(random_text(i, 1500) for i in (1, 2))]


def ids_of(weft, model, text, *flags):
    return weft("tokenize", "--model", model, *flags, input=text)["ids"]


def text_of(weft, model, ids):
    return weft("tokenize", "--model", model, "--decode", input=json.dumps(ids))["text"]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_file_gives_the_ids_and_text_of_tokenizers(weft, tmp_path, name):
    file = write_folder(tmp_path, name) / "tokenizer.json"
    peer = Tokenizer.from_file(str(file))
    long_enough_to_cut = random_text(3, 60_000)
    for text in [*TEXTS, long_enough_to_cut]:
        assert ids_of(weft, file, text) == peer.encode(text, add_special_tokens=False).ids

    text = TEXTS[-1]
    assert ids_of(weft, file, text, "--add-special") == peer.encode(text).ids
    noise = random.Random(0).choices(range(peer.get_vocab_size()), k=3000)
    for ids in [peer.encode(" the" + text, add_special_tokens=False).ids, noise]:
        assert text_of(weft, file, ids) == peer.decode(ids, skip_special_tokens=False)
    peer.encode_special_tokens = True
    assert ids_of(weft, file, text, "--special-as-text", "--add-special") == peer.encode(text).ids


def test_merges_may_be_strings(weft, tmp_path):
    spec = json.loads(family("gpt2").to_str())
    spec["model"]["merges"] = [" ".join(pair) for pair in spec["model"]["merges"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    assert ids_of(weft, tmp_path, TEXTS[-1]) == family("gpt2").encode(TEXTS[-1]).ids


@pytest.mark.parametrize("name", ["llama3", "llama2"])
def test_one_huge_word(weft, tmp_path, name):
    file = write_folder(tmp_path, name) / "tokenizer.json"
    text = "the" * 60_000 + " " * 200_000
    assert ids_of(weft, file, text) == family(name).encode(text, add_special_tokens=False).ids


LISTED = {"900": {"content": "weaver", "special": False, "normalized": False, "lstrip": True}}


@pytest.mark.parametrize(
    ("name", "model_type", "config"),
    [
        ("gpt2", "gpt2", {}),
        ("gpt2", "gpt2", {"add_prefix_space": True, "pad_token": "loom"}),
        ("smollm", "llama", {"tokenizer_class": "GPT2Tokenizer"}),
        ("llama3", "llama", {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "warp"}),
        ("llama3", "qwen2", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("llama3", "qwen3", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("qwen", "qwen3", {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": LISTED}),
        ("llama2", "llama", {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": False}),
        ("llama2", "llama", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        ("llama2", "llama", {"additional_special_tokens": ["weft"]}),
        ("llama2", "llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        ("llama2", "mistral", {"tokenizer_class": "LlamaTokenizer"}),
        ("mistral", "mistral", {"added_tokens_decoder": LISTED}),
        ("llama2", "gemma3", {}),
        ("gemma", "gemma2", {"tokenizer_class": "GemmaTokenizer"}),
        ("qwen", "qwen3_5", {}),
        ("granite", "granitemoehybrid", {"tokenizer_class": "GPT2Tokenizer"}),
        ("granite", "olmo2", {"tokenizer_class": "GPT2Tokenizer"}),
        ("deepseek", "deepseek_v3", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("llama2", "phi3", {"tokenizer_class": "LlamaTokenizer"}),
    ],
)
def test_a_folder_gives_the_ids_of_auto_tokenizer(weft, tmp_path, name, model_type, config):
    folder = write_folder(tmp_path, name, model_type, **config)
    peer = AutoTokenizer.from_pretrained(folder)
    for text in TEXTS[2:]:
        assert ids_of(weft, folder, text, "--add-special") == peer.encode(text)
    ids = peer.encode(" the" + TEXTS[-1], add_special_tokens=False)
    assert text_of(weft, folder, ids) == peer.decode(ids)


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "ibm-granite/granite-4.0-350m",
    ],
)
def test_real_tokenizers(weft, name):
    folder = hub_tokenizer(name)
    text = Path(__file__).read_text() + random_text(4, 20_000)
    assert ids_of(weft, folder, text) == AutoTokenizer.from_pretrained(folder).encode(text)
    file = folder / "tokenizer.json"
    assert ids_of(weft, file, text) == Tokenizer.from_file(str(file)).encode(text).ids


@pytest.mark.parametrize("lora", [[], ["--lora", 2]])
def test_a_class_that_weft_overrules_is_not_saved(weft, tmp_path, lora):
    """DeepSeek's Llamas name SentencePiece's class beside a byte-level vocabulary."""
    folder = families.make_model(tmp_path / "model", "llama", vocab_size=760)
    family("llama3").save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    text = "The loom weaves the warp."
    (tmp_path / "a.txt").write_text(text * 5)
    data = ["--data", tmp_path / "a.txt", "--seq", 8, "--batch", 1, "--steps", 1]
    weft("train", "--model", folder, *data, *lora, "--out", tmp_path / "out")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "out").encode(text, add_special_tokens=False)
    assert theirs == ids_of(weft, folder, text) == ids_of(weft, tmp_path / "out", text)


@pytest.mark.parametrize("name", ["qwen3.5", "llama3"])
def test_a_published_pattern_that_is_wrong_is_neither_used_nor_saved(weft, tmp_path, name):
    """Qwen3.5 names Qwen2's class, and some of Mistral's files have Llama 3's pattern."""
    folder = families.make_model(tmp_path / "model", "qwen3", vocab_size=1800)
    right = spec = json.loads(family(name).to_str())
    if name == "llama3":
        first = ["<unk>", "<s>", "</s>", "[INST]", *(f"<SPECIAL_{i}>" for i in range(4, 1000))]
        rest = sorted(spec["model"]["vocab"], key=lambda token: token != "Ā")
        spec["model"]["vocab"] = {token: i for i, token in enumerate(first + rest)}
        listed = spec["added_tokens"][0]
        spec["added_tokens"] = [{**listed, "id": i, "content": first[i]} for i in range(4)]
        spec["post_processor"] = None
        right = json.loads(json.dumps(spec))
        right["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = TEKKEN_WORDS
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    named = "Qwen2Tokenizer" if name == "qwen3.5" else "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named}))
    text = random_text(5, 1500, FRAGMENTS)
    expected = Tokenizer.from_str(json.dumps(right)).encode(text).ids
    assert AutoTokenizer.from_pretrained(folder).encode(text) != expected
    weft("export", "--model", folder, "--out", tmp_path / "out")
    assert ids_of(weft, folder, text) == expected
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode(text) == expected
