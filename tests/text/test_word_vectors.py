"""Files of word vectors give the same vectors in every form, or an error that names the place."""

import gzip
import struct

import numpy as np
import pytest

from sase_fast.text import _vectors
from sase_fast.text._vocabulary import Vocabulary


def binary(*entries, end=b"\n"):
    rows = (word + b" " + struct.pack(f"<{len(row)}f", *row) + end for word, *row in entries)
    return b"%d %d\n" % (len(entries), len(entries[0]) - 1) + b"".join(rows)


def vectors(tmp_path, content):
    (tmp_path / "v.txt").write_bytes(content)
    return [*_vectors.read(tmp_path / "v.txt", Vocabulary.of(["a a b c"])).values()]


@pytest.mark.parametrize(
    "content",
    [
        b"A 9 9\na 1 2 \r\n\n. . . 0 0\nB 3 -4e-1\n",
        b"\xef\xbb\xbf2 2\r\na 1 2\r\nb 3 -0.4",
        b"caf\xc3 0 0\na 1 2\nb 3 -0.4\n",
        b"a  1  2\nb 3   -0.4\n",
        b"a\t1\t2\t\nb 3 -0.4\t\n",
        b"a 1 2\rb 3 -0.4\r",
        b"x\0 0 0\nx\ry 0 0\na 1 2\nb 3 -0.4",
        "3 2\nnew yörk 0 0\na 1 2\nb 3 -0.4".encode(),
        b"2 2\ra 1 2\rb 3 -0.4\r",
        b"3 2\n\xc3\xa9 0 0\n\na 1 2\nb 3 -0.4",
        binary((b"</s>", 0.1, 0.2), (b"a", 1, 2), (b"b", 3, -0.4)),
        binary((b"a", 1, 2), (b"b", 3, -0.4), end=b""),
    ],
)
def test_word_vectors(tmp_path, content):
    np.testing.assert_allclose(vectors(tmp_path, content), [[1, 2], [3, -0.4]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a 1 2\nb 1.5 3 4\n", "line 2, is no word vector: it has more than the 2 numbers"),
        (b"a 1 2\nb 3\n", "1 numbers, expected 2"),
        (b"a 1 2\nb nan 3\n", "not finite"),
        (b"3 2\na 1 2\nb 3 4\n", "has 2 vectors, and its first line says 3"),
        (b"x 1 2\n", "for none of the training words"),
        (b"a 1 2\nb 1e-5 3 4\n", "line 2, is no word vector: it has more than the 2"),
        (b"a 1 2\nb 3 " + b"x" * 999, r"line 2, is no word vector: 'x{39}\.\.\.' is not a number"),
        (binary((b"a", 1, 2), (b"b", 3, 4))[:-3], "entry 2, is no word vector: the file is cut"),
        (binary((b"a", 1, 2), (b"b", 3, np.inf)), "entry 2, is no word vector: a number is not"),
        (gzip.compress(b"a 1 2", mtime=0), "is compressed with gzip"),
        (struct.pack("<2i", 793712314, 12), "is a fastText model"),
        ("a 1 2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_word_vectors(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        vectors(tmp_path, content)


def test_a_word_that_is_left_out_is_pointed_out(tmp_path, caplog):
    assert len(vectors(tmp_path, b"a 1 2\nb 7 0.3 0.4\nc 1 1\n")) == 2
    assert "left out 1 of 3 words" in caplog.text
    assert "line 2, 'b 7'" in caplog.text


def test_binary_vectors_with_any_bytes_and_across_buffers(tmp_path, monkeypatch):
    monkeypatch.setattr(_vectors, "_BUFFER", 64)
    spaces, line_ends = struct.unpack("<2f", b"    \n\n\n\n")
    entries = [(b"w%d" % i, 0.5, line_ends, spaces) for i in range(40)]
    content = binary(*entries, (b"a", spaces, 1, line_ends))
    assert vectors(tmp_path, content)[0].tolist() == [spaces, 1, line_ends]
