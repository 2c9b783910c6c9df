"""--dump, weft compare, --profile, --timeline and --log-ops."""

import json
import shutil

import families
import numpy as np
import pytest
import torch

BATCH, SEQ = 2, 24


@pytest.fixture
def train(weft, tiny, shard, tmp_path_factory):
    def run(*options, device="cpu", family="llama", precision="fp32"):
        model = ["--model", tiny(family), "--device", device, "--precision", precision]
        data = ["--data", shard, "--no-shuffle", "--batch", BATCH, "--seq", SEQ, "--steps", 3]
        out = tmp_path_factory.mktemp("out")
        done = weft.run("train", *model, *data, "--lr", 1e-5, "--out", out, *options)
        assert done.returncode == 0, done.stderr
        return done.stderr, families.history(out)

    return run


def names_in(dump):
    return [line.split()[0] for line in (dump / "index.tsv").read_text().splitlines()]


def test_a_dump_holds_what_transformers_computes(train, tiny, tmp_path):
    _, losses = train("--dump", tmp_path, "--dump-names", "forward/layers.2/mlp,layers.3/*rope")
    assert losses == train()[1]
    names = names_in(tmp_path)
    assert all(name.startswith("step-1/") and ("mlp" in name or "rope" in name) for name in names)
    model, seen = families.load(tiny("llama")), []
    model.model.layers[2].mlp.register_forward_hook(lambda _, __, out: seen.append(out))
    with torch.no_grad():
        model(families.rows_of(families.random_tokens(2001), SEQ)[:BATCH, :-1])
    dumped = np.load(tmp_path / "step-1/forward/layers.2/mlp/matmul.0.out.npy")
    np.testing.assert_allclose(dumped, seen[0].flatten(0, 1), atol=1e-5)


@pytest.mark.parametrize(("family", "precision"), [("qwen3-moe", "fp32"), ("gpt2", "bf16")])
def test_devices_agree_with_the_reference(weft, train, tmp_path, device, family, precision):
    for name in (device, "reference"):
        train("--dump", tmp_path / name, device=name, family=family, precision=precision)
    done = weft.run("compare", tmp_path / device, tmp_path / "reference")
    assert done.returncode == 0, done.stdout.splitlines()[-1]
    assert "step-1/backward/layers.0/attention/attention_backward.0.grad_q" in done.stdout


def test_compare_names_the_first_fault(weft, train, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    train("--dump", a, "--dump-steps", 2, "--dump-names", "attention")
    shutil.copytree(a, b)
    names = names_in(a)
    assert weft("compare", a, b)["first_mismatch"] is None

    def first_fault(*options):
        done = weft.run("compare", a, b, "--json", *options)
        assert done.returncode == 1, done.stderr
        result = json.loads(done.stdout)
        return result["first_mismatch"], next(t["fault"] for t in result["tensors"] if t["fault"])

    def spoil(place, change):
        np.save(b / f"{names[place]}.npy", change(np.load(a / f"{names[place]}.npy")))

    (b / f"{names[-1]}.npy").unlink()
    assert first_fault() == (names[-1], f"missing from {b}")
    spoil(9, lambda x: x[1:])
    assert first_fault()[0] == names[9]
    spoil(7, lambda x: x * np.nan)
    assert first_fault()[0] == names[7]
    spoil(5, lambda x: x * np.float32(1.001))
    assert first_fault()[0] == names[5]
    assert first_fault("--tolerance", 0.01)[0] == names[7]
    spoil(0, lambda x: x.astype(np.float64))
    assert "astype" in weft.refusal("compare", a, b)
    assert "not a folder" in weft.refusal("compare", a, tmp_path / "c")


def test_profile_timeline_and_log(train, tmp_path, device):
    said, _ = train("--timeline", tmp_path / "trace.json", "--log-ops", device=device)
    logged = [line for line in said.splitlines() if "/rope: " in line]
    assert logged[0].startswith("step-1/forward/layers.0/attention/rope: in fp32[48, 96]")
    table = said[said.index("profile of the steps after the first") :].splitlines()[2:]
    rows = {line.split()[0]: line.split()[1:] for line in table}
    assert int(rows["rope"][0]) == 2 * 4
    shares = [float(row[2].rstrip("%")) for row in rows.values()]
    assert sum(shares) == pytest.approx(100, abs=0.05 * len(shares))

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (step,) = (event for event in events if event["name"] == "step 2")
    ropes = [event for event in events if event["name"] == "rope"]
    assert len(ropes) == len(logged) == 3 * 4
    assert sum(step["ts"] <= rope["ts"] <= step["ts"] + step["dur"] for rope in ropes) == 4


def test_generation_is_seen_token_by_token(weft, tiny, tmp_path, device):
    options = ["--model", tiny("gpt2"), "--device", device, "--prompt", "ab", "--max-tokens", 4]
    ids = weft("generate", *options, "--temperature", 0, "--dump", tmp_path)["ids"]
    assert [np.load(tmp_path / f"sample.{i}.tokens.npy").item() for i in range(4)] == ids
    assert "holds a dump already" in weft.refusal("generate", *options, "--dump", tmp_path)


def test_bench_gemm(weft):
    small = ["bench", "gemm", "--device", "cpu", "--size", 8, "--batch", 2]
    results = weft(*small, "--types", "float,complex-double")["results"]
    assert [(r["types"], r["vendor_gflops"] is None) for r in results] == [
        ("float", False),
        ("complex-double", True),
    ]
    assert "bf16:float" in weft.refusal(*small, "--types", "fp8")
