"""Tables with no header, whose columns go by number from 1."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from statistics import median_low

from . import _delimited, _text_lines
from ._delimited import Shape
from ._rows import KEEP, BadRow, Columns, LineError, Row, Table, flag, key, short

Places = dict[str, list[int]]  # from 0, by role. A text may join several columns.
_ORDER = "label", "text", "pair"  # of the columns that no flag names
_SPACE = " "  # as a delimiter, only the first one counts


def _from_flags(columns: Columns) -> Places:
    places = {}
    for role, column in columns.items():
        several = r"(,[1-9][0-9]*)*" if role in ("text", "pair") else ""
        if column and not re.fullmatch(f"[1-9][0-9]*{several}", column[0]):
            raise ValueError(
                f"{flag(role)} is {short(column[0])}; with --no-header, expected a number from 1"
            )
        if column:
            places[role] = [int(number) - 1 for number in column[0].split(",")]
    return places


def _all_of(places: Places) -> list[int]:
    return [place for several in places.values() for place in several]


def _with_defaults(places: Places, roles: Iterable[str]) -> Places:
    """The roles that have no place get the first free ones."""
    free = (place for place in count() if place not in _all_of(places))
    return places | {role: [next(free)] for role in _ORDER if role in roles and role not in places}


def has_usual_order(columns: Columns) -> bool:
    """Whether no flag says otherwise than a label and then a text."""
    given = _from_flags({role: columns[role] for role in _ORDER if role in columns})
    return (
        "pair" not in columns and given.get("label", [0]) == [0] and given.get("text", [1]) == [1]
    )


def numbers(columns: Columns) -> dict[str, str]:
    """Where a training file has each column, as flags would say it."""
    places = _with_defaults(_from_flags(columns), columns)
    return {role: ",".join(str(i + 1) for i in several) for role, several in places.items()}


def _resolve(columns: Columns, remembered: Mapping[str, str]) -> tuple[Places, list[str]]:
    """By flag, or else as in training, or else in the usual order; and the roles placed so."""
    given = _from_flags(columns)
    kept = {role: given.pop(role) for role in columns if role.startswith(KEEP)}
    if len(set(_all_of(given))) < len(_all_of(given)):
        raise ValueError("two of the text, pair and label columns are the same")
    earlier = _from_flags({role: [remembered[role]] for role in columns if role in remembered})
    places = {role: at for role, at in earlier.items() if not set(at) & set(_all_of(given))} | given
    # A kept column may be the label, and is not taken for the text.
    found = _with_defaults(places if "label" in columns else places | kept, columns) | kept
    unnamed = [role for role in _ORDER if role in columns and role not in places]
    return {role: found[role] for role in columns}, unnamed


def _widths(sample: list[Row], places: Places, unnamed: list[str]) -> tuple[int, int]:
    """For a Shape. Columns that are mostly empty, after those read, are where texts spill."""
    line, cells = sample[0].line, median_low(len(row.cells) for row in sample)
    filled = median_low(map(_delimited.last_filled, sample))
    for role, several in places.items():
        if max(several) >= cells:
            have = f"{cells} column" + "s" * (cells > 1)
            raise LineError(
                line, f"rows have {have}, and {role} would be column {max(several) + 1}"
            )
    if {"text", "label"} <= set(map(key, sample[0].cells)):
        raise LineError(line, "it looks like a header; leave out --no-header")
    if unnamed and not set(range(filled)) <= set(_all_of(places)):
        advice = " and ".join(f"{flag(role)} N" for role in unnamed)
        joining = "; --text-column 2,3 would join two" * (filled > 2 and "text" in unnamed)
        raise LineError(line, f"rows have {filled} columns; choose with {advice}{joining}")
    read = max(_all_of(places)) + 1
    return cells if filled > read else read, cells


class Headerless:
    """`head` is the file's first lines. Only a .txt may be a list, or have spaces after labels."""

    def __init__(self, table: Table, head: list[str], delimiters: str, txt: bool) -> None:
        self._table, self._head, self._txt = table, head, txt
        self._start, self._delimiters = _delimited.hinted(head, delimiters)
        self._filled = [line.strip() for line in head[self._start :] if line.strip()]
        self._tabbed = 2 * sum("\t" in line for line in self._filled) > len(self._filled)

    def rows(self, lines: Iterable[str], columns: Columns) -> Iterator[Row | BadRow]:
        if "label" in columns:
            return self._rows(lines, *_resolve(columns, self._table.numbers))
        if not columns["text"] and self.has_labels(columns):
            return self._without_labels(lines, columns)
        if self._txt and not self._tabbed and not self._table.named and len(columns) == 1:
            return _text_lines.rows(lines, columns, labelled=False)
        return self._rows(lines, *_resolve(columns, {}))

    def has_labels(self, columns: Columns) -> bool:
        """Whether most of the first rows have one of the model's labels, placed as in training."""
        kinds: Counter[type] = Counter()
        with suppress(LineError):  # they are of another shape, or end inside a quote
            for row in self._without_labels(self._head, columns):
                kinds[type(row)] += 1
        return kinds[Row] > kinds[BadRow]

    def _without_labels(self, lines: Iterable[str], columns: Columns) -> Iterator[Row | BadRow]:
        """Checks each row's label, so that a text's first word is never dropped in its place."""
        known = set(self._table.labels)
        for row in self._rows(lines, *_resolve({**columns, "label": []}, self._table.numbers)):
            if isinstance(row, BadRow) or (label := row.cells.pop().strip()) in known:
                yield row
            else:
                cause = f"most rows have one of the model's labels, and this has {short(label)}"
                yield BadRow(
                    row.line, f"{cause}; pass --text-column if it is a label too", row.lines
                )

    def _delimiter(self, places: Places) -> str:
        if self._txt and self._tabbed:
            return "\t"
        found = _delimited.find_delimiter(self._filled, self._delimiters, self._table.quotes)
        if not self._txt or places["text"] != [1] or max(_all_of(places)) > 1 or not self._filled:
            return found
        # Punctuation has a space after it, and is not on every line.
        unspaced = re.compile(rf"{re.escape(found)}\S")
        every_line = len(self._filled) > 1 and all(map(unspaced.search, self._filled))
        return found if every_line or found in self._filled[0].split()[0] else _SPACE

    def _records(self, lines: Iterable[str], delimiter: str) -> Iterator[Row | BadRow]:
        if delimiter != _SPACE:
            return _delimited.records(lines, self._start, delimiter, self._table.quotes)
        split = (line.strip().split(None, 1) for line in lines)
        return (Row(number, [*cells, ""][:2]) for number, cells in enumerate(split, 1) if cells)

    def _rows(
        self, lines: Iterable[str], places: Places, unnamed: list[str]
    ) -> Iterator[Row | BadRow]:
        delimiter, shape = self._delimiter(places), None
        sample: list[Row] = []
        with suppress(LineError):  # the head may end inside a quote
            sample += (row for row in self._records(self._head, delimiter) if isinstance(row, Row))
        for row in self._records(lines, delimiter):
            if isinstance(row, BadRow):
                yield row
                continue
            if shape is None:
                widths = _widths(sample or [row], places, unnamed)
                shape = Shape("most rows have", *widths, delimiter, self._table.quotes)
            if misfit := shape.misfit(row):
                yield misfit
            else:
                cells = [" ".join(row.cells[i] for i in several) for several in places.values()]
                yield Row(row.line, cells, row.lines, row.cells[0])
