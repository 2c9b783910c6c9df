"""Every format, however it was saved, gives the same examples."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import struct
import subprocess
import uuid
import zipfile
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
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
    rows = records if isinstance(records, pa.Table) else pa.Table.from_pylist(records)
    pq.write_table(rows, out, **options)
    return out.getvalue()


def arrow(records, new_writer=pa.ipc.new_file, **options):
    out = io.BytesIO()
    rows = records if isinstance(records, pa.Table) else pa.Table.from_pylist(records)
    with new_writer(out, rows.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(rows, max_chunksize=400)
    return out.getvalue()


def workbook(fill, **options):
    """The bytes of a workbook that `fill(book)` has written in."""
    out = io.BytesIO()
    with xlsxwriter.Workbook(out, options) as book:
        fill(book)
    return out.getvalue()


def xlsx(records, **options):
    def fill(book):
        sheet = book.add_worksheet()
        for i, row in enumerate([records[0], *(record.values() for record in records)]):
            sheet.write_row(i, 0, list(row))

    return workbook(fill, **options)


def zipped(name, content):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr(name, content)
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
    "streams.jsonl.xz": lambda r: in_two(lambda part: lzma.compress(part) + bytes(4), jsonl(r)),
    "streams.csv.bz2": lambda r: in_two(bz2.compress, table(r)),
    "csv-with-no-extension": lambda r: "Prompts\n" + table(r, delimiter=";"),
    "unicode-text.txt": lambda r: table(r, delimiter="\t").encode("utf-16"),
    "records.txt": jsonl,
    "default.parquet": parquet,
    "lz4.parquet": lambda r: parquet(r, compression="lz4"),
    "delta.parquet": lambda r: parquet(
        r, compression="brotli", use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"
    ),
    "packed.parquet.gz": lambda r: gzip.compress(parquet(r)),
    "file.feather": lambda r: arrow(r, compression="lz4"),
    "stream.arrow": lambda r: arrow(r, pa.ipc.new_stream),
    "shared-strings.xlsx": xlsx,
    "inline-strings.xlsx": lambda r: xlsx(r, constant_memory=True),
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
        arguments = {"sizes": sizes, "exact": rng.random() < 0.5, "scale": 0.5}
        if rng.random() < 0.5:  # Parquet then holds a null, which the call never had.
            del arguments["scale"]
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


@pytest.mark.parametrize("write", [jsonl, table, parquet, xlsx])
def test_reads_a_pipe(weft, byte_model, write):
    content = write(random_records(0, 5))
    done = subprocess.run(
        weft.command("data", "--model", byte_model, "--data", "/dev/stdin", "--json"),
        input=content.encode() if isinstance(content, str) else content,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["examples"], result["objective"]) == (5, "sft")


def test_a_piped_table_of_unknown_columns_is_no_text(weft, byte_model):
    call = ["data", "--model", byte_model, "--data", "/dev/stdin"]
    assert "--columns" in weft.refusal(*call, input="q,a\nWhy?,Because.\nWho?,Me.\n")
    assert weft(*call, input="Warp, weft\nright, left\n")["shape"] == "text"


@pytest.fixture
def answers(shown):
    """The completions of a file whose prompts are all "?"."""

    def read(path, *options):
        texts = [text for text, _ in shown(path, *options)]
        return [text.removeprefix("?").removesuffix("<|endoftext|>") for text in texts]

    return read


def test_json_numbers_keep_their_spelling(save, shown, answers):
    numbers = ["19.90", "123456789012345678901234", "1e3", "-0.50", "2.0", "7"]
    lines = [f'{{"prompt": "?", "note": "\\" 1.50", "completion": {n}}}\n' for n in numbers]
    assert answers(save("a.jsonl", "".join(lines))) == numbers
    chat = """{"messages": [{"role": "user", "content": 1.50}, {"role": "assistant", "content": "",
        "tool_calls": [{"name": "f", "arguments": {"value": 2.50}}]}]}"""
    [(text, _)] = shown(save("b.jsonl", chat.replace("\n", "")))
    assert "user\n1.50<" in text and '{"value": 2.5}' in text


TYPED = [
    (date(1969, 7, 20), pa.date32(), "1969-07-20"),
    (Decimal("12.50"), pa.decimal128(5, 2), "12.50"),
    (Decimal("-0.00000001"), pa.decimal256(40, 9), "-0.000000010"),
    (2**32 - 1, pa.uint32(), "4294967295"),
    (0.1, pa.float32(), "0.1"),
    (datetime(1969, 7, 20, 20, 17, 40), pa.timestamp("us"), "1969-07-20 20:17:40"),
    (datetime(2001, 2, 3, 4, 5, 6, 500000), pa.timestamp("ns", "UTC"), "2001-02-03 04:05:06.5Z"),
    (time(9, 30), pa.time64("us"), "09:30:00"),
    (timedelta(seconds=90), pa.duration("ms"), "90 s"),
    ("é".encode(), pa.binary(), "é"),
    ("red", pa.dictionary(pa.int8(), pa.string()), "red"),
    ("long", pa.large_string(), "long"),
    ("view", pa.string_view(), "view"),
    (uuid.UUID(int=255).bytes, pa.uuid(), str(uuid.UUID(int=255))),
    ('"a\\/b"', pa.json_(), "a/b"),
]


@pytest.mark.parametrize("write", [arrow, lambda t: parquet(t, store_decimal_as_integer=True)])
def test_typed_columns_are_spelled_as_people_write_them(save, answers, write):
    files = [
        save(f"{i:02}.parquet", write(pa.table({"prompt": ["?"], "completion": pa.array([v], t)})))
        for i, (v, t, _) in enumerate(TYPED)
    ]
    assert answers(files[0].parent) == [spelled for *_, spelled in TYPED]


def test_maps_and_json_columns_give_what_jsonl_gives(save, shown):
    def chat(arguments):
        reply = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}
        return [{"role": "user", "content": "?"}, {**reply, "content": "Calling."}]

    chats = [chat({"b": 1, "a": None}), chat({"c": 2})]
    expected = shown(save("a.jsonl", jsonl({"messages": turns} for turns in chats)))
    call = pa.struct({"name": pa.string(), "arguments": pa.map_(pa.string(), pa.int8())})
    turn = pa.struct({"role": pa.string(), "content": pa.string(), "tool_calls": pa.list_(call)})
    for column in (pa.array(chats, pa.list_(turn)), pa.array(map(json.dumps, chats), pa.json_())):
        assert shown(save("a.parquet", parquet(pa.table({"messages": column})))) == expected


def test_reads_what_the_datasets_library_saves(weft, byte_model, answers, tmp_path):
    import datasets

    def split(*labels):
        rows = datasets.Dataset.from_dict({"prompt": ["?"] * len(labels), "completion": labels})
        return rows.cast_column("completion", datasets.ClassLabel(names=["sad", "glad"]))

    saved = tmp_path / "saved"
    splits = {"train": split(1, 0, 1), "test": split(0), "unsupervised": split(0)}
    datasets.DatasetDict(splits).save_to_disk(saved, num_shards=dict.fromkeys(splits, 1))
    datasets.load_from_disk(saved)["train"].map(lambda row: {"completion": 0})
    assert list((saved / "train").glob("cache-*.arrow"))
    assert answers(saved) == ["glad", "sad", "glad"]
    assert answers(saved / "test") == ["sad"]
    split(0, 1).to_parquet(tmp_path / "a.parquet")
    assert answers(tmp_path / "a.parquet") == ["sad", "glad"]


@pytest.mark.parametrize("write", [parquet, arrow])
def test_memory_does_not_grow_with_a_columnar_file(weft, byte_model, save, write):
    def peak_mib(rows):
        rng = random.Random(0)
        # Every row is read, but only the first has a completion, so little is tokenized.
        prompts = [rng.randbytes(500).hex() for _ in range(rows)]
        file = save(
            "a", write(pa.table({"prompt": prompts, "completion": ["b"] + [None] * (rows - 1)}))
        )
        command = weft.command("data", "--model", byte_model, "--data", file, "--skip-bad")
        # A child starts with its parent's peak, so the small `time` starts weft.
        done = subprocess.run(
            ["/usr/bin/time", "-f", "%M", *command, "--threads", "1"],
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 and f"{rows - 1} as bad" in done.stdout, done.stderr
        return int(done.stderr.split()[-1]) / 1024

    assert peak_mib(40000) < peak_mib(10000) + 10  # Both have many pages, and differ by 29 MiB.


CELLS = [
    (date(1969, 7, 20), "d mmm yy", "1969-07-20"),
    (date(2024, 2, 29), 14, "2024-02-29"),
    (datetime(2001, 2, 3, 4, 5, 6), "yyyy-mm-dd hh:mm:ss", "2001-02-03 04:05:06"),
    (time(9, 30), "h:mm AM/PM", "09:30"),
    (1.5, "[h]:mm", "36:00"),
    (12.5, "0.00", "12.50"),
    (2.675, 2, "2.68"),
    (0.15, "0%", "15%"),
    (-1234.5, '"$"#,##0.00;[Red]-"$"#,##0.00', "-$1,234.50"),
    (3, '0 "days"', "3 days"),
    (501, "00000", "00501"),
    (0.1 + 0.2, "General", "0.3"),
    (12345678901234, "General", "12345678901234"),
    (True, "General", "true"),
    ("a\r\nb _x000D_", "General", "a\nb _x000D_"),
]


@pytest.mark.parametrize("date_1904", [False, True])
def test_a_workbooks_cells_are_read_as_they_show(save, answers, date_1904):
    def fill(book):
        sheet = book.add_worksheet()
        sheet.write_row(2, 1, ["Prompt", "Completion"])
        sheet.merge_range(3, 1, len(CELLS) + 4, 1, "?")
        for row, (value, code, _) in enumerate(CELLS, 3):
            sheet.write(row, 2, value, book.add_format({"num_format": code}))
        sheet.write_rich_string(row + 1, 2, "plain ", book.add_format({"bold": True}), "bold")
        sheet.write_formula(row + 2, 2, "=6*7", value=42)

    file = save("a.xlsx", workbook(fill, date_1904=date_1904))
    assert answers(file) == [shows for *_, shows in CELLS] + ["plain bold", "42"]


def test_every_sheet_is_read_or_named(weft, byte_model, answers, tmp_path):
    book, file = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.append(["How to fill this in"])
    for name, cells in {
        "One": ["a", "=1+1"],
        "Two": ["#N/A", "b"],
        "Old": ["c"],
        "Test": ["d"],
    }.items():
        sheet = book.create_sheet(name)
        for cell in ["completion", *cells]:
            sheet.append(["prompt" if cell == "completion" else "?", cell])
    book["Old"].sheet_state = "hidden"
    book.save(file)
    assert answers(file, "--skip-bad") == ["a", "b"]
    done = weft.run("data", "--model", byte_model, "--data", file, "--skip-bad")
    assert '"Sheet" is left out' in done.stderr and '"Old" is left out' in done.stderr
    assert "not part of the train split: Test." in done.stderr
    assert 'sheet "One" row 3: the cell under "completion" has a formula' in done.stdout
    assert 'sheet "Two" row 2: the cell under "completion" holds the error #N/A' in done.stdout


def test_quotes_in_tsv_are_read_as_their_writer_meant(weft, byte_model, save, answers):
    def tsv(*cells):
        return save("a.tsv", "prompt\tcompletion\n" + "".join(f"?\t{cell}\n" for cell in cells))

    for plain in (['"6 feet', "Bob"], ['"Hi," she said', '"Yes"'], ['a 12" pipe', '"a', 'b"']):
        assert answers(tsv(*plain)) == plain
    assert answers(tsv('"12"""', '"a\nb\tc"')) == ['12"', "a\nb\tc"]
    assert answers(tsv('"a\nb"')) == ["a\nb"]
    message = weft.refusal("data", "--model", byte_model, "--data", tsv('"6 feet', "Bob", '12"'))
    assert "line 2" in message and "one row or several" in message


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
    (
        "a.arrow",
        arrow([{"prompt": "a", "completion": c} for c in [b"b", b"\0\3", b"c"]]),
        'row 2: in the column "completion", a value holds bytes that are not text',
    ),
    (
        "a.parquet",
        parquet([{"prompt": "a", "completion": c} for c in [b"b", b"\xff", b"c"]]),
        'row 2: in the column "completion", a value holds bytes that are not UTF-8',
    ),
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
    ("a.jsonl.gz", gzip.compress(jsonl(RECORDS).encode(), mtime=0)[:-4], "cut short"),
    ("a.jsonl.zst", zstd(jsonl(RECORDS).encode())[:-4], "cut short"),
    ("a.json", f"[{GOOD},{GOOD}", "line 3: the file ends inside its array"),
    ("a.json", f'[{GOOD},{{"prompt": "a\n}}]', "line 2: a string is not closed"),
    ("a.csv", 'prompt,completion\na,"b\nc,d\n', "line 2: a quote in this row is never closed"),
    ("a.csv", "text,text\na,b\n", "two columns are named"),
    ("a.jsonl.xz", lzma.compress(jsonl(RECORDS).encode())[:-4], "cut short"),
    ("a.jsonl.bz2", bz2.compress(jsonl(RECORDS).encode())[:-4], "cut short"),
    ("a.xlsx", xlsx(RECORDS)[:-9], "cut short"),
    ("a.zip", zipped("a.jsonl", GOOD), "Unpack it"),
    ("a.xls", b"\xd0\xcf\x11\xe0", "Save it as plain .xlsx"),
    ("a.arrow", arrow(RECORDS, pa.ipc.new_stream)[:-99], "cut short"),
    ("a.txt", b"caf\xe9 au lait", "not UTF-8 at byte 3"),
    ("a.parquet", parquet(RECORDS)[:-9], "cut short"),
    ("a.parquet", "<html>Not found</html>", "damaged or misnamed"),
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
