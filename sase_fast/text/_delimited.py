"""CSV and its relatives: finding the delimiter and the header, and reading the rows."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from ._rows import BadRow, Column, Columns, LineError, Row, find, key, missing

_QUOTING = (
    'a field that opens with " must close with one, and double those inside it; '
    "pass --no-quotes if quotes in this file are ordinary characters"
)
_NO_HEADER = "pass --no-header if this line is a row, and name the columns by number"


class Header(NamedTuple):
    start: int  # how many lines stand above it
    delimiter: str
    titles: list[str]
    titled: bool = False  # whether any of those has text

    def matches(self, columns: Iterable[Column]) -> int:
        """How many of these it has."""
        keys = set(map(key, self.titles))
        return sum(any(key(name) in keys for name in column) for column in columns)


class Shape(NamedTuple):
    """What every row must be like."""

    source: str  # what says so, as in "the header has"
    width: int  # any cell beyond is empty
    cells: int  # with the empty ones
    delimiter: str
    quotes: bool

    def misfit(self, row: Row) -> BadRow | None:
        # With one column, a delimiter at the end is more likely part of the text.
        cut = self.width == 1 and len(row.cells) > self.cells
        if not (cut or len(row.cells) < self.width or _filled(row.cells[self.width :])):
            return None
        fields = len(row.cells) if cut or len(row.cells) < self.width else last_filled(row)
        cause = (
            f"{fields} fields, where {self.source} {self.width}; "
            f"a text that holds {self.delimiter!r} or a line break needs quotes"
        )
        return BadRow(row.line, cause + ("" if self.quotes else ", and no --no-quotes"), row.lines)


def last_filled(row: Row) -> int:
    """The number of its last column that is not empty."""
    return max((i for i, cell in enumerate(row.cells, 1) if cell.strip()), default=0)


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _reader(lines: Iterable[str], delimiter: str, quotes: bool = True, strict: bool = False) -> Any:
    csv.field_size_limit(2**31 - 1)
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    spaced = delimiter != "\t"  # as in `1, "a text"`
    return csv.reader(
        lines, delimiter=delimiter, quoting=quoting, strict=strict, skipinitialspace=spaced
    )


def hinted(head: list[str], delimiters: str) -> tuple[int, str]:
    """The lines to skip and the possible delimiters, after Excel's hint if any: `sep=;`."""
    hint = head[0].lower().startswith("sep=") and len(head[0].strip("\n")) == 5
    return (1, head[0][4]) if hint else (0, delimiters)


def find_delimiter(head: list[str], delimiters: str, quotes: bool) -> str:
    """With no header: the one that cuts most rows alike, or else the one least like punctuation."""

    def merit(delimiter: str) -> tuple[int, int]:
        widths = [len(cells) for cells in _reader(head, delimiter, quotes)]
        alike = widths.count(widths[0]) if widths and widths[0] > 1 else 0
        return alike, -sum(f"{delimiter} " in line for line in head) if alike else 0

    return max(delimiters, key=merit)


def _possible_headers(head: list[str], delimiter: str) -> Iterator[Header]:
    """The first two rows, and later ones that follow a gap or are wider than all above."""
    widest, above, gap = 0, 0, False
    for start in range(len(head)):
        cells = next(_reader((head[i] for i in range(start, len(head))), delimiter))
        filled = _filled(cells)
        if filled and (above < 2 or gap or filled > widest):
            yield Header(start, delimiter, cells, titled=above > 0)
        widest, above, gap = max(widest, filled), above + bool(filled), not filled


def has_rows_below(header: Header, head: list[str]) -> bool:
    """Whether it has several columns, and rows below it that all have as many."""
    below = _reader(head[header.start + 1 :], header.delimiter)
    return {len(cells) for cells in below if _filled(cells)} == {len(header.titles)} != {1}


def find_header(head: list[str], delimiters: str, columns: Columns) -> Header:
    """The earliest row that has the most of the columns, among a file's first lines."""
    start, delimiters = hinted(head, delimiters)
    head = [
        line if i >= start and line.strip(delimiters + " \n") else "\n"
        for i, line in enumerate(head)
    ]
    return max(
        (header for delimiter in delimiters for header in _possible_headers(head, delimiter)),
        key=lambda header: (header.matches(columns.values()), -header.start, len(header.titles)),
        default=Header(0, delimiters[0], []),
    )


def records(
    lines: Iterable[str], start: int, delimiter: str, quotes: bool
) -> Iterator[Row | BadRow]:
    """Every cell of the rows after the first `start` lines."""
    spanned: list[str] = []  # the lines of the record being read

    def remembered() -> Iterator[str]:
        for line in islice(lines, start, None):
            spanned.append(line)
            yield line

    reader, line = _reader(remembered(), delimiter, quotes, strict=True), start + 1
    while True:
        line += len(spanned)
        spanned.clear()
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            cause = f"{error}: {_QUOTING}".replace("\t", "\\t")
            if len(spanned) > 1:  # so nobody can tell where the next row starts
                raise LineError(line, cause) from None
            yield BadRow(line, cause)
            continue
        # Files written with no quoting can have a quote that swallows the rows after it.
        swallows = len(spanned) > 1 and delimiter == "\t"
        if swallows and {text.count("\t") for text in spanned} == {len(cells) - 1} != {0}:
            cause = f"a quote runs on to line {line + len(spanned) - 1}, over what look like rows"
            raise LineError(line, f"{cause}; {_QUOTING}")
        if any(map(str.strip, cells)) or spanned[0].strip() == '""':
            yield Row(line, cells, len(spanned))


def _place(header: Header, titles: list[str], role: str, column: Column, line: int) -> int:
    if (place := find(titles, column, line)) is None:
        advice = "" if header.matches([["text"], ["label"]]) else f"; {_NO_HEADER}"
        raise LineError(line, missing(titles, role, column) + advice)
    return place


def rows(
    lines: Iterable[str], header: Header, columns: Columns, quotes: bool
) -> Iterator[Row | BadRow]:
    found = records(lines, header.start, header.delimiter, quotes)
    if (first := next(found, None)) is None:
        return
    if isinstance(first, BadRow):
        raise LineError(first.line, first.cause)
    titles, keys = first.cells, list(map(key, first.cells))
    places = [_place(header, titles, role, column, first.line) for role, column in columns.items()]
    width, second = last_filled(first), list(islice(found, 1))
    # A flag that was meant as a column's number may have met a row's label.
    tops = [
        row.cells[places[0]]
        for row in (first, *second)
        if isinstance(row, Row) and row.cells[places[0] :]
    ]
    if all(top.strip().isdecimal() for top in tops):
        raise LineError(first.line, f"the text column's name and texts are numbers; {_NO_HEADER}")
    shape = Shape(
        "the header has", max(width, max(places) + 1), len(titles), header.delimiter, quotes
    )
    for row in chain(second, found):
        if isinstance(row, BadRow):
            yield row
        elif misfit := shape.misfit(row):
            yield misfit
        elif width > 1 and [key(cell.lstrip("\ufeff")) for cell in row.cells] == keys:
            yield BadRow(row.line, "the header stands here again; remove it")
        else:
            yield Row(row.line, [row.cells[i] for i in places], row.lines, row.cells[0])
