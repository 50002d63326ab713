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
        model = ReturnsA(replace(spellings.drawn(pick), scale=False, values=False))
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


def test_h_with_no_gradient(calls, sums):
    model = ReturnsA(Spelling())
    h, real = example(model)
    agree(model, (h.detach(), real))
    assert (len(calls), sums) == (1, [])


@pytest.mark.parametrize("sizes", [(3, 7, 6, 5, 4), (2, 5, 6, 5, 12)], ids=["few", "many hops"])
def test_a_profiler_takes_the_call_through_the_op(sums, sizes):
    model = ReturnsA(Spelling(sizes, masking="-1e9"))
    args, compiled = example(model), fused(model)
    agree(model, args, compiled)
    with torch.profiler.profile():
        agree(model, args, compiled)
    assert len(sums) == 2


def test_inside_a_checkpoint(sums):
    model = ReturnsA(Spelling(masking="-1e9"))

    def whole(h, real):
        return checkpoint(model, h, real, use_reentrant=False)

    agree(whole, example(model))
    assert len(sums) == 2


def test_backward_sees_a_write_to_the_attentions_data(sums):
    model = ReturnsA(Spelling())
    (h, real), found = example(model), []
    for call in (fused(model), model):
        m, a = call(h, real)
        a.data.mul_(2)
        found.append(torch.autograd.grad(m.sin().sum(), [h, model.ws1.weight]))
    assert_close(*found)
    assert len(sums) == 1


def test_compiled_autograd(sums):
    model = ReturnsA(Spelling())
    h, real = example(model)
    (expected,) = torch.autograd.grad(model(h, real)[0].sin().sum(), h)
    loss = fused(model)(h, real)[0].sin().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    assert_close(h.grad, expected)
    assert len(sums) == 1


def test_in_bfloat16_the_returned_attention_explains_m():
    """The kernel's scores are float32, and large ones change when the model rounds them."""
    model = ReturnsA(Spelling(bias=True))
    nn.init.constant_(model.ws2.bias, 100)
    h, real = example(model)
    with torch.autocast("cpu"):
        m, a = fused(model)(h, real)
        assert_close(m, a @ h)


def test_a_loss_on_the_attention_does_not_reach_other_values():
    model = ReturnsA(Spelling(values=True))
    fused(model)(*example(model))[1].square().sum().backward()
    assert model.ws1.weight.grad is not None
    assert model.before.weight.grad is None


def test_an_expanded_attention_has_a_gradient_for_each_feature():
    def pool(h, w1, w2):
        a = ((h @ w1).tanh() @ w2).softmax(1).expand_as(h)
        return (a * h).sum(1), a

    args = [torch.randn(shape, requires_grad=True) for shape in ((3, 7, 6), (6, 5), (5, 1))]
    both = (call(*args) for call in (fused(pool), pool))
    assert_close(*(torch.autograd.grad(m.sin().sum(), a) for m, a in both))


def test_one_pooling_feeds_the_next(sums):
    def twice(h, w1, w2):
        a = ((h @ w1).tanh() @ w2).softmax(1)
        m = a.mT @ h
        b = ((m @ w1).tanh() @ w2).softmax(1)
        return b.mT @ m, a, b

    shapes = (3, 7, 6), (6, 5), (5, 4)
    agree(twice, [torch.randn(shape, requires_grad=True) for shape in shapes])
    assert len(sums) == 2
