"""CSV and its relatives: finding the header, and reading the rows under it."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ._rows import Column, LineError, Row, find, key

_QUOTING = (
    'a field that opens with " must close with one, and double those inside it; '
    "pass --no-quotes if quotes in this file are ordinary characters"
)


class Header(NamedTuple):
    start: int  # how many lines stand above it
    delimiter: str
    titles: list[str]
    titled: bool = False  # whether any of those has text

    def matches(self, columns: Sequence[Column]) -> int:
        """How many of these it has."""
        keys = set(map(key, self.titles))
        return sum(any(key(name) in keys for name in column) for column in columns)


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _possible_headers(head: list[str], delimiter: str) -> Iterator[Header]:
    """The first two rows, and later ones that follow a gap or are wider than all above."""
    widest, above, gap = 0, 0, False
    for start in range(len(head)):
        cells = next(csv.reader(head[start:], delimiter=delimiter, skipinitialspace=True))
        filled = _filled(cells)
        if filled and (above < 2 or gap or filled > widest):
            yield Header(start, delimiter, cells, titled=above > 0)
        widest, above, gap = max(widest, filled), above + bool(filled), not filled


def has_rows_below(header: Header, head: list[str]) -> bool:
    """Whether it has several columns, and rows below it that all have as many."""
    below = csv.reader(head[header.start + 1 :], delimiter=header.delimiter, skipinitialspace=True)
    widths = {len(cells) for cells in below if _filled(cells)}
    return widths == {len(header.titles)} != {1}


def find_header(head: list[str], delimiters: str, columns: Sequence[Column]) -> Header:
    """The earliest row that has the most of the columns, among a file's first lines."""
    csv.field_size_limit(2**31 - 1)
    if head[0].lower().startswith("sep=") and len(head[0].strip("\n")) == 5:  # Excel's hint
        delimiters, head = head[0][4], ["\n", *head[1:]]
    head = [line if line.strip(delimiters + " \n") else "\n" for line in head]
    return max(
        (header for delimiter in delimiters for header in _possible_headers(head, delimiter)),
        key=lambda header: (header.matches(columns), -header.start, len(header.titles)),
        default=Header(0, delimiters[0], []),
    )


def _records(lines: Iterable[str], header: Header, quotes: bool) -> Iterator[Row]:
    spanned: list[str] = []  # the lines of the record being read

    def remembered() -> Iterator[str]:
        for line in lines:
            spanned.append(line)
            yield line

    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    tabbed = header.delimiter == "\t"
    reader = csv.reader(
        remembered(),
        delimiter=header.delimiter,
        quoting=quoting,
        strict=True,
        skipinitialspace=not tabbed,  # as in `1, "a text"`
    )
    line = header.start + 1
    try:
        for cells in reader:
            # Files written with no quoting can have a quote that swallows the rows after it.
            tabs = {text.count("\t") for text in spanned}
            if tabbed and len(spanned) > 1 and tabs == {len(cells) - 1} != {0}:
                last = line + len(spanned) - 1
                cause = f"a quote runs on to line {last}, over what look like rows"
                raise LineError(line, f"{cause}; {_QUOTING}")
            if _filled(cells) or spanned[0].strip() == '""':
                yield Row(line, cells, len(spanned))
            line += len(spanned)
            spanned.clear()
    except csv.Error as error:
        raise LineError(line, f"{error}: {_QUOTING}".replace("\t", "\\t")) from None


def rows(
    lines: Iterable[str], header: Header, columns: Sequence[Column], quotes: bool
) -> Iterator[Row]:
    """`lines` begin at the header."""
    records = _records(lines, header, quotes)
    if (first := next(records, None)) is None:
        return
    titles, keys = first.cells, list(map(key, first.cells))
    places = [find(titles, column, first.line) for column in columns]
    width = max(i + 1 for i, title in enumerate(titles) if title.strip())
    for line, cells, spanned, _ in records:
        # With one column, a delimiter at the end is more likely part of the text.
        cut = width == 1 and len(cells) > len(titles)
        if cut or len(cells) < width or _filled(cells[width:]):
            raise LineError(
                line,
                f"{len(cells)} fields, where the header has {width}; "
                f"a text that holds {header.delimiter!r} or a line break needs quotes"
                + ("" if quotes else ", and no --no-quotes"),
            )
        if width > 1 and [key(cell.lstrip("\ufeff")) for cell in cells] == keys:
            raise LineError(line, "the header stands here again; remove it")
        yield Row(line, [cells[i] for i in places], spanned, first_cell=cells[0])
