"""A file's rows as texts and labels, with every error tied to its line."""

import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

from . import _tables
from ._batches import Text
from ._labels import Labels
from ._rows import KEEP, Columns, Row, Table, key, short
from ._vocabulary import MAX_TOKENS, words

_TOTAL = re.compile(r"\s*(grand |sub)?(totals?|sum|count)\W*", re.IGNORECASE)
_SIDES = "text", "pair"
_MAX_WARNINGS = 10
_warn = logging.getLogger("sase_fast").warning


class Record(NamedTuple):
    text: Text
    label: str  # empty if there is no such column
    kept: list[str]


def _parsed(row: Row, sides: int, labelled: bool, labels: Labels) -> Record | None:
    cells = row.cells
    label = labels.add(cells[sides], row.line) if labelled else ""
    if label is None:
        return None
    for side in cells[:sides]:
        if len(side) > MAX_TOKENS:  # a token has at least one character
            try:
                words(side)
            except ValueError as error:
                raise ValueError(f"{error}; split it") from None
    return Record((cells[0], cells[1]) if sides > 1 else cells[0], label, cells[sides + labelled :])


def _warn_of_suspect_rows(table: Table, labels: Labels, last: Row) -> None:
    suspects = list(labels.suspects())
    for line, suspect in suspects[:_MAX_WARNINGS]:
        _warn(f"{table}, line {line}: {suspect}")
    if len(suspects) > _MAX_WARNINGS:
        _warn(f"{table}: {len(suspects) - _MAX_WARNINGS:,} more labels are doubtful")
    if labels.counts and any(map(_TOTAL.fullmatch, [last.first_cell, *last.cells])):
        _warn(f"{table}, line {last.line}: this row looks like a total, and is read as data")
    for label, count in labels.skipped.items():
        _warn(f"{table}: left out {count:,} rows with the label {short(label)}")


def records(table: Table, columns: Columns, labels: Labels) -> Iterator[Record]:
    """What holds of the file as a whole is checked after its last row."""
    names = [
        key(names[0]) for role, names in columns.items() if names and not role.startswith(KEEP)
    ]
    if len(set(names)) < len(names):
        raise ValueError("two of the text, pair and label columns are the same")
    empty = {i: role for i, role in enumerate(columns) if role in _SIDES}
    sides, labelled = len(empty), "label" in columns
    last, broken, first_broken = None, 0, 0
    for row in _tables.read(table, columns):
        try:
            record = _parsed(row, sides, labelled, labels)
        except ValueError as error:
            raise ValueError(f"{table}, line {row.line}: {error}") from None
        if row.lines > 1:
            broken, first_broken = broken + 1, first_broken or row.line
        if record:
            if empty:
                empty = {i: role for i, role in empty.items() if not row.cells[i].strip()}
            last = row
            yield record
    if last is None:
        raise ValueError(f"{table} has no rows but those that --skip-label leaves out")
    if labelled and not columns["label"] and labels.are_mostly_unique():
        raise ValueError(
            f"{table}: most rows have a label of their own, such as "
            f"{short(last.cells[sides])}; --label-column says where the labels are"
        )
    for role in empty.values():
        message = f"{table}: the {role} column is empty in every row; check --{role}-column"
        if labelled:
            raise ValueError(message)
        _warn(message)
    if broken:
        _warn(
            f"{table}: {broken:,} rows hold quoted line breaks, the first at line "
            f"{first_broken}; if those quotes are ordinary characters, pass --no-quotes"
        )
    _warn_of_suspect_rows(table, labels, last)


def read(
    table: Table, columns: Columns, labels: Labels | None = None
) -> tuple[list[Text], list[str]]:
    """Every text, and its label, which is empty if there is no such column."""
    found = list(records(table, columns, labels or Labels()))
    return [record.text for record in found], [record.label for record in found]
