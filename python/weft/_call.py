"""What one job needs around it: files for its data, a server for its rewards, and a display."""

import contextlib
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._data import files_of
from ._display import Display
from ._errors import Error, InputError, with_keywords
from ._options import keywords_of
from .lib import _native

if TYPE_CHECKING:
    from ._rewards import RewardServer


class Call:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="weft-")
        self.display = Display()
        self.rewards: RewardServer | None = None
        self.busy = threading.Lock()
        # The native code keeps no reference of its own to these.
        self.sinks = [
            lambda line, to=to: to(self.worded(line.decode(errors="replace")))
            for to in (self.display.note, self.display.progress)
        ]
        options = dict(options)
        try:
            for keyword in ("data", "eval_data"):
                if options.get(keyword) is not None:
                    options[keyword] = files_of(options[keyword], keyword, Path(self.folder.name))
            self.name_rewards(options)
        except BaseException:
            self.close()
            raise
        self.keywords = keywords_of(options)

    def name_rewards(self, options: dict[str, Any]) -> None:
        for keyword in ("reward", "metric"):
            given = options.get(keyword) or []
            if isinstance(given, Mapping):
                options[keyword] = [f"{self.name_of(r)}:{weight}" for r, weight in given.items()]
            else:
                listed = given if isinstance(given, list | tuple) else [given]
                options[keyword] = [self.name_of(reward) for reward in listed]
        if self.rewards is None:
            return
        if options.get("reward_command") or options.get("max_turns"):
            raise InputError("functions score one turn, and take the place of a `reward_command`.")
        options["reward_command"] = self.rewards.command()
        # They score a whole round at once, and Ctrl-C ends one that is stuck.
        options.setdefault("reward_timeout", 3600)

    def name_of(self, reward: Any) -> str:
        if isinstance(reward, str):
            return reward
        from ._rewards import RewardServer  # asyncio is slow to import.

        self.rewards = self.rewards or RewardServer(Path(self.folder.name))
        return self.rewards.name_of(reward)

    def worded(self, message: str) -> str:
        file = re.escape(self.folder.name) + r"/([\w\[\]]+)\.jsonl"
        message = re.sub(file, r"`\1`", re.sub(file + " line", r"`\1` record", message))
        return with_keywords(message)

    def error(self, message: str, is_bad_input: bool) -> Exception:
        if self.rewards is None or self.rewards.failure is None:
            return (InputError if is_bad_input else Error)(self.worded(message))
        _, step, saved = message.rpartition(" Step ")
        if step:
            self.display.note(self.worded(f"A reward has failed. Step {saved}"))
        return self.rewards.failure

    @contextlib.contextmanager
    def native(self) -> Iterator[None]:
        """Around each call of native code, which runs without the GIL."""
        if not self.busy.acquire(blocking=False):
            raise Error("this object is busy with another call.")
        try:
            yield
        except _native.Error as error:
            raise self.error(str(error), isinstance(error, _native.InputError)) from None
        finally:
            self.busy.release()

    def close(self) -> None:
        if self.rewards is not None:
            self.rewards.shutdown()
            self.rewards.server_close()
        self.folder.cleanup()


class NativeObject:
    """It holds a model's memory until it is closed, or no longer used."""

    def __init__(self, kind: Any, options: Mapping[str, Any]) -> None:
        self._native: Any = None
        self._call = Call(options)
        with self._call.native():
            self._native = kind(self._call.keywords, *self._call.sinks)

    def _run(self, method: str, *arguments: object) -> Any:
        with self._call.native():
            if self._native is None:
                raise Error(f"this {type(self).__name__} is closed.")
            return getattr(self._native, method)(*arguments)

    def close(self) -> None:
        if hasattr(self, "_call"):
            with self._call.native():
                self._native = None
            self._call.close()

    def __del__(self) -> None:
        self.close()

    def __enter__(self: Any) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
