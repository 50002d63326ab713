"""Pretrained word vectors, from a GloVe or word2vec text file."""

import codecs
import logging
import re
from pathlib import Path

import numpy as np

from ._vocabulary import Vocabulary, normalized

_DECIMAL = re.compile(rb"-?\d+\.\d+(e-?\d+)?")


def _entry(line: bytes, width: int) -> tuple[bytes, list[bytes]]:
    """A word and its numbers. Some of GloVe's words hold spaces, and some files' word is one."""
    parts = line.split()
    words = len(parts) - width
    if words < (0 if line[:1].isspace() else 1):
        raise ValueError(f"it has {len(parts) - 1} numbers, expected {width}")
    if words > 1 and _DECIMAL.fullmatch(parts[words - 1]):
        raise ValueError(f"it has more than the {width} numbers of earlier lines")
    return b" ".join(parts[:words]), parts[words:]


def _vector(numbers: list[bytes]) -> np.ndarray:
    vector = np.array([number.decode() for number in numbers], dtype=np.float32)
    if not np.isfinite(vector).all():
        raise ValueError("a number is not finite")
    return vector


def read(path: Path, vocabulary: Vocabulary) -> dict[int, np.ndarray]:
    """By id. A lower-case entry wins over other cases."""
    found: dict[int, np.ndarray] = {}
    width = promised = entries = garbled = 0
    with path.open("rb") as file:
        for number, raw in enumerate(file, 1):
            line = raw.removeprefix(codecs.BOM_UTF8)
            if not line.strip():
                continue
            try:
                if not width:
                    parts = line.split()
                    if len(parts) == 2 and all(map(bytes.isdigit, parts)):  # word2vec's header
                        promised, width = map(int, parts)
                        continue
                    width = max(1, len(parts) - 1)
                spelling, numbers = _entry(line, width)
                entries += 1
                if entries == 1:
                    _vector(numbers)  # fails at once on a file of another kind
                try:
                    word = spelling.decode()
                except UnicodeError:  # word2vec cuts long words inside a character
                    garbled += 1
                    continue
                i = vocabulary.ids.get(normalized(word))
                if i is not None and (word in vocabulary.ids or i not in found):
                    found[i] = _vector(numbers)
            except ValueError as error:
                binary = isinstance(error, UnicodeError) or b"\0" in line
                cause = "it is not UTF-8 text" if binary else error
                raise ValueError(f"{path}, line {number}, is no word vector: {cause}") from None
    if entries < promised:
        raise ValueError(
            f"{path} has {entries:,} vectors, and its first line says {promised:,}; "
            "if it was cut short on purpose, remove that line"
        )
    if not found:
        raise ValueError(f"{path} has a vector for none of the training words")
    warn, words = logging.getLogger("sase_fast").warning, len(vocabulary.words) - 1
    if garbled:
        warn(f"{path}: left out {garbled:,} of {entries:,} words, which are not UTF-8")
    if len(found) < words / 2:
        warn(f"{path} has vectors for only {len(found):,} of {words:,} words")
    return found
