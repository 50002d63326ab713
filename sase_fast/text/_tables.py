"""Choosing a file's reader. A row is read whole, or named in an error or a count."""

import io
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, BinaryIO

from .._file_kinds import START, wrong_kind
from . import _delimited, _json_lines, _text_lines
from ._delimited import Header
from ._headerless import Headerless, has_usual_order
from ._json_lines import SURROGATE
from ._rows import STANDARD_INPUT, BadRow, Columns, LineError, Row, Table, short

_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;", ".tab": "\t", ".txt": "\t,;|"}
_JSON = ".jsonl", ".ndjson", ".json"
_HEAD = 30  # lines that are not blank, from which a file's form is told
_LISTED = 10  # bad rows
_warn = logging.getLogger("sase_fast").warning


@contextmanager
def _opened(table: Table) -> Iterator[BinaryIO]:
    piped = table.path == STANDARD_INPUT
    if piped and (sys.stdin is None or sys.stdin.closed):
        raise ValueError("standard input is closed, or has been read already")
    stream: Any = sys.stdin.buffer if piped else table.path.open("rb", buffering=0)
    with io.BufferedReader(stream) as file:
        if kind := wrong_kind(file.peek(START)):
            raise ValueError(f"{table} is {kind}")
        yield file


def _lines(table: Table, file: BinaryIO) -> Iterator[str]:
    cause = (
        f"this is not {table.encoding.upper()} text; name the file's encoding, "
        "as in --encoding cp1252, --encoding utf-16 or, with no BOM, --encoding utf-16-le"
    )
    number = 0
    try:
        with io.TextIOWrapper(file, table.encoding, "surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                if "\0" in line:
                    raise LineError(number, f"there is a NUL character, so {cause}")
                if not line.isascii() and SURROGATE.search(line):
                    raise LineError(number, cause)
                yield line.removeprefix("\ufeff") if number == 1 else line
    except LookupError:
        raise ValueError(f"--encoding is {table.encoding!r}, which is no text encoding") from None
    except UnicodeError:
        raise LineError(number + 1, f"from about here on, {cause}") from None


def _head(lines: Iterator[str]) -> list[str]:
    head, content = [], 0
    for line in lines:
        head.append(line)
        content += bool(line.strip(",;\t| \n"))
        if content == _HEAD:
            break
    return head if content else []


def _is_a_header(header: Header, head: list[str], columns: Columns) -> bool:
    """In a .txt that could be a list of texts, where any line may hold a comma or say "text"."""
    if not header.matches(columns.values()):
        return False
    labelled = bool(header.matches([["label"]]))
    has_rows_below = _delimited.has_rows_below(header, head)
    if header.titled:
        return labelled and has_rows_below
    if header.delimiter == "\t" and len(header.titles) > 1:
        return True
    # Prose has a space after its commas, and several words between them.
    first, *rest = [line.strip() for line in head[header.start :] if line.strip()]
    spaced, *below = [
        line.partition(header.delimiter)[2].startswith(" ") and not line.startswith('"')
        for line in (first, *rest)
    ]
    wordy = any(len(title.split()) > 1 for title in header.titles)
    prose = spaced and wordy if labelled else spaced or wordy or all(below)
    if prose and has_rows_below:
        raise LineError(
            header.start + 1,
            f"{short(first)} could be a header or a text; pass --no-header to read whole lines, "
            "or --text-column to read a column",
        )
    return has_rows_below or (labelled and not prose)


def _point_out_rows(table: Table, head: list[str], header: Header, columns: Columns) -> None:
    """Of a file that is read as a list of texts."""
    first, *rest = [line.rstrip("\n") for line in head if line.strip()]
    tabbed = {line.count("\t") for line in rest} == {first.count("\t")} != {0}
    if Headerless(table, head, _DELIMITERS[".txt"], txt=True).has_labels({"text": []}):
        _warn(f"{table}: whole lines are read; if they start with labels, pass --no-header")
    elif first.startswith('{"'):
        _warn(f"{table}: whole lines are read; JSON Lines need .jsonl, or --text-column if piped")
    elif tabbed or (header.matches(columns.values()) and not header.titled):
        _warn(f"{table}: {short(first)} is read as a text; if it is a header, pass --text-column")


def _rows(table: Table, lines: Iterator[str], columns: Columns) -> Iterable[Row | BadRow]:
    piped = table.path == STANDARD_INPUT
    suffix = ".txt" if piped else table.path.suffix.lower()
    if not (head := _head(lines)):
        return []
    first, whole = next(line for line in head if line.strip()), chain(head, lines)
    txt = suffix == ".txt" or suffix not in _DELIMITERS
    may_be_a_list = txt and not table.named and len(columns) == 1
    if suffix in _JSON or (piped and not may_be_a_list and first.startswith('{"')):
        if not table.header and any(column[0].isdecimal() for column in columns.values() if column):
            raise ValueError(f"{table} has names for its columns, not numbers")
        return _json_lines.rows(whole, {role: names or [role] for role, names in columns.items()})
    delimiters = _DELIMITERS[".txt" if txt else suffix]
    if _text_lines.is_fasttext(first) and (table.header or has_usual_order(columns)):
        return _text_lines.rows(whole, columns, labelled=True)
    if not table.header:
        return Headerless(table, head, delimiters, txt).rows(whole, columns)
    if suffix not in _DELIMITERS:
        raise ValueError(
            f"{table} should end in .csv, .tsv, .jsonl or .txt; "
            "--no-header reads it as a .txt that has no header"
        )
    header = _delimited.find_header(head, delimiters, columns)
    if may_be_a_list and (piped or not _is_a_header(header, head, columns)):
        _point_out_rows(table, head, header, columns)
        return _text_lines.rows(whole, columns, labelled=False)
    if header.titled:
        _warn(f"{table}: the header is on line {header.start + 1}; what is above is left out")
    return _delimited.rows(whole, header, columns, table.quotes)


def _good_rows(table: Table, rows: Iterable[Row | BadRow]) -> Iterator[Row]:
    good = bad = 0
    listed: list[BadRow] = []
    for row in rows:
        if isinstance(row, Row):
            good += 1
            yield row
        elif table.skip_bad_rows:
            bad += 1
            listed = listed if bad > _LISTED else [*listed, row]
        else:
            raise LineError(row.line, f"{row.cause}. --skip-bad-rows leaves such rows out")
    if listed and not good:
        raise LineError(listed[0].line, f"{listed[0].cause}. No row is good")
    if not good:
        raise ValueError(f"{table} has no rows")
    if listed:
        spans = (f"{r.line}" + f"-{r.line + r.lines - 1}" * (r.lines > 1) for r in listed)
        where = ", ".join(spans) + ", ..." * (bad > _LISTED)
        _warn(f"{table}: left out {bad:,} of {good + bad:,} rows as bad, at line {where}")


def read(table: Table, columns: Columns) -> Iterator[Row]:
    """The wanted cells of every row that is not blank, as the file is read."""
    try:
        with _opened(table) as file:
            yield from _good_rows(table, _rows(table, _lines(table, file), columns))
    except LineError as error:
        raise ValueError(f"{table}, line {error.args[0]}: {error.args[1]}") from None
