"""Several sources of data, each with its own weight, columns and validation loss."""

import json

import pytest
from families import metrics
from runs import assert_same_run

FP32 = ["--device", "cpu", "--precision", "fp32", "--threads", 1]


@pytest.fixture
def sources(save):
    """A short source's examples have 6 tokens with the end token, and a long one's have 11."""
    short = save([{"prompt": f"s{i:02}", "completion": "ab"} for i in range(30)], "short.jsonl")
    long = save([{"q": f"l{i:02}", "a": "abcdefg"} for i in range(10)], "long.jsonl")
    return f"{short}::name=short", f"{long}::name=long,prompt=q,completion=a"


@pytest.fixture
def train(weft, tiny, tmp_path):
    def run(*options, out="out"):
        weft("train", "--model", tiny("llama"), *FP32, *options, "--out", tmp_path / out)
        return metrics(tmp_path / out)

    return run


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        (["", ""], 30 * 6 + 10 * 11),
        ([",weight=1", ",weight=3"], 10 * 6 + 30 * 11),
        ([",first=4", ",first=50%"], 4 * 6 + 5 * 11),
    ],
)
def test_an_epoch_has_each_sources_share(train, sources, settings, tokens):
    data = [source + more for source, more in zip(sources, settings, strict=True)]
    assert train("--data", *data, "--no-pack", "--epochs", 1)[-1]["total_tokens"] == tokens


def test_each_source_has_its_own_validation_loss(weft, train, tiny, sources, save):
    data = save([{"prompt": "other", "completion": "data"}])
    first = train("--data", data, "--eval-data", *sources, "--steps", 1)[0]
    alone = [weft("eval", "--model", tiny("llama"), *FP32, "--data", each) for each in sources]
    for name, result in zip(["short", "long"], alone, strict=True):
        assert first[f"start_eval_loss/{name}"] == pytest.approx(result["loss"], rel=1e-5)
    mean = sum(r["loss"] * r["tokens"] for r in alone) / sum(r["tokens"] for r in alone)
    assert first["start_eval_loss"] == pytest.approx(mean, rel=1e-5)


def test_a_repeated_source_never_repeats_what_is_held_out(train, sources, tmp_path):
    data = ["--data", sources[0] + ",weight=1", sources[1] + ",weight=1", "--no-pack"]
    job = [*data, "--eval-split", 0.2, "--schedule", "constant", "--batch", 4, "--resume"]
    last = train(*job, "--epochs", 1)[-1]
    assert last["total_tokens"] == 16 * 6 + 16 * 11
    assert {"eval_loss/short", "eval_loss/long"} <= last.keys()

    train(*job, "--steps", 4, "--eval-every", 2, out="resumed")
    train(*job, "--steps", 8, "--eval-every", 2, out="resumed")
    train(*job, "--steps", 8, "--eval-every", 2, out="whole")
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


def test_texts_are_mixed_by_their_rows(weft, tiny, tmp_path):
    (tmp_path / "a.txt").write_text("a" * 1001)
    (tmp_path / "b.txt").write_text("b" * 201)
    data = [f"{tmp_path}/{name}.txt::weight=1,name={name}" for name in "ab"]
    job = ["--model", tiny("llama"), *FP32, "--data", *data, "--seq", 10, "--eval-split", 0.1]
    done = weft.run("train", *job, "--steps", 1, "--out", tmp_path / "out", "--json")
    assert "54 rows of a, which has 90; 54 rows of b, which has 18" in done.stderr
    assert {"eval_loss/a", "eval_loss/b"} <= json.loads(done.stdout).keys()


def test_prompts_are_mixed_too(train, sources, tmp_path):
    seen = tmp_path / "seen.jsonl"
    reward = ["--reward-command", f"tee {seen} | while read -r line; do echo 1; done"]
    data = ["--data", sources[0] + ",weight=1", sources[1] + ",weight=3", "--objective", "grpo"]
    train(*data, *reward, "--prompts", 40, "--generations", 2, "--max-tokens", 1, "--steps", 1)
    assert sum("q" in json.loads(line) for line in seen.read_text().splitlines()) == 2 * 30


def test_bad_settings_are_refused(weft, tiny, sources):
    short, long = sources
    for data, said in [
        ([short + ",weight=1", long], "long.jsonl has no weight"),
        ([short + ",weight=0"], "`weight` should be a number above 0"),
        ([short + ",wieght=1"], "wieght=1"),
        ([short + ",2"], "weight=W"),
        ([short, short], "two sources are called short"),
    ]:
        assert said in weft.refusal("data", "--model", tiny("llama"), "--data", *data)
