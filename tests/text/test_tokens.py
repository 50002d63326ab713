"""Saved models depend on how text is split, so every short cut must give the plain result."""

import string
import unicodedata

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from sase_fast.text._unicode import normalize
from sase_fast.text._vocabulary import Vocabulary, spans, words

AS_RELEASED = regex.compile(r"(?V1)[\w--[\p{Han}\p{Hiragana}\p{Katakana}]]+|(?=\S)\X")
ASCII = st.text(st.characters(max_codepoint=127))
ACCENTS = "\u0301\u0323\u0344\u0f73\u3099\u0334"
AWKWARD = "aΣİ !🇫🇷🇫🇷👍🏽\u200d\u0600か\u1100\u1161각ﬁ\uff9e" + ACCENTS


def test_tokens():
    text = "Don't  हिन्दी\u00a0好看!👍🏽"
    assert [text[a:b] for a, b in spans(text)] == [
        "Don",
        "'",
        "t",
        "हिन्दी",
        "好",
        "看",
        "!",
        "👍🏽",
    ]
    assert Vocabulary.of(["café"]).encode("CAFE\u0301 tea") == [1, 0]


@settings(max_examples=300, deadline=None)
@given(ASCII | st.text(string.printable) | st.text(AWKWARD) | st.text("🇫🇷\u0600\u0301"))
def test_words_are_split_as_released(text):
    found = list(AS_RELEASED.finditer(text))
    assert spans(text) == [match.span() for match in found]
    assert words(text) == [unicodedata.normalize("NFC", match[0].lower()) for match in found]


@pytest.mark.parametrize("form", ["NFC", "NFKC"])
@settings(deadline=None)
@given(text=st.text(AWKWARD, min_size=65) | st.text(ACCENTS + "a", min_size=65))
def test_a_long_text_is_normalised_as_a_short_one_is(form, text):
    assert normalize(form, text) == unicodedata.normalize(form, text)
