import re

from .lib import _native


class Error(RuntimeError):
    """A job has failed."""


class InputError(Error, ValueError):
    """A keyword, a model or the data is at fault. The message says where, and what to do."""


def with_keywords(message: str) -> str:
    """Names options as Python does: "Add --eval-split." becomes "Add `eval_split`."."""
    known = _native.option_names()

    def keyword(found: re.Match[str]) -> str:
        is_option = found[0] in known or message[: found.start()].endswith("has no option ")
        return f"`{found[1].replace('-', '_')}`" if is_option else found[0]

    message = re.sub(r"(?<![\w/-])--([a-z][a-z0-9-]*)", keyword, message)
    return message.replace("Its --help lists them.", "The command's --help lists them.")
