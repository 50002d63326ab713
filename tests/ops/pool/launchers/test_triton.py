"""Behaviour particular to the Triton kernels, in the interpreter or on a GPU."""

from dataclasses import replace
from unittest.mock import patch

import oracle
import pytest
import torch
import ways
from oracle import Case
from torch.utils.checkpoint import checkpoint

from sase_fast import get_route
from sase_fast._core.plan_cache import PLANS
from sase_fast._ops.pool import routes
from sase_fast._ops.pool.autograd import through_op
from sase_fast._ops.pool.launchers import probe
from sase_fast._ops.pool.types import NO_LAYERS, Inputs, Options, OutputFlags

pytest.importorskip("triton")

fused = pytest.mark.parametrize("kernel", ["triton"], indirect=True)
both_routes = pytest.mark.parametrize("kernel", ["triton", "triton-split"], indirect=True)


@pytest.fixture
def card(kernel):
    from sase_fast.kernels.launch.card import card_of

    return card_of(kernel.tensor(0).device)


@fused
@pytest.mark.parametrize("offsets", [[-5, 3, 900], [7, 2, 9], [2**40, -(2**40), 4], [0, 4, 6]])
def test_unchecked_offsets_are_clamped(kernel, offsets):
    pool, fenced = kernel.module(6, 5, 3), kernel.randn(2009, 6) * torch.nan
    fenced[1000:1009] = 1
    h = fenced[1000:1009].requires_grad_()
    x, _ = pool._inputs(h[None], cu_seqlens=kernel.tensor(offsets))
    flags = OutputFlags(attention=True)
    out = through_op(x, Options("triton"), flags, flags._replace(scores=True, hidden=True))
    grads = torch.autograd.grad(out.m.sum(), [h, *pool.parameters()])
    assert all(t.isfinite().all() for t in (out.m, out.attention, *grads))


@fused
@pytest.mark.smoke
def test_the_tests_poison_the_workspaces(kernel, monkeypatch):
    from sase_fast.kernels.launch.cached_kernel import CachedKernel

    start, fresh = CachedKernel.__call__, {}

    def look(self, programs, arguments):
        for name in {"part_m", "ds", "dz", "part_product"} & {*self.kernel.arg_names}:
            fresh.setdefault(name, bool(arguments[name].isnan().all()))
        start(self, programs, arguments)

    monkeypatch.setattr(CachedKernel, "__call__", look)
    kernel.module(6, 5, 3)(kernel.randn(1, 300, 6)).sum().backward()
    assert fresh == {"part_m": True, "ds": True, "dz": True, "part_product": True}


@both_routes
@pytest.mark.parametrize("padding", ["mask", "packed"])
def test_many_hops_in_many_parts(kernel, card, padding, monkeypatch):
    monkeypatch.setattr(card, "processors", max(card.processors, 8))
    sizes = {"batch": 2, "n": 141, "d": 11, "da": 7, "r": 66}
    oracle.check(Case(**sizes, dtype=torch.float16, padding=padding, gated=True), kernel)


@fused
def test_wide_weights_on_a_short_call_are_staged(kernel, monkeypatch):
    from sase_fast.kernels import schedule

    monkeypatch.setattr(schedule, "MAX_SHORT_WEIGHTS", {"short": 0, "float32 short": 0})
    oracle.check(Case(batch=1, padding="mask", gated=True), kernel)
    for options in ({}, {"gated": True, "hidden_dropout": 0.5, "recompute": True}):
        oracle.check(Case(batch=2, dtype=torch.bfloat16, padding="mask", **options), kernel)


@fused
def test_a_weights_gradient_is_summed_in_float32_and_rounded_once(kernel):
    """Two halves of the tokens nearly cancel. Any partial sum in bfloat16 would lose the rest."""
    h = kernel.randn(1, 1, 16).bfloat16().expand(1, 601, 16)
    w1 = torch.zeros_like(h[0, :16]).requires_grad_()  # so tanh's slope is 1, and dz = dS w2
    s = kernel.pool(h, w1, torch.ones_like(h[0, :1]), return_scores=True)[1]
    ds = kernel.tensor([1.0] * 301 + [-1.0] * 300).to(s).view_as(s)
    assert torch.equal(torch.autograd.grad(s, w1, ds)[0], h[0, :16])


@both_routes
@pytest.mark.parametrize(("padding", "r"), [("lengths", 3), ("packed", 66)])
def test_a_repeated_signature_is_played_back(kernel, padding, r, monkeypatch):
    from sase_fast.kernels.launch.replay import Recording

    play, played = Recording.replay, []
    monkeypatch.setattr(Recording, "replay", lambda *args: played.append(play(*args)) or played[-1])
    case = Case(1, 70, 8, 8, r, dtype=torch.float16, padding=padding, gated=True, outputs="MA")
    for seed in range(3):
        oracle.check(replace(case, seed=seed), kernel)
    assert played == [True] * 3  # forward, and backward to A and from A


@fused
@pytest.mark.smoke
def test_a_tensor_given_twice_is_not_mistaken_later(kernel):
    h, other, w1, w2 = (kernel.randn(*shape) for shape in [(3, 4), (3, 4), (4, 4), (2, 4)])
    for _ in range(3):
        m = kernel.pool(h, w1, w2, values=h)
    assert not torch.allclose(kernel.pool(h, w1, w2, values=other), m)


@pytest.fixture
def tf32():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = before


@both_routes
@pytest.mark.usefixtures("tf32")
@pytest.mark.smoke
def test_tf32_operands_are_rounded_to_nearest(kernel):
    """TF32 has 10 bits after the point. With equal scores, M is the mean of the rounded values."""
    h = kernel.tensor([1 + 3 / 4096, 1 + 1 / 4096, -1 - 3 / 4096, 3.0]).expand(1, 32, 4)
    m = kernel.pool(h, 0 * kernel.randn(4, 4), kernel.randn(8, 4))
    assert m.tolist() == [[[1 + 1 / 1024, 1, -1 - 1 / 1024, 3]] * 8]


@pytest.fixture(params=[80, 90])
def on_any_card(request, card, monkeypatch):
    """Backward's TF32 products are three in bfloat16 on Hopper, and one in TF32 elsewhere."""
    monkeypatch.setattr(card, "capability", request.param)
    PLANS.clear()
    yield
    PLANS.clear()


@both_routes
@pytest.mark.usefixtures("on_any_card")
def test_tf32_results_are_as_good_as_float16s(kernel, request):
    """Both keep 10 bits. The flag is read on each call, and moves every result."""
    case = Case(n=100, r=9, padding="mask", bias=True, gated=True)
    exact = oracle.check(case, kernel)
    request.getfixturevalue("tf32")
    got, truth = oracle.run(case, kernel), oracle.limits(case, kernel.device)[0]
    allowed = oracle.limits(replace(case, dtype=torch.float16), kernel.device)[1]
    assert not oracle.violations(got, truth, allowed)
    assert not any(torch.equal(got[name], exact[name]) for name in ("M", "dh", "dw2"))


@both_routes
def test_precision_allows_tf32_whatever_torchs_setting(kernel, request):
    case = Case(n=40, r=9, outputs="M")
    asked, exact = oracle.run(replace(case, precision="tf32"), kernel), oracle.run(case, kernel)
    assert not any(torch.equal(asked[name], exact[name]) for name in asked)
    if kernel.route == "fused":  # cuBLAS would make the projection otherwise, on a GPU
        request.getfixturevalue("tf32")
        assert all(torch.equal(t, asked[name]) for name, t in oracle.run(case, kernel).items())


TF32 = Case(2, 50, 8, 32, 20, bias=True, gated=True, precision="tf32", outputs="M")


@fused
@pytest.mark.parametrize(
    "case",
    [
        replace(TF32, d=96, da=512, r=185, relu=True, hidden_dropout=0.1, recompute=True),
        replace(TF32, outputs="MP", padding="lengths"),
        replace(TF32, outputs="MS", padding="mask"),
        replace(TF32, outputs="MPS", padding="packed"),
        replace(TF32, outputs="MAPS"),
    ],
    ids=lambda case: case.outputs,
)
@pytest.mark.usefixtures("on_any_card")
def test_b2s_gradient_cancels_in_tf32(kernel, case):
    oracle.check(case, kernel)


@fused
@pytest.mark.usefixtures("on_any_card")
def test_no_bias_gradient_is_summed_from_tf32_roundings(kernel):
    """With w1 = wg = 0 and b1 = 1, T is 1/2, dz is dT / 2 and the gate's dz is dT / 4."""
    pool = kernel.module(4, 4, 8, bias=True, gated=True, activation="relu", precision="tf32")
    with torch.no_grad():
        for parameter in pool.parameters():
            parameter.zero_()
        pool.ws1.bias.fill_(1)
        pool.ws2.weight[:2] = kernel.tensor([[1.0], [2**-12]])
    s = pool(kernel.randn(1, 32, 4), return_scores=True)[1]
    ds = torch.ones_like(s)
    ds[:, 2:] += 2**-12
    s.backward(ds)
    total = 32 * (1 + 2**-12)  # TF32 would make it 32
    assert pool.ws1.bias.grad.tolist() == [total / 2] * 4
    assert pool.gate.bias.grad.tolist() == [total / 4] * 4
    assert pool.ws2.bias.grad.tolist() == [32] * 2 + [total] * 6


@fused
@pytest.mark.parametrize("outputs", ["M", "MS"])
def test_b2_can_be_all_that_trains(kernel, outputs):
    frozen = tuple(name for name in oracle.FLOATS if name != "b2")
    oracle.check(Case(bias=True, padding="lengths", outputs=outputs, frozen=frozen), kernel)


@fused
@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"precision": "tf32"}], ids=str)
@pytest.mark.skipif(ways.GPU, reason="a failed assertion would spoil the CUDA context")
def test_nothing_overflows_unless_it_is_meant_to(kernel, options, monkeypatch):
    """The assertions of TRITON_DEBUG=1. Rounding in the interpreter wraps on a NaN of all ones."""
    from triton.runtime.interpreter import interpreter_builder as builder

    checked = replace(builder.options, debug=True, sanitize_overflow=True)
    monkeypatch.setattr(builder, "options", checked)
    case = replace(oracle.EVERYTHING, batch=1, n=9, outputs="M", **options)
    oracle.check(case, kernel)
    nan = kernel.tensor([[-1] * 4], dtype=torch.int32).view(torch.float32).to(case.dtype)
    assert kernel.module(4, 4, 8, dtype=case.dtype, precision=case.precision)(nan).isnan().all()


@pytest.mark.parametrize(
    ("family", "capabilities"),
    [("sm_80", [80]), ("sm_90", [90, 100, 101, 103, 110]), ("other", [86, 87, 89, 120, 121])],
)
def test_cards_get_their_familys_thresholds(family, capabilities):
    from sase_fast.kernels import tiles

    assert {*map(tiles.thresholds_for, capabilities)} == {tiles.THRESHOLDS[family]}


@fused
@pytest.mark.smoke
def test_routes_follow_the_cards_thresholds(kernel, card, monkeypatch):
    from sase_fast._ops.pool import launchers

    def route(backend, dtype, d, da, r, tf32=False):
        h, w1, w2 = (kernel.randn(*shape, dtype=dtype) for shape in [(1, 2, d), (da, d), (r, da)])
        with routes.force(None):
            return routes.choose(backend, Inputs(h=h, w1=w1, w2=w2), NO_LAYERS, tf32).name

    monkeypatch.setitem(launchers.KERNEL_OF_DEVICE, "cpu", "triton")
    limits = card.thresholds._replace(most_fused_width=10, most_float32_hops=3)
    monkeypatch.setattr(card, "thresholds", limits)
    assert route("auto", torch.float32, 8, 8, 3) == "split"
    assert route("auto", torch.float32, 8, 8, 3, tf32=True) == "fused"
    assert route("auto", torch.float32, 8, 8, 4) == "plain"
    assert route("triton", torch.float32, 8, 8, 4) == "split"
    assert route("auto", torch.bfloat16, 40, 20, 4) == "fused"
    assert route("auto", torch.bfloat16, 44, 22, 4) == "split"
    kernel.module(4, 4, 1)(kernel.randn(2, 4))


@fused
@pytest.mark.smoke
def test_float32_is_fused_where_it_fills_the_tiles(kernel, card, monkeypatch, request):
    def route(*lead, **padding):
        with routes.force(None):
            return get_route(pool, kernel.randn(*lead, pool.ws1.in_features), **padding).name

    pool = kernel.module(4, 4, 1)
    pool(kernel.randn(2, 4))
    monkeypatch.setattr(card, "processors", 132)
    monkeypatch.setattr(card, "fast_tf32", False)
    assert route(8, 4096) == "split"
    card.fast_tf32 = True
    assert {route(8, 4096), route(32, 100), route(1024, 50), route(32), route(0, 5)} == {"fused"}
    assert {route(16, 512), route(64, 130), route(1024, 20), route(6000, 1)} == {"split"}
    assert route(32768, cu_seqlens=[0, 5, 32768]) == "fused"
    assert route(32768, cu_seqlens=list(range(0, 32769, 8))) == "split"
    with routes.force(None), pytest.raises(ValueError, match="values has shape"):
        pool(kernel.randn(2, 4), values=kernel.tensor(1.0))
    pool = kernel.module(256, 128, 1)  # whose GEMM has no tile that ends with a sequence
    assert [route(1600, 20), route(350, 20)] == ["fused", "split"]
    request.getfixturevalue("tf32")
    assert route(8, 4096) == "split"


@both_routes
@pytest.mark.parametrize("r", [3, 66])
@pytest.mark.parametrize("processors", [1, 1 << 20])
def test_m_is_rounded_as_torch_would_however_it_is_cut_up(kernel, card, r, processors, monkeypatch):
    monkeypatch.setattr(card, "processors", processors)
    case = Case(4, 150, 11, 7, r, dtype=torch.bfloat16, padding="mask", outputs="MP")
    PLANS.clear()
    trained, inferred = oracle.check(case, kernel), oracle.inferred(case, kernel)
    PLANS.clear()
    assert all(torch.equal(t, trained[name]) for name, t in inferred.items())


@both_routes
@pytest.mark.parametrize(("n", "outputs"), [(20, "M"), (64, "MAP"), (65, "M")])
def test_m_is_rounded_likewise_where_a_sequence_is_one_tile(kernel, n, outputs):
    case = Case(4, n, 11, 7, 3, dtype=torch.bfloat16, padding="lengths", outputs=outputs)
    trained, inferred = oracle.check(case, kernel), oracle.inferred(case, kernel)
    assert all(torch.equal(t, trained[name]) for name, t in inferred.items())


@fused
def test_a_checkpoint_keeps_its_route_when_torchs_setting_changes(
    kernel, card, monkeypatch, request
):
    pool, h = kernel.module(4, 4, 1), kernel.randn(2, 9, 4, requires_grad=True)
    monkeypatch.setattr(card, "fast_tf32", True)
    with routes.force(None):
        (expected,) = torch.autograd.grad(pool(h).sum(), h)
        m = checkpoint(pool, h, use_reentrant=False)
        request.getfixturevalue("tf32")
        PLANS.clear()  # on a CPU, the setting is no part of a plan's key
        (got,) = torch.autograd.grad(m.sum(), h)
    assert kernel.ran == {"fused"}
    torch.testing.assert_close(got, expected, rtol=0, atol=2e-3)


@fused
@pytest.mark.parametrize(("batch", "r"), [(1, 3), (9, 3), (1, 66), (9, 66)])
@pytest.mark.parametrize("n", [20, 64, 150])
def test_the_first_use_check_runs_every_binary_of_a_call(kernel, batch, n, r, monkeypatch):
    from sase_fast.kernels.launch import Launch
    from sase_fast.kernels.launch.cached_kernel import CachedKernel

    def note(self, programs, a):
        dtypes = [getattr(value, "dtype", value is None) for value in self._variables(a)]
        started.add((self, self._constants(a), *dtypes))

    def binaries(run, *args):
        started.clear()
        run(*args)
        return {*started}

    pool, h = kernel.module(8, 8, r, dtype=torch.half), kernel.randn(batch, n, 8).half()
    started = set()
    monkeypatch.setattr(CachedKernel, "__call__", note)
    monkeypatch.setattr(probe._Probe, "mismatch", lambda *_: None)
    PLANS.clear()
    with torch.no_grad(), patch.object(Launch, "forward", autospec=True) as run:
        pool(h)
    call = run.call_args.args
    assert binaries(Launch.forward, *call) <= binaries(probe.fault_of, *call)
