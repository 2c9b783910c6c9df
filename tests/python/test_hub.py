"""The hub client, against mock hubs on loopback."""

import hashlib
import json
import os
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
from conftest import BUILD
from huggingface_hub import hf_hub_download

NAME = "maker/tiny"
COMMIT = "c0ffee" + "0" * 34
WEIGHTS = bytes(range(256)) * 1000


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, headers, body=b"", sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def do_GET(self):
        hub = self.server
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = map(unquote, rest.partition("/"))
        hub.seen.append((self.command, file, dict(self.headers)))
        if hub.faults:
            return self.answer(*hub.faults.pop(0))
        if self.headers.get("Authorization") == "Bearer expired":
            return self.answer(401, {})
        if repository == "old-name":
            return self.answer(307, {"Location": self.path.replace("old-name", NAME)})
        if repository != NAME:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if revision not in ("main", "refs/pr/1", hub.commit):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        headers = {"X-Repo-Commit": hub.commit}
        if file not in hub.files:
            return self.answer(404, {**headers, "X-Error-Code": "EntryNotFound"})

        body = hub.files[file]
        etag = f'"{hub.etag or hashlib.sha256(body).hexdigest()}"'
        if hub.storage and file.endswith(".safetensors"):
            headers |= {"X-Linked-Etag": etag, "X-Linked-Size": len(body)}
            return self.answer(302, {**headers, "Location": hub.storage.address + self.path})
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if hub.ranges else 0
        sent = hub.cuts.pop(0) if hub.cuts and self.command == "GET" and body == WEIGHTS else None
        if self.command == "GET":
            body = hub.on_the_way(body)
        self.answer(206 if start else 200, {**headers, "ETag": etag}, body[start:], sent)

    do_HEAD = do_GET


class Hub(ThreadingHTTPServer):
    commit, etag, storage, ranges = COMMIT, None, None, True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.files = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": WEIGHTS}
        self.seen, self.faults, self.cuts = [], [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def on_the_way(self, body):
        return body

    def downloads(self):
        return [file for method, file, _ in self.seen if method == "GET"]


@pytest.fixture
def hub():
    with Hub() as server:
        yield server


@pytest.fixture
def fetch(hub, tmp_path):
    """Gives the model's folder or, where `status` isn't 0, the message."""

    def run(name=NAME, need="weights", status=0, **env):
        libraries = {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
        done = subprocess.run(
            [BUILD / "tests" / "fetch_model", name, need],
            env={"HF_HOME": str(tmp_path), "HF_ENDPOINT": hub.address, **libraries, **env},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == status, done.stderr
        return done.stderr if status else Path(done.stdout)

    return run


def test_a_multimodal_model_comes_with_its_processors_files(hub, fetch):
    more = {"chat_template.json": b"1", "preprocessor_config.json": b"2"}
    hub.files |= {**more, "config.json": b'{"text_config": {}}'}
    folder = fetch()
    assert {name: (folder / name).read_bytes() for name in more} == more


def test_fetches_only_what_is_needed_and_only_once(hub, fetch):
    folder = fetch(need="config")
    assert hub.downloads() == ["config.json"]
    assert fetch(need="tokenizer") == fetch() == fetch(f"{NAME}@{COMMIT}") == folder
    assert hub.downloads() == list(hub.files)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == hub.files
    hub.seen.clear()
    assert fetch(f"{NAME}@refs/pr/1") == folder
    assert len(hub.seen) == 1
    assert (fetch("old-name") / "model.safetensors").read_bytes() == WEIGHTS


def test_fetches_the_template_for_tools_from_its_own_folder(hub, fetch):
    name = "additional_chat_templates/tool_use.jinja"
    hub.files[name] = b"{{ tools }}"
    assert (fetch(need="tokenizer") / name).read_bytes() == hub.files[name]


def test_shares_its_cache_with_huggingface_hub(hub, fetch, tmp_path):
    shared = {"cache_dir": tmp_path / "hub", "endpoint": hub.address, "token": False}
    theirs = Path(hf_hub_download(NAME, "model.safetensors", **shared))
    assert fetch() == theirs.parent
    assert hub.downloads().count("model.safetensors") == 1
    ours = fetch("old-name") / "config.json"
    assert hf_hub_download("old-name", "config.json", local_files_only=True, **shared) == str(ours)


def test_fetches_shards_and_adapters(hub, fetch):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode()
    hub.files = {"config.json": b"{}", "model.safetensors.index.json": index}
    hub.files |= {"1.safetensors": b"one", "2.safetensors": b"two"}
    assert {file.name for file in fetch().iterdir()} == set(hub.files)
    hub.commit = "a" * 40
    hub.files = {"adapter_config.json": b"{}", "adapter_model.safetensors": WEIGHTS}
    assert {file.name for file in fetch().iterdir()} == set(hub.files)


@pytest.mark.parametrize("ranges", [True, False])
def test_resumes_a_broken_download(hub, fetch, ranges):
    hub.ranges, hub.cuts, hub.faults = ranges, [1000], [(503, {})]
    assert (fetch() / "model.safetensors").read_bytes() == WEIGHTS
    assert hub.seen[-1][2]["Range"] == "bytes=1000-"


def test_resumes_an_earlier_runs_download(hub, fetch):
    blobs = fetch(need="config").parents[1] / "blobs"
    (blobs / f"{hashlib.sha256(WEIGHTS).hexdigest()}.incomplete").write_bytes(WEIGHTS[:77])
    assert (fetch() / "model.safetensors").read_bytes() == WEIGHTS
    assert hub.seen[-1][2]["Range"] == "bytes=77-"


def test_ranks_share_one_download(hub, fetch):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: fetch(), range(4)))) == 1
    assert sorted(hub.downloads()) == sorted(hub.files)


def test_ranks_need_no_lock(hub, fetch, tmp_path):
    """On some cluster file systems, flock succeeds for everyone."""
    no_lock = tmp_path / "no-lock.so"
    compile_it = ["g++", "-shared", "-x", "c++", "-", "-o", no_lock]
    subprocess.run(compile_it, input=b'extern "C" int flock(int, int) { return 0; }', check=True)
    fetch(need="tokenizer")
    together = threading.Barrier(3, timeout=30)

    def when_all_have_asked(body):
        together.wait()
        return body

    hub.files["model.safetensors"], hub.on_the_way = WEIGHTS * 40, when_all_have_asked
    with ThreadPoolExecutor(3) as pool:
        [folder] = set(pool.map(lambda _: fetch(LD_PRELOAD=str(no_lock)), range(3)))
    assert (folder / "model.safetensors").read_bytes() == WEIGHTS * 40
    assert not list(tmp_path.rglob("*.incomplete"))


def test_only_an_abandoned_download_is_taken_over(hub, fetch):
    blob = fetch(need="config").parents[1] / "blobs" / hashlib.sha256(WEIGHTS).hexdigest()
    with subprocess.Popen(["true"]) as ended:
        pass
    owners = [f"{socket.gethostname()}.{pid}" for pid in (ended.pid, os.getpid())] + ["other.1"]
    partials = [Path(f"{blob}.{owner}.incomplete") for owner in owners]
    for size, partial in enumerate(partials, 5):
        partial.write_bytes(WEIGHTS[:size])
    assert (fetch() / "model.safetensors").read_bytes() == WEIGHTS
    assert hub.seen[-1][2]["Range"] == "bytes=5-"
    assert [partial.exists() for partial in partials] == [False, True, True]


def test_a_damaged_download_is_never_cached(hub, fetch, tmp_path):
    fetch(need="tokenizer")
    hub.on_the_way = lambda body: b"!" + body[1:]
    assert "model.safetensors of maker/tiny arrived damaged" in fetch(status=1)
    assert len(list(tmp_path.glob("hub/*/blobs/*"))) == 2
    hub.seen.clear()
    hub.on_the_way = lambda body: body if len(hub.downloads()) > 1 else b"!" + body[1:]
    assert (fetch() / "model.safetensors").read_bytes() == WEIGHTS


def test_a_small_file_is_checked_by_its_git_id(hub, fetch):
    hub.etag, hub.on_the_way = hashlib.sha1(b"blob 2\0{}").hexdigest(), lambda _: b"[]"
    assert "arrived damaged" in fetch(need="config", status=1)
    del hub.on_the_way
    assert (fetch(need="config") / "config.json").read_bytes() == b"{}"


@pytest.mark.parametrize("header", [("RateLimit", '"resolvers";r=0;t={}'), ("Retry-After", "{}")])
def test_waits_as_long_as_the_hub_asks(hub, fetch, header):
    name, value = header
    hub.faults = [(429, {name: value.format(86400)})]
    assert "is limiting requests" in fetch(status=1)
    hub.faults, start = [(429, {name: value.format(1)})], time.monotonic()
    fetch()
    assert time.monotonic() - start > 1


def test_a_token_is_sent_only_if_it_is_wanted_and_works(hub, fetch):
    fetch(need="config", HF_TOKEN="secret", HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
    assert not any("Authorization" in headers for *_, headers in hub.seen)
    assert (fetch(HF_TOKEN="expired") / "model.safetensors").exists()
    assert "hf auth login" in fetch("maker/private", status=2, HF_TOKEN="expired")


def test_a_password_in_the_endpoint_is_sent_and_never_shown(hub, fetch):
    endpoint = hub.address.replace("//", "//me:hunter2@")
    hub.faults = [(401, {"X-Error-Code": "GatedRepo"}), (401, {}), (400, {}), (200, {})]
    for status in (2, 2, 1, 1):
        message = fetch(status=status, HF_ENDPOINT=endpoint)
        assert hub.address in message and "hunter2" not in message
    assert hub.seen[0][2]["Authorization"].startswith("Basic ")


def test_the_token_goes_to_the_hub_alone(hub, fetch, tmp_path):
    (tmp_path / "token").write_text("from-file\n")
    with Hub() as hub.storage:
        assert (fetch() / "model.safetensors").read_bytes() == WEIGHTS
    assert {headers["Authorization"] for *_, headers in hub.seen} == {"Bearer from-file"}
    assert [headers.get("Authorization") for *_, headers in hub.storage.seen] == [None]
    fetch(HF_TOKEN="from-variable")
    assert hub.seen[-1][2]["Authorization"] == "Bearer from-variable"


def test_the_cache_serves_without_the_hub(hub, fetch):
    assert "Unset HF_HUB_OFFLINE" in fetch(status=2, HF_HUB_OFFLINE="1")
    folder = fetch()
    hub.seen.clear()
    assert fetch(HF_HUB_OFFLINE="true") == folder
    assert not hub.seen
    hub.faults = [(503, {})] * 5
    assert fetch() == folder
    assert len(hub.seen) == 1


def test_an_unfinished_update_leaves_the_old_copy_in_use(hub, fetch):
    folder = fetch()
    hub.commit = "b" * 40
    del hub.files["model.safetensors"]
    assert "has no model.safetensors" in fetch(status=2)
    assert fetch(HF_HUB_OFFLINE="1") == folder


def test_names_from_the_server_stay_inside_the_cache(hub, fetch, tmp_path):
    hub.commit = "../../../outside"
    assert "names no commit" in fetch(status=1)
    hub.commit, hub.etag = COMMIT, "../../../outside"
    assert "no usable ETag" in fetch(status=1)
    hub.etag = None
    index = json.dumps({"weight_map": {"a": "../../../../outside.safetensors"}}).encode()
    hub.files = {"config.json": b"{}", "model.safetensors.index.json": index}
    assert "beside it" in fetch(status=2)
    assert not list(tmp_path.rglob("outside*"))


def test_refusals_give_the_mend(hub, fetch):
    for path in ["./out/modle", "runs/a/b", "maker/..", "gpt2_124M.bin", f"{NAME}@../x"]:
        assert "no such file or folder" in fetch(path, status=2)
    assert not hub.seen
    assert "neither a local folder nor a model" in fetch("out/modle", status=2)
    assert "no revision v2" in fetch(f"{NAME}@v2", status=2)
    hub.faults = [(401, {"X-Error-Code": "GatedRepo"})]
    assert "Accept its terms" in fetch(status=2)
    hub.files = {"config.json": b"{}", "pytorch_model.bin": b"PK"}
    assert "save_pretrained" in fetch(status=2)
