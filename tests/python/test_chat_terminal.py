"""`weft chat` on a terminal."""

import contextlib
import json
import os
import pty
import select
import subprocess
import time

import families
import pytest

UP, LEFT, HOME, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x01", "\x03", "\x04"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its logits are all equal, so it writes "!" for ever."""
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 2**17}
    folder = families.make_model(tmp_path_factory.mktemp("endless"), "llama", **sizes)
    endless = families.load(folder)
    endless.lm_head.weight.data.zero_()
    endless.save_pretrained(folder)
    return folder


class Terminal:
    def __init__(self, descriptor):
        self.descriptor, self.unseen = descriptor, b""

    def expect(self, text):
        patience = time.monotonic() + 30
        while text.encode() not in self.unseen:
            assert time.monotonic() < patience, self.unseen[-200:]
            if select.select([self.descriptor], [], [], 1)[0]:
                self.unseen += os.read(self.descriptor, 4096)
        self.unseen = self.unseen.split(text.encode(), 1)[1]

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def at_prompt(self, keys):
        self.expect("\x1b[?2004h")
        self.expect("> ")
        self.type(keys)


@pytest.fixture
def chat(weft, model, tmp_path):
    @contextlib.contextmanager
    def start(*options, stdout=subprocess.PIPE):
        ours, theirs = pty.openpty()
        env = {**os.environ, "XDG_STATE_HOME": str(tmp_path), "TERM": "xterm", "LC_ALL": "C"}
        # setsid makes it the controlling terminal, which turns Ctrl-C into a signal.
        command = ["setsid", "--ctty", *weft.command("chat", "--model", model, *options)]
        command += ["--device", "cpu", "--threads", "1"]
        ends = {"stdin": theirs, "stdout": stdout or theirs, "stderr": theirs}
        with subprocess.Popen(command, env=env, **ends) as process:
            try:
                yield Terminal(ours), process
            finally:
                process.kill()
                os.close(ours)
                os.close(theirs)

    return start


@pytest.fixture
def messages_from(chat):
    def typing(*entries, options=()):
        with chat("--max-tokens", 1, "--json", *options) as (terminal, process):
            for keys in entries:
                terminal.at_prompt(keys)
            terminal.at_prompt(CTRL_D)
            terminal.expect("\x1b[?2004l")
            messages = json.loads(process.communicate(timeout=60)[0])["messages"]
        return [message["content"] for message in messages[::2]]

    return typing


def test_lines_are_edited(messages_from):
    typed = [f"wé☂t{LEFT}\x7ff{HOME}a \r", f"dropped{CTRL_C}kept\r", "one\x1b\rtwo\r"]
    assert messages_from(*typed) == ["a wéft", "kept", "one\ntwo"]


def test_pasted_lines_are_one_message(messages_from):
    long = "\tb" * 900
    marked = f"see \x1b[200~a\r\r{long}\r\n/exit\x1b[201~?\r"
    assert messages_from(marked, "c\rd\r") == [f"see a\n\n{long}\n/exit?", "c\nd"]


def test_the_history_lasts_and_is_private(messages_from, tmp_path):
    messages_from("é\x1b\rb\r", "c\r")
    messages_from("secret\r", options=["--no-history"])
    assert messages_from(f"{UP}\r", f"{UP}{UP}\r") == ["c", "é\nb"]
    assert (tmp_path / "weft/chat-history").stat().st_mode & 0o777 == 0o600


def test_ctrl_c_stops_only_the_reply(chat):
    with chat("--max-tokens", 10**6, "--seq", 2**17, stdout=None) as (terminal, process):
        for _ in range(2):
            terminal.at_prompt("go\r")
            terminal.expect("!!!")
            terminal.type(CTRL_C)
        terminal.at_prompt("/exit\r")
        assert process.wait(timeout=60) == 0
