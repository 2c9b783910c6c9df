"""KTO, ORPO, SimPO and distillation against TRL."""

import random
import shutil

import datasets
import families
import numpy as np
import pytest
import torch
import transformers
import trl
from families import GRADIENT_STEP, metrics

RNG = random.Random(0)


def text():
    return "".join(RNG.choices("abcdefg hij", k=RNG.randrange(2, 20)))


PAIRS = [{"prompt": text(), "chosen": text(), "rejected": text()} for _ in range(6)]
LABELLED = [{"prompt": text(), "completion": text(), "label": i % 3 == 0} for i in range(6)]
EXAMPLES = [{"prompt": text(), "completion": text()} for _ in range(6)]
PLAIN = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
# Each takes all six records in a step, in their order.
WHOLE = ["--no-pack", "--batch", 6]
DIVIDED = ["--no-pack", "--batch", 1, "--accum", 3, "--ranks", 2]
PIPELINE = ["--no-pack", "--batch", 2, "--accum", 3, "--ranks", 2, "--layout", "pp=2"]


@pytest.fixture(autouse=True)
def quiet_trl(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


@pytest.fixture
def job(save, tiny, tmp_path):
    def arguments(records, *options, out="out", family="llama"):
        model = ["--model", tiny(family), "--device", "cpu", "--precision", "fp32", "--threads", 1]
        data = ["--data", save(records), "--no-shuffle", "--out", tmp_path / out]
        return ["train", *model, *data, *options]

    return arguments


def peer(trainer_class, config, folder, records, **more):
    """TRL's trainer, and a batch of all the records."""
    trainer = trainer_class(
        model=families.load(folder),
        args=config,
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder, pad_token="!"),
        **more,
    )
    return trainer, trainer.data_collator(list(trainer.train_dataset))


def assert_step(start, outs, model, loss):
    loss.backward()
    expected = families.stored_gradients(model, outs[0].with_name("torch"))
    for out in outs:
        assert metrics(out)[0]["loss"] == pytest.approx(loss.item(), abs=1e-4)
        families.assert_close(families.gradients_from(start, out), expected)


@pytest.mark.parametrize("objective", ["orpo", "simpo"])
def test_losses_of_pairs_without_a_reference(weft, job, tiny, tmp_path, objective):
    from trl.experimental import cpo, orpo

    options = ["--objective", objective, "--dpo-beta", 0.7, *GRADIENT_STEP]
    if objective == "orpo":
        kind, config = orpo.ORPOTrainer, orpo.ORPOConfig(tmp_path, beta=0.7, **PLAIN)
    else:
        simpo = {"loss_type": "simpo", "cpo_alpha": 0, "simpo_gamma": 0.3}
        kind, config = cpo.CPOTrainer, cpo.CPOConfig(tmp_path, beta=0.7, **simpo, **PLAIN)
        options += ["--simpo-gamma", 0.3]
    weft(*job(PAIRS, *options, "--batch", 6))
    weft(*job(PAIRS, *options, *DIVIDED, out="divided"))
    trainer, batch = peer(kind, config, tiny("llama"), PAIRS)
    loss = trainer.compute_loss(trainer.model.train(), batch)
    assert_step(tiny("llama"), [tmp_path / "out", tmp_path / "divided"], trainer.model, loss)


def test_labelled_replies_select_kto(weft, job, tiny, tmp_path):
    """With most replies good, all become likelier, and the baseline rises above 0."""
    records = [{**record, "label": not record["label"]} for record in LABELLED]
    settings = {"beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.8}
    config = trl.KTOConfig(tmp_path, per_device_train_batch_size=6, **settings, **PLAIN)
    options = ["--dpo-beta", 0.3, "--desirable-weight", 1.5, "--undesirable-weight", 0.8]

    def fresh():
        reference = {"ref_model": families.load(tiny("llama"))}
        return peer(trl.KTOTrainer, config, tiny("llama"), records, **reference)

    trainer, batch = fresh()
    shuffled = trainer.train_dataset.select_columns(list(records[0])).to_list()  # By TRL.
    in_order = [
        {**r, "completion": r["completion"].removesuffix("<|endoftext|>")} for r in shuffled
    ]

    def loss_of(model, _):
        return (trainer.compute_loss(model.train(), batch),) * 2

    expected = families.torch_steps(trainer.model, range(4), loss_of, 1e-4)
    steps = [*options, "--steps", 4, "--lr", 1e-4, "--schedule", "constant"]
    weft(*job(in_order, *steps, *WHOLE, "--steps", 2, out="resumed"))
    for out, shape in [("resumed", [*WHOLE, "--resume"]), ("dp", DIVIDED), ("pp", PIPELINE)]:
        weft(*job(in_order, *steps, *shape, out=out))
        np.testing.assert_allclose(families.history(tmp_path / out), expected, atol=1e-4, rtol=1e-4)
        baselines = [line["kl"] for line in metrics(tmp_path / out)]
        np.testing.assert_allclose(baselines, trainer._metrics["train"]["kl"], atol=1e-4)
        assert baselines[-1] > 0.01

    weft(*job(records, *options, *WHOLE, *GRADIENT_STEP))
    trainer, batch = fresh()
    assert_step(tiny("llama"), [tmp_path / "out"], trainer.model, loss_of(trainer.model, None)[0])


def test_kto_takes_pairs_apart_and_needs_a_bad_reply(weft, job, save, tiny):
    call = ["data", "--model", tiny("llama"), "--show", 12, "--data"]
    apart = [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair in PAIRS
        for side in ["chosen", "rejected"]
    ]
    options = ["--objective", "kto", "--steps", 2, "--lr", 1e-3, "--batch", 1, "--seq", 512]
    assert weft(*job(PAIRS, *options))["loss"] == weft(*job(apart, *options, out="apart"))["loss"]
    good = [{**record, "label": True} for record in LABELLED]
    assert weft(*call, save(good))["objective"] == "sft"
    assert weft(*call, save(LABELLED))["objective"] == "kto"
    assert "label is false" in weft.refusal(*job(good, "--objective", "kto", out="none"))
    validated = weft(*job(LABELLED, "--eval-data", save(apart, "held.jsonl"), out="validated"))
    assert 0 <= validated["eval_accuracy"] <= 1


def distillation_by_trl(student, teacher, examples, scratch, **settings):
    config = trl.DistillationConfig(scratch, **settings, **PLAIN)
    prompts = [{"prompt": "a"}] * 8
    more = {"teacher_model": families.load(teacher)}
    trainer, _ = peer(trl.DistillationTrainer, config, student, prompts, **more)
    batch = {}
    for part, side in [("prompt", "left"), ("completion", "right")]:
        rows = [torch.tensor(example[part]) for example in examples]
        batch[f"{part}_ids"] = trl.trainer.utils.pad(rows, 0, side)
        batch[f"{part}_mask"] = trl.trainer.utils.pad(list(map(torch.ones_like, rows)), 0, side)
    return trainer.model, trainer.compute_loss(trainer.model.train(), batch)


@pytest.mark.parametrize(
    ("student", "teacher", "beta", "temperature", "shape"),
    [
        ("llama", "qwen2", 1, 1, ["--batch", 6]),
        ("gemma2", "llama", 0, 2, DIVIDED),
        ("llama", "gemma2", 0.3, 0.8, PIPELINE),
    ],
)
def test_distillation_on_the_datas_replies(
    weft, job, save, tiny, tmp_path, student, teacher, beta, temperature, shape
):
    options = ["--teacher", tiny(teacher), "--distill-beta", beta, "--temperature", temperature]
    weft(*job(EXAMPLES, *options, *shape, *GRADIENT_STEP, family=student))
    shown = weft("data", "--model", tiny(student), "--data", save(EXAMPLES), "--show", 9)["shown"]
    examples = [
        {"prompt": s["ids"][: (first := s["learned"].index(1))], "completion": s["ids"][first:]}
        for s in shown
    ]
    settings = {"beta": beta, "temperature": temperature}
    model, loss = distillation_by_trl(tiny(student), tiny(teacher), examples, tmp_path, **settings)
    assert_step(tiny(student), [tmp_path / "out"], model, loss)


def test_distillation_on_the_students_own_replies(weft, job, tiny, tmp_path):
    prompts = [{"prompt": record["prompt"]} for record in EXAMPLES]
    options = ["--on-policy", "--max-tokens", 6, "--lr", 1e-3, "--steps"]
    assert weft(*job(prompts, "--teacher", tiny("llama"), *options, 1, out="same"))["loss"] < 1e-6
    weft(*job(prompts, "--teacher", tiny("qwen2"), *options, 12))
    lines = metrics(tmp_path / "out")
    assert lines[-1]["loss"] < 0.8 * lines[0]["loss"]
    assert "reward" not in lines[0]
    other = ["--teacher", tiny("mistral"), *options, 13, "--resume"]
    assert "--teacher changed" in weft.refusal(*job(prompts, *other))


def test_a_teacher_must_have_the_students_tokens(weft, job, tiny, byte_model, tmp_path):
    teacher = shutil.copytree(tiny("qwen2"), tmp_path / "teacher")
    shutil.copytree(byte_model, teacher, dirs_exist_ok=True)
    assert "from id 256 on" in weft.refusal(*job(EXAMPLES, "--teacher", teacher))
    assert "needs a --teacher" in weft.refusal(*job(EXAMPLES, "--objective", "distill"))
