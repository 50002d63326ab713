"""Files as people save them give the same rows, or an error that names the line."""

import re

import numpy as np
import pytest

from sase_fast.text import _datasets, _vectors
from sase_fast.text._labels import Labels
from sase_fast.text._tables import Table
from sase_fast.text._vocabulary import Vocabulary, spans

COLUMNS = {"text": ["text"], "label": ["label"]}
TEXTS = {"text": ["text"]}
ROWS = ["NA", 'a, "b";\nc', "", "é"], ["0", "1", "0", "1"]
CLEAN = 'label,text\n0,NA\n1,"a, ""b"";\nc"\n0,\n1,é\n'


def read(tmp_path, name, content, columns=COLUMNS, labels=None, **said):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return _datasets.read(Table(tmp_path / name, **said), columns, labels)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("a.csv", "sep=,\n" + CLEAN),
        ("a.csv", "Reviews 2024,\n,\n" + CLEAN),
        ("a.csv", "Reviews 2024,Q1\n" + CLEAN),
        ("a.csv", 'Reviews 2024\n\n"Exported on 1 May, 2024"\n' + CLEAN),
        ("a.txt", 'text\tlabel\nNA\t0\n"a, ""b"";\nc"\t1\n\t0\né\t1\n'),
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
        ("a.csv", CLEAN.encode("utf-16"), "--encoding utf-16"),
        ("a.csv", CLEAN.encode("utf-16-le"), "--encoding utf-16"),
        ("a.csv", "Reviews,\n\nlabel,text\n0,a\n1,b,c\n", "line 5: 3 fields"),
        ("a.csv", "label,text\n0,\n1, \n", "the text column is empty in every row"),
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
        read(tmp_path, "a.csv", "text\nso,\n", TEXTS)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-8-sig"])
def test_a_named_encoding(tmp_path, encoding):
    assert read(tmp_path, "a.csv", CLEAN.encode(encoding), encoding=encoding) == ROWS


@pytest.mark.parametrize("encoding", ["klingon", "zip"])
def test_a_name_that_is_no_encoding(tmp_path, encoding):
    with pytest.raises(ValueError, match=f"--encoding is '{encoding}'"):
        read(tmp_path, "a.csv", CLEAN, encoding=encoding)


@pytest.mark.parametrize(
    ("content", "column", "texts"),
    [
        ("text\tlabel\ngood film\tpos\n", None, ["good film"]),
        ("id\tText\n1\tgood film\n", None, ["good film"]),
        ("review\tstars\ngood film\t5\n", "review", ["good film"]),
        ("review\ngood film\n", "review", ["good film"]),
        ("good, bad\n\nso\tso\n", None, ["good, bad", "so\tso"]),
        ('text, and more text\n"so\n', None, ["text, and more text", '"so']),
        ("well, yes\n\ntext\n", None, ["well, yes", "text"]),
        ("id,text\n1,good film\n2,bad film\n", None, ["good film", "bad film"]),
        ("Reviews\n\ntext\tlabel\ngood film\tpos\n", None, ["good film"]),
        ("a\nthe cover, text, label\nb\n", None, ["a", "the cover, text, label", "b"]),
        ("a\n\nphoto\ttext\nso\tso\n", None, ["a", "photo\ttext", "so\tso"]),
        ("a\n\ntext, label\n", None, ["a", "text, label"]),
    ],
)
def test_a_txt_is_a_table_or_a_list(tmp_path, content, column, texts):
    columns = {"text": [column or "text"]}
    assert read(tmp_path, "a.txt", content, columns, named=bool(column))[0] == texts


@pytest.mark.parametrize("content", ["review\tstars\ngood film\t5\n", "text\ngood film\n"])
def test_a_list_that_may_be_a_table_is_pointed_out(tmp_path, caplog, content):
    assert read(tmp_path, "a.txt", content, TEXTS)[0] == content.splitlines()
    assert "if it is a header, pass --text-column" in caplog.text


def test_a_column_that_a_txt_lacks_is_not_ignored(tmp_path):
    with pytest.raises(ValueError, match="no column is named 'review'"):
        read(tmp_path, "a.txt", "good film\nbad film\n", {"text": ["review"]}, named=True)


TWO_EACH = "text,label\na,1\nb,1\nc,café\nd,café\n"


@pytest.mark.parametrize(
    ("more", "suspect"),
    [
        ("Total,2", "line 6: this row looks like a total"),
        ("e,2", "line 6: the label '2' is on this row alone; --skip-label 2"),
        ("e,x\nf,y\ng,z", "line 8: the label 'z' is on this row alone"),
        ("e,café\u200b\nf,café\u200b", "and 'café' on line 4 look alike"),
        ("e,-\nf,-", "line 6: the label '-' often stands for no label; --skip-label -"),
        ("e,1.00\nf,1.00", "line 6: the label '1.00' and '1' on line 2 are one number"),
        ("e,cafe\u0301", "line 6: the label 'cafe\u0301' has another Unicode form on line 4"),
    ],
)
def test_doubtful_labels_are_pointed_out(tmp_path, caplog, more, suspect):
    read(tmp_path, "a.csv", TWO_EACH)
    assert not caplog.text
    read(tmp_path, "a.csv", TWO_EACH + more)
    assert suspect in caplog.text


def test_a_total_in_a_column_that_is_not_read(tmp_path, caplog):
    read(tmp_path, "a.csv", "id,text,label\n1,a,1\n2,b,2\nTotal,,2")
    assert "line 4: this row looks like a total" in caplog.text


def test_a_known_label_in_another_spelling_is_not_one_to_skip(tmp_path):
    with pytest.raises(ValueError, match=r"spell it '1'$"):
        read(tmp_path, "a.csv", "text,label\na,1.0", labels=Labels(known=["0", "1"]))


def test_two_unicode_forms_are_one_class(tmp_path):
    assert set(read(tmp_path, "a.csv", TWO_EACH + "e,cafe\u0301")[1]) == {"1", "café"}
    stored = Labels(known=["1", "cafe\u0301"])
    assert set(read(tmp_path, "a.csv", TWO_EACH, labels=stored)[1]) == {"1", "cafe\u0301"}


def test_skipped_labels(tmp_path, caplog):
    skipping = Labels(skip=["-", ""])
    found = read(tmp_path, "a.csv", TWO_EACH + "e,-\nf,\ng, - ", labels=skipping)
    assert found == read(tmp_path, "a.csv", TWO_EACH)
    assert "left out 2 rows with the label '-'" in caplog.text
    with pytest.raises(ValueError, match="no rows but those"):
        read(tmp_path, "a.csv", TWO_EACH, labels=Labels(skip=["1", "café"]))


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
    ],
)
def test_bad_word_vectors(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        vectors(tmp_path, content)
