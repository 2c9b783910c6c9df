"""The Python package."""

import datetime
import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import datasets
import families
import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from byte_model import TEMPLATE
from conftest import BUILD
from families import metrics

sys.path.insert(0, str(BUILD / "python"))
api = pytest.importorskip("weft", reason="this build has no Python extension")

FP32 = {"device": "cpu", "precision": "fp32", "threads": 1}
FLAGS = ["--device", "cpu", "--precision", "fp32", "--threads", 1]
RECORDS = [{"prompt": f"p{i} " * (1 + i % 3), "completion": f"c{i}"} for i in range(8)]
STEPS = {"steps": 4, "lr": 1e-2, "batch": 2, "no_pack": True, "schedule": "constant", **FP32}


def adapter_in(folder):
    return (folder / "adapter_model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("python") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def test_any_form_of_data_gives_the_command_lines_bytes(weft, model, save, tmp_path):
    flags = ["--steps", 4, "--lr", 1e-2, "--batch", 2, "--no-pack", "--schedule", "constant"]
    job = ["--model", model, "--data", save(RECORDS), *FLAGS]
    expected = weft("train", *job, *flags, "--lora", 4, "--out", tmp_path / "cli")
    gaps = [{**record, "unused": None if i % 2 else 1.5} for i, record in enumerate(RECORDS)]
    forms = [save(RECORDS), [str(save(RECORDS))], RECORDS, iter(RECORDS), pd.DataFrame(gaps)]
    for i, data in enumerate([*forms, datasets.Dataset.from_list(RECORDS)]):
        seen = []
        result = api.train(model, data, tmp_path / str(i), lora=4, callbacks=[seen.append], **STEPS)
        assert adapter_in(tmp_path / str(i)) == adapter_in(tmp_path / "cli")
        assert seen == metrics(tmp_path / str(i))
        assert (result.keys(), result["loss"]) == (expected.keys(), expected["loss"])

    assert api.evaluate(model, RECORDS, **FP32) == weft("eval", *job)
    api.export(tmp_path / "0", tmp_path / "merged")
    assert api.evaluate(tmp_path / "merged", RECORDS, **FP32)["loss"] < expected["loss"]
    assert "<iframe" in api.report(tmp_path / "0")._repr_html_()
    plan = api.simulate(model, "dgx-h100", layout={"dp": 2, "pp": 2}, accum=2)
    assert plan["layout"] == "dp=2,pp=2"


def test_sources_are_mixed_and_tracked(model, tmp_path, monkeypatch):
    logged = []
    tracker = lambda metrics, step: logged.append((step, metrics))  # noqa: E731
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(log=tracker))
    monkeypatch.setitem(sys.modules, "mlflow", SimpleNamespace(log_metrics=tracker))
    other = [{"q": f"q{i}", "a": "a"} for i in range(4)]
    renamed = {"prompt": "q", "completion": "a"}
    data = [api.Source(RECORDS, "own", 1), api.Source(other, "a (b)", 3, renamed)]
    callbacks = [api.log_to_wandb, api.log_to_mlflow]
    line = api.train(model, data, tmp_path, eval_split=0.3, callbacks=callbacks, **STEPS)
    (step, to_wandb), (_, to_mlflow) = logged[-2:]
    assert step == line["step"]
    assert to_wandb["eval_loss/a (b)"] == to_mlflow["eval_loss/a__b_"] == line["eval_loss/a (b)"]
    with pytest.raises(api.InputError, match=r"`data\[1\]` record 1"):
        api.evaluate(model, [data[0], api.Source(other, "b", 1)])


def test_values_are_learned_as_they_are_shown(model, tmp_path):
    kinds = {
        "prompt": datasets.Value("string"),
        "completion": datasets.ClassLabel(names=["a", "b"]),
    }
    classes = datasets.Dataset.from_dict(
        {"prompt": ["p"], "completion": [1]}, datasets.Features(kinds)
    )
    for data, text in [
        (classes, "b"),
        ([{"prompt": "p", "completion": datetime.date(2026, 1, 31)}], "2026-01-31"),
        ([{"prompt": "p", "completion": np.int64(7)}], "7"),
    ]:
        written = [{"prompt": "p", "completion": text}]
        assert api.evaluate(model, data, **FP32) == api.evaluate(model, written, **FP32)


def test_errors_name_keywords_and_records(model, tmp_path):
    for options, said in [
        ({"lorra": 4}, "no option `lorra`. Did you mean `lora`"),
        ({"lr": "fast"}, "`lr`"),
        ({"keep_best": True}, "Add `eval_data` or `eval_split`"),
        ({"data": [RECORDS[0], {"prompt": "p"}]}, "`data` record 2"),
        ({"data": [{"prompt": object()}]}, "`data` record 1"),
        ({"data": {"train": RECORDS}}, "mapping"),
        ({"lorra": 4, "ranks": 2}, "`lorra`"),
    ]:
        with pytest.raises(api.InputError, match=said):
            api.train(**{"model": model, "data": RECORDS, "out": tmp_path / "out", **options})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_saves_and_is_raised(model, tmp_path, ranks):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

    def interrupt(line):
        if line["step"] == 1:
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()

    job = {"model": model, "data": RECORDS, "lora": 4, "ranks": ranks, **STEPS, "resume": True}
    with pytest.raises(KeyboardInterrupt):
        api.train(**{**job, "steps": 20000}, out=tmp_path / "out", callbacks=[interrupt])
    reached, seen = len(metrics(tmp_path / "out")), []
    job["steps"] = reached + 2
    api.train(**job, out=tmp_path / "out", callbacks=[seen.append])
    assert [line["step"] for line in seen] == [reached + 1, reached + 2]
    api.train(**job, out=tmp_path / "whole")
    assert adapter_in(tmp_path / "out") == adapter_in(tmp_path / "whole")


@pytest.mark.parametrize("ranks", [1, 2])
def test_rewards_are_functions_with_trls_signature(model, tmp_path, ranks):
    calls = []

    def vowels(prompts, completions, completion_ids, tag, trainer_state, **_):
        calls.append(tag)
        assert [prompt[0]["content"] for prompt in prompts] == [f"q{i}" for i in tag]
        assert {completion[0]["role"] for completion in completions} == {"assistant"}
        return [sum(ids) % 3 for ids in completion_ids]

    async def sometimes(completions):
        return [None if i % 2 else 1 for i in range(len(completions))]

    data = [{"prompt": [{"role": "user", "content": f"q{i}"}], "tag": i} for i in range(4)]
    job = {"prompts": 2, "generations": 3, "max_tokens": 4, "no_shuffle": True, "ranks": ranks}
    rewards = {vowels: 1, sometimes: 0.5, "length": 2}
    line = api.train(model, data, tmp_path / "out", reward=rewards, steps=2, **job, **FP32)
    groups = [[i] * 3 for i in range(4)]
    assert sorted(calls) == (
        groups if ranks == 2 else [groups[0] + groups[1], groups[2] + groups[3]]
    )
    share = 1 / 2 if ranks == 1 else 2 / 3
    expected = line["reward/vowels"] + 0.5 * share + 2 * line["reward/length"]
    assert line["reward"] == pytest.approx(expected)

    def faulty(tag):
        return [1 / (3 - i) for i in tag]

    with pytest.raises(ZeroDivisionError):
        api.train(model, data, tmp_path / "failed", reward=faulty, steps=2, **job, **FP32)
    assert os.listdir(tmp_path / "failed/checkpoints") == ["step-00000001"]


def test_a_metric_is_a_function_too(model):
    def short(prompts):
        return [len(prompt) == 3 for prompt in prompts]

    assert api.evaluate(model, RECORDS, metric=short, max_tokens=2, **FP32)["short"] == 3 / 8
    with pytest.raises(api.Error, match="1 scores for 8"):
        api.evaluate(model, RECORDS, metric=lambda: [1], max_tokens=2, **FP32)


def test_a_loaded_model_generates_and_chats(weft, model):
    call = ["generate", "--model", model, *FLAGS, "--max-tokens", 6, "--prompt"]
    with api.load(model, **FP32) as loaded:
        prompts = ["A loom", "weaves"]
        assert loaded.generate(prompts, max_tokens=6) == [weft(*call, p)["text"] for p in prompts]
        reply = weft(*call, "Hi", "--chat")["text"]
        assert loaded.chat("Hi", max_tokens=6) == reply
        assert loaded.chat([{"role": "user", "content": "Hi"}], max_tokens=6) == reply
        drawn = loaded.generate(["a"], n=3, seed=1, max_tokens=6)
        assert drawn == loaded.generate(["a"], n=3, seed=1, max_tokens=6)
        assert len(set(drawn)) == 3
        with pytest.raises(api.InputError, match="prompt 2: token 999"):
            loaded.generate(["a", [999]])
        assert loaded.generate([]) == []
        assert loaded.chat("Hi", max_tokens=6) == reply
    with pytest.raises(api.Error, match="closed"):
        loaded.chat("Hi")


def test_a_loop_of_ones_own_takes_pytorchs_steps(model, tmp_path):
    rows = [families.random_tokens(40)[i : i + 9 + i].tolist() for i in range(5)]
    weights = [np.linspace(-1, 2, len(row)).tolist() for row in rows]
    peer = families.load(model)

    def logprobs(row):
        ids = torch.tensor(row)
        return peer(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0]

    def loss_of(*_):
        terms = (logprobs(r) @ torch.tensor(w[1:]) for r, w in zip(rows, weights, strict=True))
        return (-sum(terms),) * 2

    loop = api.Loop(model, seq=16, batch=2, eps=1e-3, **FP32)
    for _ in range(2):
        given = loop.forward_backward(rows[:4], weights[:4])
        samples = loop.sample(["a"], n=2, max_tokens=4)[0]  # It leaves the gradients alone.
        given += loop.forward_backward(rows[4:], weights[4:])
        assert given == loop.logprobs(rows)
        (scored,) = loop.logprobs([samples[0].prompt_ids + samples[0].ids])
        assert samples[0].logprobs == pytest.approx(scored, abs=1e-4)
        norm = loop.step(1e-3)
    expected = families.torch_steps(peer, range(2), loss_of, 1e-3, eps=1e-3)
    assert norm == pytest.approx(expected[-1][1], rel=1e-4)
    np.testing.assert_allclose(loop.logprobs(rows)[0], logprobs(rows[0]).detach(), atol=1e-4)
    assert loop.generate(["a"], temperature=1) != loop.generate(["a"], temperature=1)

    loop.save(tmp_path / "out")
    peer.save_pretrained(tmp_path / "torch")
    families.assert_close(*(families.gradients_from(model, tmp_path / n) for n in ["out", "torch"]))
    for fault, said in [
        (lambda: loop.save(tmp_path / "out"), "`overwrite`"),
        (lambda: loop.save(model, overwrite=True), "own folder"),
        (lambda: loop.step(1e-3), "no gradient"),
        (lambda: loop.logprobs([range(18)]), "`seq`"),
        (lambda: loop.forward_backward([[1, 2]], [[1]]), "weight for each"),
    ]:
        with pytest.raises(api.InputError, match=said):
            fault()


def test_jobs_release_the_gil_and_leave_nothing_behind(model, tmp_path):
    def footprint(jobs):
        for _ in range(jobs):
            job = {"prompts": 2, "generations": 2, "max_tokens": 2, "steps": 1, "overwrite": True}
            # The reward runs on a thread of Python's while the step waits for it.
            api.train(model, RECORDS, tmp_path, reward=lambda prompts: range(4), **job, **FP32)
        gc.collect()
        process = psutil.Process()
        return process.num_fds(), len(process.children()), process.memory_info().rss

    *before, memory = footprint(4)
    *after, grown = footprint(8)
    assert after == before
    one_job = json.loads((tmp_path / "metrics.jsonl").read_text())["peak_gib"] * 2**30
    assert grown - memory < 2 * one_job


def test_importing_needs_no_other_package():
    source = "import weft, sys; print(weft.__version__); print(*sys.modules)"
    call = [sys.executable, "-S", "-c", source]
    said = subprocess.check_output(call, env={"PYTHONPATH": str(BUILD / "python")}, text=True)
    modules = {name.split(".")[0] for name in said.splitlines()[1].split()}
    assert modules - sys.stdlib_module_names == {"__main__", "weft"}
