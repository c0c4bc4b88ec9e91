"""What the loaders of a user's own files share."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedctl import InputPath, Problem, SpecError

Files = InputPath | dict[str, InputPath]
# The one key None stands for data that belongs to no particular client.
type ByClient[Part] = dict[str | None, Part]


def refusal(message: str, option: str = "path") -> SpecError:
    return SpecError([Problem(f"data.{option}", message)])


def by_client(files: Files | None) -> ByClient[Path]:
    found: ByClient[Path] = {None: files} if isinstance(files, Path) else {**(files or {})}  # type: ignore[dict-item]
    for path in found.values():
        if not path.is_file():
            raise refusal(f'{path} is not a file; give one file, or one for each client as {{"NAME": "FILE"}}')
    return found


def for_engine[Part](parts: ByClient[Part], dataset: Callable[[Part], object]) -> object:
    """One dataset, a dict of them by client, or None."""
    datasets = {client: dataset(part) for client, part in parts.items()}
    return datasets.get(None, datasets or None)


def rows_by_value(values: NDArray[Any]) -> Iterator[tuple[Any, NDArray[np.int64]]]:
    """Each distinct value, with the rows that hold it, in their order."""
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts)[1:], strict=True)
