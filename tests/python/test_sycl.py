"""The sycl back end against the cpu back end, through whole commands."""

import families
import pytest
from conftest import BUILD, TOOLS, from_hub

on_sycl = pytest.mark.parametrize("device", ["sycl"], indirect=True)


def test_the_installed_toolchain_gives_a_working_device(weft):
    """Otherwise a module that fails to load, or multiplies wrongly, would only skip its tests."""
    if not (TOOLS / "sycl/bin/icpx").exists() or not (BUILD / "lib/weft/libweft-sycl.so").exists():
        pytest.skip("this build doesn't use the toolchain of ./run install-sycl")
    checks = [check for check in weft("doctor")["checks"] if check["name"].startswith("sycl")]
    assert checks and all(check["ok"] for check in checks), checks


@on_sycl
@pytest.mark.parametrize("family", families.FAMILIES)
def test_training_gives_the_same_losses(weft, tiny, shard, tmp_path, device, family):
    def history(device):
        model = ["--model", tiny(family), "--device", device, "--precision", "fp32"]
        steps = ["--batch", 3, "--seq", 40, "--steps", 10, "--lr", 1e-3]
        steps += ["--eps", families.adam_eps(family)]
        weft("train", *model, *steps, "--data", shard, "--out", tmp_path / device)
        return families.history(tmp_path / device)

    families.assert_same_history(history(device), history("cpu"), family)


@on_sycl
def test_gpt2_gives_the_same_greedy_text(weft, device):
    model = from_hub("openai-community/gpt2", "config.json", "tokenizer*.json", "model.safetensors")
    options = ["--model", model, "--precision", "fp32", "--temperature", 0, "--max-tokens", 24]
    expected, actual = (
        weft("generate", *options, "--prompt", "The history of weaving begins", "--device", each)
        for each in ("cpu", device)
    )
    assert len(expected["ids"]) == 24
    assert (actual["ids"], actual["text"]) == (expected["ids"], expected["text"])
