"""The split route, for which any CPU can be taken to have AMX."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from oracle import DTYPES, LAYOUTS
from recurrent_oracle import Case, check
from torch.fx.experimental.proxy_tensor import make_fx
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sase_fast
from sase_fast._ops.recurrent import split

BF16 = Case(dtype=torch.bfloat16)
SIZES = {
    "stacked": replace(BF16, layers=2),
    "one direction, no bias": replace(BF16, bidirectional=False, bias=False, initial=False),
    "empty sequences": replace(BF16, lengths=(0, 6, 0, 8), batch_first=False),
    "no padding": replace(BF16, lengths=(6, 6, 6), padding="none", units=32),
    "packed": replace(BF16, padding="packed"),
    "several windows": replace(BF16, lengths=(150, 140), units=130, bias=False),
    "many sequences": replace(BF16, lengths=(2, 1) * 49, units=3, bidirectional=False),
}


@pytest.fixture
def projections(amx, monkeypatch):
    """Those that PyTorch makes."""
    amx.update(DTYPES[1:])
    made, project = [], split._projected
    monkeypatch.setattr(split, "_projected", lambda *x: made.append(project(*x)) or made[-1])
    return made


@pytest.fixture
def at_any_size(projections, monkeypatch):
    monkeypatch.setattr(split, "_gains", lambda *_: True)
    yield
    assert projections


pytestmark = pytest.mark.usefixtures("launches")
always = pytest.mark.usefixtures("at_any_size")


@always
@pytest.mark.parametrize("name", SIZES)
def test_sizes(isa, cell, name):
    check(replace(SIZES[name], cell=cell))


@always
def test_float16(cell):
    check(Case(cell, dtype=torch.float16))


@always
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(cell, layout):
    check(replace(BF16, cell=cell, layout=layout))


@always
@pytest.mark.parametrize("frozen", [("x",), ("weight_ih",), ("x", "weight_ih"), ("bias",)], ids=str)
def test_some_gradients_alone(cell, frozen):
    check(replace(BF16, cell=cell, frozen=frozen))


@always
@pytest.mark.parametrize("parts", [(3, 1), (1, 3), (2, 2)], ids=str)
def test_any_shares_of_the_work(isa, cell, parts, override):
    torch.set_num_threads(3)
    override(batch_parts=parts[0], unit_parts=parts[1])
    check(replace(BF16, cell=cell, lengths=(40, 3, 17, 40, 0, 29), units=50))


def remember(given):
    """An LSTM's forget gate and a GRU's update gate stay nearly open."""
    for name in ("bias_ih_l0", "bias_ih_l0_reverse"):
        given[name][19:38] += 6


def shift(given):
    """Features far from 0, which the bias makes up for."""
    given["x"] += 30
    for side in ("l0", "l0_reverse"):
        given[f"bias_ih_{side}"] -= 30 * given[f"weight_ih_{side}"].sum(1)


@always
@pytest.mark.parametrize("change", [remember, shift])
def test_large_biases(cell, change):
    check(replace(BF16, cell=cell, lengths=(200,), change=change))


@always
def test_either_bias_may_cancel_the_projection_or_be_infinite():
    layer = sase_fast.LSTM(256, 16, dtype=torch.bfloat16).requires_grad_(False)
    x = torch.randn(20, 3, 256, dtype=torch.bfloat16) + 30
    layer.bias_hh_l0 -= 30 * layer.weight_ih_l0.sum(1)
    layer.bias_ih_l0[0] = torch.inf
    got = layer(x)[0].double()
    torch.testing.assert_close(got, layer.double()(x.double())[0], rtol=0, atol=0.02)


def test_autocast_to_float16_overflows_nowhere(projections):
    layer, x = sase_fast.LSTM(256, 128), torch.randn(50, 16, 256)
    x[3, 0, :2] = 1e5
    with torch.autocast("cpu", torch.float16):
        output = layer(x)[0]
    (output.float().sum() * 256).backward()
    assert all(t.isfinite().all() for t in (output, *[p.grad for p in layer.parameters()]))


@always
def test_autocast_and_second_derivatives(cell, amx):
    layer, x = getattr(sase_fast, cell)(9, 20, bidirectional=True), torch.randn(7, 3, 9)
    free = x.requires_grad_(), *layer.parameters()

    def results():
        with torch.autocast("cpu"):
            output = layer(x, lengths=[7, 2, 5])[0]
        (dx,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        return output, dx, *torch.autograd.grad(dx.square().sum(), free)

    got = results()
    amx.clear()
    for ours, expected in zip(got, results(), strict=True):
        torch.testing.assert_close(ours, expected, rtol=0, atol=0.03 * expected.abs().max().item())


@always
@pytest.mark.parametrize("watcher", [profile, partial(FlopCounterMode, display=False)])
def test_a_checkpoint_may_be_watched_in_backward_alone(cell, watcher):
    layer = getattr(sase_fast, cell)(9, 20, bidirectional=True, dtype=torch.bfloat16)
    x = torch.randn(7, 3, 9, dtype=torch.bfloat16, requires_grad=True)
    expected = torch.autograd.grad(layer(x)[0].sum(), x)[0]
    total = checkpoint(lambda x: layer(x)[0], x, use_reentrant=False).sum()
    with watcher():
        total.backward()
    assert torch.equal(x.grad, expected)


@pytest.mark.parametrize(
    ("n", "features", "length", "dtype", "splits"),
    [
        (200, 128, 200, torch.bfloat16, True),
        (200, 128, 200, torch.float32, False),
        (200, 127, 200, torch.bfloat16, False),
        (30, 1024, 30, torch.bfloat16, False),
        (300, 128, 200, torch.bfloat16, False),
    ],
    ids=["large", "float32", "few features", "few tokens", "much padding"],
)
def test_which_calls_are_split(projections, n, features, length, dtype, splits):
    layer = sase_fast.LSTM(features, 128, dtype=dtype)
    layer(torch.randn(n, 8, features, dtype=dtype), lengths=[length] * 8)
    assert bool(projections) == splits


def test_a_traced_call_is_not_split(projections):
    layer = sase_fast.LSTM(128, 128, dtype=torch.bfloat16)
    x, lengths = torch.randn(200, 8, 128, dtype=torch.bfloat16), torch.full((8,), 200)
    make_fx(lambda x, lengths: layer(x, lengths=lengths))(x, lengths)
    assert not projections
