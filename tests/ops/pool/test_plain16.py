"""On a CPU with AMX some bfloat16 calls run in PyTorch, and keep every promise of the kernel's."""

import random
from dataclasses import replace

import oracle
import pytest
import torch
from oracle import Case
from torch.overrides import BaseTorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from ways import Backend

from sase_fast import StructuredSelfAttention, attention_pool, find_poolers, get_route, optimize
from sase_fast._core.plan_cache import PLANS
from sase_fast._ops.pool import plain16, routes

BF16 = torch.bfloat16
ALL = {"return_attention": True, "return_penalty": True, "return_scores": True}


@pytest.fixture
def ran(monkeypatch, amx):
    amx.update({BF16, torch.float16})
    PLANS.clear()
    calls, pool = [], plain16.pool
    monkeypatch.setattr(plain16, "pool", lambda *args: calls.append(1) or pool(*args))
    return calls


@pytest.fixture
def _at_any_size(monkeypatch, ran):
    monkeypatch.setattr(routes, "amx_is_faster", lambda _, x, *rest: x.h.dtype == BF16)
    yield
    assert ran


def test_which_calls_take_it(ran):
    def route(d, da, r, n=6000, trains=False, h=None, lengths=None, dtype=BF16, **options):
        pool = StructuredSelfAttention(d, da, r, dtype=dtype, **options).requires_grad_(trains)
        h = torch.zeros(d, dtype=dtype).expand(1, n, d) if h is None else h
        name, _ = get_route(pool, h, lengths=lengths).name, ran.clear()
        if n < 10_000:
            pool(h, lengths=lengths)
            assert bool(ran) == (name == "plain")
        return name

    assert route(64, 64, 64) == "plain"
    assert route(64, 64, 8) == route(64, 64, 64, n=5000) == route(64, 64, 64, n=2**22) == "fused"
    assert route(256, 128, 1) == "split"
    assert route(256, 128, 1, trains=True) == "plain"
    assert route(256, 128, 1, h=torch.zeros(256, 6000, dtype=BF16).mT) == "plain"
    assert route(64, 64, 64, lengths=[9]) == "fused"
    assert route(64, 64, 256, lengths=[9]) == "plain"
    assert route(64, 64, 256, dtype=torch.float16) == "fused"
    for options in ({"backend": "cpp"}, {"recompute": True}, {"hidden_dropout": 0.5}):
        assert route(64, 64, 64, **options) == "fused"


@pytest.mark.parametrize("sizes", [(64, 64, 64), (256, 128, 1)], ids=str)
def test_a_checkpoint_takes_it_twice_whoever_watches(ran, sizes):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pool = StructuredSelfAttention(*sizes, dtype=BF16)

        def forward(self, h):
            return checkpoint(self.pool, h, use_reentrant=False).sum()

    model, h = Model(), torch.randn(2, 3000, sizes[0], dtype=BF16)
    with BaseTorchFunctionMode():
        total = model(h)
    total.backward()
    for _ in range(3):
        optimize(model)(h).backward()
    assert len(ran) == 8


def test_a_compiled_call_has_no_break(ran):
    pool, h = StructuredSelfAttention(64, 64, 64, dtype=BF16), torch.randn(2, 3000, 64, dtype=BF16)
    compiled = torch.compile(pool, backend="eager", fullgraph=True)
    assert_close(compiled(h), pool(h), atol=0.02, rtol=0.02)
    assert len(ran) == 1


@pytest.mark.usefixtures("_at_any_size")
@pytest.mark.parametrize("seed", range(40))
def test_the_accuracy_rule(seed):
    case = oracle.drawn_case(random.Random(seed).choice)
    padding = "mask" if case.padding == "packed" else case.padding
    case = replace(case, padding=padding, input_dropout=0, hidden_dropout=0)
    oracle.check(replace(case, dtype=BF16), Backend("auto", "cpu", None))


def test_optimize_leaves_many_hops_to_the_models_own_operations(ran, amx):
    w1, w2, h = (torch.randn(shape, dtype=BF16) for shape in ((64, 64), (64, 64), (2, 9, 64)))

    def model(h):
        return ((h @ w1.T).tanh() @ w2.T).mT.softmax(-1) @ h

    (pooler,) = find_poolers(model, h)
    assert "AMX" in pooler.reason
    amx.clear()
    assert find_poolers(model, h)[0].fused


@pytest.mark.usefixtures("_at_any_size")
def test_a_large_b2_and_a_small_diagonal_lose_nothing():
    h, w1, w2 = inputs(1, 4000)
    b2 = torch.full((3,), 64.0, dtype=BF16, requires_grad=True)
    m, penalty = attention_pool(h, w1, w2 / 9, b2=b2, return_penalty=True)
    assert torch.equal(m, attention_pool(h, w1, w2 / 9))
    assert not torch.autograd.grad(m.sum(), b2)[0].any()
    exact = attention_pool(h.float(), w1.float(), w2.float() / 9, return_penalty=True)[1]
    assert_close(3 - penalty, 3 - exact, rtol=0.02, atol=0)


@pytest.mark.usefixtures("_at_any_size")
def test_the_accuracy_rule_on_a_long_sequence():
    oracle.check(Case(n=5000, dtype=BF16, padding="lengths"), Backend("auto", "cpu", None))


def inputs(*shape):
    return [torch.randn(s, dtype=BF16, requires_grad=True) for s in ((*shape, 6), (5, 6), (3, 5))]


@pytest.mark.usefixtures("_at_any_size")
@pytest.mark.parametrize("filling", [1.5, 3e38, torch.inf, torch.nan])
@pytest.mark.parametrize("lengths", [[7, 2], [7, 0]])
@pytest.mark.parametrize("asked", [{}, ALL])
def test_padding_changes_nothing(filling, lengths, asked):
    h, *weights = inputs(2, 7)

    def results(value):
        h.data[1, lengths[1] :] = value
        out = attention_pool(h, *weights, lengths=lengths, activation="relu", **asked)
        out = out if asked else (out,)
        return out, torch.autograd.grad(out[0].sum(), [h, *weights, *out[1:2]])

    out, grads = results(filling)
    assert_close((out, grads), results(0), rtol=0, atol=0)
    assert not grads[0][1, lengths[1] :].any()
    assert bool(out[0][1].any()) == bool(lengths[1])


@pytest.mark.usefixtures("_at_any_size")
@pytest.mark.parametrize("shape", [(7,), (2, 7)])
@pytest.mark.parametrize("frozen", [False, True])
def test_outputs_may_be_changed_in_place(shape, frozen):
    h, w1, w2, values = *inputs(*shape), inputs(*shape)[0]
    given = [t.detach() if frozen else t for t in (h, w1, w2)]

    def gradient(change):
        m, *others = attention_pool(*given, values=values, **ALL)
        assert all(t.is_contiguous() for t in (m, *others))
        for t in others:
            change(t)
        return torch.autograd.grad(m.mul_(2).square().sum(), [values] if frozen else [values, h])

    assert_close(gradient(torch.Tensor.zero_), gradient(id), rtol=0, atol=0)


@pytest.mark.usefixtures("_at_any_size")
def test_a_and_s_have_their_own_gradients_and_zeros_of_a_have_none():
    h, w1, w2 = inputs(2, 7)
    m, a, s = attention_pool(h, w1, 100 * w2, return_attention=True, return_scores=True)
    da, ds = torch.autograd.grad(m.sum(), [a, s], create_graph=True)
    assert_close(da, h.sum(-1)[:, None].expand(a.shape))
    assert torch.autograd.grad(ds.square().sum(), w1, retain_graph=True)[0].isfinite().all()
    assert (a == 0).any()
    assert torch.autograd.grad(a.sqrt().sum(), w1)[0].isfinite().all()
