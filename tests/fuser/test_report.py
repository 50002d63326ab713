"""find_poolers: each pooling is fused, or reported with its line, its cause and the mend."""

import linecache

import pytest
import spellings
import torch
from against_eager import fused
from spellings import Model, Spelling, Tagger
from torch import nn
from torch.utils.checkpoint import checkpoint

import sase_fast


def test_find_poolers_names_the_line_and_leaves_no_trace():
    model, x = Tagger(0.5), torch.randn(9, 4, 6)
    state = torch.get_rng_state()
    (found,) = sase_fast.find_poolers(model, x)
    assert (found.fused, found.file) == (True, spellings.__file__)
    assert ".softmax(1)" in linecache.getline(found.file, found.line)
    assert found.sizes == {"B": 4, "n": 9, "d": 6, "da": 50, "r": 1, "dv": 6}
    assert "softmax(1)" in str(found)
    assert torch.equal(state, torch.get_rng_state())
    assert model.norm.num_batches_tracked == 0


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("over hops", "over hops"), ("weak fill", "-20 does not mask"), ("per channel", "channel")],
)
def test_find_poolers_explains_a_near_miss(fault, reason):
    model = Model(Spelling(sizes=(4, 4, 4, 4, 4), look_alike=fault))
    (found,) = sase_fast.find_poolers(model, *model.example())
    assert not found.fused
    assert reason in found.reason


class Plain(nn.Module):
    def __init__(self, activation=nn.Tanh):
        super().__init__()
        self.rnn = nn.LSTM(6, 6, batch_first=True)
        self.score = nn.Sequential(nn.Linear(6, 5), activation(), nn.Linear(5, 2))

    def forward(self, h, mask):
        return self.score(h).softmax(1).mT @ h


class BreakBefore(Plain):
    def forward(self, h, mask):
        s = self.score(h)
        if mask.any():
            s = s.masked_fill(~mask[:, :, None], -1e9)
        return s.softmax(1).mT @ h


class BreakAfter(Plain):
    def forward(self, h, mask):
        a = self.score(h).softmax(1)
        if mask.all():
            h = h * 2
        return a.mT @ h


class InALoop(Plain):
    def forward(self, h, mask):
        for _ in range(2):
            h = self.rnn(h)[0]
        return self.score(h).softmax(1).mT @ h


class PartlyCheckpointed(Plain):
    def forward(self, h, mask):
        return checkpoint(self.score, h, use_reentrant=False).softmax(1).mT @ h


class Checkpointed(Plain):
    def forward(self, h, mask):
        return checkpoint(super().forward, h, mask, use_reentrant=False)


class Disabled(Plain):
    @torch.compiler.disable
    def forward(self, h, mask):
        return self.score(h).softmax(1).mT @ h


def compiled_in_place(backend):
    model = Plain()
    model.compile(backend=backend)
    model(*example())
    return model


def example():
    return torch.randn(3, 7, 6), torch.ones(3, 7, dtype=torch.bool)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (BreakBefore, ["graph break", "`if mask.any():`", "move it before"]),
        (BreakAfter, ["graph break", "`if mask.all():`", "after the weighted sum"]),
        (InALoop, ["recurrent layer", "`h = self.rnn(h)[0]`", "a function of its own"]),
        (PartlyCheckpointed, ["checkpoint all of it"]),
        (lambda: Plain(nn.LeakyReLU), ["leaky_relu", "tanh, ReLU or"]),
        (lambda: compiled_in_place("eager"), ["already compiled", "sase_fast_eager"]),
        (Disabled, ["torch.compiler.disable"]),
    ],
)
def test_no_silent_miss(calls, make, words):
    model = make()
    (found,) = sase_fast.find_poolers(model, *example())
    assert (found.fused, found.file) == (False, __file__)
    assert ".softmax(1)" in found.source
    assert all(word in found.reason for word in words), found.reason
    fused(model)(*example())
    assert not calls


@pytest.mark.parametrize(
    "make", [Checkpointed, lambda: compiled_in_place("sase_fast_eager"), lambda: fused(Plain())]
)
def test_what_is_reported_as_fused_is(calls, make):
    model = make()
    assert [found.fused for found in sase_fast.find_poolers(model, *example())] == [True]
    calls.clear()
    fused(model)(*example())
    assert len(calls) == 1


class Spelt(Plain):
    def __init__(self, pool):
        super().__init__()
        self.pool = pool

    def forward(self, h, mask):
        return self.pool(self.score(h), h, mask[:, :, None])


def masked_in_a_loop(s, h, real):
    keep = torch.ones_like(real)
    for i, length in enumerate(real.sum((1, 2))):
        keep[i, length:] = False
    return s.masked_fill(~keep, -1e9).softmax(1).mT @ h


def renormalised(s, h, real):
    a = s.softmax(1) * real
    return (a / a.sum(1, keepdim=True)).mT @ h


def penalty_and_break(s, h, real):
    a = s.softmax(1)
    penalty = (a.mT @ a).sum()
    return a.mT @ (h * 2 if real.all() else h), penalty


def break_and_other_checkpoint(s, h, real):
    s = s * 2 if real.all() else s
    return s.softmax(1).mT @ checkpoint(torch.sin, h, use_reentrant=False)


@pytest.mark.parametrize(
    ("pool", "word"),
    [
        (lambda s, h, _: s.log_softmax(1).exp().mT @ h, "torch.softmax"),
        (lambda s, h, _: (s - s.logsumexp(1, True)).exp().mT @ h, "torch.softmax"),
        (lambda s, h, _: (s.exp() * s.exp().sum(1, True).reciprocal()).mT @ h, "torch.softmax"),
        (lambda s, h, _: s.exp().mT @ h / s.exp().sum(1)[..., None], "torch.softmax"),
        (lambda s, h, _: nn.functional.layer_norm(s, [2]).softmax(1).mT @ h, "layer_norm"),
        (lambda s, h, _: nn.functional.normalize(s.exp(), 1).mT @ h, "hand-written softmax"),
        (masked_in_a_loop, "a function of its own"),
        (renormalised, "before the softmax"),
        (penalty_and_break, "graph break"),
        (break_and_other_checkpoint, "graph break"),
    ],
)
def test_the_cause_is_the_true_one(pool, word):
    (found,) = sase_fast.find_poolers(Spelt(pool), *example())
    assert word in found.reason


@pytest.mark.parametrize(
    ("pool", "verdicts"),
    [
        (lambda s, h, _: (s / h.mean().exp()).softmax(1).mT @ h, [True]),
        (
            lambda s, h, m: s.softmax(1).mT @ torch.cond(m.any(), torch.sin, torch.cos, (h,)),
            [False],
        ),
        (lambda s, h, _: s.softmax(-1).mean(0), []),
    ],
)
def test_a_record_for_each_pooling_and_no_other(pool, verdicts):
    assert [found.fused for found in sase_fast.find_poolers(Spelt(pool), *example())] == verdicts


def test_the_mend_for_a_loop_works():
    class Mended(Plain):
        def encode(self, h):
            for _ in range(2):
                h = self.rnn(h)[0]
            return h

        def forward(self, h, mask):
            return super().forward(self.encode(h), mask)

    assert [found.fused for found in sase_fast.find_poolers(Mended(), *example())] == [True]


def test_other_softmaxes_are_no_near_misses():
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    model = nn.Sequential(layer, layer, nn.Tanh(), nn.Linear(6, 3), nn.Softmax(-1))
    assert sase_fast.find_poolers(model, example()[0]) == []


@pytest.mark.parametrize(
    ("make", "count"), [(Plain, 0), (BreakBefore, 1), (lambda: Plain(nn.ELU), 1)]
)
def test_a_backend_says_once_that_it_found_nothing(make, count, recwarn):
    model = fused(make())
    for n in (7, 7, 8, 9):
        model(torch.randn(3, n, 6), torch.ones(3, n, dtype=torch.bool))
    assert sum("found no pooling" in str(said.message) for said in recwarn) == count


def test_a_pooling_in_a_later_graph_is_not_missed(recwarn):
    class Later(Plain):
        def forward(self, h, mask):
            return super().forward(self.rnn(h.sin())[0], mask)

    model = fused(Later())
    for _ in range(3):
        model(*example())
    assert not any("found no pooling" in str(said.message) for said in recwarn)
