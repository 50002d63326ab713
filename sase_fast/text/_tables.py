"""Reading CSV, TSV, JSON Lines and plain text. A row is read whole, or named in an error."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

Column = Sequence[str]  # the names that it may have, best first
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;", ".tab": "\t"}
_QUOTING = (
    'a field that opens with " must close with one, and double those inside it; '
    "pass --no-quotes if quotes in this file are ordinary characters"
)


class Row(NamedTuple):
    line: int
    cells: list[str]
    lines: int = 1  # how many it spans


class _Problem(Exception):
    """A line number and a cause."""


def _key(name: str) -> str:
    return name.strip().casefold()


def _find(header: Sequence[str], column: Column, line: int) -> int:
    for name in column:
        matches = [i for i, title in enumerate(header) if _key(title) == _key(name)]
        if len(matches) > 1:
            raise _Problem(line, f"{len(matches)} columns are named {name!r}; rename all but one")
        if matches:
            return matches[0]
    titles = ", ".join(f"{title!r:.40}" for title in header[:20])
    raise _Problem(
        line,
        f"no column is named {column[0]!r}, among {titles}; the names must come first in the file, "
        "and --text-column, --pair-column and --label-column choose others",
    )


def _records(lines: list[str], delimiter: str, quotes: bool) -> Iterator[Row]:
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    padded = delimiter != "\t"  # as in `1, "a text"`
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=padded
    )
    start = 0
    try:
        for cells in reader:
            # Files written with no quoting can have a quote that swallows the rows after it.
            spanned = lines[start : reader.line_num]
            tabs = {line.count("\t") for line in spanned}
            if delimiter == "\t" and len(spanned) > 1 and tabs == {len(cells) - 1} != {0}:
                cause = f"a quote runs on to line {reader.line_num}, over what look like rows"
                raise _Problem(start + 1, f"{cause}; {_QUOTING}")
            if any(map(str.strip, cells)) or spanned[0].strip() == '""':
                yield Row(start + 1, cells, len(spanned))
            start = reader.line_num
    except csv.Error as error:
        raise _Problem(start + 1, f"{error}: {_QUOTING}") from None


def _delimited(
    lines: list[str], delimiters: str, columns: Sequence[Column], quotes: bool
) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    if lines[0].lower().startswith("sep=") and len(lines[0].strip("\n")) == 5:  # Excel's hint
        delimiters, lines = lines[0][4], ["\n", *lines[1:]]
    first = next((line for line in lines if line.strip(delimiters + " \r\n")), "\n")
    names = {_key(name) for column in columns for name in column}

    def fit(delimiter: str) -> tuple[int, int]:
        titles = next(csv.reader([first], delimiter=delimiter, skipinitialspace=True))
        return sum(_key(title) in names for title in titles), len(titles)

    delimiter = max(delimiters, key=fit)
    records = _records(lines, delimiter, quotes)
    line, header, _ = next(records, Row(1, []))
    places = [_find(header, column, line) for column in columns]
    width = max(i + 1 for i, title in enumerate(header) if title.strip())
    for line, cells, spanned in records:
        # With one column, a delimiter at the end is more likely part of the text.
        cut = width == 1 and len(cells) > len(header)
        if cut or len(cells) < width or any(map(str.strip, cells[width:])):
            cause = f"{len(cells)} fields, where the header has {width}"
            raise _Problem(
                line,
                f"{cause}; a text that holds {delimiter!r} or a line break needs quotes"
                + ("" if quotes else ", and no --no-quotes"),
            )
        if width > 1 and [_key(c.lstrip("\ufeff")) for c in cells] == list(map(_key, header)):
            raise _Problem(line, "the header stands here again; remove it")
        yield Row(line, [cells[i] for i in places], spanned)


def _json_lines(lines: list[str], columns: Sequence[Column]) -> Iterator[Row]:
    class Pairs(list[tuple[str, Any]]):
        """An object's members, with any repeated name kept."""

    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:  # numbers stay as they were written
            record = json.loads(line, object_pairs_hook=Pairs, parse_int=str, parse_float=str)
        except json.JSONDecodeError as error:
            raise _Problem(number, f"expected one JSON object on each line: {error.msg}") from None
        if not isinstance(record, Pairs):
            raise _Problem(number, "expected one JSON object on each line")
        cells = []
        for column in columns:
            name, value = record[_find([name for name, _ in record], column, number)]
            if not isinstance(value, (str, bool)):
                raise _Problem(number, f"{name!r} is {json.dumps(value):.40}, expected a string")
            cells.append(value if isinstance(value, str) else json.dumps(value))
            if any("\ud800" <= character <= "\udfff" for character in cells[-1]):
                raise _Problem(number, f"{name!r} holds half of a surrogate pair")
        yield Row(number, cells)


def _rows(path: Path, columns: Sequence[Column], quotes: bool) -> Iterator[Row]:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _Problem(line, "this is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise _Problem(line, "there is a NUL character, as in UTF-16; save the file as UTF-8")
    lines, suffix = list(io.StringIO(text, newline=None)), path.suffix.lower()
    if not text.strip(",;\t| \r\n"):
        return iter([])
    if suffix in _DELIMITERS:
        return _delimited(lines, _DELIMITERS[suffix], columns, quotes)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json_lines(lines, columns)
    if suffix == ".txt" and len(columns) == 1:
        return (Row(i, [line.rstrip("\n")]) for i, line in enumerate(lines, 1) if line.strip())
    raise ValueError(
        f"{path} should end in .csv, .tsv or .jsonl, or .txt for single texts with no label"
    )


def read(path: Path, columns: Sequence[Column], quotes: bool = True) -> list[Row]:
    """The wanted cells of every row that is not blank."""
    try:
        rows = list(_rows(path, columns, quotes))
    except _Problem as problem:
        raise ValueError(f"{path}, line {problem.args[0]}: {problem.args[1]}") from None
    if not rows:
        raise ValueError(f"{path} has no rows")
    return rows
