"""From Python's values to the text that the command line would have."""

import json
import os
from collections.abc import Mapping
from typing import Any

Keywords = dict[str, list[str]]
Result = dict[str, Any]


def keywords_of(options: Mapping[str, Any]) -> Keywords:
    """None leaves an option at its default."""
    given = {name: texts_of(name, value) for name, value in options.items() if value is not None}
    return {name: texts for name, texts in given.items() if texts}


def texts_of(name: str, value: Any) -> list[str]:
    if isinstance(value, Mapping):
        write = json.dumps if name == "template_arg" else text_of
        pairs = [f"{key}={write(item)}" for key, item in value.items()]
        return [",".join(pairs)] if name == "layout" else pairs
    return [text_of(item) for item in (value if isinstance(value, list | tuple) else [value])]


def text_of(value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return str(value).lower() if isinstance(value, bool) else str(value)
