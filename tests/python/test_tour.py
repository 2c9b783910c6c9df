"""A short tour of the commands. `./run sanitize` takes the sanitized program on it, so it goes for
many paths with little arithmetic, and leaves exact values to the other files."""

import json
import math
import shutil
import signal

import families
import pytest
from byte_model import TEMPLATE, jsonl
from conftest import ROOT
from runs import running
from serving import serving

CPU = ["--device", "cpu", "--threads", 1]
STEP = [*CPU, "--batch", 2, "--seq", 16]
CHATS = [
    {"messages": [{"role": "user", "content": "q" * i}, {"role": "assistant", "content": "a" * i}]}
    for i in range(1, 7)
]


@pytest.fixture(autouse=True)
def findings_have_their_own_status(monkeypatch):
    """By default it is 1, which a stopped run has too."""
    monkeypatch.setenv("ASAN_OPTIONS", "exitcode=70")
    monkeypatch.setenv("UBSAN_OPTIONS", "exitcode=70:print_stacktrace=1")


@pytest.fixture
def chat_model(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_family_trains_and_generates(weft, tiny, shard, tmp_path, family):
    job = ["--model", tiny(family), "--data", shard, *STEP, "--steps", 1, "--precision", "fp32"]
    assert math.isfinite(weft("train", *job, "--recompute", "selective", "--out", tmp_path)["loss"])
    assert weft("generate", "--model", tmp_path, *CPU, "--prompt", "ab", "--max-tokens", 2)["ids"]


def test_a_run_is_stopped_killed_resumed_and_reported(weft, tiny, shard, tmp_path):
    out = tmp_path / "out"
    job = ["train", "--model", tiny("llama"), "--data", shard, *STEP, "--out", out, "--resume"]
    job += ["--schedule", "constant", "--save-every", 2, "--eval-data", shard, "--eval-steps", 1]
    for sent, status in ((signal.SIGTERM, 1), (signal.SIGKILL, -signal.SIGKILL)):
        logged = len(families.metrics(out)) if out.exists() else 0
        with running(weft, [*job, "--steps", 10**6], out, logged + 3) as process:
            process.send_signal(sent)
            said = process.communicate(timeout=120)[1]
            assert process.returncode == status, said
    steps = (out / "metrics.jsonl").read_text().count("\n") + 2
    weft(*job, "--steps", steps)
    assert [line["step"] for line in families.metrics(out)] == list(range(1, steps + 1))
    assert "--steps" in weft.refusal(*job, "--steps", 1)

    checkpoint = max((out / "checkpoints").iterdir())
    assert weft("eval", "--model", checkpoint, "--data", shard, *STEP)["tokens"]
    weft("report", out, ROOT / "tests/fixtures/report-version-1", "--out", tmp_path / "report.html")
    assert "<html" in (tmp_path / "report.html").read_text()


def test_an_adapter_is_trained_merged_and_talked_to(weft, chat_model, tmp_path):
    (tmp_path / "chats.jsonl").write_text(jsonl(CHATS))
    out, merged = tmp_path / "out", tmp_path / "merged"
    job = ["--model", chat_model, "--data", tmp_path / "chats.jsonl", *CPU, "--steps", 2]
    job += ["--lora", 4, "--add-tokens", "<tool>", "--precision", "bf16", "--recompute", "full"]
    assert math.isfinite(weft("train", *job, "--out", out)["loss"])
    weft("export", "--model", out, "--out", merged)
    weft("export", "--model", merged, "--format", "gguf", "--out", tmp_path / "model.gguf")
    assert (tmp_path / "model.gguf").read_bytes().startswith(b"GGUF")
    sampling = ["--max-tokens", 3, "--top-k", 5, "--top-p", 0.9, "--repetition-penalty", 1.2]
    assert len(weft("chat", "--model", out, *CPU, *sampling, input="a\nb\n")["messages"]) == 4


def test_a_model_is_served(weft, chat_model):
    with serving(weft, "--model", chat_model, "--sequences", 2) as server:
        fields = {"messages": CHATS[0]["messages"][:1], "n": 3, "max_tokens": 3, "stop": "ab"}
        fields |= {"logprobs": True, "response_format": {"type": "json_object"}}
        for stream in (False, True):
            server.send({**fields, "stream": stream}, "/v1/chat/completions").close()
            assert server.ask({**fields, "stream": stream}, "/v1/chat/completions")[0] == 200
        assert server.ask({"prompt": "ab", "echo": True, "logprobs": 2, "max_tokens": 2})[0] == 200
        assert server.ask(b"{")[0] == 400


@pytest.mark.parametrize("lora", [0, 4])
def test_dpo(weft, chat_model, tmp_path, lora):
    pairs = tmp_path / "pairs.json"
    pairs.write_text(json.dumps([{"prompt": "q", "chosen": "aa", "rejected": "b"}] * 4))
    job = ["--model", chat_model, "--data", pairs, *STEP, "--steps", 2, "--lora", lora]
    weft("train", *job, "--precision", "fp32", "--out", tmp_path / "out")
    assert families.history(tmp_path / "out")[0][0] == pytest.approx(math.log(2), abs=1e-4)


def test_fp8(weft, shard, tmp_path):
    model = families.make_model(tmp_path / "model", "llama", intermediate_size=96)
    job = ["--model", model, "--data", shard, *STEP, "--steps", 2, "--precision", "fp8"]
    assert math.isfinite(weft("train", *job, "--out", tmp_path / "out")["loss"])


def test_two_ranks_resume_under_other_layouts(weft, tiny, shard, tmp_path):
    job = ["train", "--model", tiny("qwen2-moe"), "--data", shard, *STEP, "--precision", "fp32"]
    job += ["--schedule", "constant", "--ranks", 2, "--out", tmp_path, "--resume"]
    layouts = [("zero=3", 1), ("ep=2", 1), ("tp=2", 2), ("pp=2", 2)]
    for step, (layout, accum) in enumerate(layouts, 1):
        weft(*job, "--layout", layout, "--accum", accum, "--steps", step)
    assert [line["step"] for line in families.metrics(tmp_path)] == [1, 2, 3, 4]


def test_llmc_files_and_token_shards(weft, tiny, tmp_path):
    model, text, tokens = tmp_path / "model.bin", tmp_path / "text.txt", tmp_path / "tokens.bin"
    text.write_text("Warp and weft. " * 5)
    weft("tokenize", "--model", tiny("gpt2"), "--data", text, "--out", tokens)
    weft("export", "--model", tiny("gpt2"), "--format", "llmc", "--out", model)
    assert math.isfinite(weft("eval", "--model", model, "--data", tokens, *STEP)["loss"])


def test_a_job_is_planned_and_deployed(weft, tiny, tmp_path):
    job = ["--model", tiny("llama"), "--seq", 16]
    machine = ["--machine", ROOT / "tests/fixtures/machines/version-1.ini", "--devices", 2]
    assert weft("plan", *job, *machine, "--global-batch", 4, "--out", tmp_path)["plans"]
    weft("report", tmp_path, "--out", tmp_path / "report.html")
    train = ["--", "train", *job, "--data", "/data", "--out", "/runs/a"]
    for target in (["slurm"], ["kubernetes", "--image", "weft", "--volume", "runs:/runs"]):
        done = weft.run("deploy", *target, *train)
        assert done.returncode == 0 and "train" in done.stdout, done.stderr


def test_replies_are_written_resumed_and_scored(weft, chat_model, tmp_path):
    data, out = tmp_path / "chats.jsonl", tmp_path / "replies.jsonl"
    data.write_text(jsonl(CHATS))
    job = ["--model", chat_model, "--data", data, *CPU, "--max-tokens", 2]
    weft("generate", *job, "--out", out)
    out.write_bytes(out.read_bytes()[:-9])
    assert weft("generate", *job, "--out", out)["resumed"] == len(CHATS) - 1
    job += ["--metric", "exact", "--reward-command", "while read -r line; do echo 2; done"]
    assert weft("eval", *job, "--out", tmp_path / "wrong.jsonl")["reward"] == 2
    job += ["--eval-split", 0.3, "--steps", 1, "--out", tmp_path / "run"]
    assert weft("train", *job)["eval_reward"] == 2
