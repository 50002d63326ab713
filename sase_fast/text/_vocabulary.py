"""Words and their ids."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import regex

UNKNOWN = "[unknown]"  # id 0; no text can produce it, as brackets are tokens of their own
MAX_TOKENS = 100_000

# A run of letters and digits, or any other visible character alone, as in scripts with no spaces.
# Saved models depend on this and on normalized: a change needs a new format version.
_TOKEN = regex.compile(r"(?V1)[\w--[\p{Han}\p{Hiragana}\p{Katakana}]]+|(?=\S)\X")


def normalized(word: str) -> str:
    return unicodedata.normalize("NFC", word.lower())


def spans(text: str) -> list[tuple[int, int]]:
    found = [match.span() for match in _TOKEN.finditer(text)]
    if len(found) > MAX_TOKENS:
        raise ValueError(f"a text has {len(found):,} tokens, and the limit is {MAX_TOKENS:,}")
    return found


def _words(text: str) -> list[str]:
    return [normalized(text[start:end]) for start, end in spans(text)]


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
