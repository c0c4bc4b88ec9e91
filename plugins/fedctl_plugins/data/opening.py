"""Opens a table's file with a DuckDB that fetches nothing and writes nothing."""

import contextlib
import csv
import re
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedctl import missing_extra
from fedctl_plugins.data.csv_sheet import CsvSheet, Dialect
from fedctl_plugins.data.sheet import Sheet
from fedctl_plugins.data.sources import refusal

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "threads": 1,
}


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
            # That optimiser's time grows with the square of the number of columns.
            connection.execute("SET enable_progress_bar = false; SET disabled_optimizers = 'common_subexpressions'")
            if path.suffix.lower() in (".parquet", ".pq"):
                sheet = Sheet(path, stack.enter_context(path.open("rb")), connection, dialect.decimal)
            else:
                copy = stack.enter_context(tempfile.TemporaryFile())  # it has no name, so cannot be left behind
                sheet = CsvSheet(path, copy, connection, dialect, label)
            sheet.read_header()
            yield sheet
    except (duckdb.Error, csv.Error, OSError, EOFError, zlib.error) as error:
        cause = re.split(r"\n\s*\n|Possible (?:fixes|Solution)", str(error))[0]
        cause = "; ".join(line[:200] for line in cause.strip().splitlines())  # one may quote a whole row
        cause = re.sub(r"/dev/fd/\d+", lambda _: path.name, cause)
        raise refusal(f"cannot read {path}: {cause[:800]}") from None
