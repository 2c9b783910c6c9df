"""Hub datasets, against a mock on loopback that huggingface_hub and `datasets` can read too."""

import hashlib
import io
import json
from urllib.parse import parse_qs, urlsplit

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from byte_model import jsonl
from families import metrics
from huggingface_hub import HfApi, scan_cache_dir, snapshot_download
from test_hub import COMMIT, Handler, Hub

NAME = "maker/sums"
PAGE = 3
CARD = """---
license: mit
configs:
- config_name: easy
  default: true
  data_files:
  - split: train
    path: easy/train-*
  - split: validation
    path: [easy/held/**/*.jsonl]
- config_name: hard
  data_dir: hard
- config_name: loose
  data_files: "a b/*.jsonl"
---
# Sums
"""
LAYOUTS = {
    "card": ["easy/train-0.jsonl", "easy/train-1.jsonl", "easy/held/a.jsonl"]
    + ["easy/held/b/c.jsonl", "hard/train.jsonl", "hard/test.jsonl", "a b/c#1.jsonl"],
    "shards": [f"data/{split}-00000-of-00001.parquet" for split in ["train_sft", "test_sft"]],
    "words": ["train.jsonl", "more_train.jsonl", "train.parquet", "dev.jsonl", ".x/train.jsonl"],
    "plain": ["a.jsonl", "b/c.jsonl", "dataset_info.json", "logo.png"],
}


def contents(file):
    records = [{"prompt": f"{file} {i}", "completion": "="} for i in range(2)]
    if not file.endswith(".parquet"):
        return jsonl(records).encode()
    pq.write_table(pa.Table.from_pylist(records), buffer := io.BytesIO())
    return buffer.getvalue()


class DatasetHandler(Handler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        if url.path.startswith(f"/datasets/{NAME}/"):
            self.path = self.path.replace(f"/datasets/{NAME}", "/maker/tiny", 1)
        if not url.path.startswith(f"/api/datasets/{NAME}/tree/"):
            return super().do_GET()
        if hub.list_faults:
            return self.answer(*hub.list_faults.pop(0))
        entries = [{"type": "directory", "oid": "0" * 40, "size": 0, "path": "data"}] + [
            {"type": "file", "oid": hashlib.sha1(body).hexdigest(), "size": len(body), "path": path}
            for path, body in hub.files.items()
        ]
        end = int(parse_qs(url.query).get("cursor", [0])[0]) + PAGE
        link = f'<{hub.address}{url.path}?recursive=true&cursor={end}>; rel="next"'
        headers = {"Link": link} if end < len(entries) else {}
        self.answer(200, headers, json.dumps(entries[end - PAGE : end]).encode())

    do_HEAD = do_GET


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        server.RequestHandlerClass, server.list_faults = DatasetHandler, []
        monkeypatch.setenv("HF_ENDPOINT", server.address)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_TOKEN", "mock")
        yield server


def lay_out(hub, layout):
    hub.files = {file: contents(file) for file in LAYOUTS[layout]}
    if layout == "card":
        hub.files["README.md"] = CARD.encode()


@pytest.fixture
def prompts(weft, tiny):
    def read(data, **options):
        job = ["data", "--model", tiny("llama"), "--data", data, "--show", 99, "--no-pack"]
        return sorted(shown["text"].split("=")[0] for shown in weft(*job, **options)["shown"])

    return read


@pytest.mark.parametrize(
    ("layout", "config", "split"),
    [
        ("card", None, "train"),
        ("card", "easy", "validation"),
        ("card", "hard", "test"),
        ("card", "loose", "train"),
        ("shards", None, "test_sft"),
        ("words", None, "validation"),
        ("plain", None, "train"),
    ],
)
def test_a_split_has_the_records_that_datasets_finds(hub, prompts, tmp_path, layout, config, split):
    lay_out(hub, layout)
    found = prompts(f"hf:{NAME}{f'/{config}' if config else ''}:{split}")
    assert set(hub.downloads()) - {"README.md"} == {text[:-2] for text in found}

    copy = tmp_path / "copy"
    for name, body in hub.files.items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_bytes(body)
    builder = datasets.load_dataset_builder(str(copy), config, cache_dir=str(tmp_path / "built"))
    files = [file.removeprefix(f"{copy}/") for file in builder.config.data_files[split]]
    assert found == sorted(f"{file} {i}" for file in files for i in range(2))


def test_training_takes_the_train_split_and_validates(weft, hub, tiny, tmp_path):
    lay_out(hub, "card")
    job = ["--model", tiny("llama"), "--data", f"hf:{NAME}", "--device", "cpu", "--steps", 1]
    weft("train", *job, "--keep-best", "--out", tmp_path / "out")
    assert "eval_loss" in metrics(tmp_path / "out")[0]
    assert f'datasets: ["{NAME}"]' in (tmp_path / "out/README.md").read_text()
    job[3] += "/hard"  # Its test split stays unseen.
    assert "--eval-data" in weft.refusal("train", *job, "--keep-best", "--out", tmp_path / "hard")

    hub.commit = "d" * 40
    hub.list_faults = [(200, {}, b'[{"type": "file", "oid": "", "size": 1, "path": "../a.jsonl"}]')]
    assert "outside" in weft.refusal("data", *job[:4], status=1)


def test_one_format_of_a_split_is_taken(hub, prompts):
    lay_out(hub, "words")
    assert {text[:-2] for text in prompts(f"hf:{NAME}")} == {"train.jsonl", "more_train.jsonl"}


def test_the_cache_is_huggingface_hubs(hub, prompts, tmp_path):
    lay_out(hub, "plain")
    listed = HfApi(endpoint=hub.address).list_repo_files(NAME, repo_type="dataset")
    assert listed == list(hub.files)
    hub.list_faults = [(429, {"RateLimit": '"api";r=0;t=0'})]
    found = prompts(f"hf:{NAME}")
    assert prompts(f"hf:{NAME}", env={"HF_HUB_OFFLINE": "1"}) == found
    hub.faults = [(503, {})]
    assert prompts(f"hf:{NAME}") == found

    cache = tmp_path / "cache"
    (repository,) = (scanned := scan_cache_dir(cache)).repos
    assert (repository.repo_id, repository.repo_type, scanned.warnings) == (NAME, "dataset", [])
    offline = {"cache_dir": cache, "local_files_only": True, "allow_patterns": "*.jsonl"}
    assert snapshot_download(NAME, repo_type="dataset", **offline).endswith(COMMIT)

    # Offline, a split with a file missing is no smaller split.
    next(cache.glob("*/snapshots/*/a.jsonl")).unlink()
    with pytest.raises(AssertionError, match="a.jsonl is not in the cache"):
        prompts(f"hf:{NAME}", env={"HF_HUB_OFFLINE": "1"})


@pytest.mark.parametrize(
    ("name", "said"),
    [
        (f"hf:{NAME}/other", "They are easy, hard, loose"),
        (f"hf:{NAME}:test", "They are train, validation"),
        (f"hf:{NAME}:train[:10%]", "::first=10%"),
        (f"hf:{NAME}@v9", "no revision v9"),
        ("hf:maker/absent", "nor a dataset"),
        ("hf:../up", "write hf:OWNER/NAME"),
        (NAME, f"write hf:{NAME}"),
    ],
)
def test_a_wrong_name_is_refused_with_the_right_ones(weft, hub, tiny, name, said):
    lay_out(hub, "card")
    assert said in weft.refusal("data", "--model", tiny("llama"), "--data", name)
