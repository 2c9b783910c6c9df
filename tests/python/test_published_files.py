"""Models as they are published: wrappers, layouts of experts and quantized files. What weft makes
of them loads in the same class of Transformers, with the same logits."""

import copy
import json
import re
import shutil

import families
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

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
    return families.with_its_step_limits(model)


@pytest.fixture
def check_logits(weft, tmp_path):
    row, dump = families.write_shard(tmp_path / "row.bin", ROW[0]), tmp_path / "dump"

    def check(folder, model=None):
        shutil.rmtree(dump, ignore_errors=True)
        options = ["--seq", 40, "--data", row, "--dump", dump, "--dump-names", "head/matmul"]
        done = weft.run("eval", "--model", folder, *CPU, *options)
        assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
        (file,) = dump.rglob("*.npy")
        model = model or load(folder)
        expected = model(input_ids=ROW[:, :-1]).logits[0].detach()
        actual = np.load(file)[:, : expected.shape[1]]
        if cap := getattr(model.config.get_text_config(), "final_logit_softcapping", None):
            actual = cap * np.tanh(actual / cap)  # The dump is from before the cap.
        np.testing.assert_allclose(actual, expected, atol=1e-4)

    return check


@pytest.fixture
def train(weft, shard, tmp_path):
    def run(model, *options, out="out", lr=0.01):
        job = ["--data", shard, "--batch", 1, "--seq", 16, "--steps", 1, "--lr", lr]
        weft("train", "--model", model, *CPU, *job, "--out", tmp_path / out, *options)
        return tmp_path / out

    return run


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype and torch.equal(actual[name], tensor), name


def last_checkpoint(out):
    return max((out / "checkpoints").iterdir())


@pytest.mark.parametrize("family", ["mixtral", "qwen3-moe", "granite-hybrid", "nemotron-h"])
def test_joined_experts_stay_joined(weft, tiny, train, check_logits, tmp_path, family):
    model = shutil.copytree(tiny(family), tmp_path / "model")
    families.load(tiny(family)).save_pretrained(model, save_original_format=False)
    stored = families.weights(model)
    assert any(name.endswith("experts.down_proj") for name in stored)
    check_logits(model)
    weft("export", "--model", model, "--out", tmp_path / "copy")
    assert_same(families.weights(tmp_path / "copy"), stored)
    out = train(model)
    assert families.weights(out).keys() == stored.keys()
    weft("export", "--model", last_checkpoint(out), "--out", tmp_path / "again")
    assert_same(families.weights(tmp_path / "again"), families.weights(out))


def test_experts_that_a_class_cannot_load_one_by_one_are_joined(weft, tiny, tmp_path):
    model = shutil.copytree(tiny("gpt-oss"), tmp_path / "model")
    joined, apart = families.weights(model), {}
    for name, tensor in joined.items():
        found = re.fullmatch(r"(.*experts)\.(gate_up|down)_proj(_bias)?", name)
        if not found:
            apart[name] = tensor
            continue
        roles = found[2].split("_")
        for expert, values in enumerate(tensor):
            for i, role in enumerate(roles):
                own = f"{found[1]}.{expert}.{role}_proj.{'bias' if found[3] else 'weight'}"
                apart[own] = values[..., i :: len(roles)].t()
    weft("export", "--model", rewrite(model, apart), "--out", tmp_path / "out")
    assert_same(families.weights(tmp_path / "out"), joined)


TOWER = {"hidden_size": 16, "intermediate_size": 16}
ENCODER = {**TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
QWEN_TOWER = {**TOWER, "depth": 1, "num_heads": 2, "patch_size": 2, "out_hidden_size": 64}
GEMMA4_TOWER = {**ENCODER, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
# For each wrapper, its text model's family and its vision tower.
WRAPPERS = {
    "gemma3": ("gemma3", {**ENCODER, "image_size": 64}),
    "gemma4": ("gemma4", {**GEMMA4_TOWER, "use_clipped_linears": True}),
    "gemma4_unified": (
        "gemma4-unified",
        {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
    ),
    "mistral3": ("ministral3", {**ENCODER, "image_size": 16}),
    "qwen3_5": ("qwen3.5", QWEN_TOWER),
    "qwen3_5_moe": ("qwen3.5-moe", QWEN_TOWER),
}


@pytest.fixture(scope="module")
def wrapped(tiny, tmp_path_factory):
    """`wrapped(kind)` is a new copy of a tiny multimodal model."""
    made = {}

    def copy_of(kind):
        if kind not in made:
            family, tower = WRAPPERS[kind]
            text = families.load(tiny(family))
            settings = config_of(tiny(family))
            del settings["architectures"]
            config = transformers.AutoConfig.for_model(
                kind, text_config=settings, vision_config=copy.deepcopy(tower)
            )
            model = transformers.AutoModelForImageTextToText.from_config(config)
            model.model.language_model.load_state_dict(text.model.state_dict())
            model.save_pretrained(made.setdefault(kind, tmp_path_factory.mktemp(kind)))
            families.write_byte_tokenizer(made[kind])
            (made[kind] / "preprocessor_config.json").write_text("{}")
        return shutil.copytree(made[kind], tmp_path_factory.mktemp(kind) / "model")

    return copy_of


def assert_carried(out, stored, is_carried):
    written = families.weights(out)
    assert written.keys() == stored.keys()
    carried = {name: tensor for name, tensor in stored.items() if is_carried(name)}
    assert carried
    assert_same({name: written[name] for name in carried}, carried)
    assert any(not torch.equal(written[name], tensor) for name, tensor in stored.items())


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapper_keeps_its_class_and_its_towers(
    weft, wrapped, train, check_logits, tmp_path, kind
):
    model = wrapped(kind)
    stored = {**families.weights(model), "mtp.counts": torch.arange(3)}
    if kind == "gemma4":  # This layer uses another's keys.
        stored["model.language_model.layers.5.self_attn.k_norm.weight"] = torch.ones(16)
    check_logits(rewrite(model, stored))
    out = train(model)
    assert_carried(out, stored, lambda name: "language_model" not in name and "head" not in name)
    check_logits(out)
    shutil.rmtree(model)
    weft("export", "--model", last_checkpoint(out), "--out", tmp_path / "again")
    assert_same(families.weights(tmp_path / "again"), families.weights(out))
    assert (tmp_path / "again/preprocessor_config.json").exists()


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "qwen3_5"])
def test_an_adapter_fits_the_wrapper(weft, wrapped, train, check_logits, tmp_path, kind):
    model = wrapped(kind)
    out = train(model, "--lora", 2)
    adapted = peft.PeftModel.from_pretrained(load(model), out)
    factors = peft.get_peft_model_state_dict(adapted)
    assert factors.keys() == families.weights(out).keys()
    check_logits(out, adapted)
    weft("export", "--model", out, "--out", tmp_path / "merged")
    check_logits(out, load(tmp_path / "merged"))

    for body in ["model.", "language_model.model."]:
        renamed = {k.replace("model.language_model.", body): v for k, v in factors.items()}
        save_file(renamed, out / "adapter_model.safetensors")
        check_logits(out, adapted)


def test_an_adapter_on_the_tower_too_loads_if_that_part_is_untrained(
    weft, wrapped, check_logits, tmp_path
):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(load(wrapped("gemma3")), config)
    adapted.save_pretrained(tmp_path / "peft")
    call = ["export", "--model", tmp_path / "peft", "--out", tmp_path / "out"]
    assert "vision_tower" in weft.refusal(*call)
    for name, factor in adapted.named_parameters():
        if "vision_tower" in name and "lora_B" in name:
            factor.data.zero_()
    adapted.save_pretrained(tmp_path / "peft")
    check_logits(tmp_path / "peft", adapted)


def test_a_text_config_takes_the_defaults_of_its_class(weft, tmp_path):
    """Gemma 3 4B's file gives little more than these."""
    given = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 2}
    sizes = []
    for text in [given, transformers.Gemma3TextConfig(**given).to_dict()]:
        (tmp_path / "config.json").write_text(
            json.dumps({"model_type": "gemma3", "text_config": text})
        )
        sizes.append(weft("simulate", "--model", tmp_path, "--machine", "dgx-h100")["memory_gib"])
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("says", [None, True])
def test_a_head_of_its_own_is_not_tied(wrapped, train, check_logits, says):
    """Mistral Small has one, though its wrapper's class ties by default."""
    model = wrapped("mistral3")
    stored = {**families.weights(model), "language_model.lm_head.weight": torch.randn(300, 64) / 9}
    config = {**config_of(rewrite(model, stored)), "tie_word_embeddings": says}
    if says is None:
        del config["tie_word_embeddings"]
    (model / "config.json").write_text(json.dumps(config))
    check_logits(model)
    assert families.weights(train(model)).keys() == stored.keys()


def test_a_wrapper_grows_with_its_tokens_and_starts_anew_without_towers(
    wrapped, train, check_logits
):
    model = wrapped("gemma4")
    grown = train(model, *(f"--add-tokens=<new{i}>" for i in range(50)))
    assert config_of(grown)["text_config"]["vocab_size"] == 307
    check_logits(grown)
    check_logits(train(model, "--from-scratch", out="new"))


def test_only_layers_that_nothing_explains_are_left_out(weft, tiny, train, tmp_path):
    model = shutil.copytree(tiny("deepseek-v3"), tmp_path / "model")
    stored = families.weights(model)
    rewrite(model, num_hidden_layers=3, num_nextn_predict_layers=1)
    assert_carried(train(model), stored, lambda name: ".layers.3." in name)
    rewrite(model, num_hidden_layers=2)
    done = weft.run("export", "--model", model, "--out", tmp_path / "cut")
    assert "doesn't call for, such as `model.layers.3." in done.stderr
    assert families.weights(tmp_path / "cut").keys() == {n for n in stored if ".3." not in n[:16]}


def assert_ranks_read_their_parts(train, quantized, plain):
    layout = ["--ranks", 2, "--layout", "tp=2"]
    assert_same(families.weights(train(quantized, *layout, out="split", lr=0)), plain)


def test_mxfp4(weft, train, check_logits, tmp_path):
    """Half of an expert's 96 columns ends inside a block."""
    model = families.make_model(tmp_path / "model", "gpt-oss", intermediate_size=96)
    plain, stored = families.weights(model), {}
    for name, tensor in plain.items():
        if not re.fullmatch(r".*experts\.\w+_proj", name):
            stored[name] = tensor
            continue
        experts, inputs, outputs = tensor.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {name + "_blocks": blocks, name + "_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales).float()
    rewrite(model, stored, quantization_config={"quant_method": "mxfp4"})
    weft("export", "--model", model, "--out", tmp_path / "plain")
    assert_same(families.weights(tmp_path / "plain"), plain)
    assert "quantization_config" not in config_of(tmp_path / "plain")
    check_logits(model, load(tmp_path / "plain"))
    assert_ranks_read_their_parts(train, model, plain)

    adapter = train(model, "--lora", 2)
    blocks[0, 0, 0, 0] ^= 1
    rewrite(model, stored)
    assert "other weights" in weft.refusal("export", "--model", adapter, "--out", tmp_path / "no")


@pytest.mark.parametrize(
    ("family", "tile"), [("deepseek-v3", [16, 20]), ("qwen3.5-moe", [32, 16]), ("ministral3", None)]
)
def test_fp8(weft, tiny, train, tmp_path, family, tile):
    """Some tiles are partial, which Transformers can't dequantize."""
    model = shutil.copytree(tiny(family), tmp_path / "model")
    if family == "qwen3.5-moe":
        families.load(model).save_pretrained(model, save_original_format=False)
    plain, stored = {**families.weights(model), "mtp.up_proj.weight": torch.randn(40, 24)}, {}
    for name, tensor in plain.items():
        stored[name] = tensor
        if not re.search(r"proj(\.weight)?$", name):
            continue
        codes = (tensor * 100).to(torch.float8_e4m3fn)
        if tile:
            *matrices, rows, cols = tensor.shape
            scales = torch.rand(*matrices, -(rows // -tile[0]), -(cols // -tile[1]))
            spread = scales.repeat_interleave(tile[0], -2).repeat_interleave(tile[1], -1)
            plain[name] = codes.float() * spread[..., :rows, :cols]
        else:
            scales = torch.rand(()).bfloat16()
            plain[name] = codes.float() * scales.float()
            stored[name.replace("weight", "activation_scale")] = scales.clone()
        stored |= {name: codes, name + "_scale_inv": scales}
    rewrite(model, stored, quantization_config={"quant_method": "fp8", "weight_block_size": tile})
    weft("export", "--model", model, "--out", tmp_path / "plain")
    assert_same(families.weights(tmp_path / "plain"), plain)
    if family == "deepseek-v3":
        assert_ranks_read_their_parts(train, model, plain)

    call = ["export", "--model", model, "--out", tmp_path / "no"]
    del stored["mtp.up_proj.weight_scale_inv"]
    rewrite(model, stored)
    assert "mtp.up_proj.weight_scale_inv` is missing" in weft.refusal(*call)


@pytest.mark.parametrize(
    "more",
    [
        {"images": ["a.png"]},
        {"audio": {"path": "a.wav"}},
        {"messages": [{"role": "user", "content": [{"video": "a.mp4"}]}]},
        {"messages": [{"role": "user", "content": "q", "images": ["a.png"]}]},
        {"messages": [{"role": "tool", "content": [{"type": "image"}]}]},
    ],
)
def test_data_that_is_not_text_is_refused(weft, tiny, tmp_path, more):
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    records = [{"messages": turns, "images": []}, {"messages": turns, **more}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    call = ["data", "--model", tiny("llama"), "--data", tmp_path / "a.jsonl"]
    assert re.search("line 2: .* images, audio or video", weft.refusal(*call))
    if "messages" not in more:
        assert weft(*call, "--columns", "media=")["examples"] == 2
