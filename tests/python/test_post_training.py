"""SFT, LoRA, DPO and mixtures of experts against Transformers, PEFT and TRL."""

import copy
import json
import math
import random
import shutil

import families
import numpy as np
import peft
import pytest
import torch
import transformers
from byte_model import TEMPLATE, jsonl
from families import GRADIENT_STEP, metrics
from torch.nn.functional import cross_entropy, logsigmoid
from torch.nn.utils.rnn import pad_sequence

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

RNG = random.Random(0)


def text(longest):
    return "".join(RNG.choices("abcdefg hij", k=RNG.randrange(1, longest)))


def turns(*contents):
    return [{"role": ["user", "assistant"][i % 2], "content": c} for i, c in enumerate(contents)]


CHATS = [{"messages": turns(*(text(12) for _ in range(2 + i % 2 * 2)))} for i in range(8)]
PAIRS = [{"prompt": text(20), "chosen": text(20), "rejected": text(20)} for _ in range(8)]
TOKENS = torch.as_tensor(families.random_tokens(50))[None]

# Each takes all eight records in a step.
PACKED = ["--batch", 8]
UNPACKED = ["--no-pack", "--batch", 8]
ONE_BY_ONE = ["--no-pack", "--batch", 1, "--accum", 8]
FOUR_STEPS = ["--steps", 4, "--lr", 1e-3, "--schedule", "constant"]


@pytest.fixture
def on_device(device):
    return ["--device", device, "--precision", "fp32", "--threads", 1]


@pytest.fixture
def train(weft, save, tmp_path, on_device):
    def run(model, records, *options, out="out"):
        data = ["--data", save(records), "--no-shuffle"]
        weft("train", "--model", model, *on_device, *data, "--out", tmp_path / out, *options)
        return tmp_path / out

    return run


@pytest.fixture
def sequences(weft, save):
    """The records' ids and masks, which the tests of the data hold against TRL's."""

    def encode(model, records):
        return weft("data", "--model", model, "--data", save(records), "--show", 99)["shown"]

    return encode


def forward(model, shown):
    """On a padded batch: the output, the summed loss of each sequence, and the mask of padding."""
    ids, learned, real = (
        pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        for rows in zip(
            *((s["ids"], s["learned"], [1] * len(s["ids"])) for s in shown), strict=True
        )
    )
    routed = {"output_router_logits": True} if hasattr(model.config, "num_experts_per_tok") else {}
    output = model(input_ids=ids, attention_mask=real, **routed)
    losses = cross_entropy(output.logits[:, :-1].transpose(1, 2), ids[:, 1:], reduction="none")
    return output, (losses * learned[:, 1:]).sum(1), real.bool()


def sft_loss(model, shown):
    output, losses, _ = forward(model, shown)
    loss = losses.sum() / sum(sum(s["learned"]) for s in shown)
    return loss, loss + getattr(model.config, "router_aux_loss_coef", 0) * output.get("aux_loss", 0)


def assert_gradients(start, out, model, objective):
    objective.backward()
    expected = families.stored_gradients(model, out.with_name("torch"))
    families.assert_close(families.gradients_from(start, out), expected)


def with_adapter(base, adapter):
    return peft.PeftModel.from_pretrained(families.load(base), adapter, is_trainable=True)


def write_adapter(base, folder, targets, **settings):
    """By PEFT, with B moved off the zeros that would hide A's gradient."""
    torch.manual_seed(1)
    settings.setdefault("init_lora_weights", False)
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets, **settings)
    peft.get_peft_model(families.load(base), config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "qwen3-moe", "lfm2"])
@pytest.mark.parametrize("shape", [PACKED, UNPACKED, ONE_BY_ONE], ids=["packed", "8", "8x1"])
def test_sft_however_the_step_is_divided(train, sequences, tiny, family, shape):
    out = train(tiny(family), CHATS, *shape, *GRADIENT_STEP)
    model, shown = families.load(tiny(family)), sequences(tiny(family), CHATS)
    loss, objective = sft_loss(model, shown)
    (line,) = metrics(out)
    assert line["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert line["supervised_tokens"] == sum(sum(s["learned"]) for s in shown)
    assert_gradients(tiny(family), out, model, objective)


@pytest.mark.parametrize("family", ["mixtral", "qwen2-moe"])
@pytest.mark.parametrize("scope", ["step", "micro-batch"])
def test_the_balance_loss_and_load_count_real_tokens(train, sequences, tiny, family, scope):
    halves = ["--no-pack", "--batch", 4, "--accum", 2, "--balance", scope]
    out = train(tiny(family), CHATS, *halves, *GRADIENT_STEP)
    model, shown = families.load(tiny(family)), sequences(tiny(family), CHATS)
    output, _, real = forward(model, shown)
    chosen = torch.cat([layer[real.flatten()] for layer in output.router_logits]).topk(2).indices
    (line,) = metrics(out)
    assert line["balance_loss"] == pytest.approx(output.aux_loss.item(), abs=1e-4)
    shares = chosen.flatten().bincount() / chosen.numel()
    np.testing.assert_allclose(line["expert_load"], shares, atol=1e-6)

    objective = sft_loss(model, shown)[0]
    for pool in [shown] if scope == "step" else [shown[:4], shown[4:]]:
        output, _, own = forward(model, pool)
        objective += model.config.router_aux_loss_coef * output.aux_loss * own.sum() / real.sum()
    assert_gradients(tiny(family), out, model, objective)


@pytest.mark.parametrize(
    ("family", "targets", "settings"),
    [
        ("gpt2", "all-linear", {}),
        ("gpt2", ["c_attn"], {}),
        ("llama", "all-linear", {}),
        ("llama-linear", ["k_proj", "up_proj"], {"use_rslora": True, "layers_to_transform": [2]}),
        ("qwen2-moe", ["q_proj", "v_proj", "shared_expert.up_proj"], {}),
    ],
)
def test_lora_goes_on_from_pefts_adapter(
    train, sequences, tiny, tmp_path, family, targets, settings
):
    adapter = write_adapter(tiny(family), tmp_path / "adapter", targets, **settings)
    out = train(adapter, CHATS, *PACKED, *GRADIENT_STEP)
    model, shown = with_adapter(tiny(family), adapter), sequences(tiny(family), CHATS)
    loss, objective = sft_loss(model, shown)
    assert metrics(out)[0]["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert_gradients(adapter, out, model, objective)
    assert with_adapter(tiny(family), out).state_dict().keys() == model.state_dict().keys()


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize(
    ("family", "targets", "modules"),
    [
        ("gpt2", "all", 16),
        ("llama", "all", 28),
        ("lfm2", "all", 22),
        ("deepseek-v3", "all", 32),
        ("llama", "q_proj,down_proj", 8),
        ("mixtral", "all", 16),
        ("qwen2-moe", "all", 28),
        ("qwen2-moe", "down_proj", 4),
        ("qwen3-moe", "all", 16),
    ],
)
def test_peft_loads_our_adapter_and_merging_keeps_its_logits(
    weft, train, sequences, save, tiny, tmp_path, on_device, family, targets, modules
):
    lora = ["--lora", 4, "--lora-targets", targets]
    out = train(tiny(family), CHATS, *PACKED, *FOUR_STEPS, "--lr", 1e-2, *lora)
    assert len(families.weights(out)) == 2 * modules
    shown = sequences(tiny(family), CHATS)
    before = sft_loss(families.load(tiny(family)), shown)[0].item()
    assert metrics(out)[0]["loss"] == pytest.approx(before, abs=1e-4)

    model = with_adapter(tiny(family), out)
    after = weft("eval", "--model", out, "--data", save(CHATS), *on_device)["loss"]
    assert after < before - 0.1
    assert after == pytest.approx(sft_loss(model, shown)[0].item(), abs=1e-4)

    weft("export", "--model", out, "--out", tmp_path / "merged")
    merged = families.load(tmp_path / "merged")
    torch.testing.assert_close(merged(TOKENS).logits, model(TOKENS).logits, atol=1e-4, rtol=0)
    assert families.weights(tmp_path / "merged").keys() == families.weights(tiny(family)).keys()


def test_what_lora_cannot_do_is_refused(weft, save, tiny, tmp_path):
    call = ["train", "--data", save(CHATS), "--out", tmp_path / "out", "--model"]
    assert "q_proj" in weft.refusal(*call, tiny("llama"), "--lora", 4, "--lora-targets", "query")
    biased = write_adapter(tiny("qwen2"), tmp_path / "biased", ["q_proj"], lora_bias=True)
    assert "lora_bias" in weft.refusal(*call, biased)
    plain = write_adapter(tiny("llama"), tmp_path / "plain", ["q_proj"])
    assert "rank 4" in weft.refusal(*call, plain, "--lora", 8)
    for start in ["pissa", "olora"]:
        shifted = write_adapter(
            tiny("llama"), tmp_path / start, ["q_proj"], init_lora_weights=start
        )
        assert "init_lora_weights" in weft.refusal(*call, shifted)
    for adapted in [[plain], [tiny("llama"), "--lora", 4]]:
        assert "stored base model" in weft.refusal(*call, *adapted, "--from-scratch")
    config = json.loads((plain / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(tmp_path / "moved")
    (plain / "adapter_config.json").write_text(json.dumps(config))
    assert "adapter_config.json: `base_model_name_or_path`" in weft.refusal(*call, plain)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["maker/tiny", "maker/tiny@v1"])
def test_an_adapter_keeps_its_bases_commit(weft, save, tiny, tmp_path, name):
    """Afterwards, the hub's `main` and `v1` move on to another model."""
    cache = tmp_path / "hub/models--maker--tiny"
    (cache / "refs").mkdir(parents=True)

    def publish(commit, family):
        shutil.copytree(tiny(family), cache / "snapshots" / commit)
        for revision in ["main", "v1"]:
            (cache / "refs" / revision).write_text(commit)

    publish("b" * 40, "llama")
    env = {"HF_HUB_CACHE": str(cache.parent), "HF_HUB_OFFLINE": "1"}
    job = ["--data", save(CHATS), "--device", "cpu", "--precision", "fp32"]
    untrained = ["--lora", 4, "--lr", 0, "--out", tmp_path / "out"]
    weft("train", "--model", name, *job, *untrained, env=env)
    publish("a" * 40, "qwen2")
    config = peft.PeftConfig.from_pretrained(tmp_path / "out")
    assert (config.base_model_name_or_path, config.revision) == ("maker/tiny", "b" * 40)
    ours, base = (
        weft("eval", "--model", m, *job, env=env) for m in [tmp_path / "out", tiny("llama")]
    )
    assert ours["loss"] == pytest.approx(base["loss"], abs=1e-5)


BETA = 0.3


def dpo_by_formula(model, shown, _folder, _scratch):
    """The loss as a function of the model, and the list that gets each margin and accuracy."""
    reference = forward(model, shown)[1].detach()
    rewards = []

    def loss_of(model, _):
        gains = reference - forward(model, shown)[1]
        margins = BETA * (gains[0::2] - gains[1::2])
        rewards.append((margins.mean().item(), (margins > 0).float().mean().item()))
        return (-logsigmoid(margins).mean(),) * 2

    return loss_of, rewards


def dpo_by_trl(model, _shown, folder, scratch):
    import datasets
    import trl

    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    trainer = trl.DPOTrainer(
        model,
        None if isinstance(model, peft.PeftModel) else copy.deepcopy(model),
        args=trl.DPOConfig(scratch, beta=BETA, **plain),
        train_dataset=datasets.Dataset.from_list(PAIRS),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
    )
    batch = trainer.data_collator(list(trainer.train_dataset))
    rewards = []

    def loss_of(model, _):
        loss = trainer.compute_loss(model.train(), batch)
        logged = trainer._metrics["train"]
        rewards.append((logged["rewards/margins"][-1], logged["rewards/accuracies"][-1]))
        return loss, loss

    return loss_of, rewards


@pytest.mark.parametrize("peer", [dpo_by_formula, dpo_by_trl])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_dpo(train, sequences, tiny, tmp_path, peer, lora):
    base = tiny("llama")
    start = write_adapter(base, tmp_path / "adapter", "all-linear") if lora else base

    def fresh():
        model = with_adapter(base, start) if lora else families.load(base)
        return model, *peer(model, sequences(base, PAIRS), base, tmp_path / "trl")

    model, loss_of, rewards = fresh()

    options = [*FOUR_STEPS, "--lr", 1e-4, "--dpo-beta", BETA]
    lines = metrics(train(start, PAIRS, *PACKED, *options))
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-7)
    losses, norms = zip(*families.torch_steps(model, range(4), loss_of, 1e-4), strict=True)
    np.testing.assert_allclose([line["loss"] for line in lines], losses, atol=1e-4, rtol=0)
    np.testing.assert_allclose([line["grad_norm"] for line in lines], norms, rtol=1e-4)
    actual = [(line["margin"], line["accuracy"]) for line in lines]
    np.testing.assert_allclose(actual, rewards, atol=1e-4, rtol=0)

    out = train(start, PAIRS, *ONE_BY_ONE, *GRADIENT_STEP, "--dpo-beta", BETA, out="gradients")
    model, loss_of, _ = fresh()
    assert_gradients(start, out, model, loss_of(model, None)[0])


@pytest.mark.parametrize("lora", [0, 4])
def test_dpo_resumes_with_the_same_reference(train, tiny, lora):
    options = [*FOUR_STEPS, "--no-pack", "--batch", 3, "--lora", lora]
    whole = train(tiny("llama"), PAIRS, *options, out="whole")
    assert metrics(whole)[0]["loss"] == pytest.approx(math.log(2), abs=1e-7)
    train(tiny("llama"), PAIRS, *options, "--steps", 2)
    resumed = train(tiny("llama"), PAIRS, *options, "--resume")
    np.testing.assert_allclose(families.history(resumed), families.history(whole), atol=1e-4)


def test_pairs_are_evaluated_by_both_sides_or_the_chosen_one(weft, save, sequences, tiny):
    call = ["eval", "--model", tiny("llama"), "--device", "cpu", "--precision", "fp32", "--data"]
    model, sums, counts = families.load(tiny("llama")), [], []
    for side in sequences(tiny("llama"), PAIRS):
        counts.append(sum(side["learned"]))
        sums.append(-next(families.losses_alone(model, [side])).item() * counts[-1])
    sums, means = np.reshape(sums, (-1, 2)), np.divide(sums, counts).reshape(-1, 2)
    expected = {
        "accuracy": np.mean(sums[:, 0] > sums[:, 1]),
        "accuracy_per_token": np.mean(means[:, 0] > means[:, 1]),
        "chosen_logprob": sums[:, 0].mean(),
        "rejected_logprob": sums[:, 1].mean(),
        "pairs": 8,
    }
    for options in [
        [],
        ["--ranks", 2, "--layout", "pp=2", "--no-pack", "--batch", 3, "--accum", 2],
    ]:
        assert weft(*call, save(PAIRS), *options) == pytest.approx(expected, abs=1e-4)

    chosen = save(
        [{"prompt": p["prompt"], "completion": p["chosen"]} for p in PAIRS], "chosen.json"
    )
    assert weft(*call, save(PAIRS), "--objective", "sft") == weft(*call, chosen)


def test_truncation_that_leaves_nothing_to_learn_is_refused(weft, save, tiny, tmp_path):
    data = ["--data", save([{"prompt": "a" * 50, "completion": "b"}]), "--seq", 20]
    assert "--seq" in weft.refusal("train", "--model", tiny("llama"), *data, "--out", tmp_path)


def test_a_validation_split_is_not_trained_on(train, sequences, tiny):
    (line,) = metrics(train(tiny("llama"), CHATS, *UNPACKED, "--eval-split", 0.125, "--lr", 0))
    shown = sequences(tiny("llama"), CHATS)
    model = families.load(tiny("llama"))
    (held,) = (s for s in shown if abs(sft_loss(model, [s])[0].item() - line["eval_loss"]) < 1e-4)
    shown.remove(held)
    assert line["loss"] == pytest.approx(sft_loss(model, shown)[0].item(), abs=1e-4)


def test_patience_stops_and_the_best_model_is_kept(weft, train, save, tiny, on_device):
    held_out = save(
        [{"prompt": p["prompt"], "completion": p["chosen"]} for p in PAIRS], "eval.json"
    )
    validation = ["--eval-data", held_out, "--eval-every", 2, "--keep-best", "--patience", 3]
    options = [*PACKED, *FOUR_STEPS, "--steps", 200, "--lr", 1e-2, "--save-every", 1, "--keep", 1]
    out = train(tiny("llama"), CHATS, *options, *validation)
    lines = metrics(out)
    losses = [lines[0]["start_eval_loss"], *(line["eval_loss"] for line in lines[1::2])]
    assert len(losses) == np.argmin(losses) + 1 + 3
    kept = weft("eval", "--model", out, "--data", held_out, *on_device)["loss"]
    assert kept == pytest.approx(min(losses), abs=1e-5)


LESSONS = [
    turns("Hi", "Hello.", "Again", "Hello again."),
    turns("Again", "What?"),
    [{"role": "system", "content": "Shout."}, *turns("Hi", "HELLO!")],
]


@pytest.fixture(scope="module")
def tutored(weft, tiny, tmp_path_factory):
    """A base model with no template, whose pad token is its end token, taught LESSONS by heart."""
    folder = tmp_path_factory.mktemp("tutored")
    base = shutil.copytree(tiny("llama"), folder / "base")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps({**config, "pad_token_id": 256}))
    (folder / "lessons.jsonl").write_text(jsonl({"messages": m} for m in LESSONS))
    options = ["--data", folder / "lessons.jsonl", "--steps", 80, "--lr", 1e-2, "--device", "cpu"]
    weft("train", "--model", base, *options, "--threads", 1, "--out", folder / "out")
    return folder / "out"


def test_transformers_talks_through_the_saved_default_template(tutored, sequences):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tutored)
    (ours,) = sequences(tutored, [{"messages": LESSONS[0]}])
    assert tokenizer.apply_chat_template(LESSONS[0])["input_ids"] == ours["ids"]
    prompt = tokenizer.apply_chat_template(
        turns("Hi"), add_generation_prompt=True, return_tensors="pt"
    )
    ids = families.load(tutored).generate(**prompt, max_new_tokens=30)[0]
    assert tokenizer.decode(ids).endswith("Assistant: Hello.<|endoftext|>")


@pytest.mark.parametrize("lora", [0, 4])
def test_transformers_stops_where_the_template_ends_a_turn(weft, tiny, tmp_path, lora):
    """As in Qwen's base models, which have a template and stop only at <|endoftext|>."""
    base = shutil.copytree(tiny("llama"), tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": "Tools! " + TEMPLATE}
    tokenizer.save_pretrained(base)
    if lora:
        (base / "generation_config.json").unlink()
    (tmp_path / "lessons.jsonl").write_text(jsonl({"messages": m} for m in LESSONS))
    options = ["--data", tmp_path / "lessons.jsonl", "--steps", 1, "--lora", lora]
    weft("train", "--model", base, *options, "--device", "cpu", "--out", tmp_path / "out")
    weft("export", "--model", tmp_path / "out", "--out", tmp_path / "final")

    stops = families.load(tmp_path / "final").generation_config.eos_token_id
    assert tokenizer.convert_ids_to_tokens(stops) == ["<|endoftext|>", "<|im_end|>"]
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "final")
    assert saved.chat_template == tokenizer.chat_template


def test_transformers_stops_at_the_end_token_that_was_taught(train, tiny, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("llama"))
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    records = [{"prompt": "a", "completion": "b"}]
    out = train(tiny("llama"), records, "--tokenizer", tmp_path / "tokenizer")
    assert families.load(out).generation_config.eos_token_id == [256, tokenizer.eos_token_id]


def test_chat_remembers_forgets_and_stops(weft, tutored, on_device):
    def chat(typed, *options):
        done = weft.run("chat", "--model", tutored, *on_device, *options, input=typed)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    typed = "Hi\r\n\nAgain\n/reset\nAgain\n/exit\nHi\n"
    assert chat(typed) == ["Hello.", "Hello again.", "What?"]
    assert chat("Hi", "--system", "Shout.") == ["HELLO!"]
    assert chat("Hi\nAgain\n", "--seq", 60) == ["Hello.", "What?"]
    overlong = weft.run("chat", "--model", tutored, "--seq", 60, input="x" * 99 + "\nHi\n")
    assert (overlong.returncode, overlong.stdout.split()) == (2, ["Hello."])
    assert json.loads(chat("Hi\nAgain\n", "--json")[0]) == {"messages": LESSONS[0]}
    reply = weft("generate", "--model", tutored, *on_device, "--chat", "--prompt", "Hi")
    assert (reply["text"], reply["stop"]) == ("Hello.", "end")
