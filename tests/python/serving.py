"""Starts `weft serve` for a test."""

import contextlib
import functools
import http.client
import json
import os
import socket
import subprocess
import time


class Server:
    def __init__(self, process, key):
        self.process = process
        line = process.stdout.readline()
        assert line, process.stderr.read()
        ready = json.loads(line)
        self.port, self.url, self.key = ready["port"], ready["url"], key
        self.to_close = contextlib.ExitStack()

    @functools.cached_property
    def client(self):
        import openai

        client = openai.OpenAI(base_url=self.url, api_key=self.key or "none", max_retries=0)
        return self.to_close.enter_context(client)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def send(self, body=b"", path="/v1/completions", method="POST", **headers):
        """The socket of a request. A header of None is left out."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        usual = {"Host": "localhost", "Content_Type": "application/json"}
        headers = {**usual, "Content_Length": len(body), **headers}
        lines = [f"{k.replace('_', '-')}: {v}\r\n" for k, v in headers.items() if v is not None]
        link = self.connect()
        link.sendall(f"{method} {path} HTTP/1.1\r\n{''.join(lines)}\r\n".encode() + body)
        return link

    def ask(self, *arguments, **headers):
        """The status and the body of the response."""
        with self.send(*arguments, **headers) as link:
            return response_on(link)

    def metrics(self):
        key = {"Authorization": f"Bearer {self.key}"}
        lines = self.ask(b"", "/metrics", "GET", **key)[1].splitlines()
        return {k: float(v) for k, v in (line.split() for line in lines if line[0] != "#")}

    def await_metrics(self, **wanted):
        patience = time.monotonic() + 30
        while any(self.metrics()[f"weft_{name}"] != value for name, value in wanted.items()):
            assert time.monotonic() < patience, self.metrics()
            time.sleep(0.005)


def response_on(link):
    with contextlib.closing(http.client.HTTPResponse(link)) as response:
        response.begin()
        return response.status, response.read().decode()


@contextlib.contextmanager
def serving(weft, *options, key="", device="cpu", precision="fp32"):
    command = weft.command("serve", "--port", 0, "--json", "--threads", 1, *options)
    command += ["--device", device, "--precision", precision]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={**os.environ, "WEFT_API_KEY": key}, **pipes) as process:
        try:
            server = Server(process, key)
            with server.to_close:
                yield server
            process.terminate()
            said = process.communicate(timeout=60)[1]
            assert process.returncode == 0, said
            assert not key or key not in said
        finally:
            process.kill()
