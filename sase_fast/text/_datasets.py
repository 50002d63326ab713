"""A file's rows as texts and labels, with every error tied to its line."""

import logging
import re
from collections.abc import Iterator, Mapping

from . import _tables
from ._batches import Text
from ._labels import Labels
from ._rows import Column, Row, key
from ._tables import Table
from ._vocabulary import MAX_TOKENS, spans

Columns = Mapping[str, Column]  # text, then perhaps pair, then perhaps label
_TOTAL = re.compile(r"\s*(grand |sub)?(totals?|sum|count)\W*", re.IGNORECASE)
_MAX_WARNINGS = 10
_warn = logging.getLogger("sase_fast").warning


def _parsed(row: Row, columns: Columns, labels: Labels) -> tuple[Text, str] | None:
    cells = dict(zip(columns, row.cells, strict=True))
    label = labels.add(cells.pop("label"), row.line) if "label" in cells else ""
    if label is None:
        return None
    for cell in cells.values():
        if len(cell) > MAX_TOKENS:  # a token has at least one character
            try:
                spans(cell)
            except ValueError as error:
                raise ValueError(f"{error}; split it") from None
    return (cells["text"], cells["pair"]) if "pair" in cells else cells["text"], label


def _warn_of_suspect_rows(table: Table, labels: Labels, last: Row) -> None:
    suspects = list(labels.suspects())
    for line, suspect in suspects[:_MAX_WARNINGS]:
        _warn(f"{table.path}, line {line}: {suspect}")
    if len(suspects) > _MAX_WARNINGS:
        _warn(f"{table.path}: {len(suspects) - _MAX_WARNINGS:,} more labels are doubtful")
    if labels.counts and any(map(_TOTAL.fullmatch, [last.first_cell, *last.cells])):
        _warn(f"{table.path}, line {last.line}: this row looks like a total, and is read as data")
    for label, count in labels.skipped.items():
        _warn(f"{table.path}: left out {count:,} rows with the label {label!r}")


def examples(table: Table, columns: Columns, labels: Labels) -> Iterator[tuple[Text, str]]:
    """What holds of the file as a whole is checked after its last row."""
    if len({key(column[0]) for column in columns.values()}) < len(columns):
        raise ValueError("two of the text, pair and label columns have the same name")
    empty = {i: role for i, role in enumerate(columns) if role != "label"}
    last, broken, first_broken = None, 0, 0
    for row in _tables.read(table, list(columns.values())):
        try:
            example = _parsed(row, columns, labels)
        except ValueError as error:
            raise ValueError(f"{table.path}, line {row.line}: {error}") from None
        if row.lines > 1:
            broken, first_broken = broken + 1, first_broken or row.line
        if example:
            last, empty = row, {i: role for i, role in empty.items() if not row.cells[i].strip()}
            yield example
    if last is None:
        raise ValueError(f"{table.path} has no rows but those that --skip-label leaves out")
    for role in empty.values():
        message = f"{table.path}: the {role} column is empty in every row; check --{role}-column"
        if "label" in columns:
            raise ValueError(message)
        _warn(message)
    if broken:
        _warn(
            f"{table.path}: {broken:,} rows hold quoted line breaks, the first at line "
            f"{first_broken}; if those quotes are ordinary characters, pass --no-quotes"
        )
    _warn_of_suspect_rows(table, labels, last)


def read(
    table: Table, columns: Columns, labels: Labels | None = None
) -> tuple[list[Text], list[str]]:
    """Every text, and its label, which is empty if there is no such column."""
    found = list(examples(table, columns, labels or Labels()))
    return [text for text, _ in found], [label for _, label in found]
