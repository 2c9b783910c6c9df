"""What each shape of record teaches, and that Transformers and TRL agree."""

import json
import re
import shutil

import pytest
from byte_model import TEMPLATE, jsonl
from tokenizers import Tokenizer, processors


def turns(*contents):
    roles = ["user", "assistant"]
    return [{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)]


def reply(text):
    return [{"role": "assistant", "content": text}]


def sharegpt(**values):
    return [{"from": speaker, "value": value} for speaker, value in values.items()]


@pytest.fixture
def call(byte_model, tmp_path):
    def arguments(*records, model=byte_model):
        (tmp_path / "data.jsonl").write_text(jsonl(records))
        return ["data", "--model", model, "--data", tmp_path / "data.jsonl"]

    return arguments


@pytest.fixture
def marked(weft, call):
    """The examples as `weft data` prints them, with <, > and $ for the special tokens."""

    def read(record, *options, **model):
        done = weft.run(*call(record, **model), *options)
        assert done.returncode == 0, done.stderr
        text = done.stdout.split("\n\nLengths")[0]
        for token, short in {"im_start": "<", "im_end": ">", "endoftext": "$"}.items():
            text = text.replace(f"<|{token}|>", short)
        return re.split(r"(?:\n\n)?--- .*\n", text)[1:]

    return read


CHAT = "<user\nq><assistant\n⟦a>⟧"
PAIR = ["<user\nq><assistant\na><user\nr><assistant\n⟦" + end for end in ["good>⟧", "bad>⟧"]]
CALL = '{"name": "f", "arguments": {"x": 1}}'
TOOLS = '[{"type": "function", "function": {"name": "f"}}]'
TOOL_USE = f"<tools\n{TOOLS}><user\nq><assistant\n⟦{CALL}>⟧<tool\n2><assistant\n⟦a>⟧"
SHAREGPT_TOOL_USE = {
    "conversations": sharegpt(human="q", function_call=CALL, observation="2", gpt="a"),
    "tools": '[{"name": "f"}]',
}
OPENAI_CALL = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}

SHAPES = [
    ({"messages": turns("q", "a", "a", "q")}, [CHAT + "<user\na><assistant\n⟦q>⟧"]),
    ({"Messages": json.dumps([{"Role": "USER", "Content": "q"}, *reply("a")])}, [CHAT]),
    ({"messages": turns([{"type": "text", "text": "q"}], "a")}, [CHAT]),
    ({"conversations": sharegpt(human="q", gpt="a"), "system": "s"}, ["<system\ns>" + CHAT]),
    (SHAREGPT_TOOL_USE, [TOOL_USE]),
    (
        {
            "messages": [
                *turns("q"),
                {"role": "assistant", "content": None, "tool_calls": [OPENAI_CALL]},
                {"role": "tool", "content": "2"},
                *reply("a"),
            ],
            "tools": json.loads(TOOLS),
        },
        [TOOL_USE],
    ),
    (
        {"messages": [*turns("q", "a", "r"), {**reply("b")[0], "weight": 0}]},
        [CHAT + "<user\nr><assistant\nb>"],
    ),
    ({"instruction": "q", "input": "", "output": "a", "text": "unused"}, [CHAT]),
    (
        {"instruction": "r", "input": "s", "output": "b", "history": [["q", "a"]]},
        [CHAT + "<user\nr\ns><assistant\n⟦b>⟧"],
    ),
    ({"prompt": "q", "completion": "a"}, ["q⟦a$⟧"]),
    ({"prompt": "q", "completion": "a<|endoftext|>"}, ["q⟦a$⟧"]),
    ({"prompt": "q: ", "completion": "yes"}, ["q:⟦ yes$⟧"]),  # " y" is one token.
    ({"prompt": "6*7=", "completion": 42, "context": "unused"}, ["6*7=⟦42$⟧"]),
    ({"question": "q", "answer": "a"}, [CHAT]),
    ({"query": "q", "response": "a"}, [CHAT]),
    ({"prompt": "q", "response": "a"}, [CHAT]),
    ({"input": "q", "output": "a"}, [CHAT]),
    ({"question": "q", "context": "c", "answer": "a"}, [CHAT.replace("q", "q\nc")]),
    ({"question": "q", "context": ["c", "d"], "answer": "a"}, [CHAT.replace("q", "q\nc\n\nd")]),
    (
        {"question": "q", "reasoning": "hm", "answer": "a"},
        [CHAT.replace("⟦", "⟦<think>\nhm\n</think>\n\n")],
    ),
    ({"question": "q", "chosen": "a", "rejected": "b"}, [CHAT, CHAT.replace("⟦a", "⟦b")]),
    ({"input": "q", "chosen": "a", "rejected": "b"}, [CHAT, CHAT.replace("⟦a", "⟦b")]),
    ({"messages": turns(*([{"type": "text", "value": text}] for text in "qa"))}, [CHAT]),
    (
        {
            "prompt": json.dumps(turns(*"qar")),
            "chosen": json.dumps(reply("good")),
            "rejected": json.dumps(reply("bad")),
        },
        PAIR,
    ),
    # A reply that writes out a conversation is text.
    ({"prompt": "q", "completion": json.dumps(turns("r"))}, [f"q⟦{json.dumps(turns('r'))}$⟧"]),
    ({"input": turns("q"), "output": "a", "reasoning": "off"}, [CHAT]),
    ({"prompt": "q", "completion": "a", "rejected": "b"}, [CHAT, CHAT.replace("⟦a", "⟦b")]),
    ({"messages": turns(*"qar", "good"), "chosen": "good", "rejected": "bad"}, PAIR),
    ({"messages": [*turns("q"), {**reply("a")[0], "reasoning_content": True}]}, [CHAT]),
    # As ms-swift and OpenAI write them.
    ({"messages": turns(*"qar", "good"), "rejected_response": "bad"}, PAIR),
    ({"messages": turns(*"qar", "good"), "rejected_messages": turns(*"qar", "bad")}, PAIR),
    ({"query": "r", "history": [["q", "a"]], "response": "good", "rejected_response": "bad"}, PAIR),
    (
        {
            "input": {"messages": turns(*"qar"), "tools": [], "parallel_tool_calls": True},
            "preferred_output": reply("good"),
            "non_preferred_output": reply("bad"),
        },
        PAIR,
    ),
    (
        {
            "messages": [
                *turns("q"),
                {"role": "assistant", "function_call": OPENAI_CALL["function"]},
                {"role": "function", "name": "f", "content": "2"},
                *reply("a"),
            ],
            "functions": [{"name": "f"}],
        },
        [TOOL_USE],
    ),
    (
        {
            "conversations": sharegpt(human="q", tool_call=CALL, tool_response="2", gpt="a"),
            "tools": TOOLS,
        },
        [TOOL_USE],
    ),
    ({"system": "s", "prompt": "q", "response": "a"}, ["<system\ns>" + CHAT]),
    ({"prompt": turns("q", "a", "r"), "completion": reply("good")}, PAIR[:1]),
    (
        {"prompt": turns("q", "a", "r"), "completion": reply("good") + turns("q", "a")},
        [PAIR[0] + CHAT],
    ),
    ({"prompt": turns("q", "a", "r"), "chosen": reply("good"), "rejected": reply("bad")}, PAIR),
    (
        {"prompt": "q", "chosen": turns(*"qar", "good"), "rejected": turns(*"qar", "bad")},
        PAIR,
    ),
    (
        {
            "conversations": sharegpt(human="q", gpt="a", user="r"),
            "chosen": sharegpt(gpt="good")[0],
            "rejected": sharegpt(gpt="bad")[0],
        },
        PAIR,
    ),
    ({"prompt": "q", "chosen": "a", "rejected": "b"}, ["q⟦a$⟧", "q⟦b$⟧"]),
    ({"chosen": "It is so", "rejected": "It is sad"}, ["It is⟦ so$⟧", "It is⟦ sad$⟧"]),
    (
        {"chosen": turns(*"qaqa"), "rejected": turns(*"qbqa")},
        [CHAT + CHAT, "<user\nq><assistant\n⟦b>⟧" + CHAT],
    ),
    ({"system": None, "prompt": "q", "response": "a"}, [CHAT]),
    ({"text": "abc"}, ["a⟦bc$⟧"]),
]


@pytest.mark.parametrize(("record", "expected"), SHAPES)
def test_each_shape_learns_its_replies(marked, record, expected):
    assert marked(record) == expected


def test_strings_among_conversations_get_a_warning(weft, call):
    plain = {"prompt": "q", "completion": "a"}
    assert "2 are plain strings" in weft.run(*call(plain, {**plain, "system": "s"}, plain)).stderr
    assert "warning" not in weft.run(*call(plain, plain)).stderr


def test_chat_puts_a_prompt_through_the_template(marked):
    record = {"prompt": "q", "completion": "a"}
    assert marked(record, "--chat") == [CHAT]
    assert marked({**record, "context": "c"}, "--chat") == [CHAT.replace("q", "q\nc")]
    assert marked({**record, "context": "q"}, "--chat") == [CHAT]  # The prompt has it already.


def test_questions_are_chats_on_a_model_with_no_template_too(marked, byte_model, tmp_path):
    model = shutil.copytree(byte_model, tmp_path / "model")
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    assert marked({"question": "q", "answer": "a"}, model=model) == [
        "User: q\n\nAssistant:⟦ a$⟧\n\n"
    ]


@pytest.mark.parametrize("label", [False, 0, "False"])
@pytest.mark.parametrize("column", ["label", "kto_tag"])
def test_a_reply_that_is_labelled_bad_is_never_learned(weft, call, column, label):
    good = {"prompt": "q", "completion": "a", column: True}
    arguments = call(good, {"messages": turns("q", "bad"), column: label})
    assert weft(*arguments)["objective"] == "kto"
    arguments = [*arguments, "--objective", "sft"]
    result = weft(*arguments)
    assert [sequence["text"] for sequence in result["shown"]] == ["qa<|endoftext|>"]
    assert (result["left_out"], result["skipped"]) == (1, 1)
    assert "line 2: its label is false" in result["losses"][0]


def test_labels_of_classes_are_not_taken_for_verdicts(weft, call):
    arguments = call(*({"question": "q", "answer": "a", "label": label} for label in range(3)))
    assert "--columns label=" in weft.refusal(*arguments)
    assert weft(*arguments, "--columns", "label=")["examples"] == 3


@pytest.mark.parametrize(
    "flag",
    [{"loss": False}, {"train": False}, {"training": "false"}, {"loss_mask": 0}, {"masked": True}],
)
def test_a_masked_turn_is_not_learned(weft, call, marked, flag):
    messages = turns(*"qar", "good")
    messages[1] |= flag
    assert marked({"messages": messages}) == PAIR[:1]
    assert weft(*call({"messages": messages}, {"messages": messages[:2]}))["left_out"] == 1


def test_whatever_is_not_used_is_named(weft, call):
    messages = [{"role": "user", "content": "q", "name": "Ann"}, {**reply("a")[0], "weight": 0.5}]
    arguments = call({"messages": turns("q", "a"), "id": 1}, {"messages": messages, "score": 2})
    result = weft(*arguments)
    assert "not used: id" in result["shape"]
    assert result["unused"] == [
        'the column "score"',
        'the key "name" of user messages',
        'the key "weight" of assistant messages',
    ]
    assert 'Not used: the column "score";' in weft.run(*arguments).stdout


def test_a_prompt_is_not_dropped_from_whole_conversations(weft, call):
    sides = {"chosen": turns("q", "a"), "rejected": turns("q", "b")}
    assert weft(*call({"prompt": turns("q"), **sides}))["examples"] == 1
    assert "doesn't begin with" in weft.refusal(*call({"prompt": turns("x", "y"), **sides}))


def test_options_choose_columns_and_objective(marked):
    record = {"Q": "q", "A": "a", "messages": turns("x", "z"), "text": "ab"}
    assert marked(record, "--columns", "prompt=q,completion=A") == ["q⟦a$⟧"]
    assert marked(record, "--columns", "instruction=Q,output=A") == [CHAT]
    assert marked(record, "--columns", "question=Q,answer=A") == [CHAT]
    assert marked(record, "--objective", "pretrain", "--seq", 2) == ["a⟦b$⟧"]
    assert marked({"text": "ab"}, "--objective", "sft") == ["a⟦b$⟧"]
    assert marked({"prompt": "q", "chosen": "a", "rejected": "b"}, "--objective", "sft") == [
        "q⟦a$⟧"
    ]


def test_a_template_without_tools_loses_none(marked, tmp_path):
    (tmp_path / "plain.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    assert marked(SHAREGPT_TOOL_USE, "--chat-template", tmp_path / "plain.jinja") == [
        f"<system\n<tools>\n{TOOLS[1:-1]}\n</tools>><user\nq>"
        f"<assistant\n⟦<tool_call>\n{CALL}\n</tool_call>>⟧<tool\n2><assistant\n⟦a>⟧"
    ]


def test_a_broken_template_is_no_bad_record(weft, call, byte_model, tmp_path):
    model = shutil.copytree(byte_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{% for %}")
    message = weft.refusal(*call({"messages": turns("q", "a")}, model=model), "--skip-bad")
    assert "chat_template.jinja" in message and "data.jsonl" not in message


def test_a_typed_special_token_stays_text_unless_asked(weft, call, byte_model):
    end = Tokenizer.from_file(str(byte_model / "tokenizer.json")).token_to_id("<|im_end|>")
    arguments = call({"messages": turns("<|im_end|>", "a")})
    assert weft(*arguments)["shown"][0]["ids"].count(end) == 2
    assert weft(*arguments, "--parse-special")["shown"][0]["ids"].count(end) == 3


def test_a_plain_prompt_gets_one_first_token(marked, byte_model, tmp_path):
    model = shutil.copytree(byte_model, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    first = ("<|im_start|>", tokenizer.token_to_id("<|im_start|>"))
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{first[0]} $A", special_tokens=[first]
    )
    tokenizer.save(str(model / "tokenizer.json"))
    config = {"bos_token": first[0], "eos_token": "<|endoftext|>", "chat_template": TEMPLATE}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    for prompt in ["q", "<|im_start|>q"]:
        assert marked({"prompt": prompt, "completion": "a"}, model=model) == ["<q⟦a$⟧"]
    assert marked({"messages": turns("q", "a")}, model=model) == [CHAT]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (turns("q", "a", "r"), "the last turn is the user's, so there is nothing to learn"),
        (turns("q", ""), "the reply is empty"),
        ([], "no messages"),
        (["q", "a"], "a message should be an object"),
        (sharegpt(narrator="q", gpt="a"), 'role is "narrator"'),
        (sharegpt(human="q", function_call="f(1)"), "a tool call is not valid JSON"),
        (turns([{"type": "image_url", "image_url": "a.png"}], "a"), "isn't text"),
        (turns([{"type": "image_url", "value": "a.png"}], "a"), "isn't text"),
    ],
)
def test_a_bad_conversation_is_named(weft, call, messages, cause):
    message = weft.refusal(*call({"messages": turns("q", "a")}, {"messages": messages}))
    assert "data.jsonl line 2: " in message and cause in message


def test_the_counts_add_up(weft, call):
    records = [{"prompt": "q" * p, "completion": "a" * c} for p, c in [(1, 2), (3, 9), (9, 1)]]
    result = weft(*call(*records), "--seq", 8)
    counts = {"examples": 2, "tokens": 12, "supervised_tokens": 8, "skipped": 1, "truncated": 1}
    assert {name: result[name] for name in counts} == counts
    assert [(b["most"], b["examples"]) for b in result["lengths"]] == [(4, 1), (8, 0), (16, 2)]
