"""The C++ kernel's products on 16-bit integers. The generic build has their portable form."""

from dataclasses import replace

import hard_inputs
import oracle
import pytest
import torch
import ways
from drawing import for_draws
from oracle import EVERYTHING, Case

from sase_fast._core.plan_cache import PLANS
from sase_fast._ops.pool.launchers import cpp

pytestmark = pytest.mark.parametrize("backend", ways.INSTRUCTION_SETS, indirect=True)

# Separate values, since with tokens near 1e22 the true gradient of w1 would pass float32's range.
WIDE = Case(batch=3, n=100, d=512, da=96, r=6, dv=16, precision="tf32")


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(cpp, "always_int16", True)
    PLANS.clear()  # launches hold that setting
    yield
    PLANS.clear()


@pytest.fixture
def int16_share():
    """Of the large products' multiply-adds since it was last called."""

    def share():
        quantized, float32 = cpp.extension.take_int16_counts()
        return quantized / max(quantized + float32, 1)

    cpp.extension.take_int16_counts()
    return share


def check(case, backend):
    """The rule, and also the scores' whole error, on which one lucky number has no bearing."""
    got = oracle.check(case, backend)
    truth, rival = (oracle.plain(case, dtype, "cpu")[0] for dtype in (torch.float64, torch.float32))
    assert (got["S"] - truth["S"]).norm() <= 1.1 * (rival["S"] - truth["S"]).norm()


@pytest.mark.parametrize("name", hard_inputs.FOR_INT16)
def test_hard_inputs_are_quantized_and_as_accurate_as_tf32(backend, name, int16_share):
    check(replace(WIDE, change=hard_inputs.FOR_INT16[name]), backend)
    assert int16_share() > 0.95


@pytest.mark.parametrize("name", hard_inputs.OTHERS)
def test_inputs_that_integers_cannot_hold(backend, name):
    check(replace(WIDE, change=hard_inputs.OTHERS[name]), backend)


@pytest.mark.parametrize("change", [hard_inputs.off_the_kink, hard_inputs.silent_huge_feature])
@pytest.mark.smoke
def test_relu(backend, change, int16_share):
    check(replace(WIDE, relu=True, bias=True, change=change), backend)
    assert int16_share() > 0.95


@pytest.mark.parametrize(("saturated", "linear"), [("w1", "wg"), ("wg", "w1")])
def test_a_huge_gradient_in_one_branch_does_not_drown_the_other(backend, saturated, linear):
    """Some tokens share a huge feature, which saturates one branch and is unseen by the other."""

    def change(x):
        x["h"][:, ::16, 7] = 3e4
        x[saturated][:, 7], x[linear][:, 7] = 0.1, 0

    case = replace(WIDE, gated=True, change=change)
    got = oracle.check(case, backend)
    truth, rival = (oracle.plain(case, dtype, "cpu")[0] for dtype in (torch.float64, torch.float32))
    for name in ("dw1", "dwg"):
        assert (got[name] - truth[name]).norm() <= 2 * (rival[name] - truth[name]).norm()


@pytest.mark.parametrize(
    "sizes",
    [{"d": 4096, "da": 40}, {"d": 513, "da": 49}, {"d": 33, "da": 601, "gated": True}],
    ids=str,
)
def test_sizes_that_span_blocks(backend, sizes, int16_share):
    check(replace(WIDE, batch=2, n=67, dv=0, **sizes), backend)
    assert int16_share() == 1


@pytest.mark.parametrize("d", [1, 2, 3, 512])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.smoke
def test_the_largest_sums_do_not_overflow(backend, d, sign, int16_share):
    """Cauchy and Schwarz's bound is met where a token and a row of the weight are parallel."""
    h, w1 = torch.full((1, d), 0.5 * sign), torch.full((1, d), 1 / d)
    s = backend.pool(h, w1, torch.ones(1, 1), return_scores=True, precision="tf32")[1]
    assert s.atanh().item() == pytest.approx(0.5 * sign, rel=5e-4)
    assert int16_share() == 1


def test_drawn_combinations(backend):
    def drawn(pick):  # without ReLU, as a draw puts some of its inputs exactly on the kink
        return replace(oracle.drawn_case(pick), precision="tf32", relu=False)

    for_draws(60, drawn, lambda case: oracle.check(case, backend))


@pytest.mark.parametrize("name", ["h", "w1", "wg", "b1", "w2"])
def test_one_gradient_alone(backend, name):
    frozen = tuple(other for other in oracle.FLOATS if other != name)
    oracle.check(replace(EVERYTHING, precision="tf32", frozen=frozen), backend)


@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize(
    "case",
    [
        Case(batch=9, n=120, d=50, da=40, padding="packed", gated=True),
        Case(batch=1, n=21, d=300, da=150, r=1, gated=True, recompute=True, outputs="M"),
        Case(batch=2, n=150, d=200, da=190, r=1400, padding="mask", outputs="M"),
    ],
    ids=["by-tokens", "one-tile", "by-outputs"],
)
def test_each_partition_gives_the_same_bits_again(backend, threads, case, int16_share):
    torch.set_num_threads(threads)
    case = replace(case, precision="tf32", change=hard_inputs.huge_feature(1e3))
    first, second = oracle.check(case, backend), oracle.run(case, backend)
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert int16_share() > 0.95


@pytest.mark.parametrize("d", [200, 530])
@pytest.mark.parametrize("layout", ["contiguous", "channels-first"])
def test_backward_recomputes_the_very_scores_of_forward(backend, layout, d, int16_share):
    """In other tiles too. Any other rounding would show in A."""
    h = oracle.LAYOUTS[layout](torch.randn(2, 333, d))
    h[:, ::37, 5], h[:, ::101] = 300, 50 * h[:, ::101]
    pool = backend.module(d, 80, 3, precision="tf32", recompute=True)
    pool.ws2.weight.data *= 15
    values = torch.ones(2, 333, 1, requires_grad=True)
    torch.set_num_threads(3)
    m = pool(h, values=values)
    torch.set_num_threads(2)
    m.sum().backward()  # each hop's attention sums to 1
    torch.testing.assert_close(values.grad.sum(1), torch.full((2, 1), 3.0), rtol=1e-5, atol=0)
    assert int16_share() > 0.5


def test_recomputing_changes_nothing_where_tiles_could_end_with_sequences(
    backend, int16_share, monkeypatch
):
    # That backward needs the saved scores, and sums δ in another order.
    monkeypatch.setattr("sase_fast._ops.pool.skip_m.pays", lambda *_: False)
    torch.set_num_threads(3)
    pool, h, grads = backend.module(512, 256, 64, precision="tf32"), torch.randn(21, 43, 512), []
    h[:, ::29] *= 100
    pool.ws2.weight.data *= 15
    for pool.recompute in (False, True):
        grads += torch.autograd.grad(pool(h.requires_grad_()).square().sum(), h)
    torch.testing.assert_close(*grads, rtol=0, atol=1e-6 * grads[0].abs().max().item())
    assert 0 < int16_share() < 1


@pytest.mark.parametrize("recompute", [False, True])
def test_tiles_of_whole_sequences(backend, recompute, int16_share):
    check(replace(WIDE, batch=23, n=13, r=26, recompute=recompute), backend)
    assert int16_share() > 0.95


@pytest.mark.parametrize("d", [7, 200, 531])
def test_scores_do_not_depend_on_the_layout(backend, d, int16_share):
    """One is transposed as it is quantised. Outliers and fallbacks need its floats as well."""
    pool, h = backend.module(d, 80, 3, precision="tf32"), torch.randn(2, 333, d).relu()
    h[:, ::37, d - 2], h[:, ::101] = 300, 1e3 * h[:, ::101]
    scores = [pool(same, return_scores=True)[1] for same in (h, h.mT.contiguous().mT)]
    assert torch.equal(*scores)
    assert 0.5 < int16_share() < 1


def test_scores_do_not_depend_on_the_number_of_threads(backend):
    pool, h, scores = backend.module(530, 300, 1, precision="tf32"), torch.randn(20, 47, 530), []
    for threads in (1, 5):
        torch.set_num_threads(threads)
        scores.append(pool(h, return_scores=True)[1])
    assert torch.equal(*scores)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 3e38])
@pytest.mark.parametrize("name", ["h", "w1", "dm"])
def test_nan_and_inf_reach_what_they_reach_in_float32(backend, name, bad):
    x = {"h": torch.randn(3, 40, 50), "w1": torch.randn(20, 50) / 7, "w2": torch.randn(2, 20)}
    x["w1"][:, 9] = 0  # which still passes a NaN on
    x["dm"] = torch.randn(3, 2, 50)
    x[name].view(-1, 50)[1, 9] = bad
    dm, results = x.pop("dm"), []
    for precision in ("auto", "tf32"):
        leaves = [t.clone().requires_grad_() for t in x.values()]
        m = backend.pool(*leaves, precision=precision)
        results.append((m, *torch.autograd.grad(m, leaves, dm)))
    for exact, int16 in zip(*results, strict=True):
        usual = exact.abs() < 1e30
        assert torch.equal(usual, int16.abs() < 1e30)
        assert bad == 3e38 or torch.equal(exact.isnan(), int16.isnan())
        if bad != 3e38:
            torch.testing.assert_close(int16[usual], exact[usual], rtol=0, atol=2e-2)
    assert name == "w1" or results[1][0][1:].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "name", ["normal", "peaked", "zeros", "one-huge-1000", "all-huge-sparse-20", "two-sources-10"]
)
def test_16_bits_may_be_quantized_too(backend, dtype, name, int16_share):
    change = (hard_inputs.FOR_INT16 | hard_inputs.OTHERS)[name]
    oracle.check(replace(WIDE, n=50, dtype=dtype, change=change), backend)
    assert int16_share() > 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_default_is_exact(backend, dtype, int16_share):
    """In 16 bits too, whose own error would not cover that of integers on such tokens."""
    case = replace(WIDE, n=50, precision="auto", dtype=dtype, change=hard_inputs.cancelled_mean)
    oracle.check(case, backend)
    assert int16_share() == 0


def test_integers_are_taken_only_where_they_win(backend, monkeypatch, int16_share):
    monkeypatch.setattr(cpp, "always_int16", False)
    gains = cpp.extension.tf32_arithmetic() != "float32"
    for n, length, d, da, wins in [
        (2000, 2000, 600, 350, gains),  # the paper's layer, with VNNI or without
        (32, 32, 600, 350, False),
        (2000, 32, 600, 350, False),
        (2000, 2000, 16, 200, False),
        (2000, 2000, 300, 16, False),
    ]:
        pool, h = backend.module(d, da, 2), torch.randn(1, n, d)
        exact = pool(h, lengths=[length])
        pool.precision = "tf32"
        assert torch.equal(pool(h, lengths=[length]), exact) != wins
        assert int16_share() == wins
