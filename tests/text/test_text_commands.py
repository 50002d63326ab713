"""The text commands: what they print and write, and what they refuse."""

import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import fails, says, succeeds
from texts import SAMPLE, TINY, tiny
from torch.testing import assert_close

from sase_fast import _memory
from sase_fast.text import TextModel, _spool, train

WRITERS = "embed", "heatmap"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text") / "new" / "model"
    succeeds("train", SAMPLE, "--dev", SAMPLE, "--epochs", 40, "--out", folder)
    return folder


def test_the_commands_agree(folder, tmp_path):
    result = json.loads(succeeds("evaluate", folder, SAMPLE, "--json"))
    assert result["rows"] == 32
    assert result["accuracy"] > 0.9
    rows = [json.loads(line) for line in succeeds("predict", folder, SAMPLE).splitlines()]
    right = [row["label"] == ["good", "bad"][i % 2] for i, row in enumerate(rows)]
    assert sum(right) / 32 == result["accuracy"]
    succeeds("embed", folder, SAMPLE, "--out", tmp_path / "m.npy")
    alone = TextModel.load(folder).embed([rows[5]["text"]])
    assert_close(torch.from_numpy(np.load(tmp_path / "m.npy"))[5:6], alone)
    Path("a.txt").write_text("fine")
    assert "an input" in fails("embed", folder, "a.txt", "--out", "a.txt")
    assert "not a saved model" in fails("predict", tmp_path, SAMPLE)
    (tmp_path / "new.csv").write_text("text,label\nfine,so-so\n")
    assert "line 2: the label 'so-so'" in fails("evaluate", folder, tmp_path / "new.csv")


def test_pairs_with_vectors_and_remembered_columns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{a};{b};{'same' if a == b else 'other'}" for a in "xy" for b in "xy"]
    Path("p.csv").write_text("\n".join(["P;H;Gold", *rows * 4]))
    Path("v.txt").write_text("x 1 0 2\ny 0 -2 1\n")
    columns = "--text-column", "p", "--pair-column", "h", "--label-column", "gold"
    succeeds(
        "train",
        "p.csv",
        *columns,
        "--vectors",
        "v.txt",
        "--head",
        "pruned",
        "--epochs",
        40,
        "--out",
        "m",
    )
    assert json.loads(succeeds("evaluate", "m", "p.csv", "--json"))["accuracy"] == 1
    succeeds("embed", "m", "p.csv", "--out", "m.npy")
    assert np.load("m.npy").shape == (16, 2, 4, 128)
    succeeds("heatmap", "m", "p.csv", "--out", "m.html")
    assert Path("m.html").read_text("utf-8").count("<p dir") == 32


def predictions(*arguments, stdin=None):
    return [json.loads(line) for line in succeeds("predict", *arguments, stdin=stdin).splitlines()]


FORMS = {
    "news.csv": (
        '"{0}","title","{1}"',
        ["--no-header", "--label-column", "1", "--text-column", "3"],
    ),
    "yelp.csv": ('"{0}","{1}"', ["--no-header"]),
    "stsa.binary.train": ("{0} {1}", ["--no-header"]),
    "last.txt": ("{1}\t{0}", ["--no-header", "--label-column", "2"]),
    "cooking.train": ("__label__{0} {1}", []),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_public_data_set_gives_the_same_model_and_results(name):
    rows, (form, flags) = [("1", "a warm, funny film"), ("0", "so dull")] * 2, FORMS[name]
    Path(name).write_text("".join(form.format(*row) + "\n" for row in rows))
    Path("clean.csv").write_text("label,text\n" + "".join(f'{a},"{b}"\n' for a, b in rows))
    succeeds("train", "clean.csv", "--dev", "clean.csv", "--epochs", 2, "--out", "clean")
    succeeds("train", name, "--dev", name, *flags, "--epochs", 2, "--out", "m")
    for command in ("predict", "evaluate"):  # for which the model remembers the numbers
        assert succeeds(command, "m", name, *flags[:1]) == succeeds(command, "clean", "clean.csv")


def test_standard_input_has_a_text_on_each_line(folder):
    texts = ["text,label", "Text, me maybe", "très bon", '"so']
    piped = "\ufeff" + "\r\n".join(texts)
    assert [row["text"] for row in predictions(folder, "-", stdin=piped.encode())] == texts
    succeeds("embed", folder, "-", "--out", "m.npy", stdin=piped.encode())
    assert_close(torch.from_numpy(np.load("m.npy")), TextModel.load(folder).embed(texts))
    assert "if it is a header" in says("predict", folder, "-", stdin="label,text\n1,a")
    for table in ("label,text\n1,a", '{"text": "a"}'):
        assert predictions(folder, "-", "--text-column", "text", stdin=table)[0]["text"] == "a"
    assert "standard input has no rows" in fails("predict", folder, "-", stdin="")
    assert "standard input, line 2" in fails("predict", folder, "-", stdin=b"a\n\xe9\n")


def test_kept_columns(folder):
    Path("a.csv").write_text('{id},text,label\n007,fine,"é ""x"""\n', "utf-8")
    (row,) = predictions(folder, "a.csv", "--keep-column", "{id}", "--keep-column", "label")
    assert row == {"{id}": "007", "input_label": 'é "x"'} | predictions(folder, "a.csv")[0]
    assert "--keep-column chooses another" in fails("predict", folder, "a.csv", "--keep-column=id")

    ids = [7, "7", None, 2**70, {"a": [1.5]}]
    Path("a.jsonl").write_text("\n".join(json.dumps({"text": "a", "id": i}) for i in ids))
    assert [row["id"] for row in predictions(folder, "a.jsonl", "--keep-column", "id")] == ids
    Path("a.jsonl").write_text('{"text": 1.50, "id": [1.10, 1e400]}')
    printed = succeeds("predict", folder, "a.jsonl", "--keep-column", "id")
    assert printed.startswith('{"id": [1.10, 1e400], ')
    assert printed.endswith('"text": "1.50"}\n')

    (row,) = predictions(folder, "-", "--no-header", "--keep-column", "1", stdin="x9\tso, so")
    assert (row["1"], row["text"]) == ("x9", "so, so")


def test_a_prediction_is_what_the_model_gives():
    labels, texts = ['{0} "é"', "\\"], ['a "{}" \\ 好', "b"]
    (model := train(texts, labels, TINY, progress=False)).save("m")
    for row, text in zip(predictions("m", "-", stdin="\n".join(texts)), texts, strict=True):
        chances = dict(zip(model.labels, model.probabilities([text])[0].tolist(), strict=True))
        label, close = model.predict([text])[0], pytest.approx(chances, abs=1e-6)
        assert row == {"label": label, "probabilities": close, "text": text}


def test_evaluate_reports_the_overlap(folder):
    model, cosines = TextModel.load(folder), []
    for row in succeeds("predict", folder, SAMPLE).splitlines():
        (side,) = model._encode([json.loads(row)["text"]])
        a = model.network.encoder(side.padded(), side.lengths, return_attention=True)[1][0]
        cosines += [torch.cosine_similarity(a[i], a[j], 0) for i in range(4) for j in range(i)]
    overlap = json.loads(succeeds("evaluate", folder, SAMPLE, "--json"))["overlap"]
    assert overlap == pytest.approx(torch.stack(cosines).mean().item(), abs=1e-5)
    assert f"hop overlap {overlap:.2f}" in succeeds("evaluate", folder, SAMPLE)


@pytest.mark.parametrize("change", [("--hops", 1), ("--pooling", "max")])
def test_one_row_has_no_overlap(change):
    succeeds("train", SAMPLE, "--epochs", 1, "--out", "m", *change)
    assert json.loads(succeeds("evaluate", "m", SAMPLE, "--json"))["overlap"] is None


def test_a_spreadsheets_export_with_unlabelled_rows():
    rows = ["Reviews 2024\t", "\t", "text\tlabel", *["très bon\tpos", "nul\tneg"] * 2, "bof\t-"]
    Path("a.txt").write_text("\n".join(rows), "utf-16")
    assert "--encoding utf-16" in fails("train", "a.txt", "--out", "m")
    file = "a.txt", "--encoding", "utf-16"
    printed = says("train", *file, "--epochs", 1, "--out", "m")
    assert "a.txt: 5 rows, 3 labels\n  'pos': 2\n  'neg': 2\n  '-': 1\n" in printed
    assert "line 8: the label '-' often stands for no label" in printed

    succeeds("train", *file, "--dev", "a.txt", "--skip-label", "-", "--epochs", 1, "--out", "m")
    assert TextModel.load("m").labels == ["neg", "pos"]
    assert "--skip-label -" in fails("evaluate", "m", *file)
    assert json.loads(succeeds("evaluate", "m", *file, "--skip-label", "-", "--json"))["rows"] == 4
    assert json.loads(succeeds("predict", "m", *file).splitlines()[0])["text"] == "très bon"


@pytest.mark.parametrize("command", WRITERS)
def test_no_output_replaces_a_models_files(command):
    tiny().save("m")
    tiny(1).save("other")
    if os.name == "posix":  # on Windows a link needs a privilege
        Path("link").symlink_to(next(Path("m").glob("weights*")))
    for path in [*Path("m").iterdir(), *Path("other").iterdir(), *Path().glob("link")]:
        before = path.read_bytes()
        assert f"{path}: it is part of a saved model" in fails(command, "m", SAMPLE, "--out", path)
        assert path.read_bytes() == before
    succeeds(command, "m", SAMPLE, "--out", "m/beside")


@pytest.mark.parametrize("command", WRITERS)
@pytest.mark.posix
def test_an_output_stays_the_kind_of_file_that_it_was(folder, command):
    def write(name):
        return succeeds(command, folder, SAMPLE, "--out", name)

    Path("private").touch(0o600)
    Path("link").symlink_to("private")
    write("link")
    assert Path("link").is_symlink()
    assert stat.S_IMODE(os.stat("private").st_mode) == 0o600

    os.mkfifo("pipe")
    with ThreadPoolExecutor() as threads:
        received = threads.submit(Path("pipe").read_bytes)
        write("pipe")
    assert Path("pipe").is_fifo()
    assert received.result() == Path("private").read_bytes() != b""


@pytest.mark.posix
def test_standard_output_is_added_to(folder, capfd):
    os.write(1, b"earlier")  # capfd has made it a file
    succeeds("heatmap", folder, SAMPLE, "--out", "/dev/stdout")
    assert capfd.readouterr().out.startswith("earlier<!doctype html>")


def test_a_file_in_a_closed_folder_is_written_only_once_the_work_is_done(folder, monkeypatch):
    Path("out").write_text("earlier")
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK or not Path(path).is_dir())
    broken = tiny()
    broken.network.encoder.embedding.weight.data.fill_(torch.nan)
    broken.save("broken")
    assert "not finite" in fails("embed", "broken", SAMPLE, "--out", "out")
    assert Path("out").read_text() == "earlier"
    succeeds("embed", folder, SAMPLE, "--out", "out")
    assert len(np.load("out")) == 32


@pytest.mark.parametrize("command", WRITERS)
@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("locked", "it is read-only"),
        ("none/out", "there is no folder none"),
        ("locked/out", "there is no folder locked"),
        (".", "it is a folder"),
        ("x" * 300, "File name too long" if os.name == "posix" else ""),
    ],
)
def test_an_output_is_checked_before_the_work(command, path, cause):
    Path("locked").touch(0o444)
    assert f"cannot write {Path(path)}: {cause}" in fails(
        command, "no model", SAMPLE, "--out", path
    )


@pytest.mark.parametrize(
    "path", ["file", "file/m", pytest.param("locked", marks=pytest.mark.posix), "x" * 300]
)
def test_a_models_folder_is_checked_before_the_work(path):
    Path("file").touch()
    Path("locked").mkdir(0o555)
    assert f"cannot save to {Path(path)}" in fails("train", "no file.csv", "--out", path)


def test_a_bad_last_row_stops_a_command_before_any_output(folder):
    Path("a.csv").write_text("text\n" + "fine\n" * 9000 + "a,b\n")
    Path("m.npy").write_text("earlier")
    assert "line 9002" in fails("embed", folder, "a.csv", "--out", "m.npy")
    assert Path("m.npy").read_text() == "earlier"


def test_results_do_not_depend_on_how_a_file_is_cut(folder, monkeypatch):
    def results():
        succeeds("embed", folder, SAMPLE, "--out", "m.npy")
        labels = [json.loads(x)["label"] for x in succeeds("predict", folder, SAMPLE).splitlines()]
        return np.load("m.npy"), labels, succeeds("evaluate", folder, SAMPLE)

    whole = results()
    monkeypatch.setattr(_spool, "_CHUNK_ROWS", 5)
    in_parts = results()
    assert_close(in_parts[0], whole[0])
    assert in_parts[1:] == whole[1:]


PEAK = """
import sys
from sase_fast._cli import app
from sase_fast._profiler.memory import peak_resident_bytes
for file in "few.csv", "many.csv":
    app([sys.argv[1], "m", file, *sys.argv[2:]], standalone_mode=False)
    print("peak", peak_resident_bytes())
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", [("evaluate",), ("embed", "--out", os.devnull)])
@pytest.mark.posix
def test_memory_does_not_grow_with_the_rows(python, command):
    tiny(hops=30, lstm_units=16).save("m")  # 150,000 embeddings are 550 MiB
    for name, rows in (("few.csv", 30_000), ("many.csv", 150_000)):
        Path(name).write_text("text,label\n" + "a b c a b c,x\n" * rows)
    printed = python("-c", PEAK, *command).stdout.splitlines()
    few, many = (int(line.split()[1]) for line in printed if line.startswith("peak"))
    assert many - few < 40 * 2**20


@pytest.mark.parametrize(
    "size", [("--hops", 100_000), ("--lstm-units", 10**6), ("--attention-dim", 10**30)]
)
def test_sizes_that_cannot_fit(size):
    if "WINEPREFIX" in os.environ and size[1] >= 2**63:
        pytest.skip("under Wine, torch.empty itself crashes on such a size")
    assert "memory" in fails("train", SAMPLE, "--out", "m", *size)
    assert not Path("m").exists()


def test_embedding_too_much_at_once_is_refused(monkeypatch):
    model = tiny(hops=300, lstm_units=100)
    monkeypatch.setattr(_memory, "available", lambda device: 2**28)
    with pytest.raises(ValueError, match=r"embedding 2,000 texts at once needs about 0\.4 GiB"):
        model.embed(["a"] * 2000)
