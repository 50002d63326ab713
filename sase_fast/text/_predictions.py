"""The lines that `predict` prints."""

import json
from collections.abc import Sequence

from ._batches import sides
from ._model import TextModel
from ._rows import Json
from ._spool import Chunk

_OWN = "label", "probabilities", "text", "pair"


def _member(name: str, value: str) -> str:
    """For str.format, with the braces in a user's name made safe."""
    return json.dumps(name).replace("{", "{{").replace("}", "}}") + f": {value}"


def json_lines(model: TextModel, chunk: Chunk, kept: Sequence[str]) -> str:
    """From one template, so that no row needs a dict or an encoder of its own."""
    taken, members = {*_OWN, *kept}, []
    for name in kept:
        if name in _OWN:
            while name in taken:
                name = f"input_{name}"
        members.append(_member(name, "{}"))
    chances = ", ".join(_member(label, "{}") for label in model.labels)
    members += _member("label", "{}"), _member("probabilities", f"{{{{{chances}}}}}")
    members += [_member(name, "{}") for name in ("text", "pair")[: 1 + model._pairs]]
    line = ("{{" + ", ".join(members) + "}}\n").format

    probabilities, quote = model.probabilities(chunk.texts), json.JSONEncoder().encode
    labels = list(map(quote, model.labels))
    best, rounded = probabilities.argmax(1), probabilities.double().round(decimals=6)
    return "".join(
        line(
            *[cell if isinstance(cell, Json) else quote(cell) for cell in cells],
            labels[i],
            *row,
            *map(quote, sides(text)),
        )
        for cells, i, row, text in zip(
            chunk.kept, best.tolist(), rounded.tolist(), chunk.texts, strict=True
        )
    )
