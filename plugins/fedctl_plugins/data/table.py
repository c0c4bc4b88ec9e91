"""The `table` loader: rows of a CSV or Parquet file as examples."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat
from torch.utils.data import TensorDataset

from fedctl import SpecError
from fedctl_plugins.data.classes import BadCellError, Class, TextColumn, infer_classes
from fedctl_plugins.data.csv_sheet import Dialect
from fedctl_plugins.data.opening import open_sheet
from fedctl_plugins.data.regression import check_setup
from fedctl_plugins.data.sources import ByClient, Files, by_client, for_engine, refusal, rows_by_value

Classes = Annotated[list[Class], Field(min_length=1)]
Scaling = dict[str, tuple[float, PositiveFloat]]
_NO_FEATURE = re.compile(r"|Unnamed: \d+|__index_level_\d+__")  # no name, or what pandas calls a frame's index
_AGREED = ("features", "classes", "scaling")


def table(
    path: Files,
    label: str,
    features: Annotated[list[str], Field(min_length=1)] | None = None,
    split_by: str | None = None,
    classes: Classes | Literal["none"] | None = None,
    scaling: Scaling | Literal["none"] | None = None,
    categories: dict[str, Classes] | None = None,
    fill: dict[str, float] | None = None,
    test_path: Files | None = None,
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None,
    decimal: Literal[".", ","] = ".",
    encoding: str = "utf-8",
) -> dict[str, Any]:
    """Rows of CSV or Parquet files, as float32 features with a class number or a measurement to predict.

    Args:
        path: One file, or a file for each client by name.
        label: The column to predict.
        features: The input columns, in order. By default all the others.
        split_by: A column that names each row's client.
        classes: The labels in the order of the model's outputs, or `"none"` for regression. By default, those found.
        scaling: Each numeric feature's `[mean, deviation]`, or `"none"`. By default, those of all the rows in `path`.
        categories: The values of each feature that is not a number. It becomes one input for each value.
        fill: By feature, the number that an empty cell stands for. Elsewhere an empty cell is an error.
        test_path: Test rows: one central file, or a file for each client by name.
        delimiter: By default the comma, semicolon, tab or bar that the header uses.
        decimal: The decimal mark in text.
        encoding: Of a CSV file, by Python's name for it.
    """
    options = _Options(**locals())
    source = _Source(options)
    agreed = _work_out([source])
    source.options = replace(source.options, **agreed)
    train, test = (for_engine(parts, source.dataset) for parts in (source.train, source.test))
    return {"train": train, "test": test, "resolved": agreed}


def agree(sources: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The options left null, worked out from several clients' own `table` entries together."""
    bound = [inspect.signature(table).bind(**given) for given in sources]
    for arguments in bound:
        arguments.apply_defaults()
    everyone = [_Options(**arguments.arguments) for arguments in bound]
    if all(getattr(options, name) is not None for options in everyone for name in _AGREED):
        return {}
    return _work_out([_Source(options) for options in everyone])


vars(table).update(agree=agree, check_setup=check_setup, required_at_sites=_AGREED)


@dataclass
class _Options:
    path: Files
    label: str
    features: list[str] | None
    split_by: str | None
    classes: list[Class] | str | None
    scaling: Mapping[str, Sequence[float]] | str | None
    categories: dict[str, list[Class]] | None
    fill: dict[str, float] | None
    test_path: Files | None
    delimiter: str | None
    decimal: str
    encoding: str

    def __post_init__(self) -> None:
        if self.split_by is not None and not isinstance(self.path, Path):
            raise refusal("these files are already one for each client", "split_by")
        lists = {"features": self.features, "classes": self.classes}
        for option, values in (lists | {f"categories.{k}": v for k, v in (self.categories or {}).items()}).items():
            if isinstance(values, list) and len(set(values)) < len(values):
                raise refusal("a value is listed twice", option)


class _File:
    """One file's wanted columns, checked as far as they can be before the classes are known."""

    def __init__(self, path: Path, options: _Options, features: list[str] | None, split_by: str | None) -> None:
        self.path, self._label = path, options.label
        self._dialect = Dialect(options.encoding, options.delimiter, options.decimal)
        categories, fill = options.categories or {}, options.fill or {}
        with open_sheet(path, options.label, self._dialect) as sheet:
            taken = {sheet.position(name) for name in (options.label, split_by) if name is not None}
            others = (name for position, name in enumerate(sheet.names) if position not in taken)
            self.features = features or [name for name in others if not _NO_FEATURE.fullmatch(name)]
            if not self.features or sheet.position(options.label) in map(sheet.position, self.features):
                raise refusal(f"the features must be columns of {path} other than the label", "features")
            for option, names in (("categories", categories), ("fill", fill)):
                if strangers := [name for name in names if name not in self.features]:
                    raise refusal(f"{strangers[0]!r} is not one of the features", option)
            numeric = [name for name in self.features if name not in categories]
            texts = [*categories, *([] if options.classes == "none" else [options.label]), *filter(None, [split_by])]
            cells = sheet.read([*numeric, options.label], texts, fill)
        self._records, self.measurements = cells.records, cells.numbers.pop(options.label)
        self.numbers = cells.numbers
        self.texts = {name: TextColumn.of(column, options.decimal) for name, column in cells.texts.items()}
        for name, column in self.numbers.items():
            self.check_numbers(name, column, '; see also the options "features", "categories", "decimal" and "fill"')

    def __len__(self) -> int:
        return len(self._records)

    def fault(self, row: int, name: str, cause: str) -> SpecError:
        with open_sheet(self.path, self._label, self._dialect) as sheet:
            return sheet.fault(self._records[row], name, cause)

    def check_numbers(self, name: str, column: NDArray[np.float64], advice: str = "") -> None:
        if not (fits := np.abs(column) <= np.finfo(np.float32).max).all():
            raise self.fault(int(fits.argmin()), name, f"is not a plain, finite number{advice}")

    def numbered(self, name: str, classes: Sequence[Class], option: str) -> NDArray[np.int64]:
        try:
            return self.texts[name].numbered(classes, option)
        except BadCellError as bad:
            raise self.fault(bad.row, name, bad.cause) from None


class _Part(NamedTuple):
    file: _File
    rows: NDArray[np.int64]


class _Source:
    """The files of one `table` entry, and which of their rows are whose."""

    def __init__(self, options: _Options) -> None:
        self.options = options
        self.files: list[_File] = []
        self._encoded: dict[_File, tuple[NDArray[np.float32], NDArray[Any]]] = {}
        self.train = self._read(options.path, options.features, options.split_by)
        if not self.train:
            raise refusal("there are no files")
        self.test = self._read(options.test_path, self.files[0].features, None)
        if options.split_by is not None:
            self.train = dict(_split(self.files[0], options.split_by))

    def _read(self, paths: Files | None, features: list[str] | None, split_by: str | None) -> ByClient[_Part]:
        files = {client: _File(path, self.options, features, split_by) for client, path in by_client(paths).items()}
        self.files += files.values()
        return {client: _Part(file, np.arange(len(file))) for client, file in files.items()}

    def dataset(self, part: _Part) -> TensorDataset:
        if part.file not in self._encoded:
            self._encoded[part.file] = self._inputs(part.file), self._targets(part.file)
        whole = len(part.rows) == len(part.file)
        return TensorDataset(*(torch.from_numpy(a if whole else a[part.rows]) for a in self._encoded[part.file]))

    def _inputs(self, file: _File) -> NDArray[np.float32]:
        scaling, categories, columns = self.options.scaling, self.options.categories or {}, []
        for name in self.options.features or ():
            if name in categories:
                places = file.numbered(name, categories[name], '"categories"')
                columns += [places == place for place in range(len(categories[name]))]
            elif not isinstance(scaling, Mapping):
                columns.append(file.numbers[name].astype(np.float32))
            elif name in scaling:
                mean, deviation = scaling[name]
                columns.append(((file.numbers[name] - mean) / deviation).astype(np.float32))
            else:
                raise refusal(f"the feature {name!r} is missing; [0, 1] would leave it as it is", "scaling")
        return np.ascontiguousarray(np.array(columns, dtype=np.float32).T)

    def _targets(self, file: _File) -> NDArray[Any]:
        if isinstance(self.options.classes, list):
            return file.numbered(self.options.label, self.options.classes, '"classes"')
        file.check_numbers(self.options.label, file.measurements)
        return file.measurements.astype(np.float32)


def _split(file: _File, name: str) -> Iterator[tuple[str, _Part]]:
    column = file.texts[name]
    if "" in column.texts:
        raise file.fault(column.first_row(column.texts.index("")), name, "names no client")
    clients, places = np.unique(column.texts, return_inverse=True)
    for place, rows in rows_by_value(places[column.codes]):
        yield str(clients[place]), _Part(file, rows)


def _work_out(sources: Sequence[_Source]) -> dict[str, Any]:
    """A value for each option that must agree across sites and that some source leaves null."""
    agreed: dict[str, Any] = {}
    for name, infer in (("features", _common_features), ("classes", _found_classes), ("scaling", _pooled_scaling)):
        values = [getattr(source.options, name) for source in sources]
        if None in values:
            if any(value is not None for value in values):
                raise refusal("some clients set this and others do not; set it once for the job", name)
            agreed[name] = infer(sources)
    return agreed


def _common_features(sources: Sequence[_Source]) -> list[str]:
    first, *others = (file for source in sources for file in source.files)
    for file in others:
        if odd := sorted({*file.features} ^ {*first.features}):
            raise refusal(f"only one of {first.path} and {file.path} has the column {odd[0]!r}; list them", "features")
    return first.features


def _found_classes(sources: Sequence[_Source]) -> list[Class] | str:
    files = [(file, source.options.label) for source in sources for file in source.files]
    try:
        return infer_classes([file.texts[label] for file, label in files]) or "none"
    except BadCellError as bad:
        file, label = files[bad.column]
        raise file.fault(bad.row, label, bad.cause) from None


def _pooled_scaling(sources: Sequence[_Source]) -> dict[str, list[float]]:
    _common_features(sources)
    parts, scaling = [part for source in sources for part in source.train.values()], {}
    for name in parts[0].file.numbers:
        values = np.concatenate([file.numbers[name][rows] for file, rows in parts])
        constant = values.min() == values.max()
        scaling[name] = [float(values[0]), 1.0] if constant else [float(values.mean()), float(values.std())]
    return scaling
