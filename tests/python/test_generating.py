"""`generate` and `chat`: their seeds, their limits and the model's own settings."""

import json
import shutil

import families
import pytest
import torch
import transformers
from byte_model import TEMPLATE
from conftest import from_hub


def test_samples_differ_unless_a_seed_is_given(weft, tiny):
    def sample(*options):
        return weft("generate", "--model", tiny("llama"), "--temperature", 1, *options)

    first = sample()
    assert sample()["ids"] != first["ids"]
    assert sample("--seed", first["seed"]) == first


def test_a_prompt_must_fit_the_positions(weft, tiny, tmp_path):
    model = ["--model", tiny("llama")]
    assert len(weft("generate", *model, "--prompt", "a" * 128)["ids"]) == 1
    message = weft.refusal("generate", *model, "--prompt", "a" * 129)
    assert "129 tokens" in message and "positions for 128" in message
    assert "positions for 128" in weft.refusal("chat", *model, input="a" * 129)
    # Linear scaling by 2 stretches the 128 positions.
    assert weft("generate", "--model", tiny("llama-linear"), "--prompt", "a" * 256)["ids"]


@pytest.mark.parametrize("given", [None, 1, 2])
def test_the_repetition_penalty_is_that_of_transformers(weft, tiny, tmp_path, given):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    settings = {"repetition_penalty": 1.3, "eos_token_id": 256}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    prompt = weft("tokenize", "--model", folder, input="a loom")["ids"]

    def theirs(**options):
        ids = families.load(folder).generate(torch.tensor([prompt]), max_new_tokens=40, **options)
        return ids[0, len(prompt) :].tolist()

    options = ["--prompt", "a loom", "--max-tokens", 40, "--precision", "fp32"]
    options += ["--repetition-penalty", given] if given else []
    ours = weft("generate", "--model", folder, *options)["ids"]
    assert ours == (theirs(repetition_penalty=float(given)) if given else theirs())
    assert (ours == theirs(repetition_penalty=1.0)) == (given == 1)


def test_template_arguments_reach_the_prompt(weft, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE + "{{ opening }}")
    model = ["--model", folder, "--max-tokens", 20]
    argument = ["--template-arg", 'opening="Well"']
    prompt = "<|im_start|>user\nq<|im_end|><|im_start|>assistant\nWell"
    expected = weft("generate", *model, "--prompt", prompt)
    assert weft("generate", *model, "--chat", "--prompt", "q", *argument)["ids"] == expected["ids"]
    assert weft("generate", *model, "--chat", "--prompt", "q")["ids"] != expected["ids"]
    reply = weft("chat", *model, *argument, input="q")["messages"][1]["content"]
    assert reply == expected["text"].lstrip(" ")
    assert "Add --chat" in weft.refusal("generate", *model, *argument)


def test_sampling(weft, tiny, device):
    def sample(*options):
        model = ["--model", tiny("llama"), "--device", device, "--precision", "fp32"]
        return weft("generate", *model, "--prompt", "A", "--max-tokens", 100, *options)["ids"]

    def ranks_and_masses(ids, temperature):
        """For each token: how many were likelier, and their probability together."""
        inputs = torch.tensor([[ord("A") - ord("!"), *ids]])
        odds = (families.load(tiny("llama"))(inputs).logits[0, :-1] / temperature).softmax(-1)
        likelier = odds > odds.gather(1, inputs[0, 1:, None])
        return likelier.sum(1), (odds * likelier).sum(1)

    first = sample("--temperature", 1, "--seed", 1)
    assert first == sample("--temperature", 1, "--seed", 1) != sample("--temperature", 1)
    assert sample("--top-k", 1) == sample("--top-p", 0) == sample()
    assert set(ranks_and_masses(sample("--top-k", 3), 1)[0].tolist()) == {0, 1, 2}
    masses = ranks_and_masses(sample("--top-p", 0.4, "--temperature", 0.7), 0.7)[1]
    assert 0.3 < masses.max() < 0.4


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_models_give_the_greedy_text_of_transformers(weft, name):
    wanted = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
    folder = from_hub(name, *wanted)
    prompt = "A loom is a machine that"
    options = ["--prompt", prompt, "--max-tokens", 20, "--precision", "fp32"]
    actual = weft("generate", "--model", folder, *options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = families.load(folder).generate(**inputs, max_new_tokens=20, do_sample=False)[0]
    assert actual["ids"] == ids[inputs.input_ids.size(1) :].tolist()
    assert prompt + actual["text"] == tokenizer.decode(ids)
