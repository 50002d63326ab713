"""What works on a hand-written pooler with torch alone. tests/libraries has the other libraries."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from pooler import assert_same_step, batch, classifiers, poolers, step
from torch import fx, nn
from torch.nn.modules import module as hooks
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from sase_fast import StreamingPool, StructuredSelfAttention, attention_pool

pytestmark = pytest.mark.filterwarnings("ignore:sase-fast is using plain")
ALL = {"return_attention": True, "return_penalty": True}


def doubled(layer, t, *_):
    return (2 * t[0],) if isinstance(layer, nn.Linear) else None


GLOBAL_HOOKS = {
    hooks.register_module_forward_pre_hook: doubled,
    hooks.register_module_forward_hook: lambda m, _, y: y.cos() if type(m) is nn.Linear else None,
    hooks.register_module_full_backward_pre_hook: doubled,
    hooks.register_module_full_backward_hook: doubled,
}


@pytest.mark.parametrize("register", GLOBAL_HOOKS, ids=lambda f: f.__name__)
def test_a_global_hook_has_its_say(register):
    (ours, theirs), (h, mask) = poolers(), batch()
    before = step(ours, h, mask)
    with register(GLOBAL_HOOKS[register]):
        assert_same_step(ours, theirs, h, mask, **ALL)
        assert not torch.allclose(step(ours, h, mask)[1]["h"], before[1]["h"])
        stream = StreamingPool(ours)
        stream.update(h[:, :2], mask[:, :2]), stream.update(h[:, 2:], mask[:, 2:])
        assert_close(stream.result(), theirs(h, mask))
    assert_close(step(ours, h, mask), before, rtol=0, atol=0)


@pytest.mark.parametrize("register", GLOBAL_HOOKS, ids=lambda f: f.__name__)
def test_a_named_kernel_refuses_a_global_hook(register):
    ours, _ = poolers(backend="cpp")
    with register(GLOBAL_HOOKS[register]), pytest.raises(TypeError, match="ws2 has a global hook"):
        ours(*batch())


@pytest.mark.parametrize("name", ["auto", "cpp", "reference"])
@pytest.mark.parametrize("penalty", [False, True])
@pytest.mark.parametrize("frozen", ["", "h", "h ws1 gate", "ws1 ws2 gate", "h gate"])
def test_flops_are_the_hand_written_poolers(name, penalty, frozen):
    (h, mask), counts = batch(), []
    h = h.requires_grad_("h" not in frozen).clone()
    for pool in poolers(backend=name):
        for layer in set(frozen.split()) - {"h"}:
            getattr(pool, layer).requires_grad_(False)
        with FlopCounterMode(display=False) as counter:
            out = pool(h, mask, return_attention=True, return_penalty=penalty)
            forward = counter.get_total_flops()
            sum(t.sum() for t in out).backward(retain_graph=True)
        counts.append((forward, counter.get_total_flops()))
    assert counts[0] == counts[1]
    assert counts[0][1] > counts[0][0] > 0


def test_flops_of_the_function():
    (_, theirs), (h, mask), counts = poolers(gated=False), batch(), []
    weights = theirs.ws1.weight, theirs.ws2.weight, theirs.ws1.bias, theirs.ws2.bias
    for run in (lambda h: theirs(h, mask), lambda h: attention_pool(h, *weights, mask=mask)):
        with FlopCounterMode(display=False) as counter:
            run(h.requires_grad_().clone()).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


def test_a_lazy_layer_in_from_linears():
    pool = StructuredSelfAttention.from_linears(*(nn.LazyLinear(size) for size in (16, 4, 16)))
    assert (pool.input_dim, pool.attention_dim, pool.hops) == (0, 16, 4)
    (_, theirs), (h, mask) = poolers(), batch()
    first = pool(h, mask)
    theirs.load_state_dict(pool.state_dict())
    assert_close(first, theirs(h, mask))
    assert pool.input_dim == 32


def test_fx_serves_other_sizes_and_copies():
    ours, theirs = classifiers()
    (
        ours.pool.ws1.register_forward_hook(doubled_output),
        theirs.pool.ws1.register_forward_hook(doubled_output),
    )
    traced = fx.symbolic_trace(ours)
    assert traced.state_dict().keys() == ours.state_dict().keys()
    for graph in (traced, copy.deepcopy(traced), pickle.loads(pickle.dumps(traced))):
        assert_same_step(graph, theirs, *batch(5, 11))
    assert_same_step(fx.symbolic_trace(traced), theirs, *batch(2, 3))


def doubled_output(_layer, _inputs, output):
    return 2 * output


def test_fx_of_the_layer_itself_follows_its_mode():
    (ours, theirs), (h, mask) = poolers(), batch()
    ours.hidden_dropout = 0.5
    traced = fx.symbolic_trace(ours)
    assert not torch.allclose(traced(h, mask), theirs(h, mask))
    assert_same_step(traced.eval(), theirs, h, mask, **ALL)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = StructuredSelfAttention(32, 16, 4)
        self.register_buffer("memory", torch.randn(5, 32))

    def forward(self, h, lengths):
        weights = self.pool.ws1.weight, self.pool.ws2.weight
        m, a = attention_pool(h, *weights, lengths=lengths, return_attention=True)
        return m + self.pool(self.memory), a


def test_fx_of_the_function_and_of_a_constant():
    model = Functional()
    assert_same_step(fx.symbolic_trace(model), model, batch()[0], torch.tensor([7, 1, 3]))


jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit")


@jit
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_is_saved_and_serves_other_sizes():
    (ours, theirs), file = classifiers(), io.BytesIO()
    torch.jit.save(torch.jit.trace(ours, batch()), file)
    assert_same_step(torch.jit.load(io.BytesIO(file.getvalue())), theirs, *batch(5, 11))


@jit
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_scripting_names_the_mend_and_the_mend_works():
    ours, theirs = classifiers()
    with pytest.raises(TypeError, match="trace this layer and script the rest"):
        torch.jit.script(ours)
    ours.pool = torch.jit.trace(ours.pool, batch())
    assert_same_step(torch.jit.script(ours), theirs, *batch(5, 11))


class Scriptable(StructuredSelfAttention):
    def forward(self, h):
        return self.ws1(h)


@jit
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_subclass_may_make_itself_scriptable():
    layer, h = Scriptable(4), torch.randn(3, 4)
    assert_close(torch.jit.script(layer)(h), layer(h))


def jagged(kind, tokens):
    """Sequences of 2, 0 and 5 of the tokens, and their rows."""
    offsets, lengths, rows = {
        "whole": ([0, 2, 2, 7], None, range(7)),
        "inner": ([1, 3, 3, 8], None, range(1, 8)),
        "holes": ([0, 3, 4, 10], [2, 0, 5], [0, 1, *range(4, 9)]),
    }[kind]
    offsets, lengths = (t and torch.tensor(t, device=tokens.device) for t in (offsets, lengths))
    tokens = tokens[:7] if kind == "whole" else tokens
    return torch.nested.nested_tensor_from_jagged(tokens, offsets, lengths), list(rows)


@pytest.mark.parametrize("kind", ["whole", "inner", "holes"])
def test_a_jagged_tensor_is_packed_input(kernel, kind):
    pool, tokens = kernel.module(6, 5, 3), kernel.randn(10, 6, requires_grad=True)
    (h, rows), (values, _) = jagged(kind, tokens), jagged(kind, tokens.square())
    got = pool(h, values=values, **ALL)
    expected = pool(tokens[rows], values=tokens[rows] ** 2, cu_seqlens=[0, 2, 2, 7], **ALL)
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(out[0].sin().sum(), tokens) for out in (got, expected)))


@pytest.mark.parametrize("grad", [False, True])
def test_a_compiled_call_leaves_out_a_jagged_tensors_spare_tokens(grad):
    torch.compiler.reset()
    pool, (h, _) = StructuredSelfAttention(6, 5, 3), jagged("inner", torch.randn(10, 6))
    with torch.set_grad_enabled(grad):
        assert_close(torch.compile(pool, backend="aot_eager")(h, **ALL), pool(h, **ALL))


def test_a_jagged_tensor_on_the_meta_device():
    h, _ = jagged("whole", torch.empty(10, 6, device="meta"))
    pool = StructuredSelfAttention(6, 5, 3, device="meta")
    assert pool(h, return_attention=True)[1].shape == (3, 7)


def test_jagged_tensors_elsewhere():
    (ours, theirs), parts = poolers(gated=False), [torch.randn(n, 32) for n in (4, 1, 6)]
    h = torch.nested.nested_tensor(parts, layout=torch.jagged)
    expected, seen = torch.stack([theirs(part) for part in parts]), []
    weights = ours.ws1.weight, ours.ws2.weight, ours.ws1.bias, ours.ws2.bias
    assert_close(attention_pool(h, *weights), expected)
    assert_close(torch.compile(ours, backend="aot_eager", fullgraph=True)(h), expected)
    stream = StreamingPool(ours)
    stream.update(h)
    assert_close(stream.result(), expected)
    ours.ws1.register_forward_pre_hook(lambda _, x: seen.append(x[0].shape))
    assert_close(ours(h), expected)
    assert seen == [(11, 32)]
    assert ours._inputs(h)[0].h.data_ptr() == h.values().data_ptr()

    with pytest.raises(ValueError, match="expected no mask"):
        ours(h, lengths=[4, 1, 6])
    with pytest.raises(ValueError, match=r"expected \[B, j, d\]"):
        ours(h.transpose(1, 2))
    with pytest.raises(ValueError, match="other lengths"):
        ours(h, values=torch.nested.nested_tensor(parts[::-1], layout=torch.jagged))
    with pytest.raises(TypeError, match="values is not a jagged"):
        ours(h, values=h.values())


def test_sizes_and_reset_parameters():
    torch.manual_seed(1)
    pool = StructuredSelfAttention(6, 5, 3, bias=True, gated=True)
    fresh = copy.deepcopy(pool.state_dict())
    assert (pool.input_dim, pool.attention_dim, pool.hops) == (6, 5, 3)
    pool = pool.to("meta").to_empty(device="cpu")
    pool.ws1 = nn.Sequential(pool.ws1)
    torch.manual_seed(1)
    pool.reset_parameters()
    assert_close(list(pool.state_dict().values()), list(fresh.values()))
    pool.hops = "a subclass's own"
    pool.input_dim = own = nn.Identity()
    assert (pool.hops, pool.input_dim) == ("a subclass's own", own)


@pytest.mark.parametrize("dtype", ["int64", "uint32", ">i2"])
def test_lengths_as_any_numpy_view(dtype):
    (pool, _), (h, _) = poolers(), batch()
    assert_close(pool(h, lengths=np.array([1, 4, 7], dtype)[::-1]), pool(h, lengths=[7, 4, 1]))
