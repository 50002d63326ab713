"""The C++ kernel's products in bfloat16: by the instruction where it is fast, or else its model."""

from dataclasses import replace

import hard_inputs
import oracle
import pytest
import torch
import ways
from drawing import for_draws
from oracle import EVERYTHING, Case

from sase_fast._core.plan_cache import PLANS
from sase_fast._ops.pool.call import look_up
from sase_fast._ops.pool.launchers import cpp
from sase_fast._ops.pool.types import NO_LAYERS, Inputs, Request

pytestmark = [
    pytest.mark.parametrize("backend", ways.CPP, indirect=True),
    pytest.mark.usefixtures("always_bfloat16"),
]

BF16 = Case(dtype=torch.bfloat16)
# With few hops only the large products take bfloat16.
HOPS = pytest.mark.parametrize("r", [3, 19])


@pytest.mark.smoke
def test_the_scores_take_the_hidden_layer_in_bfloat16(backend):
    """tanh(3) and tanh(3.1) differ by less than a bfloat16's last place, so float32 would show."""
    h, w1 = torch.ones(1, 1).bfloat16(), torch.tensor([[3.0], [3.1]]).bfloat16()
    w2 = torch.tensor([[1024.0, -1024.0]] * 8).bfloat16()
    assert not backend.pool(h, w1, w2, return_scores=True)[1].any()


@pytest.mark.smoke
def test_tanh_of_every_bfloat16(backend):
    """The scores show T, rounded. It may round the other way only very near to a tie."""
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    h = every[every.float().abs() > 1e-37][:, None]  # no NaN, and denormals are flushed
    one = torch.ones(8, 1).bfloat16()
    s = backend.pool(h, one[:1], one, values=torch.zeros_like(h), return_scores=True)[1][0]
    exact = h[:, 0].double().tanh()
    assert ((s == (exact * (1 - 1e-4)).bfloat16()) | (s == (exact * (1 + 1e-4)).bfloat16())).all()


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.smoke
def test_a_saturated_unit_has_no_gradient(backend, recompute):
    """Large tokens would magnify whatever was left of 1 - T²."""
    h = torch.tensor([[20.0], [-1e4], [1e4], [-20.0]]).bfloat16().requires_grad_()
    w1, w2 = torch.ones(1, 1).bfloat16().requires_grad_(), torch.randn(8, 1).bfloat16()
    backend.pool(h, w1, w2, values=h.detach(), recompute=recompute).sum().backward()
    assert not h.grad.any()
    assert not w1.grad.any()


@HOPS
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.smoke
def test_all_options_at_once(backend, r, recompute):
    oracle.check(replace(EVERYTHING, dtype=torch.bfloat16, r=r, recompute=recompute), backend)


@HOPS
@pytest.mark.parametrize("layout", oracle.LAYOUTS)
@pytest.mark.parametrize("width", [31, 64])
def test_strides_and_odd_sizes(backend, r, layout, width):
    case = replace(BF16, d=width, da=width, r=r, gated=True, layout=layout, padding="lengths")
    oracle.check(case, backend)


@HOPS
@pytest.mark.parametrize("name", hard_inputs.FOR_INT16 | hard_inputs.OTHERS)
def test_hard_inputs(backend, r, name):
    change = (hard_inputs.FOR_INT16 | hard_inputs.OTHERS)[name]
    oracle.check(replace(BF16, n=100, d=512, da=96, r=r, dv=16, change=change), backend)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": 1, "n": 20, "d": 300, "da": 200, "r": 30},
        {"batch": 2, "n": 110, "d": 2201, "da": 33, "r": 9, "gated": True},
        {"batch": 2, "n": 40, "d": 9, "da": 1100, "r": 12, "gated": True},
        {"batch": 3, "n": 250, "d": 300, "da": 60, "r": 1500, "outputs": "MAS"},
        {"batch": 30, "n": 7, "d": 70, "r": 200, "padding": "packed"},
        {"batch": 1, "n": 9000, "d": 12, "da": 9, "r": 8, "padding": "mask"},
    ],
    ids=["sentence", "wide", "tall", "hops", "short", "long"],
)
def test_sizes_that_span_blocks_and_threads(backend, threads, sizes):
    torch.set_num_threads(threads)
    case = replace(BF16, **sizes)
    trained, inferred = oracle.check(case, backend), oracle.inferred(case, backend)
    assert all(torch.equal(inferred[name], trained[name]) for name in inferred)


def test_drawn_combinations(backend):
    def drawn(pick):
        return replace(oracle.drawn_case(pick), dtype=torch.bfloat16)

    for_draws(60, drawn, lambda case: oracle.check(case, backend))


@HOPS
@pytest.mark.parametrize("gated", [False, True])
def test_backward_gets_the_scores_of_forward_from_the_saved_bfloat16(backend, r, gated):
    """With scores in the thousands, any other rounding would make A far from summing to 1."""
    pool = backend.module(24, 81, r, gated=gated, dtype=torch.bfloat16)
    pool.ws2.weight.data *= 4096
    h = torch.randn(2, 150, 24).bfloat16()
    values = torch.randn(2, 150, 1).bfloat16().requires_grad_()
    pool(h, values=values).sum().backward()
    torch.testing.assert_close(
        values.grad.float().sum(1), torch.full((2, 1), 1.0 * r), rtol=0.01, atol=0
    )


@HOPS
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_pair_of_tokens_never_spans_two_sequences(backend, r, bad):
    pool = backend.module(9, 7, r, dtype=torch.bfloat16)
    h = torch.randn(3, 5, 9).bfloat16()
    spoilt = h.clone().index_fill_(0, torch.tensor(1), bad)
    results = []
    for tokens in (h.requires_grad_(), spoilt.requires_grad_()):
        m = pool(tokens)
        results.append([t[::2] for t in (m, *torch.autograd.grad(m.sum(), tokens))])
    assert all(map(torch.equal, *results))


@HOPS
def test_a_float32_gradient_of_m_cancels_as_a_bfloat16_one_does(backend, r):
    """A rank's partial result gets one. Equal values leave the scores without any gradient."""
    h, w1 = torch.randn(1, 16, 16).bfloat16(), torch.randn(12, 16).bfloat16()
    w2 = torch.zeros(r, 12).bfloat16().requires_grad_()  # so that A is 1 / 16, which bfloat16 holds
    values = torch.randn(16).mul(100).bfloat16().expand(1, 16, 16).contiguous()
    x, _, run = look_up(Inputs(h, w1, w2, values=values), Request(backend="cpp", partial=True))
    run(x, NO_LAYERS).m.backward(torch.randn(1, r, 16))
    assert w2.grad.abs().max() < 1e-3


@HOPS
@pytest.mark.parametrize("n", [61, 700])
@pytest.mark.parametrize("penalty", [False, True])
@pytest.mark.smoke
def test_a_constant_added_to_the_values_leaves_the_scorers_gradients(backend, r, n, penalty):
    """It does so only if the attention that makes M sums to 1, even after rounding."""
    torch.set_num_threads(2)
    pool = backend.module(24, 20, r, dtype=torch.bfloat16)
    pool.ws2.weight.data *= 8
    h, dm = torch.randn(3, n, 24).bfloat16(), torch.randn(3, r, 70).bfloat16()
    values = torch.randint(-1, 2, (3, n, 70)).bfloat16()

    def gradients(constant):
        out = pool(h, values=values + constant, return_penalty=penalty)
        return torch.autograd.grad(out[0] if penalty else out, pool.parameters(), dm)

    for shifted, centred in zip(gradients(200), gradients(0), strict=True):
        assert (shifted - centred).norm() < 0.01 * centred.norm()


@pytest.mark.smoke
def test_a_sequence_of_one_token_sends_the_scorer_no_gradient(backend):
    """Its A is 1 whatever the scores, so the large terms of the penalty's gradient must cancel."""
    pool = backend.module(24, 20, 30, dtype=torch.bfloat16)
    m, penalty = pool(torch.randn(3, 1, 24).bfloat16(), return_penalty=True)
    (0.3 * penalty.mean() + m.float().square().mean()).backward()
    assert max(weight.grad.abs().max() for weight in pool.parameters()) < 1e-4


def test_the_ops_outputs_do_not_depend_on_the_cpu(backend, monkeypatch):
    """Inductor keeps their shapes in a cache that other machines may share."""
    pool, h = backend.module(8, 64, 4, dtype=torch.bfloat16), torch.randn(2, 9, 8).bfloat16()
    monkeypatch.setenv("SASE_FAST_ISA", "generic")
    saved = []
    for native in (True, False):
        monkeypatch.setattr(cpp, "always_bfloat16", native)
        PLANS.clear()
        with torch.profiler.profile():  # which sends the call through the op
            m = pool(h)
        tensors = m.grad_fn.next_functions[0][0].saved_tensors
        saved.append([(t.shape, t.dtype) for t in tensors if t is not None])
    assert saved[0] == saved[1]
