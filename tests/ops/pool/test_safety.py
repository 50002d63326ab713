"""No call takes the process down, or reads memory that is not there."""

import threading

import numpy as np
import pytest
import torch
import ways
from torch.testing import assert_close

from sase_fast import StructuredSelfAttention
from sase_fast._core.records import by_name
from sase_fast._ops.pool.ops import POOL, POOL_BACKWARD
from sase_fast._ops.pool.types import (
    DIFFERENTIABLE,
    GradOutputs,
    Inputs,
    Options,
    OutputFlags,
    Outputs,
)

SHAPES = {"h": (2, 7, 6), "w1": (5, 6), "w2": (3, 5), "b1": (5,), "b2": (3,), "values": (2, 7, 4)}
SHAPES |= {"gate_weight": (5, 6), "gate_bias": (5,)}
FREED = "data is not allocated"


def free(t):
    t.untyped_storage().resize_(0)


def shard(t):
    """A view into a flat buffer, as FSDP keeps weights: freed, its address is not even null."""
    return torch.cat([t.flatten()] * 2)[t.numel() :].view(t.shape)


@pytest.mark.parametrize("view", [torch.clone, shard])
def test_a_freed_tensor_raises(backend, view):
    given = {name: backend.randn(*shape) for name, shape in SHAPES.items()}
    real = backend.tensor([[1] * 7, [1] * 3 + [0] * 4])
    flat = {"h": given["h"][0], "values": given["values"][0]}
    calls = [(name, given) for name in SHAPES]
    calls += [("mask", given | {"mask": mask}) for mask in (real, real.bool())]
    calls += [("lengths", given | {"lengths": real.sum(1)})]
    calls += [("cu_seqlens", given | flat | {"cu_seqlens": backend.tensor([0, 2, 7])})]
    for name, arguments in calls:
        arguments = arguments | {name: view(arguments[name])}
        backend.pool(**arguments)
        free(arguments[name])
        with pytest.raises(RuntimeError, match=f"^{name} .*{FREED}"):
            backend.pool(**arguments)


@pytest.mark.parametrize("kernel", ["cpp", "triton"], indirect=True)
@pytest.mark.parametrize("name", [*SHAPES, "dm"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_tensor_freed_before_backward_raises(kernel, name, create_graph):
    given = {key: kernel.randn(*shape, requires_grad=True) for key, shape in SHAPES.items()}
    given["mask"] = kernel.randn(2, 7) < 0.5
    m = kernel.pool(**given, return_attention=True)[0]
    given["dm"] = torch.ones_like(m)
    free(given[name])
    with pytest.raises(RuntimeError, match=FREED):
        torch.autograd.grad(m, given["w2"], given["dm"], create_graph=create_graph)


def test_a_freed_weight_raises_in_compiled_code_and_serves_again_when_gathered():
    torch.compiler.reset()
    pool, h = StructuredSelfAttention(6, 5, 3, bias=True), torch.randn(2, 7, 6)
    compiled, bias = torch.compile(pool, backend="aot_eager"), pool.ws2.bias
    expected, numbers = compiled(h), bias.detach().clone()
    free(bias)
    for run in (pool, compiled):
        with pytest.raises(RuntimeError, match=FREED):
            run(h)
    bias.untyped_storage().resize_(numbers.nbytes)
    bias.data.copy_(numbers)
    assert torch.equal(pool(h), expected)


class Tagged(torch.Tensor):
    pass


def test_a_freed_tensor_raises_inside_a_subclass_or_a_transform():
    pool = StructuredSelfAttention(6, 5, 3, dtype=torch.bfloat16)
    h, mask = torch.randn(2, 7, 6).bfloat16(), torch.ones(2, 7).long()
    tagged, freed, freed_mask = h.clone().as_subclass(Tagged), h.clone(), mask.clone()
    for t in (tagged, freed, freed_mask):
        free(t)
    for call in (
        lambda: pool(tagged, mask),
        lambda: torch.vmap(pool)(h, freed_mask),
        lambda: torch.func.grad(lambda t: pool(t, lengths=[1, 2]).sum())(freed),
    ):
        with pytest.raises(RuntimeError, match=f"{FREED}|out of bounds for storage"):
            call()


VIEWS = {
    "whole": lambda t: t,
    "its end": lambda t: t[2:],
    "every other": lambda t: t[::2],
    "one token, repeated": lambda t: t[3:, 6:].expand(2, 7, 6),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_past_the_end_of_shrunk_storage_raises(backend, view):
    pool, h = backend.module(6, 5, 3), VIEWS[view](backend.randn(4, 7, 6))
    pool(h)
    last = h.storage_offset() + sum(
        (n - 1) * step for n, step in zip(h.shape, h.stride(), strict=True)
    )
    h.untyped_storage().resize_(4 * last + 4)
    pool(h)  # a small storage is no fault by itself
    h.untyped_storage().resize_(4 * last)
    with pytest.raises(RuntimeError, match=f"holds {4 * last} bytes, expected {4 * last + 4}"):
        pool(h)


def without_memory(like):
    """Zeros, as autograd gives them for the gradient of a step function."""
    t = like.detach().requires_grad_()
    return torch.autograd.grad(t.sgn().sum(), t)[0]


@pytest.mark.parametrize("name", [*SHAPES, "dm"])
@pytest.mark.parametrize("attention", [False, True])
def test_a_zero_tensor_is_zeros(backend, name, attention):
    given = {key: backend.randn(*shape, requires_grad=True) for key, shape in SHAPES.items()}
    given["dm"], results = backend.randn(2, 3, 4), []
    for zeros in (without_memory, torch.zeros_like):
        x = given | {name: zeros(given[name])}
        dm, out = x.pop("dm"), backend.pool(**x, return_attention=attention)
        m = out[0] if attention else out
        results.append([m, *torch.autograd.grad(m, [t for t in x.values() if t.requires_grad], dm)])
    assert_close(*results)


def test_a_tensor_left_by_functionalize_trains(kernel):
    """The gradient of a sum then has dense strides, and the storage of one number."""
    pool, h, left = kernel.module(6, 5, 3), kernel.randn(2, 7, 6), []
    torch.func.functionalize(lambda t: left.append(t.clone()))(h)
    grads = [torch.autograd.grad(pool(t).sum(), [*pool.parameters()]) for t in (left[0], h)]
    assert_close(*grads)


@pytest.mark.parametrize("kernel", ["cpp", "triton"], indirect=True)
def test_data_replaced_before_backward_raises(kernel):
    pool, h = kernel.module(6, 5, 3), kernel.randn(2, 7, 6, requires_grad=True)
    m = pool(h)
    h.data = kernel.randn(2, 900, 6)
    with pytest.raises(ValueError, match=r"scores is .*\[2, 3, 7\]"):
        m.sum().backward()


PADDINGS = {
    "mask": ([[True] * 7, [True] * 3 + [False] * 4], [[False] * 6 + [True], [True] * 7]),
    "lengths": ([7, 3], [1, 7]),
    "cu_seqlens": ([0, 7, 14], [0, 1, 14]),
}


def refilled(t, how, numbers):
    if how == "freed":
        free(t)
    elif how == "unseen by torch":  # as through NumPy
        t.data.copy_(t.new_tensor(numbers))
    else:
        with torch.inference_mode(how == "in inference mode"):
            t.copy_(t.new_tensor(numbers))


def assert_padding_may_be_reused(pool, device, padding, **flags):
    first, second = PADDINGS[padding]
    h = torch.randn((14, 6) if padding == "cu_seqlens" else (2, 7, 6), device=device)
    h.requires_grad_()

    def call(given):
        out = pool(h, **{padding: given}, **flags)
        return out[0] if flags else out

    expected = torch.autograd.grad(call(torch.tensor(first, device=device)).square().sum(), h)
    for how in ("through torch", "unseen by torch", "freed", "in inference mode"):
        with torch.inference_mode(how == "in inference mode"):
            given = torch.tensor(first, device=device)
        m = call(given)
        refilled(given, how, second)
        assert_close(torch.autograd.grad(m.square().sum(), h), expected)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("flags", [{}, {"return_attention": True}], ids=["M", "A"])
def test_padding_may_be_reused_before_backward(backend, padding, flags):
    assert_padding_may_be_reused(backend.module(6, 5, 3), backend.device, padding, **flags)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(
    "engine", ["export", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_so_it_may_in_a_graph(engine, padding):
    torch.compiler.reset()
    pool = StructuredSelfAttention(6, 5, 3)
    if engine == "export":
        h = torch.randn((14, 6) if padding == "cu_seqlens" else (2, 7, 6))
        given = {padding: torch.tensor(PADDINGS[padding][0])}
        pool = torch.export.export(pool, (h,), given).module()
    else:
        pool = torch.compile(pool, backend=engine, fullgraph=True)
    assert_padding_may_be_reused(pool, "cpu", padding)


@pytest.mark.parametrize("backend", ways.CPP, indirect=True)
@pytest.mark.parametrize("padding", ["mask", "lengths", "cu_seqlens"])
def test_another_thread_may_change_the_padding(backend, padding):
    """Through numpy, as a loader that reuses its buffers does: torch sees no change."""
    torch.set_num_threads(2)
    batch, n = 4, 3000
    states = {
        "mask": [np.ones((batch, n), bool), np.zeros((batch, n), bool)],
        "lengths": [np.full(batch, n), np.full(batch, 2**40), np.full(batch, -(2**40))],
        "cu_seqlens": [np.arange(batch + 1) * n, np.array([0, 0, 2**40, -(2**40), batch * n])],
    }[padding]
    shared, done = states[0].copy(), threading.Event()
    h = torch.ones((batch * n, 8) if padding == "cu_seqlens" else (batch, n, 8), requires_grad=True)
    pool = backend.module(8, 8, 2)
    x, options = pool._inputs(h.view(-1, h.shape[-2], 8))[0], Options("cpp")

    def step():
        given = {padding: torch.from_numpy(shared)}
        if padding != "mask":  # the public call would check a copy, but a stored graph does not
            named = by_name(x._replace(**given), options, OutputFlags(scores=True, hidden=True))
            m = Outputs(*POOL.overload(*POOL.ordered(named))).m
        else:
            m = pool(h, **given, return_attention=True)[0]
        m.sum().backward()
        assert (((m - 1).abs() < 1e-4) | (m == 0)).all()  # a mean of ones, or of nothing

    def meddle():
        while not done.is_set():
            for state in states:
                shared[...] = state

    pool(h)
    thread = threading.Thread(target=meddle)
    thread.start()
    try:
        for _ in range(25):
            try:
                step()
            except ValueError as error:
                if "cu_seqlens must rise" not in str(error):
                    raise
    finally:
        done.set()
        thread.join()


def op_arguments():
    x = Inputs(**{name: torch.ones(shape) for name, shape in SHAPES.items()})
    everything = OutputFlags(*[True] * len(OutputFlags._fields))
    forward = by_name(x, Options("cpp"), everything)
    out = Outputs(*POOL.overload(*POOL.ordered(forward)))
    grad_outputs = GradOutputs(dm=out.m, dattention=out.attention, dpenalty=out.penalty)
    needed = [name in SHAPES for name in DIFFERENTIABLE]
    return forward, by_name(x, Options("cpp"), out, grad_outputs) | {"needed": needed}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"h": torch.ones(7, 6)}, "did not come from"),
        ({"h": torch.ones(2, 9, 6)}, "values has shape"),
        ({"h": torch.ones(2, 7, 9)}, "w1 has shape"),
        ({"w1": None}, "the result of ws1"),
        ({"w1": None, "h": torch.ones(2, 7, 5), "gate_weight": None, "gate_bias": None}, "mix"),
        ({"gate": torch.ones(2, 7, 5)}, "mix"),
        ({"b2": torch.ones(3).half()}, "b2 is torch.float16"),
        ({"mask": torch.ones(2, 5).bool()}, "mask has shape"),
        ({"mask": torch.ones(2, 7)}, "expected torch.bool"),
        ({"lengths": torch.ones(2).int()}, "expected torch.int64"),
        ({"cu_seqlens": torch.tensor([0, 7])}, "a packed h"),
        ({"shift": torch.ones(2, 6)}, "shift is"),
        ({"hidden_drop": 5}, "without seeds"),
        ({"hidden_drop": 5, "seeds": torch.ones(2).long()}, "seeds is"),
        ({"backend": "reference"}, "no kernel"),
    ],
)
def test_a_stored_graph_cannot_send_a_kernel_out_of_bounds(change, message):
    for op, named in zip((POOL, POOL_BACKWARD), op_arguments(), strict=True):
        with pytest.raises((TypeError, ValueError), match=message):
            op.overload(*op.ordered(named | change))


@pytest.mark.parametrize(
    "name", ["m", "max", "sum", "gram", "scores", "hidden", "dm", "dattention"]
)
def test_nor_through_what_backward_takes(name):
    _, named = op_arguments()
    with pytest.raises(ValueError, match=f"^{name} is .*expected"):
        POOL_BACKWARD.overload(*POOL_BACKWARD.ordered(named | {name: named[name][:1]}))


@pytest.mark.parametrize("offsets", [[3], [2, 4, 6]])
def test_packed_tokens_that_offsets_leave_out_are_padding(offsets):
    forward, _ = op_arguments()
    forward |= {"h": forward["h"][:1], "values": None, "cu_seqlens": torch.tensor(offsets)}
    a = Outputs(*POOL.overload(*POOL.ordered(forward))).attention
    expected = [0, 0, 0.5, 0.5, 0.5, 0.5, 0] if len(offsets) > 1 else [0] * 7
    assert a[0].tolist() == [expected] * 3
