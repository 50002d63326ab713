"""The paper's networks, and their training."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from drawing import quick_and_slow
from texts import SAMPLE, TINY, tiny
from torch.nn.utils import rnn
from torch.testing import assert_close

from sase_fast.text import PRESETS, Classifier, Encoder, _datasets, train
from sase_fast.text._lazy_adam import LazyAdam
from sase_fast.text._metrics import Metrics, _overlap
from sase_fast.text._rows import Table
from sase_fast.text._trainer import Trainer, _Dropout

REVIEWS = _datasets.read(Table(SAMPLE), {"text": ["text"], "label": ["label"]})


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
    lstm.load_state_dict(encoder.lstm.state_dict())
    tokens, lengths = torch.randint(9, (2, 6)), torch.tensor([6, 3])
    packed = rnn.pack_padded_sequence(encoder.embedding(tokens), lengths, batch_first=True)
    assert_close(encoder(tokens, lengths), encoder.pool(lstm(packed)[0], return_penalty=True))


def test_the_pruned_head_has_the_papers_size():
    head = Classifier(2, 5, replace(PRESETS["yelp"], head="pruned")).head[1]
    assert (head.by_row.shape, head.by_column.shape) == ((30, 600, 150), (600, 30, 10))
    assert head(torch.randn(2, 30, 600)).shape == (2, 30 * 150 + 600 * 10)


def test_the_seed_and_the_penalty_count():
    first, same, other, penalised = (
        m.embed(["a b c"]) for m in (tiny(), tiny(np.int64(0)), tiny(1), tiny(penalty=50.0))
    )
    assert torch.equal(first, same)
    assert not torch.equal(first, other)
    assert not torch.equal(first, penalised)


@pytest.mark.parametrize("pairs", [False, True])
def test_putting_steps_off_gives_adams_result(monkeypatch, pairs):
    texts = list(zip(REVIEWS[0], reversed(REVIEWS[0]), strict=True)) if pairs else REVIEWS[0]
    settings = replace(PRESETS["pairs" if pairs else "small"], batch_size=2, epochs=3)

    def table(**changes):
        model = train(texts, REVIEWS[1], replace(settings, **changes), progress=False)
        return model.network.encoder.embedding.weight

    lazy = table()
    monkeypatch.setattr(Trainer, "_lazy_adam", lambda *_: None)
    dense, start = table(), table(learning_rate=0.0)
    assert (lazy - dense).norm() < 0.01 * (dense - start).norm()


def test_lazy_adam_is_exact_where_epsilon_is_negligible():
    weights = [torch.ones(9, 2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    means = [torch.zeros(9, 2, dtype=torch.float64) for _ in range(2)]
    adams = [torch.optim.Adam([weight], 0.01, eps=1e-18) for weight in weights]

    def step(i, ids, share):
        adams[i].zero_grad()
        (weights[i][ids] * 3).sin().sum().backward()
        adams[i].step()
        means[i].lerp_(weights[i].data, share)

    for _ in range(2):
        lazy = LazyAdam(adams[1], weights[1], means[1], steps=40)
        for t in range(40):
            ids, share = torch.randint(1, 8, (2,)), 1 / min(t + 1, 10)
            step(0, ids, share)
            with lazy.step([ids], share):
                step(1, ids, share)
        lazy.finish()
    assert_close(weights[1], weights[0], rtol=0, atol=1e-10)
    assert_close(means[1], means[0], rtol=0, atol=1e-10)


@pytest.mark.parametrize("p", [0.0, 0.1, 0.5, 0.9])
def test_dropout_has_its_rate_and_keeps_the_mean(p):
    x = torch.ones(999, 1001, requires_grad=True)
    y = _Dropout(p, np.random.SFC64(0))(x)
    assert (y == 0).float().mean().item() == pytest.approx(p, abs=0.002)
    assert y.max().item() == pytest.approx(1 / (1 - p), rel=1e-4)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def scores_on_the_reviews(model):
    metrics = Metrics(model)
    metrics.add(model._encode(REVIEWS[0]), [model.labels.index(label) for label in REVIEWS[1]])
    return metrics


def test_overlap_is_the_mean_cosine_between_two_hops():
    assert _overlap(torch.eye(3)) == 0
    assert _overlap(torch.full((3, 5), 0.2)) == pytest.approx(1)
    assert _overlap(torch.tensor([[1, 0], [0.5, 0.5], [0, 1]])) == pytest.approx(2**0.5 / 3)


@pytest.mark.slow
def test_by_default_the_hops_differ():
    default, unpenalised = (
        scores_on_the_reviews(train(*REVIEWS, replace(settings, epochs=150), progress=False))
        for settings in (PRESETS["small"], replace(PRESETS["small"], penalty=0.0))
    )
    assert default.accuracy == 1
    assert default.overlap < 0.5 < unpenalised.overlap


@pytest.mark.parametrize("name", quick_and_slow("snli", "age", "yelp"))
def test_the_papers_presets_learn(name):
    narrow = replace(PRESETS[name], lstm_units=16, attention_dim=16, hidden_units=64, epochs=60)
    assert scores_on_the_reviews(train(*REVIEWS, narrow, progress=False)).accuracy > 0.9


@pytest.mark.parametrize("with_dev", [False, True])
def test_a_model_that_learned_nothing_is_pointed_out(caplog, with_dev):
    dev = REVIEWS if with_dev else None
    train(*REVIEWS, replace(PRESETS["small"], epochs=30), dev=dev, progress=False)
    assert not caplog.text
    same_texts = ["a"] * 3, ["good", "bad", "good"]
    train(*same_texts, TINY, dev=dev and same_texts, progress=False)
    assert "no better than the majority label" in caplog.text
    assert "'good' is on 66.7%" in caplog.text


@pytest.mark.parametrize("optimiser", ["adam", "sgd", "adagrad"])
@pytest.mark.parametrize("epochs", [1, 3])
def test_divergence_is_an_error(optimiser, epochs):
    with pytest.raises(ValueError, match="diverged in epoch 1; lower the learning rate"):
        tiny(learning_rate=1e30, optimiser=optimiser, epochs=epochs)


@pytest.mark.parametrize("method", ["predict", "probabilities", "embed", "heatmap"])
def test_a_model_that_was_stored_diverged_gives_no_nan(method):
    model = tiny()
    model.network.encoder.embedding.weight.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="not finite"):
        getattr(model, method)(["a"])


@pytest.mark.parametrize("texts", [["", " "], [("a", ""), ("b", "")]])
def test_texts_that_are_all_empty(texts):
    with pytest.raises(ValueError, match="every text of the training data is empty"):
        train(texts, ["x", "y"], TINY, progress=False)
