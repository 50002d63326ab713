"""JSON Lines: one object on each line."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ._rows import KEEP, BadRow, Columns, Json, LineError, Row, find, missing, short

SURROGATE = re.compile("[\ud800-\udfff]")
_EXPECTED = "expected one JSON object on each line"


class _Members(list[tuple[str, Any]]):
    """An object's, with any repeated name kept."""


_NOT_STRINGS = {type(None): "null", list: "an array", _Members: "an object", float: "not a number"}
# Numbers stay as they were written.
_decode = json.JSONDecoder(object_pairs_hook=_Members, parse_int=Json, parse_float=Json).decode


def _encode(value: Any) -> str:
    if isinstance(value, _Members):
        return "{" + ", ".join([f"{json.dumps(name)}: {_encode(v)}" for name, v in value]) + "}"
    if isinstance(value, list):
        return "[" + ", ".join([_encode(item) for item in value]) + "]"
    return value if isinstance(value, Json) else json.dumps(value)


def _cells(line: str, number: int, columns: Columns) -> list[str]:
    if not isinstance(members := _decode(line), _Members):
        raise ValueError(_EXPECTED)
    names, cells = [name for name, _ in members], []
    for role, column in columns.items():
        if (place := find(names, column, number)) is None:
            raise ValueError(missing(names, role, column))
        name, value = members[place]
        if role.startswith(KEEP):
            value = Json(_encode(value))
        elif isinstance(value, bool):
            value = json.dumps(value)
        elif not isinstance(value, str):
            raise ValueError(f"{short(name)} is {_NOT_STRINGS[type(value)]}, expected a string")
        elif SURROGATE.search(value):
            raise ValueError(f"{short(name)} holds half of a surrogate pair")
        cells.append(value)
    return cells


def rows(lines: Iterable[str], columns: Columns) -> Iterator[Row | BadRow]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        if number == 1 and line.lstrip().startswith("["):
            raise LineError(number, f"it starts an array; {_EXPECTED}")
        try:
            yield Row(number, _cells(line, number, columns))
        except json.JSONDecodeError as error:
            yield BadRow(number, f"{_EXPECTED}: {error.msg}")
        except RecursionError:
            yield BadRow(number, "its arrays or objects are nested too deeply")
        except ValueError as error:
            yield BadRow(number, str(error))
