"""The Triton launches whose tiles run on from one sequence into the next."""

from dataclasses import replace

import oracle
import pytest
import torch
from drawing import for_draws
from oracle import EVERYTHING, Case

from sase_fast._core.plan_cache import PLANS
from sase_fast._ops.pool.autograd import through_op
from sase_fast._ops.pool.types import Options, OutputFlags

pytest.importorskip("triton")

fused = pytest.mark.parametrize("kernel", ["triton"], indirect=True)
SHORT = Case(batch=6, n=13, dtype=torch.bfloat16, outputs="M")


@pytest.fixture
def at_any_size(monkeypatch):
    from sase_fast.kernels import schedule

    for rule in ("gemm_pays", "dh_in_two_steps"):
        monkeypatch.setattr(schedule, rule, lambda layer, *_: not layer.split)
    PLANS.clear()
    yield
    PLANS.clear()


@fused
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    "case",
    [
        replace(SHORT, layout="time-major"),
        replace(SHORT, padding="lengths", dtype=torch.float32, outputs="MP"),
        replace(SHORT, padding="packed", dtype=torch.float16, recompute=True),
        replace(SHORT, batch=70, n=1, r=2),
        replace(EVERYTHING, n=30, dv=0),
        replace(EVERYTHING, n=30, padding="packed", outputs="M"),
    ],
)
def test_accuracy(kernel, case):
    oracle.check(case, kernel)


@fused
@pytest.mark.slow
@pytest.mark.usefixtures("at_any_size")
def test_drawn_combinations(kernel):
    for_draws(6, oracle.drawn_case, lambda case: oracle.check(case, kernel))


@fused
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("where", ["h", "dm"])
def test_a_nan_stays_in_its_sequence(kernel, where):
    given = {"h": kernel.randn(3, 5, 6), "dm": kernel.randn(3, 2, 6)}
    given[where][1, 0, 0] = torch.nan
    m = kernel.module(6, 4, 2)(given["h"].requires_grad_())
    (dh,) = torch.autograd.grad(m, given["h"], given["dm"])
    assert dh.isnan().flatten(1).any(1).tolist() == [False, True, False]


def with_unchecked(offsets, pool, h):
    """M, as for offsets on a GPU."""
    x, flags = pool._inputs(h[None], cu_seqlens=offsets)[0], OutputFlags()
    return through_op(x, Options("triton"), flags, flags.for_backward(hidden=True)).m


@fused
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    "offsets", [[2, 4, 6], [-5, 3, 900], [7, 2, 9], [2**40, -(2**40), 4], [0, 9, 4]]
)
def test_no_offsets_show_unwritten_memory(kernel, offsets):
    pool, h = kernel.module(6, 5, 3), kernel.randn(9, 6, requires_grad=True)
    m = with_unchecked(kernel.tensor(offsets), pool, h)
    grads = torch.autograd.grad(m.sum(), [h, *pool.parameters()])
    assert all(t.isfinite().all() for t in (m, *grads))


@fused
@pytest.mark.usefixtures("at_any_size")
def test_spare_tokens_of_a_packed_batch_reach_nothing(kernel):
    def results(h, offsets):
        m = with_unchecked(kernel.tensor(offsets), pool, h.requires_grad_())
        return m, *torch.autograd.grad(m.sin().sum(), [*pool.parameters(), h])

    pool, h = kernel.module(6, 5, 3), kernel.randn(9, 6)
    *expected, dh = results(h[2:7].clone(), [0, 2, 5])
    h[:2] = h[7:] = torch.nan
    expected.append(torch.nn.functional.pad(dh, (0, 0, 2, 2)))
    torch.testing.assert_close(results(h, [2, 4, 7]), expected)


@pytest.mark.parametrize(
    ("batch", "n", "d", "da", "masked", "float32", "gemms"),
    [
        (4000, 20, 768, 256, False, False, 2),
        (4000, 20, 256, 128, True, False, 1),
        (533, 150, 600, 350, False, False, 1),
        (533, 150, 600, 350, True, False, 0),
        (1250, 64, 768, 256, False, False, 0),
        (4000, 20, 64, 256, False, False, 0),
        (250, 20, 768, 256, False, False, 0),
        (80, 1000, 600, 350, False, False, 0),
        (80, 1000, 600, 350, False, True, 1),
        (80, 1000, 600, 350, True, True, 0),
        (0, 20, 768, 256, False, False, 0),
    ],
)
def test_which_calls_take_them_on_an_h100(batch, n, d, da, masked, float32, gemms):
    from sase_fast.kernels import schedule, tiles

    layer = tiles.LayerSpec(d, da, 4, d, float32, split=False, gated=False, activation="tanh")
    call = layer, schedule.BatchSpec(batch * n, batch, masked), 132
    assert ("hidden" in schedule.kinds(*call)) + schedule.dh_in_two_steps(*call) == gemms


@pytest.mark.parametrize(("d", "gated", "taken"), [(600, False, False), (512, True, True)])
def test_tf32_needs_a_wider_projection(d, gated, taken):
    from sase_fast.kernels import schedule, tiles

    layer = tiles.LayerSpec(d, 256, 1, d, True, split=False, gated=gated, activation="tanh")
    assert schedule.gemm_pays(layer, schedule.BatchSpec(20_000, 1, False, tf32=True), 132) == taken
