"""The file in the user's cache that holds one card's measured tiles and thresholds."""

import json
import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from ... import _files
from ..tiles import CHOICES, TABLE, Thresholds, Tiles

FORMAT = 1
FUSED_FLOAT32 = "float32 long", "float32 short"
OPTIONAL = *FUSED_FLOAT32, "projection", "scores"  # rows that the first files of this format lack


class Tuning(NamedTuple):
    tiles: dict[str, Tiles]
    thresholds: Thresholds


def _cache() -> Path:
    """With the variable set, the kernels need only torch and Triton, as in `make gpu-check`."""
    if chosen := os.environ.get("XDG_CACHE_HOME"):  # which platformdirs ignores if it is relative
        return Path(chosen)
    import platformdirs

    try:
        return platformdirs.user_cache_path()
    except RuntimeError:  # as under a container's arbitrary user id
        raise FileNotFoundError("this user has no home folder; set XDG_CACHE_HOME") from None


def path_for(card: str) -> Path:
    return _cache() / "sase-fast" / (re.sub(r"\W+", "-", card) + ".json")


def require_writable(card: str) -> None:
    folder = path_for(card).parent
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise ValueError(f"{folder} is not writable; set XDG_CACHE_HOME to a folder that is")
    _files.require_writable(path_for(card))


def save(card: str, tuning: Tuning) -> Path:
    content = {
        "format": FORMAT,
        "card": card,
        "tiles": {kind: row._asdict() for kind, row in tuning.tiles.items()},
        "thresholds": tuning.thresholds._asdict(),
    }
    path = path_for(card)
    require_writable(card)
    with _files.replacing(path) as file:
        file.write(json.dumps(content, indent=1).encode() + b"\n")
    return path


def _parsed(content: Any, card: str) -> Tuning:
    if content["format"] != FORMAT:
        raise ValueError(f"its format is {content['format']!r}, expected {FORMAT}")
    if content["card"] != card:
        raise ValueError(f"it is for {content['card']!r}, expected {card!r}")
    kinds = [kind for kind in TABLE["sm_90"] if kind in content["tiles"] or kind not in OPTIONAL]
    rows = {kind: Tiles(**content["tiles"][kind]) for kind in kinds}
    for kind, row in rows.items():
        for field, value in row._asdict().items():
            if type(value) is not int or value not in CHOICES[field]:
                raise ValueError(f"{kind} has {field} {value!r}, expected one of {CHOICES[field]}")
    thresholds = Thresholds(**content["thresholds"])
    for field, value in thresholds._asdict().items():
        if type(value) is not int or value < 0:
            raise ValueError(f"{field} is {value!r}, expected a whole number")
    return Tuning(rows, thresholds)


def load(card: str) -> Tuning | None:
    try:
        path = path_for(card)
        return _parsed(json.loads(path.read_bytes()), card)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        message = f"sase-fast ignores {path}: {cause}. Delete it, or run `sase-fast tune --save`"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
