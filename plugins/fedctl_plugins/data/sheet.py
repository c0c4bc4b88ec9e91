"""Reads named columns of a CSV or Parquet file with DuckDB.

DuckDB guesses nothing here, since its guesses can skip rows and change a column's type. No SQL holds a user's text: the
file goes by its descriptor, which is neither a pattern nor a URL, and columns go by position.
"""

import contextlib
import csv
import gzip
import io
import itertools
import re
import shutil
import tempfile
import unicodedata
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fedctl import SpecError, missing_extra, suggestion
from fedctl_plugins.data.sources import refusal

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "threads": 1,
}
_HEADER_WITHIN = 50  # lines
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_NUMBER_TYPE = re.compile(r"U?(TINYINT|SMALLINT|INTEGER|BIGINT|HUGEINT)|FLOAT|DOUBLE|BOOLEAN|DECIMAL\([\d,]+\)")


def tidy(text: str) -> str:
    """Without the differences that nobody can see in a spreadsheet."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


@dataclass(frozen=True)
class Dialect:
    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal: str = "."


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

    def find_header(self, label: str) -> None:
        self.names = []
        for name, column_type, *_ in self._query("*").description:
            self.names.append(tidy(name))
            self._types.append(str(column_type))

    def position(self, name: str) -> int:
        wanted = tidy(name)
        found = [i for i, other in enumerate(self.names) if other == wanted]
        found = found or [i for i, other in enumerate(self.names) if other.casefold() == wanted.casefold()]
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
        records = self._data_records(kinds)
        if not len(records):
            raise refusal(f"{self.path} has no rows below its header")
        kept = (column if len(records) == len(kinds) else column[records] for column in columns)
        return Cells(records, {name: next(kept) for name in numbers}, {name: next(kept) for name in texts})

    def fault(self, record: int, name: str, cause: str) -> SpecError:
        """The error for one cell. ``cause`` follows its quoted text."""
        place, text = self._locate(record, self.position(name))
        return refusal(f"{self.path}, {place}, column {name!r}: {repr(text[:80]) if text else 'an empty cell'} {cause}")

    def _query(self, selected: str, rest: str = "") -> Any:
        self._file.seek(0)
        return self._connection.execute(f"SELECT {selected} FROM {self._source} {rest}", self._parameters)

    def _number(self, position: int, fill: float | None) -> str:
        cell, empty = f"#{position + 1}", f"'{float('nan' if fill is None else fill)!r}'::DOUBLE"
        if _NUMBER_TYPE.fullmatch(self._types[position]):
            return f"CASE WHEN {cell} IS NULL OR isnan({cell}::DOUBLE) THEN {empty} ELSE {cell}::DOUBLE END"
        text = f"coalesce({cell}::VARCHAR, '')"
        # Swapped, so that beside decimal commas a point, which might separate thousands, is refused.
        number = text if self._decimal == "." else f"translate({text}, ',.', '.,')"
        word = f"CASE lower(trim({text})) WHEN '' THEN {empty} WHEN 'true' THEN 1 WHEN 'false' THEN 0 END"
        # DuckDB would read 1_2 as 12.
        cast = f"CASE WHEN NOT contains({text}, '_') THEN try_cast({number} AS DOUBLE) END"
        return f"coalesce({cast}, {word}, 'nan'::DOUBLE)"

    def _row_kind(self) -> str:
        return "0"

    def _data_records(self, kinds: NDArray[Any]) -> NDArray[np.int64]:
        return np.arange(len(kinds))

    def _locate(self, record: int, position: int) -> tuple[str, str]:
        [text] = self._query(f"#{position + 1}::VARCHAR", f"LIMIT 1 OFFSET {int(record)}").fetchone()
        return f"row {record + 1}", text or ""


class CsvSheet(Sheet):
    """``file`` holds UTF-8 with plain line ends."""

    _DATA, _BLANK, _RAGGED, _MAYBE_TOTAL = range(4)
    # No cell equals `nullstr`, so NULL is a cell that a row lacks. One spare column catches a cell too many.
    _source = """read_csv($file, auto_detect = false, header = false, skip = $skip, columns = $columns, delim = $delim,
        quote = '"', escape = '"', new_line = '\\n', nullstr = $null, null_padding = true, parallel = false,
        strict_mode = true, compression = 'none', hive_partitioning = false)"""

    def __init__(self, path: Path, file: IO[bytes], connection: Any, dialect: Dialect) -> None:
        super().__init__(path, file, connection, dialect.decimal)
        self._delimiters = dialect.delimiter or ",;\t|"

    def find_header(self, label: str) -> None:
        """The header is the line that names the label. Above it there may be titles, which are narrower."""
        wanted, candidates = tidy(label).casefold(), []
        for delimiter in self._delimiters:
            with contextlib.suppress(csv.Error):
                for line, cells in itertools.islice(self._rows(delimiter), _HEADER_WITHIN):
                    names = [tidy(cell) for cell in cells]
                    width = sum(map(bool, names))
                    is_header = width > 1 and wanted in map(str.casefold, names)
                    candidates.append((is_header, width, -line, delimiter, names))
        _, width, line, delimiter, self.names = max(candidates, default=(False, 0, 0, "", []))
        if not width:
            raise refusal(f"{self.path} is empty, or is not a CSV file")
        self.position(label)
        if any(other[1] >= width and other[2] > line and other[3] == delimiter for other in candidates):
            raise refusal(f"{self.path} has rows above its header, which is on line {-line}; remove or move them")
        self._types = ["VARCHAR"] * len(self.names)
        self._header_line = -line
        columns = {f"c{i}": "VARCHAR" for i in range(len(self.names) + 1)}
        self._parameters |= {"skip": -line, "columns": columns, "delim": delimiter, "null": "\r"}

    def _rows(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """Each record, with its last line's number."""
        self._file.seek(0)
        reader = csv.reader((line.decode() for line in self._file), delimiter=delimiter, skipinitialspace=True)
        return ((reader.line_num, cells) for cells in reader if cells)

    def _row_kind(self) -> str:
        width = len(self.names)
        every_cell = ", ".join(f"#{i + 1}" for i in range(width + 1))
        return f"""CASE
            WHEN CASE WHEN trim(#1) <> '' THEN false ELSE trim(concat({every_cell})) = '' END THEN {self._BLANK}
            WHEN #{width} IS NULL OR #{width + 1} IS NOT NULL THEN {self._RAGGED}
            WHEN regexp_full_match(trim(#1), '{_TOTAL.pattern}', 'i') THEN {self._MAYBE_TOTAL}
            ELSE {self._DATA} END"""

    def _data_records(self, kinds: NDArray[Any]) -> NDArray[np.int64]:
        for record in np.flatnonzero(kinds == self._RAGGED)[:1]:
            line, cells = self._record(record)
            count = f"{len(cells)} cells, but the header has {len(self.names)}"
            if len(cells) < len(self.names):
                raise refusal(f"{self.path}, line {line}: {count}; it ends before column {self.names[len(cells)]!r}")
            raise refusal(f"{self.path}, line {line}: {count}; put quotes around a cell that holds the delimiter")
        records = np.flatnonzero(kinds != self._BLANK)
        if len(records) and np.flatnonzero(kinds == self._MAYBE_TOTAL).tolist() == [records[-1]]:
            line, cells = self._record(records[-1])
            place = f"{self.path}, line {line}, column {self.names[0]!r}"
            raise refusal(f"{place}: {cells[0]!r} looks like a row of totals; remove it")
        return records

    def _record(self, record: int) -> tuple[int, list[str]]:
        below = (row for row in self._rows(self._parameters["delim"]) if row[0] > self._header_line)
        return next(itertools.islice(below, record, None))

    def _locate(self, record: int, position: int) -> tuple[str, str]:
        line, cells = self._record(record)
        return f"line {line}", cells[position].strip()


def _copy_as_utf8(path: Path, encoding: str, copy: IO[bytes]) -> None:
    """DuckDB needs an extension for most encodings, and refuses mixed line ends."""
    writer = io.TextIOWrapper(copy, encoding="utf-8", newline="")
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding=encoding) as reader:
            writer.write(reader.read(1).removeprefix("\ufeff"))
            shutil.copyfileobj(reader, writer, 1 << 20)
    except (UnicodeError, LookupError) as error:
        advice = 'save it as "CSV UTF-8", or name its encoding, such as "cp1252" or "utf-16"'
        raise refusal(f"{path} cannot be read as {encoding} ({error}); {advice}", "encoding") from None
    finally:
        writer.detach()


@contextlib.contextmanager
def open_sheet(path: Path, label: str, dialect: Dialect) -> Iterator[Sheet]:
    """Leaves no thread or file open afterwards, so that workers can still fork."""
    try:
        import duckdb
    except ImportError:
        raise missing_extra("table") from None
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise refusal(f'{path} is a workbook; save its sheet as "CSV UTF-8"')
    try:
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(duckdb.connect(config=_SETTINGS))
            connection.execute("SET enable_progress_bar = false")
            if path.suffix.lower() in (".parquet", ".pq"):
                sheet = Sheet(path, stack.enter_context(path.open("rb")), connection, dialect.decimal)
            else:
                copy = stack.enter_context(tempfile.TemporaryFile())  # it has no name, so cannot be left behind
                _copy_as_utf8(path, dialect.encoding, copy)
                sheet = CsvSheet(path, copy, connection, dialect)
            sheet.find_header(label)
            yield sheet
    except (duckdb.Error, csv.Error, OSError, EOFError, zlib.error) as error:
        cause = re.split(r"\n\s*\n|Possible (?:fixes|Solution)", str(error))[0]
        cause = re.sub(r"/dev/fd/\d+", lambda _: path.name, "; ".join(cause.strip().splitlines()))
        raise refusal(f"cannot read {path}: {cause[:500]}") from None
