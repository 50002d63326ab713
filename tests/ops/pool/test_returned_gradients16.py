"""In 16 bits, a returned A or S keeps its hooks and costs the gradients no accuracy."""

import pytest
import torch
from returned_gradients import ASKING, by_hand, example, loss_of, ours
from torch.autograd.functional import jacobian
from torch.testing import assert_close

from sase_fast import StructuredSelfAttention
from sase_fast._ops.pool.wide_gradient import WideGradient

pytestmark = pytest.mark.filterwarnings("ignore:sase-fast is using plain")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["A", "S"])
def test_in_16_bits(backend, name, dtype):
    pool, (h, mask) = backend.module(6, 5, 3, bias=True, gated=True), example(backend.device)
    out = by_hand(pool, h, mask)
    (expected,) = torch.autograd.grad(loss_of(out, "MP"), out[name])
    out = ours(pool.to(dtype), h.to(dtype), mask, "MAPS")
    (got,) = torch.autograd.grad(loss_of(out, "MP"), out[name], retain_graph=True)
    assert_close(got.float(), expected, rtol=0, atol=0.05 * expected.abs().max().item())

    for stop in (torch.zeros_like, lambda grad: (grad.data.zero_(), None)[1]):
        with out[name].register_hook(stop):
            (dw,) = torch.autograd.grad(loss_of(out, "MP"), pool.ws2.weight, retain_graph=True)
        assert not dw.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_large_gradient_that_nothing_changed_stays_float32(dtype):
    gradient, wide = WideGradient(), torch.randn(3, 701, 1001) * 1e5  # float16 overflows
    rounded = gradient.send(wide, dtype)
    assert torch.equal(rounded, wide.to(dtype))
    assert gradient.receive(rounded) is wide


@pytest.mark.parametrize("outputs", ["MA", "MS", "MAPS"])
def test_a_tensor_subclass_in_16_bits(outputs):
    class Tagged(torch.Tensor):
        pass

    pool, (h, mask) = StructuredSelfAttention(6, 5, 3, dtype=torch.bfloat16), example()
    got, expected = (
        torch.autograd.grad(
            loss_of(ours(pool, h.bfloat16().as_subclass(cls), mask, outputs), "M"), h
        )[0]
        for cls in (Tagged, torch.Tensor)
    )
    assert (got - expected).norm() < 2 * torch.finfo(torch.bfloat16).eps * expected.norm()


@pytest.mark.parametrize("place", [(0, 0, 0), (1, 300, 500), (2, 700, 1000)], ids=str)
@pytest.mark.parametrize("name", ["auto", "reference"])
def test_a_hook_may_change_one_of_millions_of_16_bit_numbers(name, place):
    pool = StructuredSelfAttention(8, 8, 701, backend=name, dtype=torch.bfloat16)
    m, a = pool(torch.randn(3, 1001, 8).bfloat16(), return_attention=True)

    def in_place(grad):
        grad.data[place] = 1e6
        return grad

    found = []
    for hook in (in_place, lambda grad: in_place(grad.clone())):
        with a.register_hook(hook):
            found += torch.autograd.grad(m.sum(), pool.ws2.weight, retain_graph=True)
    assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("outputs", ["MA", "MS", "MAS"])
@pytest.mark.parametrize("name", ["auto", "reference"])
def test_batched_gradients_in_16_bits(name, outputs, dtype):
    pool, (h, mask) = StructuredSelfAttention(6, 5, 3, backend=name, dtype=dtype), example()

    def m_of(h):
        return ours(pool, h, mask, outputs)["M"]

    h = h.to(dtype)
    assert_close(jacobian(m_of, h, vectorize=True), jacobian(m_of, h))


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float16, 64)], ids=str)
@pytest.mark.parametrize("outputs", ["MA", "MAS"])
@pytest.mark.parametrize("route", ["kernel", "plain"])
def test_returning_them_costs_16_bit_gradients_no_accuracy(route, outputs, dtype, scale):
    """dA is nearly the same for all tokens here, and beyond the range of float16."""
    pool = StructuredSelfAttention(256, 32, 4, dtype=dtype)
    if route == "plain":
        pool.ws2.register_forward_hook(lambda *_: None)
    h = torch.randn(2, 200, 256).to(dtype)
    grads = [
        torch.autograd.grad(scale * m.float().sum(), pool.ws2.weight)[0]
        for m in (ours(pool, h, None, outputs, values=h + 8)["M"], pool(h, values=h + 8))
    ]
    assert (grads[0] - grads[1]).float().norm() < 1e-3 * grads[1].float().norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["auto", "reference"])
def test_a_gradient_penalty_in_16_bits(name, dtype):
    pool = StructuredSelfAttention(6, 5, 3, bias=True, gated=True, backend=name).to(dtype).float()
    h, mask = example()
    h, ask = h.to(dtype), ASKING["gradient penalty"]
    out = by_hand(pool, wide := h.float(), mask)
    expected = ask(loss_of(out, "MP"), out["A"], [wide, pool.ws1.weight])
    for outputs in ("MAP", "MAPS"):
        out = ours(pool.to(dtype), h, mask, outputs)
        got = ask(loss_of(out, "MP"), out["A"], [h, pool.ws1.weight])
        for one, other in zip(got, expected, strict=True):
            assert (one - other).norm() < 8 * torch.finfo(dtype).eps * other.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("outputs", ["MA", "MAS"])
@pytest.mark.parametrize("name", ["auto", "reference"])
def test_returning_them_costs_a_16_bit_penalty_no_accuracy(name, outputs, dtype):
    """A's gradient has two shares here, each nearly the same for all tokens."""
    pool = StructuredSelfAttention(256, 32, 4, dtype=dtype, backend=name)
    h, grads = torch.randn(2, 200, 256).to(dtype).requires_grad_(), []
    values = h.detach() + 8
    for m in (ours(pool, h, None, outputs, values=values)["M"], pool(h, values=values)):
        (slope,) = torch.autograd.grad(m.float().sum(), h, create_graph=True)
        grads += torch.autograd.grad(slope.float().square().sum(), pool.ws2.weight)
    assert (grads[0] - grads[1]).float().norm() < torch.finfo(dtype).eps * grads[1].float().norm()
