"""Data that Python holds, as the file that a job reads."""

import dataclasses
import datetime
import decimal
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ._errors import InputError

Place = str | os.PathLike[str]
# Files, globs and folders; Sources; or records in a list, an iterator, a DataFrame or a Dataset.
Data = Place | Iterable[Any]


@dataclasses.dataclass
class Source:
    """One part of a mixture. `columns` maps fields to the names that they have in it."""

    data: Data
    name: str
    weight: float | None = None
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def settings(self) -> str:
        given = {**self.columns, "name": self.name, "weight": self.weight}
        texts = [f"{key}={value}" for key, value in given.items() if value is not None]
        if any("," in text or "::" in text for text in texts):
            raise InputError(f"the source {self.name!r} has a comma or `::` in a name. Rename it.")
        return ",".join(texts)


def files_of(data: Data, keyword: str, folder: Path) -> list[Place]:
    if isinstance(data, list | tuple) and data and all(isinstance(s, Source) for s in data):
        return [
            f"{os.fspath(file)}::{source.settings()}"
            for i, source in enumerate(data)
            for file in files_of(source.data, f"{keyword}[{i}]", folder)
        ]
    if isinstance(data, Source):
        return files_of([data], keyword, folder)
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
