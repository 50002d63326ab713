"""A returned A or S has the place in the autograd graph that it has in hand-written code."""

import contextlib
import functools
import gc
import io
import weakref

import pytest
import torch
from returned_gradients import ASKING, FLAGS, by_hand, example, halve_the_positive, loss_of, ours
from torch import fx
from torch.autograd.graph import save_on_cpu
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from sase_fast import StructuredSelfAttention, attention_pool

pytestmark = pytest.mark.filterwarnings("ignore:sase-fast is using plain")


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
