"""Files as people save them give the same rows, or an error that names the line."""

import re

import numpy as np
import pytest

from sase_fast.text import _datasets
from sase_fast.text._vocabulary import Vocabulary, spans

COLUMNS = {"text": ["text"], "label": ["label"]}
ROWS = ["NA", 'a, "b";\nc', "", "é"], ["0", "1", "0", "1"]
CLEAN = 'label,text\n0,NA\n1,"a, ""b"";\nc"\n0,\n1,é\n'


def read(tmp_path, name, content, columns=COLUMNS, quotes=True):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return _datasets.read(tmp_path / name, columns, quotes)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("a.csv", "sep=,\n" + CLEAN),
        ("a.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        (
            "a.csv",
            "\n,\n" + CLEAN.replace("label,text", "Label, TEXT ").replace("\n0", "\n\n , \n 0"),
        ),
        ("a.csv", 'text;label;\nNA;0;\n"a, ""b"";\nc";1;\n;0;\n;;\né;1;'),
        ("a.tsv", 'id\tlabel\ttext\n1\t0\tNA\n2\t1\t"a, ""b"";\nc"\n3\t0\t\n4\t1\té\n'),
        (
            "a.jsonl",
            '\ufeff{"Text": "NA", "label": 0}\r\n\n{"label": "1", "text": "a, \\"b\\";\\nc"}\n'
            '{"text": "", "label": 0, "more": {"text": 1}}\n{"text": "é", "label": 1}',
        ),
    ],
)
def test_the_same_rows(tmp_path, name, content):
    assert read(tmp_path, name, content) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "label,text\n0,a\n1,b,c\n", "line 3: 3 fields, where the header has 2"),
        ("a.csv", "label,text\n0\n", "line 2: 1 fields"),
        ("a.csv", 'label,text\n0,"a\n1,b\n', "line 2: unexpected end of data"),
        ("a.tsv", 'label\ttext\n0\t"a\n1\tb"\n', "line 2: a quote runs on to line 3"),
        ("a.csv", "label,review\n0,a\n", "line 1: no column is named 'text', among 'label'"),
        ("a.csv", "label,text,Text\n0,a,b\n", "2 columns are named 'text'"),
        ("a.csv", "label,text\n0,a\nlabel,text\n", "line 3: the header stands here again"),
        ("a.csv", "label,text\n,a\n", "line 2: the label is empty"),
        ("a.csv", "label,text\nYes,a\nyes,b\n", "line 3: the label 'yes' is 'Yes' on line 2"),
        ("a.csv", "label,text\n0,a\n1,é\n".encode("cp1252"), "line 3: this is not UTF-8"),
        ("a.csv", CLEAN.encode("utf-16"), "UTF-8"),
        ("a.csv", "label,text\n", "has no rows"),
        ("a.jsonl", '{"text": null, "label": 1}', "line 1: 'text' is null"),
        ("a.jsonl", '[{"text": "a", "label": 1}]', "one JSON object on each line"),
        ("a.xml", "<a/>", "should end in .csv"),
    ],
)
def test_doubtful_files(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(tmp_path, name, content)


def test_rows_that_span_lines_are_pointed_out(tmp_path, caplog):
    read(tmp_path, "a.csv", CLEAN)
    assert "the first at line 3" in caplog.text


def test_a_lone_column_keeps_its_last_comma_or_says_so(tmp_path):
    with pytest.raises(ValueError, match="line 2: 2 fields"):
        read(tmp_path, "a.csv", "text\nso,\n", {"text": ["text"]})


def test_literal_quotes(tmp_path):
    assert read(tmp_path, "a.tsv", 'label\ttext\n0\t"a\n1\tb"\n', quotes=False)[0] == ['"a', 'b"']


def test_the_length_limit(tmp_path):
    assert read(tmp_path, "a.csv", "label,text\n0," + "ab " * 100_000)[0] == ["ab " * 100_000]
    with pytest.raises(ValueError, match="line 2: a text has 100,001 tokens"):
        read(tmp_path, "a.csv", "label,text\n0," + "ab " * 100_001)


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


@pytest.mark.parametrize("header", ["", "\ufeff4 2\r\n"])
def test_word_vectors(tmp_path, header):
    path, vocabulary = tmp_path / "v.txt", Vocabulary.of(["a a b c"])
    path.write_bytes(f"{header}A 9 9\na 1 2 \r\n\n. . . 0 0\nB 3 -4e-1\n".encode())
    np.testing.assert_allclose([*vocabulary.read_vectors(path).values()], [[1, 2], [3, -0.4]])
    path.write_bytes(f"{header}a 1 2\nb 1.5 3 4\n".encode())
    with pytest.raises(ValueError, match="more than the 2 numbers"):
        vocabulary.read_vectors(path)
    path.write_bytes(f"{header}a 1 2\nb 3\n".encode())
    with pytest.raises(ValueError, match="1 numbers, expected 2"):
        vocabulary.read_vectors(path)
