"""What the readers of every kind of table share."""

from collections.abc import Sequence
from typing import NamedTuple

Column = Sequence[str]  # the names that it may have, best first


class Row(NamedTuple):
    line: int
    cells: list[str]
    lines: int = 1  # how many it spans
    first_cell: str = ""  # its first cell, wanted or not


class LineError(Exception):
    """A line number and a cause."""


def key(name: str) -> str:
    return name.strip().casefold()


def find(header: Sequence[str], column: Column, line: int) -> int:
    for name in column:
        matches = [i for i, title in enumerate(header) if key(title) == key(name)]
        if len(matches) > 1:
            raise LineError(line, f"{len(matches)} columns are named {name!r}; rename all but one")
        if matches:
            return matches[0]
    titles = ", ".join(f"{title!r:.40}" for title in header[:20])
    raise LineError(
        line,
        f"no column is named {column[0]!r}, among {titles}; the names must stand above the rows, "
        "and --text-column, --pair-column and --label-column choose others",
    )
