"""The sycl back end against the cpu back end, through whole commands."""

import families
import numpy as np
import pytest
from huggingface_hub import snapshot_download


@pytest.fixture(autouse=True)
def needs_sycl(working):
    if "sycl:0" not in working:
        pytest.skip("there is no sycl device")


@pytest.mark.parametrize("family", families.FAMILIES)
def test_training_gives_the_same_losses(weft, tiny, shard, tmp_path, family):
    def history(device):
        model = ["--model", tiny(family), "--device", device, "--precision", "fp32"]
        steps = ["--batch", 3, "--seq", 40, "--steps", 10, "--lr", 1e-3]
        weft("train", *model, *steps, "--data", shard, "--out", tmp_path / device)
        return families.history(tmp_path / device)

    np.testing.assert_allclose(history("sycl"), history("cpu"), atol=1e-4, rtol=0)


def test_gpt2_gives_the_same_greedy_text(weft):
    files = ["config.json", "tokenizer*.json", "model.safetensors"]
    try:
        model = snapshot_download("openai-community/gpt2", allow_patterns=files)
    except Exception as error:
        pytest.skip(f"the hub can't be reached: {error}")
    options = ["--model", model, "--precision", "fp32", "--temperature", 0, "--max-tokens", 24]
    on_cpu, on_sycl = (
        weft("generate", *options, "--prompt", "The history of weaving begins", "--device", device)
        for device in ("cpu", "sycl")
    )
    assert len(on_cpu["ids"]) == 24
    assert (on_sycl["ids"], on_sycl["text"]) == (on_cpu["ids"], on_cpu["text"])
