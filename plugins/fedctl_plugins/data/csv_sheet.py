"""Reads CSV files as spreadsheets save them."""

import contextlib
import csv
import gzip
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fedctl_plugins.data.sheet import Sheet, tidy
from fedctl_plugins.data.sources import refusal

_HEADER_WITHIN = 50  # lines
_TOTAL = r"((.* |sub)?totals?|sum|average|mean):?"
_TOTAL_WITHIN = 3  # columns
_END_MARK = "\x1e"


@dataclass(frozen=True)
class Dialect:
    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal: str = "."


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each record, with its last line's number. Only for the header and for messages."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, cells) for cells in reader if cells)


def _add_up(totals: NDArray[np.int64], others: NDArray[np.int64], numbers: Sequence[NDArray[np.float64]]) -> bool:
    """Whether some rows are the others' subtotals, with or without a grand total. "Total" may also be just a value."""
    sums = np.array([(column[totals].sum(), column[others].sum()) for column in numbers])
    claimed, actual = sums[np.isfinite(sums).all(axis=1)].T
    return len(totals) < len(others) and bool(actual.any()) and any(np.allclose(claimed, k * actual) for k in (1, 2))


class CsvSheet(Sheet):
    """DuckDB reads ``file``, a copy of just the rows in UTF-8.

    Given the original, it would need an extension for most encodings, refuse mixed line ends, and miscount the lines
    above the header.
    """

    _DATA, _BLANK, _RAGGED, _MAYBE_TOTAL, _END = range(5)
    # No cell equals `nullstr`, so NULL is a cell that a row lacks. One spare column catches a cell too many.
    _source = """read_csv($file, auto_detect = false, header = false, columns = $columns, delim = $delim,
        quote = '"', escape = '"', new_line = '\\n', nullstr = chr(13), null_padding = true, parallel = false,
        strict_mode = true, compression = 'none', hive_partitioning = false)"""

    def __init__(self, path: Path, file: IO[bytes], connection: Any, dialect: Dialect, label: str) -> None:
        super().__init__(path, file, connection, dialect.decimal)
        self._dialect, self._label = dialect, label

    def read_header(self) -> None:
        encoding = self._dialect.encoding
        try:
            with (gzip.open if self.path.suffix.lower() == ".gz" else open)(self.path, "rt", encoding=encoding) as text:
                top = [text.readline().removeprefix("\ufeff"), *itertools.islice(text, _HEADER_WITHIN - 1)]
                if "\0" in top[0]:
                    raise UnicodeError("its first line holds NUL characters")
                line, delimiter = self._find_header(top)
                self._file.write("".join(["\n" * line, *top[line:]]).encode())  # which keeps the lines' numbers
                self._lines = len(top) - line
                while chunk := text.read(1 << 20):
                    self._file.write(chunk.encode())
                    self._lines += chunk.count("\n")
        except (UnicodeError, LookupError) as error:
            advice = 'save it as "CSV UTF-8", or name its encoding, such as "cp1252" or "utf-16"'
            raise refusal(f"{self.path} cannot be read as {encoding} ({error}); {advice}", "encoding") from None
        # After a quote that is never closed, DuckDB drops the rest in silence. Then this mark will be missing.
        self._file.write(f"\n{_END_MARK}\n".encode())
        self._types = ["VARCHAR"] * len(self.names)
        self._parameters |= {"columns": {f"c{i}": "VARCHAR" for i in range(len(self.names) + 1)}, "delim": delimiter}

    def _find_header(self, top: list[str]) -> tuple[int, str]:
        """The header is the line that names the label. Above it there may be titles, which are narrower."""
        wanted, candidates = tidy(self._label).casefold(), []
        for delimiter in self._dialect.delimiter or ",;\t|":
            with contextlib.suppress(csv.Error):
                for line, cells in _rows(top, delimiter):
                    names = [tidy(cell) for cell in cells]
                    filled = [position for position, name in enumerate(names, 1) if name]
                    is_header = len(filled) > 1 and wanted in map(str.casefold, names)
                    # By its last cell, as an index column has no name, and a row below may hold the label's name too.
                    reach = filled[-1] if is_header else len(filled)
                    candidates.append((is_header, reach, -line, len(filled), delimiter, names))
        _, _, line, width, delimiter, self.names = max(candidates, default=(False, 0, 0, 0, "", []))
        if not width:
            raise refusal(f"{self.path} is empty, or is not a CSV file")
        self.position(self._label)
        if any(other[2] > line and other[3] >= width and other[4] == delimiter for other in candidates):
            raise refusal(f"{self.path} has rows above its header, which is on line {-line}; remove or move them")
        return -line, delimiter

    def _row_kind(self) -> str:
        width = len(self.names)
        every_cell = ", ".join(f"#{i + 1}" for i in range(width + 1))
        leading = ", ".join(f"nullif(trim(#{i + 1}), '')" for i in range(min(width, _TOTAL_WITHIN)))
        return f"""CASE
            WHEN #2 IS NULL AND #1 = '{_END_MARK}' THEN {self._END}
            WHEN CASE WHEN trim(#1) <> '' THEN false ELSE trim(concat({every_cell})) = '' END THEN {self._BLANK}
            WHEN #{width} IS NULL OR #{width + 1} IS NOT NULL THEN {self._RAGGED}
            WHEN regexp_full_match(coalesce({leading}), '{_TOTAL}', 'i') THEN {self._MAYBE_TOTAL}
            ELSE {self._DATA} END"""

    def _data_records(self, kinds: NDArray[Any], numbers: Sequence[NDArray[np.float64]]) -> NDArray[np.int64]:
        for record in np.flatnonzero(kinds == self._RAGGED)[:1].tolist():
            line, cells = self._record(record)
            count = f"{len(cells)} cell{'s' * (len(cells) > 1)}, but the header has {len(self.names)}"
            if len(cells) < len(self.names):
                raise refusal(f"{self.path}, line {line}: {count}; it ends before column {self.names[len(cells)]!r}")
            raise refusal(f"{self.path}, line {line}: {count}; put quotes around a cell that holds the delimiter")
        if self._END not in kinds[-1:]:
            after = f"below line {self._record(len(kinds) - 1)[0]}" if len(kinds) else "in the first row"
            raise refusal(f"{self.path}: a quote {after} is never closed")
        if np.count_nonzero(kinds != self._END) < self._lines:
            self._refuse_ditto_marks()
        records = np.flatnonzero((kinds != self._BLANK) & (kinds != self._END))
        totals = np.flatnonzero(kinds == self._MAYBE_TOTAL)
        if len(totals) and (totals[0] == records[-1] or _add_up(totals, np.setdiff1d(records, totals), numbers)):
            position = next(i for i, cell in enumerate(self._record(int(totals[0]))[1]) if cell.strip())
            raise self._fault_at(int(totals[0]), position, "looks like a row of totals; remove every such row")
        return records

    def _refuse_ditto_marks(self) -> None:
        """Two cells that are each a lone quote make valid CSV, in which the rows between them are one cell."""
        delimiter = self._parameters["delim"]
        ends = {delimiter * 2, f"{delimiter}\n", f"\n{delimiter}"}
        for line, cells in self._records():
            for name, cell in zip(self.names, cells, strict=False):
                if cell[:1] + cell[-1:] in ends and cell.count(delimiter) == cell.count("\n") * (len(self.names) - 1):
                    raise refusal(f"{self.path}, line {line}, column {name!r}: a lone quote joins it to a line above")

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        self._file.seek(0)
        return _rows((line.decode() for line in self._file), self._parameters["delim"])

    def _record(self, record: int) -> tuple[int, list[str]]:
        return next(itertools.islice(self._records(), record, None))

    def _locate(self, record: int, position: int) -> tuple[str, str]:
        line, cells = self._record(record)
        return f"line {line}", "".join(cells[position : position + 1]).strip()
