"""What commands write: it replaces nothing of the user's, and means what the run meant."""

import json
import os
import shutil

import families
import pytest
import tokenizers
import transformers
from byte_model import jsonl


@pytest.fixture
def job(tiny, shard):
    return ["--model", tiny("llama"), "--data", shard, "--seq", 16, "--device", "cpu"]


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "run.json", "config.json", "chat_template.jinja"]
)
def test_a_users_file_in_out_goes_only_under_overwrite(weft, job, tmp_path, name):
    (tmp_path / name).write_text("{}\n")
    call = ["train", *job, "--steps", 1, "--out", tmp_path]
    for again in [[], ["--resume"]]:
        assert f"already holds {name}" in weft.refusal(*call, *again)
    assert (tmp_path / name).read_text() == "{}\n"
    weft(*call, "--overwrite")
    assert not (tmp_path / "chat_template.jinja").exists()
    assert len(families.metrics(tmp_path)) == 1


def test_a_run_does_not_write_over_or_among_its_inputs(weft, job, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("x")
    call = ["train", *job, "--out", tmp_path, "--overwrite"]
    assert "writes" in weft.refusal(*call, "--chat-template", tmp_path / "chat_template.jinja")
    for data in [tmp_path, tmp_path / "*.jsonl"]:
        assert "data's own folder" in weft.refusal(*call, "--eval-data", data)


def test_a_file_is_replaced_only_by_one_of_its_kind(weft, job, tiny, tmp_path):
    notes, own = tmp_path / "notes.txt", tmp_path / "own"
    notes.write_text("mine")
    shutil.copy(notes, tmp_path / "text.txt")
    os.mkfifo(tmp_path / "pipe")
    tokenize = ["tokenize", "--model", tiny("llama"), "--data", tmp_path / "text.txt", "--out"]
    for call in [tokenize, ["eval", *job, "--timeline"]]:
        assert "exists, and is not" in weft.refusal(*call, notes)
        assert "ordinary file" in weft.refusal(*call, tmp_path / "pipe")
        own.write_text("")
        assert weft(*call, own) == weft(*call, own)
    assert "exists, and is not" in weft.refusal("probe", "--device", "cpu", "--out", notes)
    assert notes.read_text() == "mine"


def edit(path, **changes):
    merged = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not None}))


@pytest.mark.parametrize(("family", "named"), [("gpt2", None), ("mistral", "GPT2Tokenizer")])
def test_an_adapter_tokenizes_as_its_base_does(weft, tiny, shard, tmp_path, family, named):
    """In both, config.json decides the tokenizer's class, and an adapter has no such file."""
    base, out = shutil.copytree(tiny(family), tmp_path / "base"), tmp_path / "out"
    edit(base / "tokenizer_config.json", tokenizer_class=named, eos_token=None)
    core = tokenizers.Tokenizer.from_file(str(base / "tokenizer.json"))
    core.normalizer = tokenizers.normalizers.Lowercase()  # GPT2Tokenizer drops it.
    core.save(str(base / "tokenizer.json"))
    weft(
        "train",
        "--model",
        base,
        "--data",
        shard,
        "--seq",
        16,
        "--lora",
        2,
        "--steps",
        1,
        "--out",
        out,
    )

    (tmp_path / "data.jsonl").write_text(jsonl([{"prompt": "Q", "completion": "A"}]))
    ours = [
        weft("data", "--model", m, "--data", tmp_path / "data.jsonl")["shown"] for m in [base, out]
    ]
    assert ours[0] == ours[1]
    theirs = transformers.AutoTokenizer.from_pretrained(out)
    assert [*theirs("QA").input_ids, theirs.eos_token_id] == ours[0][0]["ids"]


def test_a_tokenizer_that_weft_lacks_does_not_cost_a_run_its_adapter(weft, job, tiny, tmp_path):
    base = shutil.copytree(tiny("llama"), tmp_path / "base")
    edit(base / "tokenizer_config.json", split_special_tokens=True)
    weft("train", *job, "--model", base, "--lora", 2, "--steps", 1, "--out", tmp_path / "out")
    assert (tmp_path / "out/adapter_config.json").exists()


def test_a_new_model_takes_its_tokenizers_end_and_must_keep_its_stages(weft, tiny, shard, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("llama"))
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    call = ["train", "--tokenizer", tmp_path / "tokenizer", "--from-scratch", "--data", shard]
    call += ["--seq", 16, "--steps", 1, "--out", tmp_path / "out", "--model"]
    assert "split text otherwise" in weft.refusal(*call, tiny("qwen2"))
    weft(*call, tiny("llama"))
    assert families.load(tmp_path / "out").generation_config.eos_token_id == tokenizer.eos_token_id
