"""The backward that does not read M."""

from dataclasses import replace

import oracle
import pytest
import torch
from oracle import DTYPES, Case
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from sase_fast import StructuredSelfAttention
from sase_fast._core import torch_private
from sase_fast._core.plan_cache import PLANS
from sase_fast._ops.pool import autograd, skip_m


@pytest.fixture
def at_any_size(monkeypatch):
    calls, backward = [], autograd._without_reading_m
    monkeypatch.setattr(autograd, "_without_reading_m", lambda *a: calls.append(1) or backward(*a))
    monkeypatch.setattr(skip_m, "pays", lambda *_: True)
    PLANS.clear()
    yield
    PLANS.clear()
    assert calls


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "case",
    [
        replace(oracle.EVERYTHING, outputs="MP"),
        Case(r=20, padding="packed", outputs="M", peak=60),
        Case(r=20, padding="lengths", outputs="MP", loss="P"),
        Case(dv=9, outputs="M", frozen=("h", "w1", "w2")),
        Case(r=20, outputs="M", bias=True, precision="tf32"),
        Case(n=0, outputs="MP"),
        Case(n=9, r=20, outputs="MP"),
    ],
)
def test_accuracy(kernel, case, dtype):
    oracle.check(replace(case, dtype=dtype), kernel)


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("create_graph", [False, True])
def test_m_may_be_changed_in_place_and_differentiated_twice(kernel, create_graph):
    def gradients(backend):
        pool.backend = backend
        m, _ = pool(h, return_penalty=True)
        (dh,) = torch.autograd.grad(m.add_(1).relu_().sin().sum(), h, create_graph=create_graph)
        return torch.autograd.grad(dh.square().sum(), h) if create_graph else dh

    pool, h = kernel.module(6, 5, 3), kernel.randn(2, 7, 6, requires_grad=True)
    assert_close(gradients(kernel.name), gradients("reference"))


@pytest.mark.parametrize(
    ("batch", "n", "r", "recompute", "taken"),
    [
        (8, 64, 128, False, True),
        (8, 65, 128, False, False),
        (7, 64, 128, False, False),
        (8, 64, 128, True, False),
        (8, 128, 2048, False, True),
        (8, 129, 2048, False, False),
        (8, 128, 2047, False, False),
        (128, 16, 8, False, True),
        (128, 17, 8, False, False),
        (1, 48, 96, False, True),
        (1, 48, 95, False, False),
        (1, 49, 98, False, False),
        (1, 48, 96, True, False),
    ],
)
def test_which_calls_take_it(batch, n, r, recompute, taken):
    pool = StructuredSelfAttention(512, 8, r, recompute=recompute, backend="cpp")
    assert pool(torch.randn(batch, n, 512)).grad_fn.skips_m == taken


@pytest.fixture(params=[20, 50], ids=["one-call", "two-calls"])
def large(request):
    return StructuredSelfAttention(512, 8, 128, backend="cpp"), torch.randn(8, request.param, 512)


def gradients_of(pool, m):
    return torch.autograd.grad(m.sin().sum(), list(pool.parameters()))


def test_a_profiler_or_a_checkpoint_changes_no_bit(large):
    pool, h = large
    with torch.profiler.profile():
        profiled, late = gradients_of(pool, pool(h)), checkpoint(pool, h, use_reentrant=False)
    early, saved = (
        checkpoint(pool, h, use_reentrant=False),
        checkpoint(pool, h, use_reentrant=False),
    )
    with torch.profiler.profile():
        early = gradients_of(pool, early)
    for got in profiled, early, gradients_of(pool, late), gradients_of(pool, saved):
        assert_close(got, gradients_of(pool, pool(h)), rtol=0, atol=0)


def test_a_checkpoint_recomputes_m_for_a_first_pass_that_reads_it(large, monkeypatch):
    pool, h = large
    with monkeypatch.context() as first_pass, torch.profiler.profile():
        first_pass.setattr(torch_private, "tracing", lambda: True)
        m = checkpoint(pool, h, use_reentrant=False)
    assert_close(gradients_of(pool, m), gradients_of(pool, pool(h)), rtol=1e-4, atol=1e-3)


def test_a_kernel_that_needs_m_raises_without_it(monkeypatch):
    def without_m(x, options, saved, *rest):
        return backward(x, options, saved._replace(m=None), *rest)

    backward = autograd.input_gradients
    monkeypatch.setattr(autograd, "input_gradients", without_m)
    m = StructuredSelfAttention(6, 5, 3, backend="cpp")(torch.randn(2, 7, 6))
    with pytest.raises(RuntimeError, match="reads_m"):
        m.sum().backward()


def test_backward_does_not_need_the_memory_of_m(large):
    pool, h = large
    expected = torch.autograd.grad(pool(h).sum(), pool.ws1.weight)
    loss = (m := pool(h)).sum()
    m.untyped_storage().resize_(0)
    assert_close(torch.autograd.grad(loss, pool.ws1.weight), expected, rtol=0, atol=0)
