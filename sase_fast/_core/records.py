"""Named tuples of arguments: making them quickly, and to and from an op's arguments by name."""

from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar, cast

Record = TypeVar("Record")
RecordType = TypeVar("RecordType", bound=type)
Named = Mapping[str, Any]


def by_keywords(record: RecordType) -> RecordType:
    """A named tuple's constructor that takes its keywords in half the time of calling the class."""
    return cast(RecordType, partial(record.__new__, record))


def pick(record: type[Record], named: Named) -> Record:
    """A named tuple, from those of its fields that are there."""
    fields = record._fields  # type: ignore[attr-defined]
    return record(**{name: named[name] for name in fields if name in named})


def by_name(*records: Any) -> dict[str, Any]:
    return {name: value for r in records for name, value in zip(r._fields, r, strict=True)}
