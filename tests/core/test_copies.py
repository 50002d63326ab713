"""A copy in huge pages behaves as torch's own, under everything that may surround it."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import sase_fast
from sase_fast._core import copies

BF16 = torch.bfloat16
WAYS = {
    "copy": (lambda t: copies.copy_of(t, t.dtype), torch.clone),
    "cast": (lambda t: copies.cast(t, BF16), lambda t: t.to(BF16)),
    "contiguous": (copies.contiguous, lambda t: t.contiguous()),
}
LAYOUTS = {
    "transposed": lambda t: t.transpose(0, 2),
    "sliced": lambda t: t[:, ::2],
    "expanded": lambda t: t[:1].expand(4, -1, -1),
}


@pytest.fixture(autouse=True)
def advised(monkeypatch):
    """Every copy counts as large. These are the sizes of those that asked for huge pages."""
    sizes = []
    monkeypatch.setattr(copies, "_LARGE_BYTES", 1)
    monkeypatch.setattr(copies, "prefer_huge_pages", lambda _, size: sizes.append(size))
    return sizes


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("way", WAYS)
def test_values_strides_and_two_derivatives(way, layout, advised):
    leaf, found = torch.randn(3, 6, 5, requires_grad=True), []
    for copy in WAYS[way]:
        result = copy(LAYOUTS[layout](leaf)).mul_(2)
        (slope,) = torch.autograd.grad(result.sin().sum(), leaf, create_graph=True)
        found.append((result, slope, *torch.autograd.grad(slope.square().sum(), leaf)))
    assert_close(*found, rtol=0, atol=0, check_stride=True)
    assert advised


def test_what_needs_no_copy_gets_none(advised):
    t = torch.randn(3, 4)
    assert copies.cast(t, t.dtype) is copies.contiguous(t) is t
    assert not advised


def test_a_lazy_negation_is_applied():
    t = torch.randn(3, 4)
    assert torch.equal(copies.cast(torch._neg_view(t), torch.float16), -t.half())


def _with_tangent(function, t):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(t, t.cos()))).tangent


SURROUNDINGS = {
    "forward mode": _with_tangent,
    "batched gradients": lambda f, t: torch.autograd.functional.jacobian(f, t, vectorize=True),
    "vmap": lambda f, t: torch.vmap(f)(t),
    "compile": lambda f, t: torch.compile(f, backend="aot_eager", fullgraph=True, dynamic=True)(t),
    "meta": lambda f, t: f(t.to("meta")).shape,
}


@pytest.mark.parametrize("around", SURROUNDINGS)
@pytest.mark.parametrize("way", WAYS)
def test_under_the_rest_of_pytorch(way, around):
    t = torch.randn(3, 4, 5).mT
    assert_close(*[SURROUNDINGS[around](copy, t) for copy in WAYS[way]], rtol=0, atol=0)


def test_no_gradient_stays_none():
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda _, t: t.clone())
        backward = staticmethod(lambda *_: None)

    t = torch.randn(3, requires_grad=True)
    Stop.apply(copies.cast(t, BF16)).sum().backward()
    assert t.grad is None


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: sase_fast.StructuredSelfAttention(128, 8, 3),
        lambda: sase_fast.LSTM(128, 8),
        lambda: sase_fast.FusedLinear(128, 512, activation="gelu"),
    ],
    ids=["pool", "lstm", "linear"],
)
def test_a_layer_gives_the_same_bits(make, autocast, advised, monkeypatch):
    layer, x, found = make(), torch.randn(9, 5, 128, requires_grad=True), []
    for large in (1, 1 << 40):
        monkeypatch.setattr(copies, "_LARGE_BYTES", large)
        with torch.autocast("cpu", enabled=autocast):
            y = layer(x.transpose(0, 1))
        y = y[0] if isinstance(y, tuple) else y
        found.append((y, *torch.autograd.grad(y.sum(), [x, *layer.parameters()])))
    assert_close(*found, rtol=0, atol=0)
    assert advised
