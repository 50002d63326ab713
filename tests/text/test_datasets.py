"""Files as people save them give the same rows, or an error that names the line."""

import bz2
import gzip
import re

import pytest

from sase_fast.text import _datasets
from sase_fast.text._labels import Labels
from sase_fast.text._rows import Table

COLUMNS = {"text": ["text"], "label": ["label"]}
TEXTS = {"text": ["text"]}
ROWS = ["NA", 'a, "b";\nc', "", "é"], ["0", "1", "0", "1"]
CLEAN = 'label,text\n0,NA\n1,"a, ""b"";\nc"\n0,\n1,é\n'


def read(tmp_path, name, content, columns=COLUMNS, found=None, **said):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return _datasets.read(Table(tmp_path / name, **said), columns, found)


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
        read(tmp_path, "a.csv", "text,label\na,1.0", found=Labels(known=["0", "1"]))


def test_two_unicode_forms_are_one_class(tmp_path):
    assert set(read(tmp_path, "a.csv", TWO_EACH + "e,cafe\u0301")[1]) == {"1", "café"}
    stored = Labels(known=["1", "cafe\u0301"])
    assert set(read(tmp_path, "a.csv", TWO_EACH, found=stored)[1]) == {"1", "cafe\u0301"}


def test_skipped_labels(tmp_path, caplog):
    skipping = Labels(skip=["-", ""])
    found = read(tmp_path, "a.csv", TWO_EACH + "e,-\nf,\ng, - ", found=skipping)
    assert found == read(tmp_path, "a.csv", TWO_EACH)
    assert "left out 2 rows with the label '-'" in caplog.text
    with pytest.raises(ValueError, match="no rows but those"):
        read(tmp_path, "a.csv", TWO_EACH, found=Labels(skip=["1", "café"]))


def test_literal_quotes(tmp_path):
    assert read(tmp_path, "a.tsv", 'label\ttext\n0\t"a\n1\tb"\n', quotes=False)[0] == ['"a', 'b"']


def test_the_length_limit(tmp_path):
    assert read(tmp_path, "a.csv", "label,text\n0," + "ab " * 100_000)[0] == ["ab " * 100_000]
    with pytest.raises(ValueError, match="line 2: a text has 100,001 tokens"):
        read(tmp_path, "a.csv", "label,text\n0," + "ab " * 100_001)


NUMBERED = {"text": [], "label": []}
FILMS = ["a warm, funny film", "dull, cold"], ["1", "0"]


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.csv", '"1","a warm, funny film"\n"0","dull, cold"\n', {}),
        ("a.csv", "\ufeffsep=;\r\n\r\n1;a warm, funny film;\r\n;;\r\n0;dull, cold;", {}),
        ("a.csv", "1;a warm, funny film\n0;dull, cold", {}),
        ("a.csv", "a warm, funny film|1\ndull, cold|0", {"label": ["2"]}),
        ("a.csv", '1,x,"a warm, funny film"\n0,,"dull, cold"', {"label": ["1"], "text": ["3"]}),
        ("a.csv", '1,"a warm,",funny film\n0,"dull,",cold', {"text": ["2,3"]}),
        ("a.tsv", "1\ta warm, funny film\n0\tdull, cold", {}),
        ("a.txt", "1 a warm, funny film\n\n0  dull, cold ", {}),
        ("a.txt", "1 a warm, funny film\n0 dull, cold", {"label": ["1"], "text": ["2"]}),
        ("a.txt", '1,"a warm, funny film"\n0,"dull, cold"', {}),
        ("a.txt", "a warm, funny film;1\ndull, cold;0", {"text": ["1"]}),
        ("a.train", "1 a warm, funny film\n0 dull, cold", {}),
        (
            "a.csv",
            '1,"a warm, funny film",\n0,"dull, cold",x\n-,y,z',
            {"label": ["1"], "text": ["2"]},
        ),
    ],
)
def test_no_header(tmp_path, name, content, columns):
    columns, labels = NUMBERED | columns, Labels(skip=["-"])
    assert read(tmp_path, name, content, columns, labels, header=False) == FILMS


def test_labels_of_several_words_and_fasttexts_in_a_table(tmp_path):
    found = read(tmp_path, "a.txt", "Very Good,a\nVery Bad,b c", NUMBERED, header=False)
    assert found == (["a", "b c"], ["Very Good", "Very Bad"])
    columns = {"text": ["2"], "label": ["3"]}
    found = read(tmp_path, "a.tsv", "id1\ta b\t__label__1", columns, header=False)
    assert found == (["a b"], ["__label__1"])
    with pytest.raises(ValueError, match="the label '1,great' holds ','"):
        read(tmp_path, "a.txt", "__label__1,great", TEXTS)


def test_a_column_may_be_named_by_a_number(tmp_path):
    assert read(tmp_path, "a.csv", "1,name\nwarm,x", {"text": ["1"]})[0] == ["warm"]


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        (
            "3,title,story",
            {},
            "line 1: rows have 3 columns; choose with --label-column N and --text",
        ),
        ("3,story", {"text": ["3"]}, "rows have 2 columns, and text would be column 3"),
        ("3,story", {"text": ["0"]}, "--text-column is '0'; with --no-header, expected a number"),
        ("3,story", {"text": ["text"]}, "expected a number from 1"),
        ("3,a,b", {"text": ["1,2"], "label": ["1"]}, "columns are the same"),
        ("label,text\n3,story", {}, "line 1: it looks like a header"),
        ("3,a\n4,b,c", {}, "line 2: 3 fields, where most rows have 2"),
        ("3,a,b\n4,b\n3,c", {}, "line 1: 3 fields, where most rows have 2"),
        ("".join(f"text {i},a\n" for i in range(20)), {}, "most rows have a label of their own"),
        ("3,a,,\n4,b,c,", {"label": ["1"], "text": ["2"]}, "line 2: 3 fields"),
    ],
)
def test_doubts_with_no_header(tmp_path, content, columns, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(tmp_path, "a.csv", content, NUMBERED | columns, header=False)


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.csv", '"3","a title","a text"', COLUMNS),
        ("a.csv", '"3","a title","a text"\n"4","b","c"', {"text": ["3"]}),
        ("a.txt", "1 a warm film", COLUMNS),
        ("a.train", "1 a warm film", COLUMNS),
    ],
)
def test_a_missing_header_gets_advice_that_helps(tmp_path, name, content, columns):
    with pytest.raises(ValueError, match="--no-header"):
        read(tmp_path, name, content, columns)


def test_a_first_word_is_left_out_only_if_it_is_a_label(tmp_path, caplog):
    def texts(content, header=False, name="a.txt"):
        model = {"labels": ["0", "1"], "numbers": {"label": "1", "text": "2"}}
        columns = TEXTS if header else {"text": []}
        return read(tmp_path, name, content, columns, header=header, **model)[0]

    assert texts("1 warm\n0 cold") == ["warm", "cold"]
    assert texts("so warm\nso, cold\n1 star") == ["so warm", "so, cold", "1 star"]
    with pytest.raises(ValueError, match="line 3: most rows have one of the model's labels"):
        texts("1 warm\n0 cold\nso so")
    with pytest.raises(ValueError, match="rows have 2 columns; choose with --text-column"):
        texts("warm, yes\ncold, no", name="a.csv")
    assert not caplog.text
    assert texts("1 warm\n0 cold", header=True) == ["1 warm", "0 cold"]
    assert "if they start with labels, pass --no-header" in caplog.text


@pytest.mark.parametrize("name", ["a.txt", "a.train", "a.csv", "a.tsv"])
@pytest.mark.parametrize(
    "content",
    [
        "__label__1 a warm, funny film\n\n__label__0 dull, cold",
        "\ufeff__label__1\ta warm, funny film\r\n__label__0\tdull, cold\r\n",
        "a warm, funny film __label__1\ndull, cold __label__0",
    ],
)
def test_fasttexts_form(tmp_path, name, content):
    assert read(tmp_path, name, content) == FILMS
    assert read(tmp_path, name, content, NUMBERED, header=False) == FILMS
    assert read(tmp_path, name, content, TEXTS)[0] == FILMS[0]


@pytest.mark.parametrize("columns", [COLUMNS, TEXTS])
def test_several_labels_on_a_row(tmp_path, columns):
    with pytest.raises(ValueError, match="line 2: the row has 2 labels, 'b', 'c'"):
        read(tmp_path, "a.txt", "__label__a x\n__label__b __label__c y", columns)


def test_a_list_may_mention_a_label_or_gain_one(tmp_path):
    content = "what __label__x means\n__label__a so"
    assert read(tmp_path, "a.txt", content, TEXTS)[0] == ["what __label__x means", "so"]


@pytest.mark.parametrize("first", ["Text, me maybe", "Text,me", "Text, label, as you like"])
def test_prose_that_could_be_a_header(tmp_path, first):
    more = ", so" * (first.count(",") - 1)
    content = f"{first}\nwarm, funny{more}\ndull, cold{more}"
    with pytest.raises(ValueError, match=f"line 1: '{first}' could be a header or a text"):
        read(tmp_path, "a.txt", content, TEXTS)
    assert read(tmp_path, "a.txt", content, {"text": []}, header=False)[0] == content.split("\n")
    assert read(tmp_path, "a.txt", content, TEXTS, named=True)[0] == ["warm", "dull"]


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.csv", 'label,text,,\n1,a,,\n0,b,"c\nd",\n1\n0,"b"c,,\n0,b,,', "3-4, 5, 6"),
        (
            "a.jsonl",
            '{"text": "a", "label": 1}\n{\n{"text": null, "label": 1}\n{}\n'
            '{"text": "b", "label": 0}',
            "2, 3, 4",
        ),
        ("a.txt", "__label__1 a\n" + "__label__0 __label__1 c\n" * 3 + "__label__0 b", "2, 3, 4"),
    ],
)
def test_bad_rows_are_left_out_and_counted_if_asked(tmp_path, caplog, name, content, lines):
    with pytest.raises(ValueError, match="--skip-bad-rows"):
        read(tmp_path, name, content)
    assert read(tmp_path, name, content, skip_bad_rows=True) == (["a", "b"], ["1", "0"])
    assert f"left out 3 of 5 rows as bad, at line {lines}\n" in caplog.text


def test_an_unclosed_quote_is_never_left_out(tmp_path):
    with pytest.raises(ValueError, match="line 3: unexpected end of data"):
        read(tmp_path, "a.csv", 'label,text\n0,a\n1,"b\n0,c\n', skip_bad_rows=True)


LONG = "word " * 5000


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", ",".join([LONG] * 50)),
        ("a.csv", f"label,text\nA{LONG},a\na{LONG},b"),
        ("a.jsonl", f'{{"label": 1, "text": ["{LONG}"]}}'),
        ("a.jsonl", f'{{"{LONG}": 1}}'),
        ("a.jsonl", '{"label": 1, "text": ' + "[" * 200_000 + "]" * 200_000 + "}"),
        ("a.txt", "__label__abcdefgh " * 5000),
    ],
    ids=range(6),
)
def test_an_error_has_its_line_and_quotes_little(tmp_path, name, content):
    with pytest.raises(ValueError, match=r"line \d: ") as error:
        read(tmp_path, name, content)
    assert len(str(error.value)) < len(str(tmp_path)) + 300


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (gzip.compress(CLEAN.encode()), "compressed with gzip"),
        (bz2.compress(CLEAN.encode()), "compressed with bzip2"),
    ],
    ids=range(3),
)
def test_a_file_of_another_kind_is_named(tmp_path, content, kind):
    with pytest.raises(ValueError, match=kind):
        read(tmp_path, "a.txt", content, TEXTS)
