"""What a model leaves with: k-quants, adapters as GGUF, a Modelfile and a model card."""

import json
import re
import shutil

import families
import gguf
import numpy as np
import pytest
from byte_model import TEMPLATE
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model
from test_gguf import assert_same_logits, llama_cpp, runnable  # noqa: F401 (a fixture)
from transformers import AutoTokenizer

# The modules that llama.cpp can adapt, where those aren't all.
FEWER_TARGETS = {
    "deepseek-v3": "o_proj,gate_proj,up_proj,down_proj,experts",
    "glm4-moe-lite": "o_proj,gate_proj,up_proj,down_proj,experts",
    "glm4": "q_proj,k_proj,v_proj,gate_up_proj",
    "glm4-moe": "q_proj,k_proj,v_proj,gate_proj,up_proj,experts.gate_up_proj",
    "gemma4": "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj,per_layer_input_gate,"
    "per_layer_projection",
    "nemotron-h": "q_proj,k_proj,v_proj,o_proj,in_proj,up_proj,down_proj,experts",
}


def tensors_in(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


@pytest.mark.parametrize("precision", ["q4_k_m", "q5_k_m", "q6_k"])
def test_k_quants_are_as_good_as_llama_quantizes(weft, tmp_path, precision):
    sizes = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 8, "head_dim": 64}
    model = families.make_model(tmp_path / "model", "llama", **sizes)
    exact, ours, theirs = (tmp_path / f"{name}.gguf" for name in ["exact", "ours", "theirs"])
    weft("export", "--model", model, "--out", exact)
    weft("export", "--model", model, "--precision", precision.upper(), "--out", ours)
    llama_cpp("llama-quantize", exact, theirs, precision, 1)
    kinds = [
        gguf.GGUFReader(file).fields["general.file_type"].contents() for file in [ours, theirs]
    ]
    assert kinds[0] == kinds[1]

    ours, theirs = tensors_in(ours), tensors_in(theirs)
    for name, tensor in tensors_in(exact).items():
        assert ours[name].tensor_type == theirs[name].tensor_type, name
        own, other = (
            np.linalg.norm(gguf.dequantize(t[name].data, t[name].tensor_type) - tensor.data)
            for t in [ours, theirs]
        )
        # Perplexity grows with the error's square, and by under 10% at four bits. So 2% more error
        # would cost under 0.5% of it.
        assert own <= 1.02 * other, name


@pytest.mark.parametrize("family", families.FAMILIES)
def test_llama_cpp_applies_an_adapter_as_peft_does(weft, runnable, tmp_path, family):  # noqa: F811
    base, adapter = tmp_path / "base.gguf", tmp_path / "adapter.gguf"
    weft("export", "--model", runnable(family), "--out", base)
    shard = families.write_shard(tmp_path / "tokens.bin", families.random_tokens(99))
    job = ["--model", runnable(family), "--data", shard, "--seq", 16, "--steps", 2, "--lr", 0.02]
    job += ["--device", "cpu", "--precision", "fp32", "--lora", 3, "--out", tmp_path / "tuned"]
    has_experts = any("_exps" in name for name in tensors_in(base))
    weft("train", *job, "--lora-targets", "all,experts" if has_experts else "all")
    export = ["export", "--model", tmp_path / "tuned"]
    if family in FEWER_TARGETS:
        assert "can't have one on" in weft.refusal(*export, "--no-merge", "--out", adapter)
        weft("train", *job, "--lora-targets", FEWER_TARGETS[family], "--overwrite")
    weft(*export, "--no-merge", "--out", adapter)
    weft(*export, "--out", tmp_path / "merged")
    assert_same_logits(base, families.load(tmp_path / "merged"), "--lora", adapter)


def test_adapters_that_llama_cpp_lacks_are_refused(weft, tiny, tmp_path):
    export = ["export", "--no-merge", "--out", tmp_path / "adapter.gguf", "--model"]
    assert "no adapter" in weft.refusal(*export, tiny("llama"))
    config = LoraConfig(r=2, target_modules=["q_proj"], use_dora=True)
    get_peft_model(families.load(tiny("llama")), config).save_pretrained(tmp_path / "dora")
    assert "DoRA" in weft.refusal(*export, tmp_path / "dora")


def rendered(template, messages):
    """Follows the few constructs of Go's templates that weft writes."""
    string = r'\{\{ ("(?:[^"\\]|\\.)*") \}\}'
    cases = re.findall(r'\(eq \$last "(\w*)"\) \(eq \.Role "(\w+)"\) \}\}' + string, template)
    joints = {(last, role): json.loads(text) for last, role, text in cases}
    roles = ["", *(message["role"] for message in messages)]
    turns = [joints[roles[i], m["role"]] + m["content"] for i, m in enumerate(messages)]
    return "".join(turns) + json.loads(re.findall(string, template)[-1])


def test_a_modelfile_prompts_as_the_chat_template_does(weft, tiny, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    (model / "chat_template.jinja").write_text('{{ \'""" {{ }}\' }}' + TEMPLATE)
    export = ["export", "--model", model, "--out", "a b.gguf", "--modelfile", "Modelfile"]
    weft(*export, cwd=tmp_path)
    opening, template, _ = (tmp_path / "Modelfile").read_text().split('"""')
    assert opening == 'FROM "./a b.gguf"\nTEMPLATE '
    tokenizer = AutoTokenizer.from_pretrained(model)
    for roles in [["user"], ["system", "user", "assistant", "user"]]:
        messages = [{"role": role, "content": f"text {i}"} for i, role in enumerate(roles)]
        expected = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        assert rendered(template, messages) == expected

    (model / "chat_template.jinja").write_text("{{ messages | length }}" + TEMPLATE)
    assert "no simple form" in weft.refusal(*export, "--overwrite", cwd=tmp_path)


def test_a_model_card_records_the_run_and_no_folders(weft, tiny, save, tmp_path):
    data = save([{"prompt": f"p{i}", "completion": "c"} for i in range(9)], "a|b`.jsonl")
    job = ["train", "--model", tiny("llama"), "--data", data, "--eval-split", 0.3, "--steps", 2]
    job += ["--device", "cpu", "--lora", 4, "--lr", 0.003, "--out", tmp_path / "out"]
    result, file = weft(*job), tmp_path / "out/README.md"
    card = ModelCard.load(file)
    assert (card.data.library_name, card.data.tags) == ("peft", ["weft", "sft"])
    assert f"| {result['eval_loss']:.4g} |" in card.text
    assert "| lr | 0.003 |\n" in card.text
    assert "| data | `a b .jsonl` |\n" in card.text
    assert str(tmp_path.parent) not in card.content

    weft("export", "--model", tmp_path / "out", "--out", tmp_path / "merged")
    assert ModelCard.load(tmp_path / "merged/README.md").data.library_name == "transformers"
    weft(*job, "--overwrite", "--lr", 0.004)
    assert "| lr | 0.004 |" in file.read_text()
    file.write_text(edited := file.read_text().replace("## Scores", "## My scores"))
    weft(*job, "--overwrite")
    assert file.read_text() == edited
