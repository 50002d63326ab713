"""The paper's models, their commands, their page and their folders."""

import html
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import fails, succeeds
from torch.nn.utils import rnn
from torch.testing import assert_close

from sase_fast.text import PRESETS, Classifier, Encoder, Settings, TextModel, train

SAMPLE = Path(__file__).parents[2] / "examples/reviews.csv"
TINY = Settings(embedding_dim=4, lstm_units=3, attention_dim=4, hops=2, hidden_units=5, epochs=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text") / "new" / "model"
    succeeds("train", SAMPLE, "--dev", SAMPLE, "--epochs", 40, "--out", folder)
    return folder


def tiny(seed=0, **changes):
    return train(["a b", "c"], ["x", "y"], replace(TINY, **changes), seed=seed, progress=False)


@pytest.mark.parametrize("pooling", ["attention", "max"])
def test_an_embedding_depends_on_its_own_text_alone(pooling):
    encoder = Encoder(9, replace(TINY, pooling=pooling)).eval()
    tokens, lengths = torch.randint(9, (3, 6)), torch.tensor([6, 2, 0])
    tokens[1, 2:] = -100
    together = encoder(tokens, lengths)[0]
    for i, n in enumerate(lengths):
        assert_close(encoder(tokens[i : i + 1, :n], n[None])[0][0], together[i])
    assert not together[2].any()


def test_the_encoder_is_a_packed_bilstm():
    encoder, lstm = Encoder(9, TINY).eval(), torch.nn.LSTM(4, 3, bidirectional=True)
    reverse = {f"{name}_reverse": t for name, t in encoder.leftward.state_dict().items()}
    lstm.load_state_dict(encoder.rightward.state_dict() | reverse)
    tokens, lengths = torch.randint(9, (2, 6)), torch.tensor([6, 3])
    packed = rnn.pack_padded_sequence(encoder.embedding(tokens), lengths, batch_first=True)
    assert_close(encoder(tokens, lengths), encoder.pool(lstm(packed)[0], return_penalty=True))


def test_the_pruned_head_has_the_papers_size():
    head = Classifier(2, 5, replace(PRESETS["yelp"], head="pruned")).head[1]
    assert (head.by_row.shape, head.by_column.shape) == ((30, 600, 150), (600, 30, 10))
    assert head(torch.randn(2, 30, 600)).shape == (2, 30 * 150 + 600 * 10)


def test_the_seed_and_the_penalty_count():
    first, same, other, penalised = (
        m.embed(["a b c"]) for m in (tiny(), tiny(), tiny(1), tiny(penalty=50.0))
    )
    assert torch.equal(first, same)
    assert not torch.equal(first, other)
    assert not torch.equal(first, penalised)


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
    assert "an input" in fails("embed", folder, SAMPLE, "--out", SAMPLE)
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


def test_markup_stays_text_and_the_page_has_all_of_it():
    texts = ['<script>alert("x")</script> &amp; {{ 1 }}  é\n好', "", "a"]
    view = train(texts, ["<b>", "<i>", "<b>"], TINY, progress=False).heatmap(texts)
    page = str(view)
    assert not re.search("<script|<b>|<i>|https?:", page)
    shown = re.findall(r'(?s)<p dir="auto">(.*?)</p>', page)
    assert [html.unescape(re.sub("<.*?>", "", text)) for text in shown] == texts
    assert "--v0:100;--v1:100;--v2:100;" in shown[2]
    assert html.unescape(re.search(r'(?s)srcdoc="(.*?)"', view._repr_html_())[1]) == page


@pytest.mark.parametrize("renames", [0, 1])
def test_an_interrupted_save_leaves_the_earlier_model(tmp_path, monkeypatch, renames):
    first, second, done, rename = tiny(), tiny(1, hops=3), [], Path.replace
    first.save(tmp_path)

    def interrupted(*args):
        if len(done) == renames:
            raise KeyboardInterrupt
        done.append(rename(*args))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupted)
        with pytest.raises(KeyboardInterrupt):
            second.save(tmp_path)
    assert torch.equal(TextModel.load(tmp_path).embed(["a"]), first.embed(["a"]))
    second.save(tmp_path)
    assert torch.equal(TextModel.load(tmp_path).embed(["a"]), second.embed(["a"]))
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors"]


def test_foreign_newer_and_damaged_folders(tmp_path):
    tiny().save(tmp_path)
    next(tmp_path.glob("weights*")).write_bytes(b"cut")
    assert "damaged" in fails("predict", tmp_path, SAMPLE)
    description = tmp_path / "model.json"
    description.write_text(description.read_text().replace('"format": 1', '"format": 2'))
    assert "format 2" in fails("predict", tmp_path, SAMPLE)
    description.write_text("{}")
    assert "not written by sase-fast" in fails("train", SAMPLE, "--out", tmp_path)
    assert description.read_text() == "{}"
