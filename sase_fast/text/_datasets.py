"""A file's rows as texts and labels, with every error tied to its line."""

import logging
from collections.abc import Mapping
from pathlib import Path

from . import _tables
from ._batches import Text
from ._vocabulary import MOST_TOKENS, spans


def read(
    path: Path, columns: Mapping[str, _tables.Column], quotes: bool, known: list[str] | None = None
) -> tuple[list[Text], list[str]]:
    """Texts and labels. `columns` has text, then perhaps pair, then perhaps label."""
    if len({column[0].strip().casefold() for column in columns.values()}) < len(columns):
        raise ValueError("two of the text, pair and label columns have the same name")
    rows = _tables.read(path, list(columns.values()), quotes)
    if broken := [row.line for row in rows if row.lines > 1]:
        logging.getLogger("sase_fast").warning(
            f"{path}: {len(broken):,} rows hold quoted line breaks, the first at line {broken[0]}; "
            "if those quotes are ordinary characters, pass --no-quotes"
        )
    texts: list[Text] = []
    labels: list[str] = []
    spellings: dict[str, tuple[str, int]] = {}
    for line, cells, _ in rows:
        where = f"{path}, line {line}"
        if "label" in columns:
            labels.append(label := cells.pop().strip())
            if not label:
                raise ValueError(f"{where}: the label is empty")
            if known is not None and label not in known:
                expected = ", ".join(map(repr, known[:20]))
                raise ValueError(
                    f"{where}: the label {label!r:.60} is none of those trained on: {expected}"
                )
            other, first = spellings.setdefault(label.casefold().removesuffix(".0"), (label, line))
            if known is None and other != label:
                raise ValueError(
                    f"{where}: the label {label!r} is {other!r} on line {first}; spell them alike"
                )
        try:
            for cell in cells:
                if len(cell) > MOST_TOKENS:  # a token has at least one character
                    spans(cell)
        except ValueError as error:
            raise ValueError(f"{where}: {error}; split it") from None
        texts.append((cells[0], cells[1]) if "pair" in columns else cells[0])
    return texts, labels
