"""8-bit AdamW against bitsandbytes and Muon against PyTorch, under layouts and across resumes."""

import functools
import json
import shutil
import signal

import bitsandbytes as bnb
import families
import numpy as np
import pytest
import torch
from runs import assert_same_run, contents, running
from safetensors.torch import load_file
from torch.optim._muon import DEFAULT_A, DEFAULT_B, DEFAULT_C

LR, DECAY, SEQ, ROWS = 1e-3, 0.1, 40, 8
LEVELS = {
    "mean": bnb.functional.create_dynamic_map(signed=True),
    "variance": bnb.functional.create_dynamic_map(signed=False),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """In llama, every matrix is large enough for 8 bits, and is whole blocks of 256."""
    sizes = {"llama": {"num_key_value_heads": 4, "num_hidden_layers": 2}}

    def make(family):
        return families.make_model(tmp_path_factory.mktemp(family), family, **sizes.get(family, {}))

    return functools.cache(make)


@pytest.fixture(scope="module")
def command(model, shard):
    def arguments(out, optimizer, *options, family="llama", layout="dp=1", device="cpu"):
        sizes = dict(item.split("=") for item in layout.split(","))
        dp, tp, pp = (int(sizes.get(key, 1)) for key in ("dp", "tp", "pp"))
        return [
            *["train", "--model", model(family), "--data", shard, "--out", out, "--no-shuffle"],
            *["--device", device, "--precision", "fp32", "--threads", 1, "--seq", SEQ],
            *[
                "--batch",
                ROWS // dp // 2,
                "--accum",
                2,
                "--ranks",
                dp * tp * pp,
                "--layout",
                layout,
            ],
            *["--optimizer", optimizer, "--lr", LR, "--weight-decay", DECAY, "--eps", 1e-6],
            *["--schedule", "constant", "--steps", 3, "--save-every", 1, "--keep", 9, *options],
        ]

    return arguments


@pytest.fixture(scope="module")
def train(weft, command, tmp_path_factory):
    """The folder of a run with a checkpoint of each step, which tests leave as it is."""

    def run(*arguments, **settings):
        out = tmp_path_factory.mktemp("run")
        weft(*command(out, *arguments, **settings))
        return out

    return functools.cache(run)


def state(out, step, kind):
    """Each weight's `kind` in a checkpoint, read as docs/checkpoints.md describes it."""
    pieces = {}
    for index in (out / f"checkpoints/step-{step:08}").glob("shard-*.json"):
        stored = load_file(index.with_suffix(".safetensors"))
        for r in json.loads(index.read_text())["regions"]:
            name = f"{r['bucket']}.{kind}"
            if f"{name}_codes" in stored:
                levels = LEVELS[kind][stored[f"{name}_codes"].view(torch.uint8).long()]
                stored[name] = (
                    levels * stored[f"{name}_scales"].repeat_interleave(256)[: len(levels)]
                )
            if name in stored:
                values = stored[name][r["offset"] :][: r["rows"] * r["cols"]].view(r["rows"], -1)
                pieces.setdefault(r["name"], []).append((r["row"], r["col"], values))
    wholes = {}
    for name, own in pieces.items():
        shape = np.max([(row + len(v), col + v.shape[1]) for row, col, v in own], 0)
        wholes[name] = torch.full(tuple(shape), torch.nan)
        for row, col, values in own:
            wholes[name][row : row + len(values), col : col + values.shape[1]] = values
    return wholes


def torch_gradients(folder, weights, step):
    """Clipped, at those weights, on that step's rows."""
    reference = families.load(folder)
    for name, parameter in reference.named_parameters():
        parameter.data = weights[name].clone().view_as(parameter)
    rows = families.rows_of(families.random_tokens(2001), SEQ)[(step - 1) * ROWS :][:ROWS]
    families.token_loss(reference, rows)[1].backward()
    torch.nn.utils.clip_grad_norm_(reference.parameters(), 1)
    return {name: torch.atleast_2d(p.grad) for name, p in reference.named_parameters()}


def rounded_by_bitsandbytes(values, kind):
    """With weft's two changes: a scale has its value's sign, and a variance never becomes zero."""
    blocks = values.reshape(-1, 256)
    signs = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)).sign()
    quantize = torch.ops.bitsandbytes.quantize_blockwise
    codes, largest = quantize((blocks * signs).flatten(), LEVELS[kind], 256)
    codes = codes.long().view_as(blocks).clamp(min=1 if kind == "variance" else 0)
    return (LEVELS[kind][codes] * largest[:, None] * signs).view_as(values)


def test_the_first_moments_round_as_in_bitsandbytes(train):
    """Weft takes the nearest level, so where the two differ, its own must be no further off."""
    out, plain = train("adamw8"), train("adamw")
    families.assert_close(state(out, 1, "master"), state(plain, 1, "master"), 0)
    for kind, levels in LEVELS.items():
        actual = state(out, 1, kind)
        for name, exact in state(plain, 1, kind).items():
            if "proj" not in name:  # Tables and vectors stay in fp32.
                assert torch.equal(actual[name], exact), name
                continue
            theirs = rounded_by_bitsandbytes(exact, kind)
            rounding = 2**-20 * exact.abs()
            assert ((actual[name] - exact).abs() <= (theirs - exact).abs() + rounding).all(), name
            assert torch.isclose(actual[name], theirs, 2**-20, 0).float().mean() > 0.9, name
            scaled = actual[name].view(-1, 256) / exact.view(-1, 256).abs().amax(1, keepdim=True)
            assert torch.isclose(scaled.abs()[..., None], levels, 2**-20, 0).any(-1).all(), name


def test_a_step_in_8_bits_matches_bitsandbytes(train, model, device):
    """From the same moments. Gradients are good to 1e-4, but a small one's step magnifies its
    error, so a matrix is judged as a whole."""
    out = train("adamw8", device=device)
    before, after = state(out, 2, "master"), state(out, 3, "master")
    gradients = torch_gradients(model("llama"), before, 3)
    moments = {kind: state(out, 2, kind) for kind in LEVELS}
    for name in (name for name in before if "proj" in name):
        weight = torch.nn.Parameter(before[name].clone())
        weight.grad = gradients[name]
        optimizer = bnb.optim.AdamW8bit([weight], lr=LR, eps=1e-6, weight_decay=DECAY)
        optimizer.init_state(optimizer.param_groups[0], weight, 0, 0)
        held = optimizer.state[weight]
        held["step"] = 2
        for number, (kind, levels) in enumerate(LEVELS.items(), 1):
            blocks = moments[kind][name].view(-1, 256)
            scales = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
            codes = ((blocks / scales)[..., None] - levels).abs().argmin(-1)
            held[f"state{number}"].copy_(codes.view_as(weight))
            held[f"absmax{number}"].copy_(scales.flatten())
        optimizer.step()
        assert (after[name] - weight).norm() <= 1e-4 * (before[name] - weight).norm(), name


def test_no_variance_rounds_to_zero_beside_its_mean(weft, command, model, tmp_path):
    """One input of the first MLP is faint, so its column's variances are below the lowest level and
    its means aren't. Unrounded, their ratio is 1. With a variance of zero, a step is mean / eps."""
    faint = families.load(model("llama"))
    faint.model.layers[0].post_attention_layernorm.weight.data[0] = 1e-4
    faint.save_pretrained(tmp_path / "model")
    weft(*command(tmp_path / "out", "adamw8", "--model", tmp_path / "model", "--steps", 1))
    name = "model.layers.0.mlp.up_proj.weight"
    mean, variance = (state(tmp_path / "out", 1, kind)[name] for kind in LEVELS)
    assert (variance[:, 0] < 1e-6 * variance.max()).all() and mean[:, 0].count_nonzero() > 44
    assert (mean.abs() / 0.1 <= 2 * (variance / 0.001).sqrt()).all()


def newton_schulz_in_double(matrix):
    x = matrix.double() / matrix.double().norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = DEFAULT_A * x + (DEFAULT_B * gram + DEFAULT_C * gram @ gram) @ x
    return x


def assert_muon_step(before, after, momentum, gradient, name):
    """bf16's error depends on the spectrum, so PyTorch's own, against fp64, is the measure. In a
    thin matrix it is a few roundings' luck, so it is drawn six times: a scale changes only how the
    step rounds. Weft rounds as often, and once more at the end."""
    weights = [torch.nn.Parameter(before.clone()) for _ in range(6)]
    optimizer = torch.optim.Muon(weights, LR, DECAY, adjust_lr_fn="match_rms_adamw")
    for i, weight in enumerate(weights):
        weight.grad = gradient * (1 + i / 7)
        optimizer.state[weight]["momentum_buffer"] = momentum * (1 + i / 7)
    optimizer.step()
    direction = gradient.lerp(optimizer.state[weights[0]]["momentum_buffer"], 0.95)
    update = LR * 0.2 * max(before.shape) ** 0.5 * newton_schulz_in_double(direction)
    exact = before.double() * (1 - LR * DECAY) - update
    bound = 2 * max((weight - exact).norm() for weight in weights) + 2**-8 * update.norm()
    assert (after - exact).norm() <= bound < 0.3 * update.norm(), name


def test_muon_matches_pytorch(train, model, device):
    out = train("muon", device=device)
    before, after = state(out, 2, "master"), state(out, 3, "master")
    gradients = torch_gradients(model("llama"), before, 3)
    momenta, means, variances = (state(out, 2, kind) for kind in ("momentum", "mean", "variance"))
    assert momenta.keys() == {name for name in before if "proj" in name}
    assert variances.keys() == before.keys() - momenta.keys()
    for name, momentum in momenta.items():
        assert_muon_step(before[name], after[name], momentum, gradients[name], name)
    for kind, old, share in [("momentum", momenta, 0.05), ("mean", means, 0.1)]:
        expected = {name: value.lerp(gradients[name], share) for name, value in old.items()}
        families.assert_close(state(out, 3, kind), expected, floor=0)


EXPERTS = ("--lora", 4, "--lora-targets", "all,experts")


@pytest.mark.parametrize(
    ("layout", "family", "options"),
    [
        ("dp=2", "llama", ()),
        ("dp=2,tp=2,zero=1", "gpt2", ()),
        ("dp=2,pp=2,zero=3", "llama", ()),
        ("tp=2", "qwen3.5", ()),
        ("dp=2,ep=2,tp=2,zero=2", "mixtral", ()),
        ("dp=2,ep=2,tp=2,zero=1", "mixtral", EXPERTS),
    ],
)
def test_muon_takes_whole_matrices_under_any_layout(train, layout, family, options):
    """Two momenta give the step's gradient, and so what PyTorch would have done with it."""
    out = train("muon", *options, family=family, layout=layout)
    alone = train("muon", *options, family=family)
    families.assert_close(state(out, 1, "momentum"), state(alone, 1, "momentum"), floor=1e-9)
    before, after = state(out, 2, "master"), state(out, 3, "master")
    old, new = state(out, 2, "momentum"), state(out, 3, "momentum")
    assert any("experts" in name for name in old) == (family == "mixtral")
    for name in old:
        gradient = ((new[name].double() - 0.95 * old[name].double()) / 0.05).float()
        experts = 4 if options and "experts" in name else 1
        stacks = (before[name], after[name], old[name], gradient)
        for matrices in zip(*(stack.chunk(experts) for stack in stacks), strict=True):
            assert_muon_step(*matrices, name)


@pytest.mark.parametrize(("optimizer", "layout"), [("adamw8", "dp=2,zero=2"), ("muon", "dp=1")])
def test_a_resume_gives_the_same_bytes(weft, command, train, tmp_path, optimizer, layout):
    options = ["--precision", "bf16"]
    unbroken = train(optimizer, *options, layout=layout)
    weft(*command(tmp_path, optimizer, *options, "--steps", 1, layout=layout))
    weft(*command(tmp_path, optimizer, *options, "--resume", layout=layout))
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("optimizer", ["adamw8", "muon"])
def test_a_killed_run_resumes(weft, command, train, tmp_path, optimizer):
    options = ["--steps", 12, "--keep", 2]
    with running(weft, command(tmp_path, optimizer, *options), tmp_path, 3) as process:
        pass
    assert process.returncode in (0, -signal.SIGKILL)
    assert "resuming" in weft.run(*command(tmp_path, optimizer, *options, "--resume")).stderr
    assert_same_run(tmp_path, train(optimizer, *options))


@pytest.mark.parametrize(
    ("first", "second", "layout"),
    [
        ("adamw8", "adamw8", "dp=2,tp=2,zero=3"),
        ("adamw8", "adamw", "dp=1"),
        ("adamw", "adamw8", "pp=2"),
        ("muon", "muon", "dp=2,tp=2,zero=3"),
    ],
)
def test_moments_carry_over_to_other_layouts_and_bits(
    weft, command, train, tmp_path, first, second, layout
):
    """Step 4 is compared. Rounding to 8 bits moves a value by at most 0.7% of its block's largest,
    and the two runs do so three times between them."""
    out = shutil.copytree(train(first), tmp_path / "out")
    weft(*command(out, second, "--resume", "--steps", 4, layout=layout))
    unbroken = train(first, "--steps", 4)
    tolerance = 1e-4 if first == "muon" else 3 * 0.0071
    for kind in ("mean", "variance", "momentum"):
        families.assert_close(state(out, 4, kind), state(unbroken, 4, kind), tolerance, floor=0)


@pytest.mark.parametrize(("first", "second"), [("muon", "adamw"), ("adamw8", "muon")])
def test_muon_and_adamw_cannot_resume_each_other(weft, command, train, tmp_path, first, second):
    out = shutil.copytree(train(first), tmp_path / "out")
    before = contents(out)
    message = weft.refusal(*command(out, second, "--resume", "--steps", 4))
    assert f"Resume with --optimizer {first[:5]}" in message
    assert contents(out) == before


@pytest.mark.parametrize(("optimizer", "bytes_each"), [("adamw8", 2 + 8 / 256), ("muon", 4)])
def test_the_state_takes_the_room_that_is_documented(train, optimizer, bytes_each):
    def stored_bytes(out):
        stored = load_file(out / "checkpoints/step-00000003/shard-00000.safetensors")
        return sum(tensor.nbytes for tensor in stored.values())

    weights = state(train("adamw"), 3, "master")
    count = sum(weight.numel() for name, weight in weights.items() if "proj" in name)
    assert stored_bytes(train("adamw")) - stored_bytes(train(optimizer)) == count * (8 - bytes_each)
