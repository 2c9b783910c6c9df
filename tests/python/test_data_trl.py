"""Token ids and masks against those that TRL prepares."""

import random

import pytest
from byte_model import TEMPLATE, jsonl
from datasets import Dataset
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

# TRL finds the assistant's turns only by these tags, which weft doesn't need.
BODY = "{{ m.content }}<|im_end|>"
TAGGED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    f"{{% generation %}}{BODY}{{% endgeneration %}}{{% else %}}{BODY}{{% endif %}}{{% endfor %}}"
)


def text(rng):
    return "".join(rng.choices(["a", "b ", "assistant\n", "é", "🧶"], k=rng.randrange(1, 6)))


def turns(rng, count, first=0):
    roles = ["user", "assistant"]
    return [{"role": roles[i % 2], "content": text(rng)} for i in range(first, first + count)]


RECORDS = {
    "messages": lambda r: {"messages": turns(r, r.choice([2, 4, 6]))},
    "strings": lambda r: {"prompt": text(r), "completion": text(r)},
    "replies": lambda r: {"prompt": turns(r, r.choice([1, 3])), "completion": turns(r, 1, 1)},
    "string pairs": lambda r: {"prompt": text(r), "chosen": text(r), "rejected": text(r)},
    "reply pairs": lambda r: {
        "prompt": turns(r, r.choice([1, 3])),
        "chosen": turns(r, 1, 1),
        "rejected": turns(r, 1, 1),
    },
}


def prepared_by_trl(records, folder, scratch):
    """Each sequence's ids, and 1 where it is learned."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, pad_token="<|endoftext|>")
    conversations = "messages" in records[0]
    tokenizer.chat_template = TAGGED if conversations else TEMPLATE
    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), n_embd=4, n_layer=1, n_head=1))
    given = {"train_dataset": Dataset.from_list(records), "processing_class": tokenizer}
    settings = {"output_dir": scratch, "use_cpu": True, "bf16": False, "report_to": []}
    if "chosen" in records[0]:
        reference = GPT2LMHeadModel(model.config)
        rows = DPOTrainer(model, reference, args=DPOConfig(**settings), **given).train_dataset
        sides = [
            (r["prompt_ids"], r[side]) for r in rows for side in ["chosen_ids", "rejected_ids"]
        ]
        return [(prompt + reply, [0] * len(prompt) + [1] * len(reply)) for prompt, reply in sides]
    config = SFTConfig(assistant_only_loss=conversations, **settings)
    rows = SFTTrainer(model, args=config, **given).train_dataset
    return [(row["input_ids"], [int(label >= 0) for label in row["labels"]]) for row in rows]


@pytest.mark.parametrize("shape", RECORDS)
def test_ids_and_masks_are_trls(weft, byte_model, tmp_path, shape):
    rng = random.Random(shape)
    records = [RECORDS[shape](rng) for _ in range(30)]
    (tmp_path / "data.jsonl").write_text(jsonl(records))
    ours = weft("data", "--model", byte_model, "--data", tmp_path / "data.jsonl", "--show", 30)
    theirs = prepared_by_trl(records, byte_model, tmp_path)
    assert [(sequence["ids"], sequence["learned"]) for sequence in ours["shown"]] == theirs
