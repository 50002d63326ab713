"""Files with a text on each line, alone or with fastText's label: `__label__good a warm film`."""

import re
from collections.abc import Iterable, Iterator

from ._rows import KEEP, BadRow, Columns, LineError, Row, key, short, short_list

_PREFIX = "__label__"
_LABEL = re.compile(rf"(?<!\S){_PREFIX}(\S*)")
_DELIMITER = re.compile('[,;|"]')
_NUMBERS = {"1": "label", "2": "text"}


def is_fasttext(line: str) -> bool:
    """Whether it starts or ends with a label, and is not a table's row that has one in a cell."""
    words = line.split()
    ends = (word for word in words[:1] + words[-1:] if not _DELIMITER.search(word))
    return line.strip().count("\t") < 2 and any(word.startswith(_PREFIX) for word in ends)


def _fields(columns: Columns, line: int) -> list[str]:
    fields = []
    for role, column in columns.items():
        field = role if not role.startswith(KEEP) else _NUMBERS.get(column[0], key(column[0]))
        if field not in ("label", "text"):
            wanted = "a pair's second text" if role == "pair" else short(column[0])
            raise LineError(line, f"fastText's form has a label and a text, and not {wanted}")
        fields.append(field)
    return fields


def rows(lines: Iterable[str], columns: Columns, labelled: bool) -> Iterator[Row | BadRow]:
    """A file that is not `labelled` gives texts alone, less any label at a line's start."""
    fields: list[str] = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        fields = fields or _fields(columns, number)
        if not labelled and not line.startswith(_PREFIX):
            yield Row(number, [line.rstrip("\n")])
        elif len(labels := _LABEL.findall(line) or [""]) > 1:
            cause = f"the row has {len(labels)} labels, {short_list(labels)}; a text may have one"
            yield BadRow(number, cause)
        elif mark := _DELIMITER.search(labels[0]):
            cause = f"the label {short(labels[0])} holds {mark[0]!r}"
            yield BadRow(number, f"{cause}; if that separates columns, pass --no-header")
        else:
            text = _LABEL.sub("", line).strip()
            yield Row(number, [text if field == "text" else labels[0] for field in fields])
