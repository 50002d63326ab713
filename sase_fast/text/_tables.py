"""Reading CSV, TSV, JSON Lines and plain text. A row is read whole, or named in an error."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from . import _delimited
from ._delimited import Header
from ._rows import Column, LineError, Row, find, key

_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;", ".tab": "\t", ".txt": "\t,;|"}
_JSON = ".jsonl", ".ndjson", ".json"
_HEAD = 30  # lines in which the header is sought
_SURROGATE = re.compile("[\ud800-\udfff]")
_warn = logging.getLogger("sase_fast").warning


class Table(NamedTuple):
    """A file, and what the user has said of it."""

    path: Path
    quotes: bool = True
    encoding: str = "utf-8"
    named: bool = False  # whether a flag names a column


def _lines(table: Table) -> Iterator[str]:
    cause = (
        f"this is not {table.encoding.upper()} text; name the file's encoding, "
        "as in --encoding cp1252, --encoding utf-16 or, with no BOM, --encoding utf-16-le"
    )
    number = 0
    try:
        with table.path.open(encoding=table.encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise LineError(number, f"there is a NUL character, so {cause}")
                if _SURROGATE.search(line):
                    raise LineError(number, cause)
                yield line.removeprefix("\ufeff") if number == 1 else line
    except LookupError:
        raise ValueError(f"--encoding is {table.encoding!r}, which is no text encoding") from None
    except UnicodeError:
        raise LineError(number + 1, f"from about here on, {cause}") from None


def _json_lines(lines: Iterable[str], columns: Sequence[Column]) -> Iterator[Row]:
    class Pairs(list[tuple[str, Any]]):
        """An object's members, with any repeated name kept."""

    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:  # numbers stay as they were written
            record = json.loads(line, object_pairs_hook=Pairs, parse_int=str, parse_float=str)
        except json.JSONDecodeError as error:
            raise LineError(number, f"expected one JSON object on each line: {error.msg}") from None
        if not isinstance(record, Pairs):
            raise LineError(number, "expected one JSON object on each line")
        cells = []
        for column in columns:
            name, value = record[find([name for name, _ in record], column, number)]
            if not isinstance(value, (str, bool)):
                raise LineError(number, f"{name!r} is {json.dumps(value):.40}, expected a string")
            cells.append(value if isinstance(value, str) else json.dumps(value))
            if _SURROGATE.search(cells[-1]):
                raise LineError(number, f"{name!r} holds half of a surrogate pair")
        yield Row(number, cells)


def _is_a_header(header: Header, head: list[str], text: Column) -> bool:
    """In a .txt that could be a list of texts, where any line may hold a comma or say "text"."""
    if not header.matches([text]):
        return False
    labelled = bool(header.matches([["label"]]))
    has_rows_below = _delimited.has_rows_below(header, head)
    if header.titled:
        return labelled and has_rows_below
    return labelled or has_rows_below or (header.delimiter == "\t" and len(header.titles) > 1)


def _plain_list(table: Table, head: list[str], lines: Iterable[str], text: Column) -> Iterator[Row]:
    first, *rest = [line.rstrip("\n") for line in head if line.strip()]
    tabbed = {line.count("\t") for line in rest} == {first.count("\t")} != {0}
    if tabbed or key(first) in map(key, text):
        _warn(
            f"{table.path}: {first!r:.60} is read as a text; if it is a header, pass --text-column"
        )
    return (Row(i, [line.rstrip("\n")]) for i, line in enumerate(lines, 1) if line.strip())


def _rows(table: Table, columns: Sequence[Column]) -> Iterator[Row]:
    suffix, lines = table.path.suffix.lower(), _lines(table)
    if suffix in _JSON:
        return _json_lines(lines, columns)
    if suffix not in _DELIMITERS:
        raise ValueError(f"{table.path} should end in .csv, .tsv, .jsonl or .txt")
    head, content = [], 0
    for line in lines:
        head.append(line)
        content += bool(line.strip(",;\t| \n"))
        if content == _HEAD:
            break
    if not content:
        return iter([])
    header = _delimited.find_header(head, _DELIMITERS[suffix], columns)
    whole = chain(head, lines)
    may_be_a_list = suffix == ".txt" and not table.named and len(columns) == 1
    if may_be_a_list and not _is_a_header(header, head, columns[0]):
        return _plain_list(table, head, whole, columns[0])
    if header.titled:
        _warn(f"{table.path}: the header is on line {header.start + 1}; what is above is left out")
    return _delimited.rows(islice(whole, header.start, None), header, columns, table.quotes)


def read(table: Table, columns: Sequence[Column]) -> Iterator[Row]:
    """The wanted cells of every row that is not blank, as the file is read."""
    count = 0
    try:
        for row in _rows(table, columns):
            count += 1
            yield row
    except LineError as error:
        raise ValueError(f"{table.path}, line {error.args[0]}: {error.args[1]}") from None
    if not count:
        raise ValueError(f"{table.path} has no rows")
