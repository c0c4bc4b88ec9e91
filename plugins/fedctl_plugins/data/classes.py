"""A column of labels or categories: what its classes are, and which one each cell names."""

import itertools
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedctl_plugins.data.sheet import tidy

Class = bool | int | float | str
MAX_CLASSES = 1000
_FEW_CLASSES = 20
_SAY_WHICH = 'list "classes", or set it to "none" for regression'
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_MISSING = re.compile(r"|n/?a|nan|null|\?|#[a-z/0]+[!?]?", re.IGNORECASE)


class BadCellError(Exception):
    """``row`` is the first that holds the text at fault, and ``column`` says which of several columns."""

    def __init__(self, row: int, cause: str, column: int = 0) -> None:
        self.row, self.cause, self.column = row, cause, column


@dataclass
class TextColumn:
    """Its distinct ``texts``, and each row's index into them."""

    texts: list[str]
    codes: NDArray[np.int64]
    decimal: str

    @classmethod
    def of(cls, cells: NDArray[np.object_], decimal: str) -> Self:
        index = {text: code for code, text in enumerate(dict.fromkeys(cells))}
        return cls(list(map(tidy, index)), np.fromiter(map(index.__getitem__, cells), np.int64, len(cells)), decimal)

    def first_row(self, code: int) -> int:
        return int((self.codes == code).argmax())

    def value(self, text: str) -> Class:
        """What a spreadsheet would take a cell for."""
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        written = text if self.decimal == "." else text.translate(str.maketrans(",.", ".,"))
        if not _NUMBER.fullmatch(written) or not math.isfinite(number := float(written)):
            return text
        if written.lstrip("+-").isdigit():
            return int(written)
        return int(number) if number.is_integer() else number

    def numbered(self, classes: Sequence[Class], option: str) -> NDArray[np.int64]:
        """Each row's place in ``classes``. Text matches text as written, and a number matches in any spelling."""
        places = {tidy(name) if isinstance(name, str) else name: place for place, name in enumerate(classes)}
        found = [places.get(text, places.get(self.value(text), -1)) for text in self.texts]
        if -1 in found:
            known = ", ".join(map(repr, classes[:12])) + ", ..." * (len(classes) > 12)
            raise BadCellError(self.first_row(found.index(-1)), f"is not in {option} ({known})")
        return np.array(found, dtype=np.int64)[self.codes]


def infer_classes(columns: Sequence[TextColumn]) -> list[Class] | None:
    """The sorted classes of some files' labels, or None if they are measurements. Refuses what looks like a slip."""
    seen: dict[str, tuple[int, int]] = {}
    for number, column in enumerate(columns):
        for code, text in enumerate(column.texts):
            seen.setdefault(text, (number, code))

    def bad(text: str, cause: str) -> BadCellError:
        number, code = seen[text]
        return BadCellError(columns[number].first_row(code), cause, number)

    # One class too many is enough to decide, and a column of measurements may have millions.
    values = {text: columns[seen[text][0]].value(text) for text in itertools.islice(seen, MAX_CLASSES + 1)}
    for text in filter(_MISSING.fullmatch, values):
        raise bad(text, "is a missing label" + '; if it is a class, list "classes"' * bool(text))
    fractions = [text for text, value in values.items() if isinstance(value, float)]
    words = [text for text, value in values.items() if isinstance(value, str)]
    if 2 * len(fractions) > len(values):
        return None
    if words and len(words) < len(values):
        raise bad(words[0], 'is text among labels that are numbers; if it is a class, list "classes"')
    if fractions:
        raise bad(fractions[0], f"is a fraction, and most labels are not; {_SAY_WHICH}")
    if len(values) > MAX_CLASSES:
        raise bad(list(values)[-1], f"makes more than {MAX_CLASSES} classes; {_SAY_WHICH}")
    if any(re.fullmatch(r"0[0-9]+", text) for text in values):  # codes, in which a leading zero counts
        return sorted(values)
    spellings: dict[str, str] = {}
    for text in words:
        if (other := spellings.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), text)) != text:
            raise bad(text, f'is nearly the same as {other!r}; spell them alike, or list both in "classes"')
    classes = sorted(set(values.values()))
    counted = any(classes == list(range(start, start + len(classes))) for start in (0, 1))
    if not words and len(classes) > _FEW_CLASSES and not counted:
        raise bad(next(iter(values)), f"is one of {len(classes)} numbers that may be measurements; {_SAY_WHICH}")
    return classes
