"""Every format, however it was saved, gives the same examples."""

import csv
import gzip
import io
import json
import random
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from byte_model import jsonl

PIECES = ["a", "word", " ", ",", ";", "\t", "\n", '"', "'", "\\", "]", "}", "{", ":", "é", "🧶"]


def random_text(rng):
    return "x" + "".join(rng.choices(PIECES, k=rng.randrange(60)))


def random_records(seed, count):
    rng = random.Random(seed)
    return [{"prompt": random_text(rng), "completion": random_text(rng)} for _ in range(count)]


def table(records, **dialect):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(records[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(records)
    return out.getvalue()


def parquet(records, **options):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), out, **options)
    return out.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def in_two(compress, text):
    return compress(text.encode()[:1001]) + compress(text.encode()[1001:])


SAVED = {
    "plain.jsonl": jsonl,
    "windows.JSONL": lambda r: "\ufeff" + jsonl(r).replace("\n", "\r\n\r\n"),
    "joined.jsonl": lambda r: "\ufeff" + jsonl(r[:9]) + "\ufeff" + jsonl(r[9:]),
    "no-extension": jsonl,
    "array.json": json.dumps,
    "indented.json": lambda r: json.dumps(r, indent=2, ensure_ascii=False).encode("utf-16"),
    "jq.json": lambda r: "\n".join(json.dumps(record, indent=2) for record in r),
    "members.jsonl.gz": lambda r: in_two(gzip.compress, jsonl(r)),
    "frames.json.zst": lambda r: in_two(zstd, json.dumps(r)),
    "plain.csv": table,
    "excel.csv": lambda r: "\ufeffsep=;\r\n" + table(r, delimiter=";").replace("\n", "\r\n"),
    "titled.csv": lambda r: "Prompts, 2024\n,\n" + table(r).replace("prompt", " Prompt") + ",\n",
    "quoted.csv.gz": lambda r: gzip.compress(table(r, quoting=csv.QUOTE_ALL).encode()),
    "mac.tsv": lambda r: ("\ufeff" + table(r, delimiter="\t").replace("\n", "\r")).encode(
        "utf-16be"
    ),
    "default.parquet": parquet,
}

PARQUET_OPTIONS = [
    {},
    {"compression": "zstd", "data_page_version": "2.0", "row_group_size": 70},
    {"compression": "gzip", "use_dictionary": False, "use_compliant_nested_type": False},
    {"compression": "none", "version": "1.0", "dictionary_pagesize_limit": 500},
]


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def shown(weft, byte_model):
    def read(path, *options):
        result = weft("data", "--model", byte_model, "--data", path, "--show", 9999, *options)
        return [(example["text"], example["learned"]) for example in result["shown"]]

    return read


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_examples(save, shown, name):
    records = random_records(name, 1500)  # Several of the reader's buffers.
    texts = [text for text, _ in shown(save(name, SAVED[name](records)))]
    assert texts == [r["prompt"] + r["completion"] + "<|endoftext|>" for r in records]


@pytest.mark.parametrize("options", PARQUET_OPTIONS)
def test_nested_parquet_gives_what_jsonl_gives(save, shown, options):
    rng = random.Random(1)

    def calls():
        sizes = [
            [rng.randrange(9) for _ in range(rng.randrange(3))] for _ in range(rng.randrange(3))
        ]
        arguments = {"sizes": sizes, "exact": rng.random() < 0.5, "scale": rng.choice([0.5, None])}
        return [{"name": "cut", "arguments": arguments}] * rng.randrange(3) or rng.choice(
            [[], None]
        )

    def exchange():
        return [
            {"role": "user", "content": random_text(rng), "tool_calls": None},
            {"role": "assistant", "content": random_text(rng), "tool_calls": calls()},
        ]

    records = [
        {
            "id": [i] * (i % 3),
            "messages": [turn for _ in range(rng.randrange(1, 4)) for turn in exchange()],
            "system": rng.choice([None, "Be brief."]),
        }
        for i in range(200)
    ]
    file = save("a.parquet", parquet(records, data_page_size=300, write_batch_size=7, **options))
    expected = shown(save("a.jsonl", jsonl(records)), "--seq", 9999)
    assert len(expected) == len(records)
    assert shown(file, "--seq", 9999) == expected


def test_reads_a_pipe(weft, byte_model):
    records = jsonl(random_records(0, 5))
    assert (
        weft("data", "--model", byte_model, "--data", "/dev/stdin", input=records)["examples"] == 5
    )


GOOD = '{"prompt": "a", "completion": "b"}\n'
BAD_RECORDS = [
    ("a.jsonl", GOOD + '\n{"prompt": "a\n' + GOOD, "line 3: the record is not valid JSON"),
    ("a.jsonl", '{"prompt": "a"}\n' + GOOD * 2, 'line 1: the record has ["prompt"]'),
    ("a.jsonl", GOOD * 2 + '{"text": "a"}', "line 3: the record has the shape of text"),
    ("a.jsonl", GOOD * 2 + '{"prompt": "a", "completion": ""}', "line 3: the reply is empty"),
    ("a.jsonl", GOOD * 2 + "[" * 100000, "line 3: the record nests deeper than 128"),
    ("a.jsonl", GOOD * 2 + json.dumps(dict.fromkeys(range(2000))), "more than 1024 keys"),
    ("a.json", f"[{GOOD},{GOOD},7]", "line 3: the record is a JSON number"),
    ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\ng,h', "line 4: the row has more cells"),
    ("a.csv", 'prompt,completion\na,b\n"c" d,e\ng,h', "line 3: text follows a closing quote"),
    ("a.csv", b"prompt,completion\na,b\ncaf\xe9,e\ng,h", "line 3: the text is not UTF-8"),
    (
        "a.csv",
        "prompt,completion\na,b\n\"[{'role': 'user'}]\",e\ng,h",
        "line 3: a cell holds a list",
    ),
    ("a.parquet", parquet([{"prompt": "a", "completion": c} for c in ["b", None, "c"]]), "row 2"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BAD_RECORDS, ids=[c[2] for c in BAD_RECORDS])
def test_a_bad_record_is_named_or_skipped(weft, byte_model, save, name, content, cause):
    call = ["data", "--model", byte_model, "--data", save(name, content)]
    message = weft.refusal(*call)
    assert name in message and cause in message and "--skip-bad" in message
    result = weft(*call, "--skip-bad")
    assert (result["examples"], result["skipped"]) == (2, 1)


RECORDS = random_records(0, 50)
BAD_FILES = [
    ("a.jsonl", "\n", "is empty"),
    ("a.jsonl", '{"q": "a", "a": "b"}', "--columns"),
    ("a.jsonl", GOOD.encode("utf-16le"), "Save it as UTF-8"),
    ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("a.jsonl.gz", gzip.compress(jsonl(RECORDS).encode())[:-4], "cut short"),
    ("a.jsonl.zst", zstd(jsonl(RECORDS).encode())[:-4], "cut short"),
    ("a.json", f"[{GOOD},{GOOD}", "line 3: the file ends inside its array"),
    ("a.json", f'[{GOOD},{{"prompt": "a\n}}]', "line 2: a string is not closed"),
    ("a.csv", 'prompt,completion\na,"b\nc,d\n', "line 2: a quote in this row is never closed"),
    ("a.csv", "text,text\na,b\n", "two columns are named"),
    ("a.xlsx", b"PK\3\4", "save it as CSV"),
    ("a.txt", b"caf\xe9 au lait", "not UTF-8 at byte 3"),
    ("a.parquet", parquet(RECORDS)[:-9], "cut short"),
    ("a.parquet", parquet(RECORDS, compression="lz4"), "not snappy, gzip or zstd"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BAD_FILES, ids=[c[2] for c in BAD_FILES])
def test_a_bad_file_is_refused(weft, byte_model, save, name, content, cause):
    message = weft.refusal(
        "data", "--model", byte_model, "--data", save(name, content), "--skip-bad"
    )
    assert name in message and cause in message


@pytest.mark.parametrize("name", ["a.jsonl.zst", "a.json.zst", "a.csv.zst"])
def test_an_endless_record_is_refused_at_the_limit(weft, byte_model, save, name):
    start = {"a.jsonl.zst": b'{"text": "', "a.json.zst": b'[{"text": "', "a.csv.zst": b'text\n"'}
    file = save(name, zstd(start[name]) + zstd(b"a" * 2**20) * 10000)
    assert "larger than the limit of 64" in weft.refusal(
        "data", "--model", byte_model, "--data", file
    )


def test_tokenize_writes_a_shard(weft, byte_model, save, tmp_path):
    text, shard = "Warp and weft.\n", tmp_path / "tokens.bin"
    ids = weft("tokenize", "--model", byte_model, input=text)["ids"]
    call = ["tokenize", "--model", byte_model, "--out", shard, "--data"]
    assert weft(*call, save("a.txt", text))["tokens"] == len(ids)
    expected = struct.pack(f"<3i1012x{len(ids)}H", 20240520, 1, len(ids), *ids)
    assert shard.read_bytes() == expected
    weft.refusal(*call, save("b.txt", b"\xff"))
    assert "both the data and the shard" in weft.refusal(*call, shard)
    assert shard.read_bytes() == expected
