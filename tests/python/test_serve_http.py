"""`weft serve` as a server: its guards, its limits, clients that leave, and its end."""

import gzip
import json
import signal
import subprocess
import sys

import families
import openai
import pytest
from conftest import ROOT
from serving import response_on, serving

SHORT = {"prompt": "a", "max_tokens": 1, "temperature": 0}  # A sample might end the text.
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True}
CHUNKED = {"Content_Length": None, "Transfer_Encoding": "chunked"}
MIB = 2**20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 2**17}
    return families.make_model(tmp_path_factory.mktemp("long"), "llama", **sizes)


@pytest.fixture(scope="module")
def server(weft, model):
    options = ["--sequences", 2, "--queue", 1, "--allow-origin", "http://ui.test"]
    with serving(weft, "--model", model, *options) as running:
        yield running


def in_chunks(*pieces):
    return b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in (*pieces, b""))


REFUSED = {
    "no JSON": (400, b"{", {}),
    "no object": (400, b"[]", {}),
    "no UTF-8": (400, b'{"prompt": "\xff"}', {}),
    "deep": (400, b"[" * 10**6, {}),
    "many keys": (400, {**SHORT, "metadata": dict.fromkeys(range(50_000))}, {}),
    "more choices than places": (400, {**SHORT, "n": 4}, {}),
    "large": (413, b" " * (9 * MIB), {}),
    "said to be large": (413, b"", {"Content_Length": 10**30}),
    "large in chunks": (413, in_chunks(*[b" " * MIB] * 9), CHUNKED),
    "broken chunks": (400, b"zz\r\n", CHUNKED),
    "two lengths": (400, SHORT, {"Transfer_Encoding": "chunked"}),
    "no length": (411, SHORT, {"Content_Length": None}),
    "compressed": (415, gzip.compress(b" " * MIB), {"Content_Encoding": "gzip"}),
    "many headers": (431, SHORT, {f"X{i}": "a" for i in range(5000)}),
    "long path": (431, SHORT, {"path": "/" + "a" * 20_000}),
    "unknown path": (404, SHORT, {"path": "/v1/embeddings"}),
    "wrong method": (405, b"", {"method": "GET"}),
    "a form": (415, SHORT, {"Content_Type": "text/plain"}),
    "another site": (403, SHORT, {"Origin": "http://other.test"}),
    "a sandboxed page": (403, SHORT, {"Origin": "null"}),
    "an image": (403, b"", {"method": "GET", "path": "/health", "Sec_Fetch_Site": "cross-site"}),
    "a rebound name": (403, SHORT, {"Host": "127.0.0.1.other.test:8000"}),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_request_gets_an_error_and_harms_no_other(server, case):
    expected, body, headers = REFUSED[case]
    status, text = server.ask(body, **headers)
    assert status == expected, text
    assert set(json.loads(text)["error"]) == {"message", "type", "param", "code"}
    assert server.ask(SHORT)[0] == 200


def test_the_choices_prompts_are_limited_together(server):
    status, text = server.ask({**SHORT, "prompt": [1] * 100_000, "n": 128})
    assert status == 400 and "tokens together" in text


def test_other_ways_to_send_a_request(server):
    body = json.dumps(SHORT).encode()
    assert server.ask(in_chunks(body[:5], body[5:]), **CHUNKED)[0] == 200
    assert (
        server.ask(body, Host="[::1]:1", Content_Type="Application/JSON; charset=utf-8")[0] == 200
    )
    for ranges in ("0-1", "0-1," * 2000 + "0-1"):
        status, text = server.ask(body, Range=f"bytes={ranges}", Accept_Encoding="br, gzip")
        assert status == 200 and json.loads(text)["choices"]
    with server.send(Content_Length=len(body), Expect="100-continue") as link:
        assert link.recv(100).startswith(b"HTTP/1.1 100")
        link.sendall(body)
        assert response_on(link)[0] == 200


def test_an_unread_body_is_not_taken_for_a_request(server):
    hidden = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with server.send(hidden, Content_Type="text/plain") as link:
        assert link.makefile("rb").read().count(b"HTTP/1.1 ") == 1


def test_an_allowed_site_may_read_responses(server):
    asking = {"Origin": "http://ui.test", "Access_Control_Request_Headers": "content-type"}
    for body, method in ((b"", "OPTIONS"), (SHORT, "POST")):
        with server.send(body, method=method, Connection="close", **asking) as link:
            text = link.makefile().read()
        assert text.startswith("HTTP/1.1 200")
        assert "Allow-Origin: http://ui.test" in text and "Allow-Headers: content-type" in text


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(server, stream):
    cancelled = 'weft_requests_finished_total{reason="cancelled"}'
    before = server.metrics()[cancelled]
    running = server.send({**ENDLESS, "n": 2, "stream": stream})
    server.await_metrics(requests_running=2)
    waiting = server.send({**ENDLESS, "stream": stream})
    server.await_metrics(requests_waiting=1)
    with pytest.raises(openai.RateLimitError):
        server.client.completions.create(model=server.client.models.list().data[0].id, **SHORT)
    waiting.close()
    server.await_metrics(requests_running=2, requests_waiting=0)
    running.close()
    server.await_metrics(requests_running=0, cache_usage_ratio=0)
    assert server.metrics()[cancelled] == before + 3


def test_stalled_clients_hold_up_no_other(server):
    silent = [server.connect() for _ in range(100)]
    silent[0].sendall(b"POST /v1/comp")
    made = server.metrics()["weft_generation_tokens_total"]
    # It reads nothing of some megabytes, which is more than the sockets' buffers take.
    fields = {**ENDLESS, "max_tokens": 1, "prompt": "a" * 1500, "echo": True, "logprobs": 20}
    with server.send({**fields, "stream": True, "n": 3}) as unread:
        server.await_metrics(generation_tokens_total=made + 3)
        assert server.ask(SHORT)[0] == 200
        assert response_on(unread)[1].endswith("data: [DONE]\n\n")
    for link in silent:
        link.close()


def test_metrics_count_what_was_served(server):
    before = server.metrics()
    server.ask({"prompt": "abc", "max_tokens": 4, "ignore_eos": True})
    server.await_metrics(generation_tokens_total=before["weft_generation_tokens_total"] + 4)
    gain = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert gain["weft_prompt_tokens_total"] == 3
    assert gain['weft_requests_finished_total{reason="length"}'] == 1
    for name in ("time_to_first_token", "time_per_output_token", "request_duration"):
        assert gain[f'weft_{name}_seconds_bucket{{le="100"}}'] == 1
        assert gain[f"weft_{name}_seconds_count"] == 1 and gain[f"weft_{name}_seconds_sum"] > 0


def test_a_key_is_needed_once_it_is_set(weft, model):
    with serving(weft, "--model", model, "--seq", 16, key="sesame") as server:
        assert server.client.models.list().data
        for wrong in ("sesam", "sesame2", "Sesame"):
            with pytest.raises(openai.AuthenticationError):
                server.client.with_options(api_key=wrong).models.list()
        assert server.ask(SHORT)[0] == server.ask(b"", "/metrics", "GET")[0] == 401
        assert server.ask(b"", "/health", "GET")[0] == 200
        assert server.ask(SHORT, Host="proxy.test", Authorization="bearer sesame")[0] == 200


def test_what_it_refuses_to_start_with(weft, model, server):
    def refusal(*options):
        return weft.refusal("serve", "--model", model, *options, env={"WEFT_API_KEY": ""})

    assert "WEFT_API_KEY" in refusal("--port", 0, "--host", "0.0.0.0")
    assert "in use" in refusal("--port", server.port)
    assert "NAME=DIR" in refusal("--port", 0, "--adapter", model)


def test_a_reply_that_fails_is_an_error_and_the_server_goes_on(weft, model, tmp_path):
    broken = families.load(model)
    broken.model.embed_tokens.weight.data[ord("b") - ord("!")] = float("nan")
    broken.save_pretrained(tmp_path)
    families.write_byte_tokenizer(tmp_path)
    with serving(weft, "--model", tmp_path, "--seq", 16, "--name", "m") as server:
        assert server.ask({"prompt": "b"})[0] == 500
        with pytest.raises(openai.APIError, match="not finite"):
            list(server.client.completions.create(model="m", prompt="b", stream=True))
        assert server.ask(SHORT)[0] == 200


def test_the_servers_schema_is_a_default(weft, model, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": "warp"}')
    options = ["--seq", 32, "--json-schema", tmp_path / "schema.json"]
    with serving(weft, "--model", model, *options) as server:

        def text(**fields):
            body = server.ask({"prompt": "a", "temperature": 0, **fields})[1]
            return json.loads(body)["choices"][0]["text"].strip()

        assert text() == '"warp"' != text(response_format={"type": "text"})


def test_sigterm_lets_requests_finish(weft, model):
    with serving(weft, "--model", model, "--sequences", 1) as server:
        idle, blocker = server.connect(), server.send(ENDLESS)
        server.await_metrics(requests_running=1)
        waiting = [server.send({**SHORT, "stream": stream}) for stream in (False, True)]
        server.await_metrics(requests_waiting=2)
        server.process.send_signal(signal.SIGTERM)
        assert idle.recv(1) == b""
        with pytest.raises(ConnectionError):
            while True:
                server.ask(b"", "/health", "GET")
        assert server.process.poll() is None
        blocker.close()
        texts = []
        for link in waiting:
            with link, link.makefile() as response:
                texts.append(response.read())
        assert all('"finish_reason":"length"' in text for text in texts), texts
        assert "Connection: close" in texts[0] and "[DONE]" in texts[1]
        assert server.process.wait(timeout=30) == 0
        idle.close()


def test_a_short_soak(weft, model):
    command = [sys.executable, ROOT / "bench/serve_soak.py", "--weft", weft.program]
    command += ["--model", model, "--seconds", 3, "--tokens", 8, "--", "--device", "cpu"]
    command += ["--threads", 1, "--seq", 256, "--sequences", 16]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["answered"] > 0 and result["left"] > 0
