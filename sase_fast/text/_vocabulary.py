"""Words and their ids."""

import string
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import repeat

import regex

from ._unicode import normalize

UNKNOWN = "[unknown]"  # id 0; no text can produce it, as brackets are tokens of their own
MAX_TOKENS = 100_000

# A run of letters and digits, or any other visible character alone, as in scripts with no spaces.
# Saved models depend on this and on normalized: a change needs a new format version.
_TOKEN = regex.compile(
    r"(?V1)[\w--[\p{Han}\p{Hiragana}\p{Katakana}]]+"
    r"|\p{Regional_Indicator}{2}(?=\p{Regional_Indicator})"  # \X counts all flags before this one
    r"|(?=\S)\X"
)
_NOT_MARKS = (string.ascii_letters + string.digits + "_" + string.whitespace).encode()


def normalized(word: str) -> str:
    return word.lower() if word.isascii() else normalize("NFC", word.lower())


def spans(text: str) -> list[tuple[int, int]]:
    """Of its words."""
    return [match.span() for match in _TOKEN.finditer(text)]


def words(text: str) -> list[str]:
    # Most text is ASCII with no control character, where splitting at spaces is much faster.
    if (
        text.isascii()
        and (marks := text.encode().translate(None, _NOT_MARKS).decode()).isprintable()
    ):
        for mark in set(marks):
            text = text.replace(mark, f" {mark} ")
        found = text.lower().split()
    else:
        found = list(map(normalized, _TOKEN.findall(text)))
    if len(found) > MAX_TOKENS:
        raise ValueError(f"a text has {len(found):,} tokens, and the limit is {MAX_TOKENS:,}")
    return found


class Vocabulary:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self.ids = {word: i for i, word in enumerate(words)}

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Vocabulary":
        counts: Counter[str] = Counter()
        for text in texts:
            counts.update(words(text))
        return cls([UNKNOWN, *(word for word, _ in counts.most_common())])

    def encode(self, text: str) -> list[int]:
        return list(map(self.ids.get, words(text), repeat(0)))
