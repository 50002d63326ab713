"""A model that returns its attention keeps its softmax, and yet gets M from the scorer's call."""

import random
from dataclasses import replace

import pytest
import spellings
import torch
from against_eager import agree, fused, results
from drawing import quick_and_slow
from spellings import Model, Spelling
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from sase_fast._fuser import weighted_sum


@pytest.fixture
def sums(monkeypatch):
    """Each M that the kernel gave to a weighted sum."""
    seen, apply = [], weighted_sum._apply
    monkeypatch.setattr(
        weighted_sum, "_apply", lambda m, *rest: (seen.append(m), apply(m, *rest))[1]
    )
    return seen


class ReturnsA(Model):
    def __init__(self, spelling):
        super().__init__(replace(spelling, extra=""))

    def forward(self, given, real):
        k, h = self.k, spellings.INPUTS[self.k.input][1](given)
        values = self.before(h) if k.values else h
        t = self.steps["activation"](spellings.PROJECTIONS[k.first](h, self.ws1))
        t = t * self.gate(h).sigmoid() if k.gated else t
        s = spellings.PROJECTIONS[k.second](t, self.ws2)
        s = self.steps["masking"](s / 1.5 if k.scale else s, real.unsqueeze(-1))
        a = self.steps["softmax"](s)
        return self.steps["pooling"](a, values), a


def example(model):
    """Every sequence has a real token."""
    h, real = model.example()
    real[..., 0] = True
    return h, real


def derivatives(call, model, h, real):
    """First and second ones, with those of A itself on its padding too."""
    m, a = call(h, real)
    a.register_hook(lambda grad: grad / 2)
    free = [a, h, model.ws1.weight, model.ws2.weight]
    loss = m.mul_(2).sin().sum() + a.square().sum()
    first = torch.autograd.grad(loss, free, retain_graph=True)
    (slope,) = torch.autograd.grad(loss, h, create_graph=True)
    return m, a, *first, *torch.autograd.grad(slope.square().sum(), free)


@pytest.mark.parametrize("count", quick_and_slow(8, 60))
def test_drawn_spellings(sums, count):
    pick = random.Random(count).choice
    for _ in range(count):
        model = ReturnsA(replace(spellings.drawn(pick), scale=False))
        args, compiled = example(model), fused(model, dynamic=pick([False] * 3 + [True]))
        got, expected = (derivatives(call, model, *args) for call in (compiled, model))
        for mine, theirs in zip(got, expected, strict=True):
            assert_close(mine, theirs, rtol=1e-4, atol=1e-4 * theirs.abs().max().item())
    assert len(sums) >= count // 4


@pytest.mark.parametrize("masking", ["-1e9", "-inf"])
def test_an_empty_sequence_gets_the_models_own_sum(sums, masking):
    model = ReturnsA(Spelling(masking=masking))
    (h, real), compiled = example(model), fused(model)
    agree(model, (h, real), compiled)
    real[1] = False
    assert_close(results(compiled, h, real)[:2], model(h, real), equal_nan=True)
    if masking != "-inf":
        agree(model, (h, real), compiled)
    assert len(sums) == 1


@pytest.mark.parametrize(
    "spelling", [Spelling(scale=True), Spelling(masking="added")], ids=["temperature", "added mask"]
)
def test_a_softmax_that_is_not_the_kernels(calls, sums, spelling):
    model = ReturnsA(spelling)
    agree(model, example(model))
    assert (len(calls), sums) == (1, [])


def test_values_with_no_gradient(calls, sums):
    model = ReturnsA(Spelling())
    h, real = example(model)
    agree(model, (h.detach(), real))
    assert (len(calls), sums) == (1, [])


@pytest.mark.parametrize("sizes", [(3, 7, 6, 5, 4), (2, 5, 6, 5, 12)])
def test_through_the_op(sums, sizes):
    """Under a profiler. With many hops, backward has another path if S gets no gradient."""
    model = ReturnsA(Spelling(sizes, masking="-1e9", values=True))
    args, compiled = example(model), fused(model)
    agree(model, args, compiled)
    with torch.profiler.profile():
        agree(model, args, compiled)
    assert_close(
        *(
            torch.autograd.grad(f(*args)[0].sin().sum(), model.before.bias)
            for f in (compiled, model)
        )
    )
    assert len(sums) == 3


def test_inside_a_checkpoint(sums):
    model = ReturnsA(Spelling(masking="-1e9"))

    def whole(h, real):
        return checkpoint(model, h, real, use_reentrant=False)

    agree(whole, example(model))
    assert len(sums) == 2


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_accurate_as_eager(sums, autocast):
    model = ReturnsA(Spelling((8, 40, 32, 16, 4), masking="-inf")).bfloat16().float()
    h, real = example(model)
    h = h.bfloat16().float()
    truth = results(model, h, real)
    model, h = (model, h) if autocast else (model.bfloat16(), h.bfloat16())

    def errors(call):
        wrapped = nn.Module()
        wrapped.model, wrapped.forward = model, torch.autocast("cpu", enabled=autocast)(call)
        return [(x - y).norm() for x, y in zip(results(wrapped, h, real), truth, strict=True)]

    for mine, theirs in zip(errors(fused(model)), errors(model), strict=True):
        assert mine <= 1.5 * theirs
    assert len(sums) == 1


def test_two_attentions_in_one_product(sums):
    def both(h, w1, w2, w3):
        a = ((h @ w1).tanh() @ w2).softmax(1)
        b = ((h @ w1.flip(0)).tanh() @ w3).softmax(1)
        return a.mT @ b, b

    shapes = (3, 7, 6), (6, 5), (5, 2), (5, 4)
    agree(both, [torch.randn(shape, requires_grad=True) for shape in shapes])


def test_one_pooling_feeds_the_next(sums):
    def twice(h, w1, w2):
        a = ((h @ w1).tanh() @ w2).softmax(1)
        m = a.mT @ h
        b = ((m @ w1).tanh() @ w2).softmax(1)
        return b.mT @ m, a, b

    shapes = (3, 7, 6), (6, 5), (5, 4)
    agree(twice, [torch.randn(shape, requires_grad=True) for shape in shapes])
    assert len(sums) == 2
