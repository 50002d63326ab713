"""The backward that does not read M."""

from dataclasses import replace

import oracle
import pytest
import torch
from oracle import DTYPES, Case
from torch.testing import assert_close

from sase_fast import StructuredSelfAttention
from sase_fast._core.plan_cache import PLANS
from sase_fast._ops.pool import large_m

on_cpp = pytest.mark.parametrize("kernel", ["cpp", "cpp-split"], indirect=True)


@pytest.fixture
def at_any_size(monkeypatch):
    calls, apply = [], large_m.apply
    monkeypatch.setattr(large_m, "apply", lambda *args: calls.append(1) or apply(*args))
    monkeypatch.setattr(large_m, "MIN_SIZE", 0)
    monkeypatch.setattr(large_m, "MIN_RATIO", 0)
    PLANS.clear()
    yield
    PLANS.clear()
    assert calls


@on_cpp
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
    ],
)
def test_accuracy(kernel, case, dtype):
    oracle.check(replace(case, dtype=dtype), kernel)


@on_cpp
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("create_graph", [False, True])
def test_m_may_be_changed_in_place_and_differentiated_twice(kernel, create_graph):
    def gradients(backend):
        pool.backend = backend
        m, _ = pool(h, return_penalty=True)
        (dh,) = torch.autograd.grad(m.add_(1).relu_().sin().sum(), h, create_graph=create_graph)
        return torch.autograd.grad(dh.square().sum(), h) if create_graph else dh

    pool, h = kernel.module(6, 5, 3), kernel.randn(2, 7, 6, requires_grad=True)
    assert_close(gradients("cpp"), gradients("reference"))


@pytest.mark.parametrize(
    ("batch", "n", "recompute", "taken"),
    [(8, 64, False, True), (8, 65, False, False), (7, 64, False, False), (8, 64, True, False)],
)
def test_which_calls_take_it(batch, n, recompute, taken):
    pool = StructuredSelfAttention(512, 8, 128, recompute=recompute, backend="cpp")
    assert ("LargeM" in pool(torch.randn(batch, n, 512)).grad_fn.name()) == taken
