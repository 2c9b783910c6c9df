"""Crowds of requests with several adapters, against Transformers and PEFT."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import families
import peft
import pytest
import torch
from serving import serving

# Other ranks, scales and targets. The first also adapts the experts of a mixture.
ADAPTERS = {
    "a": {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"},
    "b": {"r": 11, "use_rslora": True, "target_modules": ["v_proj"], "rank_pattern": {"v_proj": 9}},
}


def with_adapters(base, folder):
    torch.manual_seed(1)
    models = {"base": families.load(base)}
    for name, settings in ADAPTERS.items():
        model = peft.get_peft_model(families.load(base), peft.LoraConfig(**settings))
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder / name)
        models[name] = model.eval()
    return models


def random_requests(count):
    rng = random.Random(0)
    openings = [rng.choices(range(256), k=60) for _ in range(3)]
    sampled = [{"top_k": 9}, {"top_p": 0.8}, {"min_p": 0.1}, {"frequency_penalty": 1}]
    for seed in range(count):
        own = rng.choices(range(256), k=rng.randint(1, 25))
        yield {
            "model": rng.choice(["base", *ADAPTERS]),
            "prompt": rng.choice(openings)[: rng.choice([0, 20, rng.randint(1, 60)])] + own,
            "max_tokens": rng.randint(1, rng.choice([8, 40])),
            "seed": seed,
            **rng.choice([{"temperature": 0}, {"temperature": 1.3, **rng.choice(sampled)}]),
        }


def complete(server, request):
    """The reply's tokens, and their log-probabilities."""
    status, body = server.ask({**request, "logprobs": 0, "return_token_ids": True})
    assert status == 200, body
    choice = json.loads(body)["choices"][0]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def complete_together(server, requests):
    def arrive(request):
        time.sleep(random.Random(request["seed"]).random() / 50)
        return complete(server, request)

    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(arrive, requests))


@torch.no_grad()
def logprobs_along(model, prompt, ids, device="cpu"):
    """[reply, vocabulary], from one pass over the whole text."""
    whole = torch.tensor([prompt + ids[:-1]], device=device)
    return model(whole, use_cache=False).logits[0, len(prompt) - 1 :].float().log_softmax(-1)


@pytest.mark.parametrize(("family", "count"), [("qwen2-moe", 200), ("qwen3.5", 40)])
def test_a_crowd_gets_what_each_would_alone(weft, tiny, tmp_path, device, family, count):
    models = with_adapters(tiny(family), tmp_path)
    adapters = [word for name in ADAPTERS for word in ("--adapter", f"{name}={tmp_path / name}")]
    job = ["--model", tiny(family), "--name", "base", *adapters]
    requests = list(random_requests(count if device == "cpu" else 40))
    with serving(weft, *job, "--sequences", 8, "--cache-tokens", 128, device=device) as server:
        replies = complete_together(server, requests)
        # What the crowd shares depends on its timing. The third of these always finds its prefix.
        requests += 3 * [max(requests, key=lambda request: len(request["prompt"]))]
        replies += [complete(server, request) for request in requests[-3:]]
        assert server.metrics()["weft_cached_tokens_total"] > 0
    with serving(weft, *job, "--sequences", 1, device=device) as server:
        for request, (ids, _) in zip(requests, replies, strict=True):
            assert complete(server, request)[0] == ids, request

    for request, (ids, logprobs) in zip(requests, replies, strict=True):
        expected = logprobs_along(models[request["model"]], request["prompt"], ids)
        assert logprobs == pytest.approx(expected[range(len(ids)), ids].tolist(), abs=1e-4)
        assert request["temperature"] > 0 or ids == expected.argmax(-1).tolist()


def test_an_adapter_that_cannot_share_a_batch_is_refused(weft, tiny, tmp_path):
    config = peft.LoraConfig(target_modules=["v_proj"], use_dora=True)
    peft.get_peft_model(families.load(tiny("llama")), config).save_pretrained(tmp_path)
    serve = ["serve", "--port", 0, "--model", tiny("llama"), "--adapter"]
    assert "DoRA" in weft.refusal(*serve, f"d={tmp_path}")
    broken = peft.get_peft_model(families.load(tiny("llama")), peft.LoraConfig())
    for name, parameter in broken.named_parameters():
        parameter.data.fill_(float("nan") if "lora_B" in name else 0)
    broken.save_pretrained(tmp_path / "nan")
    assert "is not finite" in weft.refusal(*serve, f"d={tmp_path / 'nan'}")
    assert "is no adapter" in weft.refusal(*serve, f"d={tiny('llama')}")
