"""Unicode normalisation in linear time, give or take a sort."""

import unicodedata
from itertools import groupby
from typing import Literal

_SHORT = 64  # characters


def normalize(form: Literal["NFC", "NFKC"], text: str) -> str:
    """Python orders a run of accents by insertion, so a long text's are sorted beforehand."""
    if len(text) > _SHORT and not text.isascii():
        decomposed: Literal["NFD", "NFKD"] = "NFD" if form == "NFC" else "NFKD"
        parts = "".join(unicodedata.normalize(decomposed, character) for character in text)
        runs = groupby(parts, key=lambda character: unicodedata.combining(character) > 0)
        text = "".join("".join(sorted(run, key=unicodedata.combining)) for _, run in runs)
    return unicodedata.normalize(form, text)
