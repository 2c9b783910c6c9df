"""Blocks at their published widths, on packed examples. On a GPU those take other kernels than a
tiny model's."""

import random

import families
import pytest
import torch
from byte_model import jsonl
from families import GRADIENT_STEP

SIZES = ["hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"]
LATENTS = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128}
# Gemma 3 1B, LFM2 350M, and DeepSeek-V3's heads. Its experts are left out, since rounding changes
# which ones a token gets.
PUBLISHED = {
    "gemma3": (
        [1152, 6912, 4, 1],
        {"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 128},
    ),
    "lfm2": ([1024, 6656, 16, 8], {"block_multiple_of": 256}),
    "deepseek-v3": (
        [2048, 4096, 16, 16],
        {**LATENTS, "qk_rope_head_dim": 64, "first_k_dense_replace": 4},
    ),
}


def torch_gradients(folder, shown, scratch, autocast):
    """Each example runs alone, so nothing can leak between them."""
    model = families.load(folder).cuda()
    supervised = sum(sum(example["learned"]) for example in shown)
    for example in shown:
        ids, learned = (torch.tensor(example[key]).cuda() for key in ("ids", "learned"))
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            logits = model(ids[None, :-1]).logits[0]
        losses = torch.nn.functional.cross_entropy(logits.float(), ids[1:], reduction="none")
        ((losses * learned[1:]).sum() / supervised).backward()
    return families.stored_gradients(model, scratch)


@pytest.mark.parametrize("family", PUBLISHED)
def test_gradients_on_a_gpu(weft, working, tmp_path, family):
    if "cuda:0" not in working:
        pytest.skip("there is no cuda device")
    sizes, more = PUBLISHED[family]
    more = {**more, **dict(zip(SIZES, sizes, strict=True))}
    model = tmp_path / "model"
    families.make_model(model, family, **more, initializer_range=0.02, max_position_embeddings=1024)
    rng = random.Random(0)
    texts = ["".join(rng.choices("abcdefg hij", k=rng.randrange(1, 250))) for _ in range(24)]
    records = [{"prompt": texts[i], "completion": texts[i + 12]} for i in range(12)]
    (tmp_path / "data.jsonl").write_text(jsonl(records))
    job = ["--model", model, "--data", tmp_path / "data.jsonl", "--seq", 1024]
    shown = weft("data", *job, "--show", 99)["shown"]
    start = families.weights(model)

    def gradients(precision):
        out = tmp_path / precision
        step = ["--batch", 12, "--device", "cuda", "--precision", precision, *GRADIENT_STEP]
        weft("train", *job, *step, "--out", out)
        return {name: start[name] - w for name, w in families.master_weights(out, start).items()}

    exact = torch_gradients(model, shown, tmp_path / "exact", autocast=False)
    families.assert_close(gradients("fp32"), exact)

    def error(actual):
        return torch.cat([(actual[name] - exact[name]).flatten() for name in exact]).norm()

    ratio = error(gradients("bf16")) / error(torch_gradients(model, shown, tmp_path / "peer", True))
    print(f"{family}: bf16 error over autocast's: {ratio:.2f}")
    assert ratio <= 2
