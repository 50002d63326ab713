"""Pretrained word vectors, from a GloVe or word2vec file."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from .._file_kinds import wrong_kind
from ._rows import short
from ._vocabulary import Vocabulary, normalized

_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?\s*(\d{1,18})[ \t]+([1-9]\d{0,5})[ \t]*(?:\r\n?|\n)")
_DECIMAL = re.compile(rb"[-+]?(\d+\.\d+|\d+(\.\d+)?[eE][-+]?\d+)")
_NUMBER, _NOT_TEXT = re.compile(rb"[-+.\deE]+"), re.compile(rb"[^ -~\s]")
_BUFFER = 1 << 20  # bytes, in which the header and the first vector lie
_warn = logging.getLogger("sase_fast").warning


class _Entry(NamedTuple):
    place: str  # as a message names it
    word: bytes
    numbers: list[bytes] | bytes  # as text, or as little-endian float32


class _BadEntry(Exception):
    """A place and a cause."""


def _text_entries(file: BinaryIO, width: int, skip: int, newline: str) -> Iterator[_Entry]:
    """Some of GloVe's words hold spaces, and some files' word is one."""
    source = 1  # the line that gives the width
    with io.TextIOWrapper(file, "latin-1", newline=newline) as lines:  # which keeps the bytes
        for number, text in enumerate(lines, 1):
            line, place = text.encode("latin-1").removeprefix(codecs.BOM_UTF8), f"line {number}"
            if number <= skip or not (parts := line.split()):
                continue
            if b"\0" in parts[-1]:
                raise _BadEntry(place, "it is not UTF-8 text")
            if not width:
                width, source = max(1, len(parts) - 1), number
            words = len(parts) - width
            if words < (0 if line[:1].isspace() else 1):
                cause = f"it has {len(parts) - 1} numbers, expected {width} from line {source}"
                raise _BadEntry(place, cause)
            if words > 1 and _DECIMAL.fullmatch(parts[words - 1]):
                raise _BadEntry(place, f"it has more than the {width} numbers of earlier lines")
            yield _Entry(place, b" ".join(parts[:words]), parts[words:])


def _binary_entries(file: BinaryIO, width: int) -> Iterator[_Entry]:
    """word2vec's: a word, a space, the numbers, and in some files a line end."""
    rest, number = b"", 0
    while more := file.read(_BUFFER):
        rest, start = rest + more, 0
        while 0 <= (space := rest.find(b" ", start)) < len(rest) - 4 * width:
            number, end = number + 1, space + 1 + 4 * width
            yield _Entry(f"entry {number}", rest[start:space].strip(), rest[space + 1 : end])
            start = end
        if len(rest := rest[start:]) > _BUFFER + 4 * width:
            break
    if rest.strip():
        raise _BadEntry(f"entry {number + 1}", "the file is cut short or damaged")


def _is_binary(first: bytes, width: int, newline: bytes) -> bool:
    """The first entry is no line of numbers, and has other bytes than text where they would be."""
    numbers = first.partition(newline)[0].split()[1:][-width:]
    if len(numbers) == width and all(map(_NUMBER.fullmatch, numbers)):
        return False
    return _NOT_TEXT.search(first.partition(b" ")[2][: 4 * width]) is not None


def _entries(file: io.BufferedReader) -> tuple[int, Iterator[_Entry]]:
    """With the number of them that word2vec's header states, or 0."""
    start = file.peek(_BUFFER)
    if kind := wrong_kind(start):
        raise ValueError(f"{file.name} is {kind}")
    if not (header := _HEADER.match(start)):
        return 0, _text_entries(file, 0, 0, "\n" if b"\n" in start else "\r")
    (count, width), newline = map(int, header.groups()), header[0][-1:]
    if _is_binary(start[header.end() :].lstrip(), width, newline):
        file.read(header.end())
        return count, _binary_entries(file, width)
    return count, _text_entries(file, width, header[0].count(newline), newline.decode())


def _vector(entry: _Entry) -> np.ndarray:
    if isinstance(entry.numbers, bytes):
        vector = np.frombuffer(entry.numbers, "<f4").astype(np.float32)
    else:
        values = []
        for number in entry.numbers:
            try:
                values.append(float(number))
            except ValueError:
                shown = short(number.decode(errors="replace"))
                raise _BadEntry(entry.place, f"{shown} is not a number") from None
        with np.errstate(over="ignore"):
            vector = np.array(values, np.float32)
    if not np.isfinite(vector).all():
        raise _BadEntry(entry.place, "a number is not finite")
    return vector


def read(path: Path, vocabulary: Vocabulary) -> dict[int, np.ndarray]:
    """By id. A lower-case entry wins over other cases."""
    found: dict[int, np.ndarray] = {}
    left_out: dict[str, list[str]] = {}  # places, by cause
    count = 0
    try:
        with path.open("rb", _BUFFER) as file:
            assert isinstance(file, io.BufferedReader)
            promised, entries = _entries(file)
            for count, entry in enumerate(entries, 1):
                if count == 1:
                    _vector(entry)  # fails at once on a file of another kind
                try:
                    word = entry.word.decode()
                except UnicodeError:  # word2vec cuts long words inside a character
                    left_out.setdefault("are not UTF-8", []).append(entry.place)
                    continue
                if " " in word:
                    cause = "hold a space, or have too many numbers"
                    left_out.setdefault(cause, []).append(f"{entry.place}, {short(word)}")
                i = vocabulary.ids.get(normalized(word))
                if i is not None and (word in vocabulary.ids or i not in found):
                    found[i] = _vector(entry)
    except _BadEntry as error:
        raise ValueError(f"{path}, {error.args[0]}, is no word vector: {error.args[1]}") from None
    if count < promised:
        raise ValueError(
            f"{path} has {count:,} vectors, and its first line says {promised:,}; "
            "if it was cut short on purpose, correct that line"
        )
    for cause, places in left_out.items():
        share = f"{len(places):,} of {count:,} words"
        _warn(f"{path}: left out {share}, which {cause}; the first is at {places[0]}")
    if not found:
        raise ValueError(f"{path} has a vector for none of the training words")
    if len(found) < (words := len(vocabulary.words) - 1) / 2:
        _warn(f"{path} has vectors for only {len(found):,} of {words:,} words")
    return found
