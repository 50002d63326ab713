"""What the readers of every kind of table share."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

Column = Sequence[str]  # the names that it may have, best first; with no header, its number if any
Columns = Mapping[str, Column]  # by role: text, then perhaps pair and label, then any kept ones
KEEP = "keep "  # starts the role of a column that is carried through
STANDARD_INPUT = Path("-")
_QUOTED = 40  # characters of a user's text in a message


class Table(NamedTuple):
    """A file, and what is known of it."""

    path: Path
    quotes: bool = True
    encoding: str = "utf-8"
    header: bool = True
    skip_bad_rows: bool = False
    named: bool = False  # whether a flag names a column
    labels: Collection[str] = ()  # the model's
    numbers: Mapping[str, str] = {}  # of the columns in the model's training file, by role

    def __str__(self) -> str:
        return "standard input" if self.path == STANDARD_INPUT else str(self.path)


class Json(str):
    """A kept cell that is a JSON value's text, and so may be a number or a list."""


class Row(NamedTuple):
    line: int
    cells: list[str]
    lines: int = 1  # how many it spans
    first_cell: str = ""  # its first cell, wanted or not


class BadRow(NamedTuple):
    """One that cannot be read, though the rows after it can."""

    line: int
    cause: str
    lines: int = 1


class LineError(Exception):
    """A line number and a cause."""


def short(text: str) -> str:
    """In quotes, and cut to fit a message."""
    quoted = repr(text[: _QUOTED + 1])
    return quoted if len(quoted) <= _QUOTED + 2 else f"{quoted[:_QUOTED]}...{quoted[0]}"


def short_list(texts: Iterable[str]) -> str:
    shown = ""
    for text in texts:
        if len(shown) > 2 * _QUOTED:
            return f"{shown}..."
        shown += f"{short(text)}, "
    return shown.removesuffix(", ")


def key(name: str) -> str:
    return name.strip().casefold()


def flag(role: str) -> str:
    return f"--{role.split()[0]}-column"


def find(header: Sequence[str], column: Column, line: int) -> int | None:
    for name in column:
        matches = [i for i, title in enumerate(header) if key(title) == key(name)]
        if len(matches) > 1:
            raise LineError(line, f"{len(matches)} columns are named {name!r}; rename all but one")
        if matches:
            return matches[0]
    return None


def missing(header: Sequence[str], role: str, column: Column) -> str:
    return (
        f"no column is named {short(column[0])}, among {short_list(header)}; "
        f"{flag(role)} chooses another"
    )
