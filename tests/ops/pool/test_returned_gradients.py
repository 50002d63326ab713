"""A returned A or S has the place in the autograd graph that it has in hand-written code."""

import contextlib
import functools
import gc
import io
import weakref

import pytest
import torch
from torch import fx
from torch.autograd.functional import jacobian
from torch.autograd.graph import get_gradient_edge, save_on_cpu
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from sase_fast import StructuredSelfAttention, attention_pool
from sase_fast._ops.pool.wide_gradient import WideGradient

pytestmark = pytest.mark.filterwarnings("ignore:sase-fast is using plain")
FLAGS = {"A": "return_attention", "P": "return_penalty", "S": "return_scores"}
LENGTHS = [7, 3, 5]


def by_hand(pool, h, mask, values=None):
    """Its padding holds zeros, where the layer's gradients are 0 whatever it holds."""
    t = pool.ws1(h).tanh() * pool.gate(h).sigmoid()
    s = pool.ws2(t).mT.masked_fill(~mask[:, None], -torch.inf)
    a = s.softmax(-1)
    p = (a @ a.mT - torch.eye(a.shape[1], device=a.device)).square().sum((1, 2))
    return {"M": a @ (h if values is None else values), "A": a, "P": p, "S": s}


def example(device="cpu", batch=3):
    mask = (torch.arange(7) < torch.tensor(LENGTHS[:batch])[:, None]).to(device)
    return (torch.randn(batch, 7, 6, device=device) * mask[:, :, None]).requires_grad_(), mask


def ours(pool, h, mask, outputs, form="batch", **options):
    options |= {FLAGS[name]: True for name in outputs[1:]}
    if form == "packed":
        results = pool(h[mask], cu_seqlens=[0, 7, 10, 15], **options)
    else:
        results = pool(h[0], **options) if form == "unbatched" else pool(h, mask, **options)
    return dict(zip(outputs, results, strict=True))


def loss_of(out, outputs):
    return sum(out[name].sin().sum() for name in outputs if name in "MP")


def halve_the_positive(grad):
    return torch.where(grad > 0, grad / 2, grad)


def _retained(loss, t, leaves):
    t.retain_grad()
    loss.backward()
    return [t.grad, *(leaf.grad for leaf in leaves)]


def _hooked(hook):
    def ask(loss, t, leaves):
        t.register_hook(hook)
        return torch.autograd.grad(loss, [t, *leaves])

    return ask


def _in_two_steps(loss, t, leaves):
    (grad,) = torch.autograd.grad(loss, t)
    return [grad, *torch.autograd.grad(t, leaves[1:], grad)]


def _trained_on(loss, t, leaves):
    (grad,) = torch.autograd.grad(loss, t, create_graph=True)
    return [grad, *torch.autograd.grad((grad * t.exp()).square().sum(), leaves)]


def _in_a_penalty(order):
    """The last backward also reaches A through the softmax's own backward."""

    def ask(loss, t, leaves):
        for _ in range(order - 1):
            (slope,) = torch.autograd.grad(loss, leaves[0], create_graph=True)
            loss = slope.float().norm()
        return _hooked(lambda grad: grad / 2)(loss, t, leaves)

    return ask


ASKING = {
    "retain_grad": _retained,
    "grad": lambda loss, t, leaves: torch.autograd.grad(loss, t),
    "edge": lambda loss, t, leaves: torch.autograd.grad(loss, get_gradient_edge(t)),
    "a loss on it": lambda loss, t, leaves: torch.autograd.grad(loss + t.exp().sum(), leaves)[::-1],
    "hook": _hooked(halve_the_positive),
    "hook in place": _hooked(lambda grad: grad.mul_(3)),
    "two steps": _in_two_steps,
    "second derivative": _trained_on,
    "gradient penalty": _in_a_penalty(order=2),
    "third derivative": _in_a_penalty(order=3),
}


def assert_as_by_hand(pool, call, outputs, name, asking, form="batch", device="cpu"):
    h, mask = example(device, batch=1 if form == "unbatched" else 3)
    leaves, found = [h, *pool.parameters()], []
    for out in (ours(call, h, mask, outputs, form), by_hand(pool, h, mask)):
        pool.zero_grad()
        h.grad = None
        found.append(list(ASKING[asking](loss_of(out, outputs), out[name], leaves)))
    if asking != "a loss on it" and form != "batch":
        found[1][0] = found[1][0][0] if form == "unbatched" else found[1][0].mT[mask].t()
    assert_close(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("outputs", ["MA", "MAP", "MS", "MPS", "MAPS"])
@pytest.mark.parametrize("form", ["batch", "unbatched", "packed"])
def test_a_hook_on_every_route(backend, form, outputs):
    pool = backend.module(6, 5, 3, bias=True, gated=True, recompute=outputs == "MAP")
    for name in set(outputs) & set("AS"):
        assert_as_by_hand(pool, pool, outputs, name, "hook", form, backend.device)


@pytest.mark.parametrize("outputs", ["MA", "MAPS"])
@pytest.mark.parametrize("form", ["batch", "packed"])
def test_a_gradient_penalty_on_every_kernel(kernel, form, outputs):
    pool = kernel.module(6, 5, 3, bias=True, gated=True)
    assert_as_by_hand(pool, pool, outputs, "A", "gradient penalty", form, kernel.device)


@pytest.mark.parametrize("asking", ASKING)
@pytest.mark.parametrize("form", ["batch", "unbatched", "packed"])
@pytest.mark.parametrize("name", ["auto", "reference"])
def test_every_way_of_asking(name, form, asking):
    pool = StructuredSelfAttention(6, 5, 3, bias=True, gated=True, backend=name)
    for outputs, asked in [("MAP", "A"), ("MPS", "S"), ("MAPS", "A"), ("MAPS", "S")]:
        assert_as_by_hand(pool, pool, outputs, asked, asking, form)


def _exported(pool, **options):
    flags = dict.fromkeys(FLAGS.values(), True)
    file = io.BytesIO()
    torch.export.save(torch.export.export(pool, example(), flags, **options), file)
    return torch.export.load(io.BytesIO(file.getvalue()))


def _with_its_weights(pool, program):
    graph = program.module()
    return lambda *args, **flags: torch.func.functional_call(
        graph, dict(pool.named_parameters()), args, flags
    )


def _profiled(pool):
    def call(*args, **flags):
        with torch.profiler.profile():
            return pool(*args, **flags)

    return call


def _as_a_function(pool):
    first, second, gate = pool.ws1, pool.ws2, pool.gate
    weights = first.weight, second.weight, first.bias, second.bias
    return lambda h, mask, **flags: attention_pool(
        h, *weights, mask=mask, gate_weight=gate.weight, gate_bias=gate.bias, **flags
    )


WRAPPERS = {
    "compiled": lambda pool: torch.compile(pool, backend="aot_eager"),
    "the function, compiled": lambda pool: torch.compile(_as_a_function(pool), backend="aot_eager"),
    "one graph": lambda pool: torch.compile(pool, backend="eager", fullgraph=True),
    "exported": lambda pool: _with_its_weights(pool, _exported(pool)),
    "exported strictly": lambda pool: _with_its_weights(pool, _exported(pool, strict=True)),
    "decomposed": lambda pool: _with_its_weights(pool, _exported(pool).run_decompositions()),
    "fx": fx.symbolic_trace,
    "profiled": _profiled,
    "checkpointed": lambda pool: (
        lambda *args, **flags: checkpoint(pool, *args, use_reentrant=False, **flags)
    ),
}


@pytest.mark.parametrize(
    ("name", "wrapper"),
    # run_decompositions takes every detach out of plain operations.
    [("auto", each) for each in WRAPPERS]
    + [("reference", each) for each in WRAPPERS if each != "decomposed"],
)
def test_under_the_rest_of_pytorch(name, wrapper):
    torch.compiler.reset()
    pool = StructuredSelfAttention(6, 5, 3, bias=True, gated=True, backend=name)
    call = WRAPPERS[wrapper](pool)
    for asked in "AS":
        assert_as_by_hand(pool, call, "MAPS", asked, "hook")
    # A graph of ATen operations has no place for a backward of ours.
    if name == "auto" or not wrapper.startswith(("exported", "one graph")):
        assert_as_by_hand(pool, call, "MAPS", "A", "gradient penalty")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "fullgraph"), [("inductor", False), ("sase_fast", False), ("sase_fast", True)]
)
def test_under_inductor(engine, fullgraph):
    torch.compiler.reset()
    pool = StructuredSelfAttention(6, 5, 3, bias=True, gated=True)
    compiled = torch.compile(pool, backend=engine, fullgraph=fullgraph)
    assert_as_by_hand(pool, compiled, "MAP", "A", "retain_grad")


@pytest.mark.parametrize("name", ["auto", "reference"])
def test_a_hook_inside_one_compiled_graph_or_a_transform(name):
    torch.compiler.reset()
    pool = StructuredSelfAttention(6, 5, 3, bias=True, gated=True, backend=name)
    h, mask = example()

    def hooked(out):
        out["A"].register_hook(halve_the_positive)
        return loss_of(out, "MP")

    def loss(h):
        return hooked(ours(pool, h, mask, "MAP"))

    (expected,) = torch.autograd.grad(hooked(by_hand(pool, h, mask)), h)
    assert_close(torch.func.grad(loss)(h), expected)
    assert_close(torch.autograd.grad(torch.compile(loss, backend="aot_eager")(h), h)[0], expected)


@pytest.mark.parametrize("name", ["auto", "reference"])
def test_a_graph_of_atens_operations_keeps_the_inputs_gradients(name):
    pool = StructuredSelfAttention(6, 5, 3, bias=True, gated=True, backend=name)
    h, mask = example()

    def loss(h):
        out = ours(pool, h, mask, "MAPS")
        return loss_of(out, "MP") + out["A"].square().sum()

    assert_close(*(torch.autograd.grad(f(h), h) for f in (make_fx(loss)(h), loss)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["auto", "reference"])
@pytest.mark.parametrize(("outputs", "hops"), [("MAPS", 3), ("MP", 3), ("MP", 14)])
def test_compiled_autograd_takes_backward_as_one_graph(name, outputs, hops):
    """With twice as many hops as tokens, backward does without M."""
    torch.compiler.reset()
    pool = StructuredSelfAttention(6, 5, hops, bias=True, gated=True, backend=name)
    h, mask = example()
    loss = loss_of(ours(pool, h, mask, outputs), "MP")
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    with torch._dynamo.compiled_autograd._enable(compiler):
        loss.backward()
    assert_close(h.grad, torch.autograd.grad(loss_of(by_hand(pool, h, mask), "MP"), h)[0])


def test_the_values_gradient_depends_on_a(kernel):
    pool, (h, mask) = kernel.module(6, 5, 3, bias=True, gated=True), example(kernel.device)
    values, found = example(kernel.device)[0], []
    for out in (ours(pool, h, mask, "MA", values=values), by_hand(pool, h, mask, values)):
        (slope,) = torch.autograd.grad(out["M"].sin().sum(), values, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [out["A"], h, values]))
    assert_close(*found)


@pytest.mark.parametrize("outputs", ["MA", "MAS"])
@pytest.mark.parametrize("name", ["auto", "reference"])
def test_a_penalty_on_the_gradient_of_a_alone(name, outputs):
    """M is gone by then, and 0 · log 0 gives A a gradient of NaN on padding."""
    pool = StructuredSelfAttention(6, 5, 3, bias=True, gated=True, backend=name)
    (h, mask), found = example(), []
    a, expected = ours(pool, h, mask, outputs)["A"], by_hand(pool, h, mask)["A"]
    for t, inside in [(a, a), (expected, expected.masked_fill(~mask[:, None], 1))]:
        t.register_hook(lambda grad: grad / 2)
        (slope,) = torch.autograd.grad(torch.xlogy(inside, inside).sum(), h, create_graph=True)
        grad, *others = torch.autograd.grad(slope.square().sum(), [t, h, *pool.parameters()])
        found.append([grad.mT[mask], *others])
    assert_close(*found)


@pytest.mark.parametrize("transform", ["none", "grad", "vmap", "save_on_cpu"])
@pytest.mark.parametrize("outputs", ["MA", "MAS"])
@pytest.mark.parametrize("name", ["auto", "reference"])
def test_a_penalty_after_a_is_changed_in_place(name, outputs, transform):
    pool = StructuredSelfAttention(6, 5, 3, bias=True, gated=True, backend=name)
    (h, mask), found = example(), []

    def loss(h, mask, hand_written):
        out = by_hand(pool, h, mask) if hand_written else ours(pool, h, mask, outputs)
        if transform != "vmap":  # where a tensor takes no hook
            out["A"].register_hook(lambda grad: grad / 2)
        doubled = out["A"] * 2 if hand_written else out["A"].mul_(2)
        return loss_of(out, "M") + doubled.square().sum()

    for hand_written in (False, True):
        call = functools.partial(loss, hand_written=hand_written)
        if transform == "grad":
            slope = torch.func.grad(call)(h, mask)
        else:
            with save_on_cpu() if transform == "save_on_cpu" else contextlib.nullcontext():
                mapped = transform == "vmap"
                total = torch.vmap(call)(h[:, None], mask[:, None]) if mapped else call(h, mask)
            (slope,) = torch.autograd.grad(total.sum(), h, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [h, *pool.parameters()]))
    assert_close(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("outputs", ["MA", "MAS"])
@pytest.mark.parametrize("name", ["auto", "reference"])
def test_a_penalty_reaches_an_a_that_left_a_transform(name, outputs):
    pool = StructuredSelfAttention(6, 5, 3, bias=True, gated=True, backend=name)
    (h, mask), found = example(), []

    def loss(h, call):
        out = call(pool, h, mask)
        return loss_of(out, "M"), out["A"]

    for call in (functools.partial(ours, outputs=outputs), by_hand):
        slope, a = torch.func.grad(loss, has_aux=True)(h, call)
        found.append(ASKING["hook"](slope.square().sum(), a, [h, *pool.parameters()]))
    assert_close(*found, rtol=1e-4, atol=1e-5)


def test_a_frozen_scorer_returns_constants(backend):
    pool = backend.module(6, 5, 3, bias=True, gated=True).requires_grad_(False)
    (h, mask), values = example(backend.device), example(backend.device)[0]
    both = ours(pool, h.detach(), mask, "MAS", values=values), by_hand(pool, h, mask, values)
    assert not both[0]["A"].requires_grad
    assert not both[0]["S"].requires_grad
    assert_close(*(torch.autograd.grad(out["M"].sin().sum(), values) for out in both))


@pytest.mark.parametrize("create_graph", [False, True])
def test_they_may_be_changed_in_place_and_their_padding_holds_anything(backend, create_graph):
    pool, (h, mask) = backend.module(6, 5, 3, bias=True, gated=True), example(backend.device)
    spoilt, found = h.masked_fill(~mask[:, :, None], torch.nan), []
    for out in (ours(pool, spoilt, mask, "MAPS"), expected := by_hand(pool, h, mask)):
        out["A"].register_hook(found.append)
        if out is not expected:
            out["A"].mul_(2), out["S"].zero_()
        loss = loss_of(out, "MP")
        found.extend(torch.autograd.grad(loss, pool.ws1.weight, create_graph=create_graph))
    assert_close(found[:2], found[2:])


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


@pytest.mark.parametrize("name", ["auto", "reference"])
def test_the_graph_is_freed_without_the_garbage_collector(name):
    pool = StructuredSelfAttention(6, 5, 3, backend=name, dtype=torch.bfloat16)
    gc.disable()
    try:
        h = example()[0].detach().bfloat16().requires_grad_()
        out, alive = ours(pool, h, None, "MAPS"), weakref.ref(h)
        torch.autograd.grad(loss_of(out, "MP"), out["A"], retain_graph=True)
        torch.autograd.grad(loss_of(out, "MP"), h, create_graph=True)
        del h, out
        assert alive() is None
    finally:
        gc.enable()
