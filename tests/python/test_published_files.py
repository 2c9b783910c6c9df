"""Models as they are published: wrappers, layouts of experts and quantized files. What weft makes
of them loads in the same class of Transformers, with the same logits."""

import json
import shutil

import families
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

ROW = families.rows_of(families.random_tokens(41, 256), 40)
CPU = ["--device", "cpu", "--precision", "fp32", "--threads", 1]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def rewrite(folder, tensors=None, **changes):
    if tensors is not None:
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps({**config_of(folder), **changes}))
    return folder


def load(folder, **options):
    """In the class that config.json names, which must find every weight."""
    kind = getattr(transformers, config_of(folder)["architectures"][0])
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


@pytest.fixture
def check_logits(weft, tmp_path):
    row, dump = families.write_shard(tmp_path / "row.bin", ROW[0]), tmp_path / "dump"

    def check(folder, model=None):
        shutil.rmtree(dump, ignore_errors=True)
        options = ["--seq", 40, "--data", row, "--dump", dump, "--dump-names", "head/matmul"]
        done = weft.run("eval", "--model", folder, *CPU, *options)
        assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
        (file,) = dump.rglob("*.npy")
        expected = (model or load(folder))(input_ids=ROW[:, :-1]).logits[0].detach()
        np.testing.assert_allclose(np.load(file)[:, : expected.shape[1]], expected, atol=1e-4)

    return check


@pytest.fixture
def train(weft, shard, tmp_path):
    def run(model, *options, out="out"):
        job = ["--data", shard, "--batch", 1, "--seq", 16, "--steps", 1, "--lr", 0.01]
        weft("train", "--model", model, *CPU, *job, "--out", tmp_path / out, *options)
        return tmp_path / out

    return run


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype and torch.equal(actual[name], tensor), name


def last_checkpoint(out):
    return max((out / "checkpoints").iterdir())


@pytest.mark.parametrize("family", ["mixtral", "qwen3-moe"])
def test_joined_experts_stay_joined(weft, tiny, train, check_logits, tmp_path, family):
    model = shutil.copytree(tiny(family), tmp_path / "model")
    families.load(tiny(family)).save_pretrained(model, save_original_format=False)
    stored = families.weights(model)
    assert any(name.endswith("experts.gate_up_proj") for name in stored)
    check_logits(model)
    weft("export", "--model", model, "--out", tmp_path / "copy")
    assert_same(families.weights(tmp_path / "copy"), stored)
    out = train(model)
    assert families.weights(out).keys() == stored.keys()
    weft("export", "--model", last_checkpoint(out), "--out", tmp_path / "again")
    assert_same(families.weights(tmp_path / "again"), families.weights(out))
