"""Data that Python holds, as the file that a job reads."""

import datetime
import decimal
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ._errors import InputError

Place = str | os.PathLike[str]
# Files, globs and folders; or records, in a list, an iterator, a DataFrame or a Dataset.
Data = Place | Iterable[Any]


def files_of(data: Data, keyword: str, folder: Path) -> list[Place]:
    if isinstance(data, str | os.PathLike):
        return [data]
    if isinstance(data, list | tuple) and data and all(map(is_place, data)):
        return list(data)
    if isinstance(data, Mapping):
        raise InputError(f'`{keyword}` is a mapping. Give its records, as in {keyword}["train"].')
    path = folder / f"{keyword}.jsonl"
    with path.open("w") as file:
        for number, record in enumerate(records_of(data), 1):
            try:
                file.write(json.dumps(record, default=plain, allow_nan=False) + "\n")
            except (TypeError, ValueError) as error:
                raise InputError(f"`{keyword}` record {number}: {error}.") from None
    return [path]


def is_place(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def records_of(data: Any) -> Iterator[Any]:
    if hasattr(data, "iter_rows"):  # Polars.
        yield from data.iter_rows(named=True)
    elif hasattr(data, "itertuples"):  # pandas, which has several values for a missing one.
        yield from data.astype(object).where(data.notna(), None).to_dict("records")
    else:
        # A Dataset gives a class label as its number.
        features = getattr(data, "features", None) or {}
        labels = {name: kind.names for name, kind in features.items() if hasattr(kind, "int2str")}
        for record in data:
            named = {
                name: names[record[name]]
                for name, names in labels.items()
                if is_class(record[name])
            }
            yield {**record, **named} if named else record


def is_class(value: int | None) -> bool:
    return value is not None and value >= 0


def plain(value: Any) -> Any:
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return str(value)
    if hasattr(value, "tolist"):  # An array or a number of NumPy's or PyTorch's.
        return value.tolist()
    raise TypeError(f"it has a {type(value).__name__}, which JSON can't hold")
