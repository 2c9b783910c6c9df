"""Chat templates against Transformers. Those in templates/ are model-written."""

import json
from itertools import groupby
from pathlib import Path

import pytest
from tokenizer_families import FRAGMENTS, hub_tokenizer, random_text, write_folder
from transformers import AutoTokenizer

TEMPLATES = Path(__file__).parent / "templates"
TOOLS = [{"type": "function", "function": {"name": "add", "description": 'Adds "é"\n', "n": 1e-7}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": [1, 2.0, None]}}}


def chat(*contents, system=None, **options):
    """The user and the assistant in turn."""
    roles = ["user", "assistant"] * len(contents)
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    return {"messages": messages, **options}


# The first reply also stands in the prompt.
ECHO = chat("say weft", "weft", "weft?", "<think>\nhm\n</think>\n\n12 warp", system="weft")
WITH_TOOLS = {
    "tools": TOOLS,
    "messages": [
        {"role": "user", "content": "sum"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "three"},
    ],
}
CHATS = [
    ECHO,
    WITH_TOOLS,
    chat("a", "b", "c", add_generation_prompt=True),
    *(chat(*(random_text(10 * i + j, 30, FRAGMENTS) for j in range(4))) for i in range(20)),
]


def model(folder, template=None, family="llama3", **config):
    if template:
        config["chat_template"] = template
    config = {"bos_token": "<s>", "eos_token": "</s>", **config}
    return write_folder(folder, family, tokenizer_class="PreTrainedTokenizerFast", **config)


def source(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def encode(weft, folder, chats, *flags):
    lines = "\n".join(map(json.dumps, chats))
    done = weft.run("tokenize", "--model", folder, "--chat", *flags, input=lines)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.split("\n")[:-1]]


def apply(peer, record, **options):
    rest = {key: value for key, value in record.items() if key != "messages"}
    return peer.apply_chat_template(record["messages"], **rest, **options)


def learned(peer, encoded):
    runs = groupby(zip(encoded["ids"], encoded["mask"], strict=True), key=lambda pair: pair[1])
    return [peer.decode([token for token, _ in run]) for marked, run in runs if marked]


def assert_same_text_and_ids(weft, folder):
    peer = AutoTokenizer.from_pretrained(folder)
    results = encode(weft, folder, CHATS)
    for record, ours in zip(CHATS, results, strict=True):
        assert ours["text"] == apply(peer, record, tokenize=False)
        assert ours["ids"] == apply(peer, record)["input_ids"]
    return peer, results


@pytest.mark.parametrize(
    ("name", "family", "echo", "call"),
    [
        (
            "headers",
            "llama3",
            ["weft<|eot_id|>", "<think>\nhm\n</think>\n\n12 warp<|eot_id|>"],
            ['{"name": "add", "parameters": {"a": [1, 2.0, null]}}<|eot_id|>', "three<|eot_id|>"],
        ),
        (
            "thinking",
            "qwen",
            ["weft<|im_end|>", "<think>\nhm\n</think>\n\n12 warp<|im_end|>"],
            [
                f"<tool_call>{json.dumps(CALL['function'])}</tool_call><|im_end|>",
                "<think>\n\n</think>\n\nthree<|im_end|>",
            ],
        ),
        *(
            (
                "instructions",
                family,
                ["weft</s>", "<think>" + space + "\nhm\n</think>\n\n12 warp</s>"],
                [f"[CALLS] {json.dumps(CALL['function'])}</s>", "three</s>"],
            )
            for family, space in [("mistral", ""), ("llama2", " ")]
        ),
    ],
)
def test_text_ids_and_learned_turns(weft, tmp_path, name, family, echo, call):
    folder = model(tmp_path, source(name), family)
    peer, results = assert_same_text_and_ids(weft, folder)
    assert results[0]["ids"].count(peer.bos_token_id) == source(name).count("bos_token")
    assert [text.lstrip(" ") for text in learned(peer, results[0])] == echo
    assert [text.lstrip(" ") for text in learned(peer, results[1])] == call
    (last,) = encode(weft, folder, [{**ECHO, "last_turn_only": True}])
    assert learned(peer, last) == learned(peer, results[0])[1:]


@pytest.mark.parametrize("family", ["qwen", "llama2"])
def test_generation_blocks_give_the_mask_of_transformers(weft, tmp_path, family):
    folder = model(tmp_path, source("marked"), family)
    peer, results = assert_same_text_and_ids(weft, folder)
    for record, ours in zip(CHATS, results, strict=True):
        theirs = apply(peer, record, return_assistant_tokens_mask=True)
        assert ours["mask"] == theirs["assistant_masks"]
    (last,) = encode(weft, folder, [{**WITH_TOOLS, "last_turn_only": True}])
    assert learned(peer, last) == learned(peer, results[1])[1:]


def test_a_real_template(weft):
    peer, results = assert_same_text_and_ids(
        weft, hub_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    )
    assert learned(peer, results[0])[0] == "weft<|im_end|>"


def test_templates_are_found_where_transformers_finds_them(weft, tmp_path):
    named = [
        {"name": "tool_use", "template": source("headers")},
        {"name": "default", "template": source("thinking")},
    ]
    assert_same_text_and_ids(weft, model(tmp_path, named))
    (tmp_path / "chat_template.jinja").write_bytes(source("marked").replace("\n", "\r\n").encode())
    assert_same_text_and_ids(weft, tmp_path)
    (chosen,) = encode(weft, tmp_path, [ECHO], "--chat-template", TEMPLATES / "instructions.jinja")
    assert chosen["text"].startswith("<s>[INST] say weft")


def test_a_processors_template_serves_if_there_is_no_other(weft, tmp_path):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "processor"}))
    assert encode(weft, model(tmp_path), [ECHO])[0]["text"] == "processor"
    assert encode(weft, model(tmp_path, "tokenizer"), [ECHO])[0]["text"] == "tokenizer"


def test_a_rejected_conversation_is_named(weft, tmp_path):
    lines = json.dumps(ECHO) + '\n\n{"messages": [{"role": "critic", "content": "no"}]}'
    folder = model(tmp_path, source("instructions"))
    message = weft.refusal("tokenize", "--model", folder, "--chat", input=lines)
    assert "input line 3" in message and "Unknown role critic" in message


STATEMENTS = [
    "a\n  {% if 1 %}\n b\n\t{% endif %}  \nc {% if 1 %} d {% endif %}\n\n",
    "a \n {%- if 1 -%} \n b {{- ' c ' -}} \n {%+ endif +%}\n  {# note #}\n  {{ 1 }}\n {#- x -#} e",
    "{% set x = 1 %}{% for i in 'ab' %}{{ x }}{% set x = i %}{{ x }}{% endfor %}{{ x }}{{ i }}",
    "{% for k, (a, b) in {'k': [1, 2]}.items() %}{{ k }}{{ a }}{{ b }}{% endfor %}",
    "{% for i in [] %}x{% else %}empty{% endfor %}{{ {'a': {'b': 1}} }}{{ '}}%}' }}",
    """{% for i in range(9) if i is odd %}{% if i == 3 %}{% continue %}{% elif i > 5 %}{% break %}
    {% endif %}{{ loop.index, loop.length, loop.previtem, loop.nextitem }}{% endfor %}""",
    """{% macro f(n, end='.') %}{{ n }}{{ g }}{{ i }}{{ f(n - 1, end=end) if n else end }}
    {%- endmacro %}{% set g = '-' %}{% for i in [1] %}{{ f(2) }}{{ f(0, '!') }}{% endfor %}""",
    "{% set a, b = 1, 2 %}{% set c %}{% set a = 5 %} {{ a + b }} {% endset %}{{ c | trim }}{{ a }}",
    """{% set n = namespace(a=[1]) %}{% set old = n.a %}{% for i in 'ab' %}
    {% set n.a = n.a + [i, n.a | length] %}{% endfor %}{% set n.a = n.a + [n.a] %}{{ old, n.a }}""",
    "{% set n = namespace(a=1) %}{% for i in 'ab' %}{% set n.a = n.a * 2 %}{% endfor %}{{ n.a }}",
]


def test_the_language_is_that_of_jinja(weft, tmp_path):
    peer = AutoTokenizer.from_pretrained(model(tmp_path))
    expressions = (TEMPLATES / "expressions.txt").read_text().splitlines()
    outputs = ["{{ " + line + " }}" for line in expressions]
    file = tmp_path / "trial.jinja"
    for template in outputs + STATEMENTS:
        file.write_text(template)
        (ours,) = encode(weft, tmp_path, [ECHO], "--chat-template", file)
        assert ours["text"] == apply(peer, ECHO, chat_template=template, tokenize=False), template
