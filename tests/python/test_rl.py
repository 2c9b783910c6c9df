"""GRPO against TRL, and the faults that other trainers' rollouts have had."""

import json
import shlex
import shutil
import signal
import sys

import datasets
import families
import pytest
import torch
import transformers
import trl
from byte_model import jsonl
from families import metrics
from runs import running

FP32 = ["--device", "cpu", "--precision", "fp32", "--threads", 1]
END, TURN_END = 257, 259
PROMPTS = [{"prompt": f"{'ab' * i} c", "id": i} for i in range(1, 4)]
CHATS = [{"prompt": [{"role": "user", "content": "q" * i}], "id": i} for i in range(1, 4)]
STEP = ["--objective", "grpo", "--prompts", 3, "--generations", 4, "--max-tokens", 8]
RATE = 0.25
# Each update moves a weight by minus RATE times its gradient.
SGD = [*families.GRADIENT_STEP, "--lr", RATE * 2**30, "--beta1", 0]

# Both weft's reward command and TRL's functions run this.
SCORES = """
def scores(record_id, ids):
    if record_id == 3 and ids[0] % 3 == 0:
        return {"first": None, "second": None}
    return {"first": sum(ids) % 5, "second": None if len(ids) % 2 else len(ids)}
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory, byte_model):
    """It ends a reply after a few tokens."""
    folder = tmp_path_factory.mktemp("policy")
    families.make_model(folder, "qwen2", vocab_size=260, eos_token_id=END)
    policy = families.load(folder)
    with torch.no_grad():
        policy.lm_head.weight[[END, TURN_END]] *= 5
    policy.save_pretrained(folder)
    shutil.copytree(byte_model, folder, dirs_exist_ok=True)
    return folder


@pytest.fixture
def command(tmp_path):
    """`command(expression)` answers each `record`, its `n`th, with that, and logs it."""

    def arguments(expression="scores(record['id'], record['completion_ids'])"):
        source = f"""import json, sys{SCORES}
for n, line in enumerate(sys.stdin):
    open({str(tmp_path / "seen.jsonl")!r}, "a").write(line)
    record = json.loads(line)
    print(json.dumps({expression}))"""
        return ["--reward-command", shlex.join([sys.executable, "-Sc", source])]

    return arguments


@pytest.fixture
def job(model, save, tmp_path):
    def arguments(*options, records=PROMPTS, out="out", start=model):
        data = ["--data", save(records), "--no-shuffle", "--out", tmp_path / out]
        return ["train", "--model", start, *FP32, *data, *STEP, *options]

    return arguments


def read(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def train_with_trl(folder, records, rollouts, scratch, **settings):
    """`rollouts` has, for each record in turn, four of (prompt, completion, mask, scores)."""

    def sample(prompts, trainer):
        prompt_ids, completion_ids, masks, _ = map(list, zip(*rollouts, strict=True))
        ids = {"prompt_ids": prompt_ids, "completion_ids": completion_ids}
        return {**ids, "env_mask": masks, "logprobs": None}

    def first(**_):
        return [scores["first"] for *_, scores in rollouts]

    def second(**_):
        return [scores["second"] for *_, scores in rollouts]

    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    plain |= {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant"}
    plain |= {"max_grad_norm": 0, "save_strategy": "no", "shuffle_dataset": False}
    plain |= {"per_device_train_batch_size": 12, "num_generations": 4, "max_completion_length": 8}
    steps = {"max_steps": settings.get("num_iterations", 1), "logging_steps": 1}
    trainer = trl.GRPOTrainer(
        families.load(folder),
        [first, second],
        trl.GRPOConfig(scratch, **plain, **steps, **settings),
        datasets.Dataset.from_list(records),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        rollout_func=sample,
    )
    trainer.train()
    trainer.model.save_pretrained(scratch)
    return trainer.state.log_history


def scores_of(record):
    namespace = {}
    exec(SCORES, namespace)
    return namespace["scores"](record["id"], record["completion_ids"])


def assert_same_update(model, tmp_path):
    ours, theirs = (families.gradients_from(model, tmp_path / name) for name in ["out", "trl"])
    families.assert_close(ours, theirs)


@pytest.fixture(autouse=True)
def quiet_trl(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


TWICE = {"num_iterations": 2, "epsilon": 0.1}
NAMES = {"num_iterations": "iterations", "beta": "kl_beta"}
NAMES |= {"mask_truncated_completions": "mask_truncated"}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6, "mask_truncated_completions": True, "scale_rewards": "batch"},
        {**TWICE, "epsilon_high": 0.15, "beta": 0.5, "temperature": 1.3},
        {**TWICE, "loss_type": "grpo", "importance_sampling_level": "sequence", "beta": 0.2},
        {**TWICE, "loss_type": "dr_grpo", "scale_rewards": "none"},
        {**TWICE, "loss_type": "bnpo"},
        {**TWICE, "loss_type": "cispo", "epsilon_high": 1.1},
        {**TWICE, "loss_type": "sapo"},
        {**TWICE, "loss_type": "luspo", "importance_sampling_level": "sequence"},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_updates_are_trls(weft, job, model, command, tmp_path, settings):
    options = ["--batch", 5, "--reward", "first", "second:0.25"]
    for name, value in settings.items():
        flag = "--" + NAMES.get(name, name).replace("_", "-")
        options += [flag] if value is True else [flag, value]
    line = weft(*job(*SGD, *command(), *options))

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    seen = sorted(read(tmp_path / "seen.jsonl"), key=lambda record: record["id"])
    rollouts = [
        (tokenizer.encode(r["prompt"]), ids := r["completion_ids"], [1] * len(ids), scores_of(r))
        for r in seen
    ]
    settings = {**settings, "reward_weights": [1, 0.25]}
    logged = train_with_trl(model, PROMPTS, rollouts, tmp_path / "trl", **settings)
    assert_same_update(model, tmp_path)
    assert 0 < line["truncated"] < 1
    assert line["logprob_gap"] < 1e-4
    ours = [line[name] for name in ["reward", "reward_std", "completion_tokens", "truncated"]]
    names = ["reward", "reward_std", "completions/mean_length", "completions/clipped_ratio"]
    assert ours == pytest.approx([logged[0][name] for name in names], abs=1e-5)
    if settings.get("loss_type") in ("bnpo", "dr_grpo"):
        assert logged[1]["clip_ratio/region_mean"] > 0


def test_turns_go_on_from_the_sampled_ids_and_only_those_are_learned(
    weft, job, model, command, tmp_path
):
    """Random bytes aren't UTF-8, so decoding and tokenizing them again would change them."""
    answer = '{"messages": [{"role": "user", "content": f"<|im_end|>{n}"}], "first": n % 2}'
    verdict = "scores(record['id'], record['completion_ids'])"
    expression = f"{verdict} if record['last_turn'] or n % 3 == 0 else {answer}"
    options = [*SGD, *command(expression), "--max-turns", 2, "--max-tokens", 44]
    line = weft(*job(*options, "--stop", *"abcdefghijklmnopqrst", records=CHATS))

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    seen = read(tmp_path / "seen.jsonl")
    rollouts = []
    for n, record in enumerate(seen):
        if not record["last_turn"] and n % 3:
            continue
        ids, scores = record["completion_ids"], scores_of(record)
        mask = [1] * len(ids)
        if record["history"]:
            said = record["history"][1]["content"]
            number = int(said.removeprefix("<|im_end|>"))
            earlier = seen[number]["completion_ids"]
            between = [TURN_END] * (earlier[-1] != TURN_END)
            between += tokenizer.encode("<|im_start|>user\n")
            between += tokenizer.encode(said, split_special_tokens=True)
            between += tokenizer.encode("<|im_end|><|im_start|>assistant\n")
            ids, mask = earlier + between + ids, [1] * len(earlier) + [0] * len(between) + mask
            scores["first"] = (scores["first"] or 0) + number % 2
        prompt = tokenizer.apply_chat_template(record["prompt"], add_generation_prompt=True)
        rollouts.append((record["id"], (prompt["input_ids"], ids, mask, scores)))
    rollouts = [rollout for _, rollout in sorted(rollouts, key=lambda pair: pair[0])]
    assert len(rollouts) == 12
    assert max(len(ids) for _, ids, *_ in rollouts) <= 44
    assert 1 < line["turns"] < 2
    assert line["logprob_gap"] < 1e-4
    train_with_trl(model, CHATS, rollouts, tmp_path / "trl")
    assert_same_update(model, tmp_path)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", []),
        ("gemma2", ["--temperature", 0.7]),
        ("qwen3.5", ["--lora", 4]),
        ("qwen3-moe", ["--kl-beta", 0.1]),
        ("llama", ["--lora", 4, "--quantize", "nf4", "--kl-beta", 0.1]),
        ("nemotron-h", ["--cache-tokens", 64, "--sequences", 5]),
    ],
)
def test_the_sampler_keeps_up_with_the_weights(
    weft, job, tiny, command, tmp_path, device, family, options
):
    steps = ["--steps", 3, "--lr", 1e-2, "--device", device]
    weft(*job(*steps, *command(), *options, start=tiny(family)))
    lines = metrics(tmp_path / "out")
    assert max(line["logprob_gap"] for line in lines) < 1e-4
    if "--kl-beta" in options:
        assert lines[0]["kl"] < 1e-9 < 1e-4 < lines[2]["kl"]


def test_rollouts_fit_beside_an_fp8_head(weft, job, byte_model, command, tmp_path):
    """The table is far larger than a rollout's activations, so its fp8 copy can't hide in those."""
    sizes = {"hidden_size": 784, "vocab_size": 16384, "num_hidden_layers": 1, "head_dim": 16}
    wide = families.make_model(tmp_path / "wide", "llama", tie_word_embeddings=True, **sizes)
    shutil.copytree(byte_model, wide, dirs_exist_ok=True)
    arguments = job("--steps", 2, *command(), start=wide)
    weft(*("fp8" if word == "fp32" else word for word in arguments))
    assert [line["grad_norm"] > 0 for line in metrics(tmp_path / "out")] == [True, True]


def lasting(folder):
    timed = {"tokens_per_s": 0, "peak_gib": 0, "rollout_s": 0}
    return [{**line, **timed} for line in metrics(folder)]


def test_ranks_take_the_same_steps(weft, job, model, command, tmp_path):
    """Five ranks would leave none a whole group, and two divide one. The last step is short."""
    options = [*SGD, "--steps", 2, "--prompts", 2, "--epochs", 1, "--generations", 3]
    options += ["--lr", 2**25, "--kl-beta", 0.1, *command()]
    weft(*job(*options, out="one"))
    weft(*job(*options, "--ranks", 2, "--layout", "zero=2", out="two"))
    for one, two in zip(lasting(tmp_path / "one"), lasting(tmp_path / "two"), strict=True):
        assert two == pytest.approx(one, abs=1e-4)
    one, two = (families.gradients_from(model, tmp_path / name) for name in ["one", "two"])
    families.assert_close(two, one)
    assert "whole model" in weft.refusal(*job(*options, "--ranks", 2, "--layout", "pp=2"))


def test_a_killed_run_resumes_to_the_same_bytes(weft, job, command, tmp_path):
    options = ["--lora", 4, "--kl-beta", 0.1, "--iterations", 2, "--precision", "bf16", *command()]
    options += ["--schedule", "constant", "--lr", 1e-2, "--save-every", 2, "--resume"]
    out, whole = tmp_path / "out", tmp_path / "whole"
    with running(weft, job(*options, "--steps", 10**6), out, 4) as process:
        process.send_signal(signal.SIGKILL)
    steps = (out / "metrics.jsonl").read_text().count("\n") + 1
    weft(*job(*options, "--steps", steps))
    weft(*job(*options, "--steps", steps, out="whole"))
    assert lasting(out) == lasting(whole)
    for name in ["adapter_model.safetensors", "rollouts.jsonl"]:
        assert (out / name).read_bytes() == (whole / name).read_bytes()


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("1 / 0", "exited with status 1"),
        ("float('nan')", 'answered "NaN"'),
        ("'good'", "should write a number"),
        ("1e300", "should write a number"),
        ("sys.stdin.read()", "gave no answer"),
        ("{'messages': [{'role': 'user', 'content': 'x'}]}", "--max-turns"),
    ],
)
def test_a_faulty_reward_leaves_a_good_checkpoint(weft, job, command, tmp_path, fault, said):
    options = ["--steps", 3, "--schedule", "constant", "--lr", 1e-2, "--resume"]
    good = "sum(record['completion_ids']) % 3"
    faulty = [*command(f"{fault} if n == 30 else {good}"), "--reward-timeout", 60]
    if "no answer" in said:
        faulty[-1] = 2
    message = weft.refusal(*job(*options, *faulty), status=1)
    assert said in message
    assert "Step 2 has a checkpoint" in message
    if "exited" in said:
        for name in ["out", "whole"]:
            weft(*job(*options, *command(good), out=name))
        assert lasting(tmp_path / "out") == lasting(tmp_path / "whole")


def test_a_ranks_faulty_reward_stops_them_all(weft, job, command):
    faulty = command("1 / (record['id'] - 3)")
    assert "data.jsonl line 3" in weft.run(*job(*faulty, "--ranks", 2), timeout=60).stderr


def test_built_in_rewards_teach_and_are_validated_and_reported(weft, job, tmp_path):
    """Half of the bytes are ASCII, and a reply of two of them is right."""
    records = [{"prompt": f"p{i}"} for i in range(40)]
    rewards = ["--reward", "format", "length:0.1", "--format-pattern", "[ -~]{2}"]
    options = ["--steps", 25, "--lr", 1e-2, "--generations", 16, "--max-tokens", 2]
    weft(*job(*options, *rewards, "--eval-split", 0.2, "--temperature", 1.1, records=records))
    lines = metrics(tmp_path / "out")
    assert lines[0]["reward/format"] < 0.4 < 0.8 < lines[-1]["reward/format"]
    assert lines[-1]["eval_format"] == 1
    for line in lines:
        assert line["reward/length"] == pytest.approx(-line["completion_tokens"] / 2)
        assert line["reward"] == pytest.approx(line["reward/format"] + 0.1 * line["reward/length"])
    assert lines[-1]["entropy"] < lines[0]["entropy"]

    kept = read(tmp_path / "out/rollouts.jsonl")
    assert [sample["step"] for sample in kept] == [s for s in range(1, 26) for _ in range(16)]
    held_out = {sample["prompt"] for sample in read(tmp_path / "out/eval-samples.jsonl")}
    assert len(held_out) == 8
    assert not held_out & {sample["prompt"] for sample in kept}
    weft("report", tmp_path / "out", "--out", tmp_path / "report.html")
    assert '"advantage"' in (tmp_path / "report.html").read_text()


def test_equal_rewards_are_pointed_out_and_change_nothing(weft, job, model, command, tmp_path):
    done = weft.run(*job("--steps", 1, *command("0.1")))
    assert "nothing to learn" in done.stderr
    assert not any(g.any() for g in families.gradients_from(model, tmp_path / "out").values())


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ([], "needs a reward"),
        (["--reward", "length", "--top-p", 0.9], "--top-p would make"),
        (["--reward", "length", "--repetition-penalty", 1.1], "--repetition-penalty would make"),
        (["--reward", "length", "--temperature", 0], "above 0"),
        (["--reward", "length", "--generations", 1], "at least 2"),
        (["--reward", "length", "--accum", 2], "settles --accum"),
        (["--reward", "length:much"], "NAME:WEIGHT"),
        (["--reward", "style"], "needs a --reward-command"),
        (["--reward", "number"], "no record has one"),
        (["--reward", "format", "--format-pattern", "("], "--format-pattern"),
        (["--reward", "length", "--objective", "sft"], "is for --objective grpo"),
    ],
)
def test_what_cannot_learn_is_refused(weft, job, tmp_path, options, said):
    assert said in weft.refusal(*job(*options))
    assert not (tmp_path / "out").exists()


def test_a_models_own_penalty_is_kept_from_the_rollouts(weft, job, model, command, tmp_path):
    folder = shutil.copytree(model, tmp_path / "penalized")
    (folder / "generation_config.json").write_text(jsonl([{"repetition_penalty": 50}]))
    options = ["--steps", 1, "--temperature", 0.3, *command()]
    weft(*job(*options, start=folder))
    weft(*job(*options, out="plain"))
    assert lasting(tmp_path / "out") == lasting(tmp_path / "plain")


def test_the_planner_and_the_benchmark_agree_on_memory(weft, model):
    sizes = ["--model", model, "--precision", "fp32", "--lora", 4, "--kl-beta", 0.1]
    sizes += ["--prompts", 2, "--generations", 4, "--prompt-tokens", 20]
    measured = weft("bench", "grpo", *sizes, *FP32, "--max-tokens", 12, "--steps", 1, "--uneven")
    assert measured["logprob_gap"] < 1e-4
    assert 0 < measured["rollout_s"] < measured["step_s"]
    assert measured["peak_gib"] <= measured["planned_gib"]

    call = ["simulate", "--machine", "dgx-h100", "--objective", "grpo", *sizes, "--max-tokens"]
    short, long = weft(*call, 11), weft(*call, 101)
    assert long["rollout_s"] == pytest.approx(10 * short["rollout_s"], rel=0.15)
    assert long["rollout_s"] < long["step_s"]
    assert "--generations 4" in long["command"]
