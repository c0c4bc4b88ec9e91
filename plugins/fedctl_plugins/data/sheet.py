"""Reads named columns of a Parquet file with DuckDB; `csv_sheet` adapts this to CSV.

DuckDB guesses nothing here, since its guesses can skip rows and change a column's type. No SQL holds a user's text: the
file goes by its descriptor, which is neither a pattern nor a URL, and columns go by position.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fedctl import SpecError, suggestion
from fedctl_plugins.data.sources import refusal

_NUMBER_TYPE = re.compile(r"U?(TINYINT|SMALLINT|INTEGER|BIGINT|HUGEINT)|FLOAT|DOUBLE|BOOLEAN|DECIMAL\([\d,]+\)")


def tidy(text: str) -> str:
    """Without the differences that nobody can see in a spreadsheet."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


@dataclass
class Cells:
    """``records`` has each row's place among the file's records. A cell that is no finite number is NaN."""

    records: NDArray[np.int64]
    numbers: dict[str, NDArray[np.float64]]
    texts: dict[str, NDArray[np.object_]]


class Sheet:
    """An open Parquet file, and what it shares with a CSV file. ``names`` is the header."""

    _source = "read_parquet($file, hive_partitioning = false)"

    def __init__(self, path: Path, file: IO[bytes], connection: Any, decimal: str = ".") -> None:
        self.path, self._file, self._connection, self._decimal = path, file, connection, decimal
        self._parameters: dict[str, Any] = {"file": f"/dev/fd/{file.fileno()}"}
        self.names: list[str] = []
        self._types: list[str] = []

    def read_header(self) -> None:
        for name, column_type, *_ in self._query("*").description:
            self.names.append(tidy(name))
            self._types.append(str(column_type))

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            positions.setdefault(name.casefold(), []).append(position)
        return positions

    def position(self, name: str) -> int:
        wanted = tidy(name)
        found = self._positions.get(wanted.casefold(), [])
        found = [i for i in found if self.names[i] == wanted] or found
        if not found:
            raise refusal(f"{self.path} has no column {name!r}{suggestion(name, filter(None, self.names))}")
        if len(found) > 1:
            raise refusal(f"{self.path} has {len(found)} columns named {name!r}; rename all but one")
        return found[0]

    def read(self, numbers: Sequence[str], texts: Sequence[str], fill: Mapping[str, float]) -> Cells:
        """``fill`` has the number that an empty cell stands for, by column."""
        selected = [self._number(self.position(name), fill.get(name)) for name in numbers]
        selected += [f"coalesce(#{self.position(name) + 1}::VARCHAR, '')" for name in texts]
        selected.append(self._row_kind())
        aliased = ", ".join(f"{expression} AS v{i}" for i, expression in enumerate(selected))
        *columns, kinds = self._query(aliased).fetchnumpy().values()
        records = self._data_records(kinds, columns[: len(numbers)])
        if not len(records):
            raise refusal(f"{self.path} has no rows below its header")
        kept = (column if len(records) == len(kinds) else column[records] for column in columns)
        return Cells(records, {name: next(kept) for name in numbers}, {name: next(kept) for name in texts})

    def fault(self, record: int, name: str, cause: str) -> SpecError:
        """The error for one cell. ``cause`` follows its quoted text."""
        return self._fault_at(record, self.position(name), cause)

    def _fault_at(self, record: int, position: int, cause: str) -> SpecError:
        place, text = self._locate(record, position)
        cell = repr(text[:80]) if text else "an empty cell"
        return refusal(f"{self.path}, {place}, column {self.names[position]!r}: {cell} {cause}")

    def _query(self, selected: str, rest: str = "") -> Any:
        self._file.seek(0)
        return self._connection.execute(f"SELECT {selected} FROM {self._source} {rest}", self._parameters)

    def _number(self, position: int, fill: float | None) -> str:
        cell, empty = f"#{position + 1}", f"'{float('nan' if fill is None else fill)!r}'::DOUBLE"
        if _NUMBER_TYPE.fullmatch(self._types[position]):
            return f"CASE WHEN {cell} IS NULL OR isnan({cell}::DOUBLE) THEN {empty} ELSE {cell}::DOUBLE END"
        text = f"{cell}::VARCHAR"
        # Swapped, so that beside decimal commas a point, which might separate thousands, is refused.
        number = text if self._decimal == "." else f"translate({text}, ',.', '.,')"
        word = f"[{empty}, 1, 0][list_position(['', 'true', 'false'], lower(trim(coalesce({text}, ''))))]"
        # DuckDB would read 1_2 as 12.
        cast = f"CASE WHEN NOT contains({text}, '_') THEN try_cast({number} AS DOUBLE) END"
        return f"coalesce({cast}, {word}, 'nan'::DOUBLE)"

    def _row_kind(self) -> str:
        return "0"

    def _data_records(self, kinds: NDArray[Any], numbers: Sequence[NDArray[np.float64]]) -> NDArray[np.int64]:
        return np.arange(len(kinds))

    def _locate(self, record: int, position: int) -> tuple[str, str]:
        [text] = self._query(f"#{position + 1}::VARCHAR", f"LIMIT 1 OFFSET {int(record)}").fetchone()
        return f"row {record + 1}", text or ""
