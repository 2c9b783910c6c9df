"""Other trainers' configs, converted."""

import json

import pytest
import yaml
from families import metrics

AXOLOTL = """
base_model: maker/model
load_in_4bit: true
adapter: qlora
lora_r: 16
lora_alpha: 8
peft_use_rslora: yes
lora_target_linear: true
datasets:
  - path: maker/chats
    name: en
    split: train[:20%]
    type: chat_template
    field_messages: dialog
  - {path: ./own.jsonl, type: alpaca}
val_set_size: 0.05
sequence_len: 2048
sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 4
learning_rate: 2e-4
optimizer: adamw_bnb_8bit
warmup_ratio: 0.1
deepspeed: configs/zero2.json
flash_attention: true
wandb_project:
special_tokens:
  pad_token: <pad>
"""


@pytest.fixture
def convert(weft, tmp_path):
    def run(text, *options):
        (tmp_path / "theirs.yaml").write_text(text)
        return weft.run("import", "theirs.yaml", *options, cwd=tmp_path)

    return run


def test_axolotl(convert):
    result = json.loads(convert(AXOLOTL, "--json").stdout)
    assert result["config"] == {
        **{"model": "maker/model", "out": "model-out", "quantize": "nf4", "eval_split": "0.05"},
        "data": ["hf:maker/chats/en:train::first=20%,messages=dialog", "./own.jsonl"],
        **{"lora": "16", "lora_alpha": "32", "lora_targets": ["all"], "layout": "zero=2"},
        **{"seq": "2048", "batch": "2", "accum": "4", "epochs": "1", "lr": "2e-4"},
        **{"optimizer": "adamw8", "schedule": "cosine", "warmup": "0.1"},
    }
    assert result["differences"].keys() == {"datasets[1].type", "deepspeed"}
    assert set(result["not_needed"]) == {
        "flash_attention",
        "wandb_project",
        "special_tokens.pad_token",
    }
    text = convert(AXOLOTL).stdout
    assert yaml.safe_load(text).keys() == result["config"].keys()
    assert all(key in text for key in [*result["differences"], *result["not_needed"]])


def test_the_usual_pattern_of_modules_becomes_their_names(convert):
    line = r"lora_target_modules: 'model.language_model.layers.[\d]+.(mlp|self_attn).(up|q)_proj'"
    result = json.loads(convert(AXOLOTL + line, "--json").stdout)
    assert result["config"]["lora_targets"] == ["all", "up_proj", "q_proj"]
    assert "lora_target_modules" in result["differences"]


def test_llama_factory_trains_as_its_config_says(weft, convert, tiny, tmp_path):
    (tmp_path / "data").mkdir()
    records = [{"ask": f"q{i}", "good": "a", "bad": "b"} for i in range(9)]
    (tmp_path / "data/pairs.json").write_text(json.dumps(records))
    columns = {"prompt": "ask", "chosen": "good", "rejected": "bad"}
    described = {"own": {"file_name": "pairs.json", "ranking": True, "columns": columns}}
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(described))
    theirs = {"model_name_or_path": str(tiny("llama")), "stage": "dpo", "pref_loss": "simpo"}
    theirs |= {"dataset": "own", "max_samples": 8, "per_device_train_batch_size": 4}
    theirs |= {"output_dir": "out: #1", "cutoff_len": 128, "overwrite_output_dir": True}
    done = convert(yaml.safe_dump(theirs), "--out", "ours.yaml")
    assert "only under --overwrite" in done.stderr
    weft("train", "--config", "ours.yaml", "--device", "cpu", cwd=tmp_path)
    run = json.loads((tmp_path / "out: #1/run.json").read_text())
    assert (run["objective"], run["lora"], run["lora_alpha"], run["lr"]) == ("simpo", 8, 16, 5e-5)
    assert len(metrics(tmp_path / "out: #1")) == 3 * 8 // 4
    assert "is there already" in convert(yaml.safe_dump(theirs), "--out", "ours.yaml").stderr


def test_trl(convert):
    common = "model_name_or_path: a/b\ndataset_name: c/d\nmax_steps: 50\n"
    config = json.loads(convert(common + "use_peft: true\neval_strategy: steps", "--json").stdout)
    assert config["config"] == {
        **{"model": "a/b", "out": "trainer_output", "data": ["hf:c/d:train"], "steps": "50"},
        **{"eval_data": ["hf:c/d:test"], "seq": "1024", "no_pack": "true", "batch": "8"},
        **{"accum": "1", "schedule": "linear", "warmup": "0", "lora": "16", "lora_alpha": "32"},
        **{"lora_dropout": "0.05", "lora_targets": ["q_proj", "v_proj"]},
    }
    grpo = common + "num_generations: 4\nbeta: 0.04\ngradient_accumulation_steps: 2"
    config = json.loads(convert(grpo, "--json").stdout)["config"]
    assert (config["objective"], config["prompts"], config["kl_beta"]) == ("grpo", "4", "0.04")


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("neftune_noise_alpha: 5", "neftune_noise_alpha"),
        ("train_on_inputs: true", "train_on_inputs"),
        ("never_heard_of: false", "never_heard_of"),
        ("rl: ipo", "rl"),
        ("lora_target_modules: 'layers.[0-9]+.mlp'", "lora_target_modules"),
        ("test_datasets: [{path: a/b, split: 'train[95%:]'}]", "test_datasets[0].split"),
    ],
)
def test_a_key_that_cant_be_honoured_is_named(convert, line, key):
    done = convert(AXOLOTL + line)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"can't honour {key}." in done.stderr
    assert f"#   {key}: " in convert(AXOLOTL + line, "--skip-unsupported").stdout


def test_bad_files_are_refused(convert):
    for text, said in [
        ("lr: 1", "no `base_model`"),
        ("base_model: [a", "line 1"),
        ("base_model: a\nbase_model: b", "line 2: `base_model` is set twice"),
        ("base_model: a\nsequence_len: long", "--seq"),
        ("base_model: a\ndatasets: [[a]]", "`datasets[0]` should hold keys"),
        ("base_model: &a [*a]", "levels"),
    ]:
        done = convert(text)
        assert done.returncode == 2
        assert "theirs.yaml" in done.stderr
        assert said in done.stderr
    smuggled = convert('base_model: a\n"x\\nreward_command: rm": 1', "--skip-unsupported").stdout
    assert "reward_command" not in yaml.safe_load(smuggled)
