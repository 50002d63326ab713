"""Words, their ids, and pretrained vectors for them."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import regex

UNKNOWN = "[unknown]"  # id 0; no text can produce it, as brackets are tokens of their own
MOST_TOKENS = 100_000

# A run of letters and digits, or any other visible character alone, as in scripts with no spaces.
# Saved models depend on this and on _folded: a change needs a new format version.
_TOKEN = regex.compile(r"(?V1)[\w--[\p{Han}\p{Hiragana}\p{Katakana}]]+|(?=\S)\X")
_DECIMAL = regex.compile(r"-?\d+\.\d+(e-?\d+)?")


def _folded(word: str) -> str:
    return unicodedata.normalize("NFC", word.lower())


def spans(text: str) -> list[tuple[int, int]]:
    found = [match.span() for match in _TOKEN.finditer(text)]
    if len(found) > MOST_TOKENS:
        raise ValueError(f"a text has {len(found):,} tokens, and the limit is {MOST_TOKENS:,}")
    return found


def _words(text: str) -> list[str]:
    return [_folded(text[start:end]) for start, end in spans(text)]


class Vocabulary:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self.ids = {word: i for i, word in enumerate(words)}

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Vocabulary":
        counts = Counter(word for text in texts for word in _words(text))
        return cls([UNKNOWN, *(word for word, _ in counts.most_common())])

    def encode(self, text: str) -> list[int]:
        return [self.ids.get(word, 0) for word in _words(text)]

    def read_vectors(self, path: Path) -> dict[int, np.ndarray]:
        """By id, from a GloVe or word2vec text file. A lower-case entry wins over other cases."""
        found: dict[int, np.ndarray] = {}
        width = 0
        with path.open("rb") as file:
            for number, raw in enumerate(file, 1):
                try:
                    parts = raw.decode("utf-8-sig").rstrip(" \r\n").replace("\t", " ").split(" ")
                    if parts == [""]:
                        continue
                    if not width and len(parts) == 2 and all(map(str.isdecimal, parts)):
                        width = int(parts[1])  # word2vec's header
                        continue
                    width = width or max(1, len(parts) - 1)
                    if len(parts) <= width:
                        raise ValueError(f"it has {len(parts) - 1} numbers, expected {width}")
                    if len(parts) > width + 1 and _DECIMAL.fullmatch(parts[-width - 1]):
                        raise ValueError(f"it has more than the {width} numbers of earlier lines")
                    word = " ".join(parts[:-width])  # some of GloVe's words hold spaces
                    i = self.ids.get(_folded(word))
                    if i is not None and (word in self.ids or i not in found):
                        found[i] = np.array(parts[-width:], dtype=np.float32)
                        if not np.isfinite(found[i]).all():
                            raise ValueError("a number is not finite")
                except ValueError as error:
                    cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
                    raise ValueError(f"{path}, line {number}, is no word vector: {cause}") from None
        if not found:
            raise ValueError(f"{path} has a vector for none of the training words")
        if len(found) < len(self.words) / 2:
            message = f"{path} has vectors for only {len(found):,} of {len(self.words) - 1:,} words"
            logging.getLogger("sase_fast").warning(message)
        return found
