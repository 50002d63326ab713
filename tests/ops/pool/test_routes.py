"""Which route a call takes and why, and that layers which must be called are."""

import warnings

import oracle
import pytest
import torch
from drawing import quick_and_slow
from oracle import Case
from torch import nn
from torch.testing import assert_close
from ways import Backend

from sase_fast import StreamingPool, StructuredSelfAttention, attention_pool, get_route
from sase_fast._core.plan_cache import PLANS

ALL = {"return_attention": True, "return_penalty": True}


@pytest.fixture(autouse=True)
def _nothing_was_said_yet(monkeypatch):
    monkeypatch.setattr("sase_fast._core.warnings._warned", set())
    PLANS.clear()


def by_hand(pool, h, mask):
    t = pool.ws1(h).tanh() * pool.gate(h).sigmoid()
    a = pool.ws2(t).mT.masked_fill(~mask[..., None, :], -torch.inf).softmax(-1)
    return a @ h, a, (a @ a.mT - torch.eye(a.shape[-2])).square().sum((-1, -2))


def with_gradients(outputs, pool, h):
    loss = sum(t.float().sin().sum() for t in outputs)
    return *outputs, *torch.autograd.grad(loss, [h, *pool.parameters()])


class Adapted(nn.Linear):
    def __init__(self, base):
        super().__init__(base.in_features, base.out_features)
        self.extra = nn.Linear(base.in_features, base.out_features, bias=False)

    def forward(self, x):
        return super().forward(x) + self.extra(x)


class Doubling(torch.Tensor):
    """As a quantised weight does, it means something other than its stored numbers."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        return 2 * result if func is nn.functional.linear else result


def changed(change):
    return lambda layer: (change(layer), layer)[1]


def _subclass_weight(layer):
    layer._parameters["weight"] = layer.weight.detach().as_subclass(Doubling).requires_grad_()


WRAPPERS = {
    "is a test_routes.Adapted": Adapted,
    "is a torch.nn.modules.container.Sequential": lambda layer: nn.Sequential(layer, nn.Softsign()),
    "has a replaced forward": changed(
        lambda layer: setattr(layer, "forward", lambda x: -nn.Linear.forward(layer, x))
    ),
    "has a hook": changed(lambda layer: layer.register_forward_hook(lambda _, x, y: 2 * y)),
    "has a forward pre-hook": changed(
        lambda layer: layer.register_forward_pre_hook(lambda _, x: x[0].cos())
    ),
    "has a Doubling for its weight": changed(_subclass_weight),
}


@pytest.mark.filterwarnings("ignore:sase-fast is using plain")
@pytest.mark.parametrize("cause", WRAPPERS)
@pytest.mark.parametrize(("name", "route"), [("ws1", "split"), ("gate", "split"), ("ws2", "plain")])
def test_a_wrapped_layer_is_called(name, route, cause):
    pool = StructuredSelfAttention(6, 5, 3, bias=True, gated=True)
    h, mask = torch.randn(2, 7, 6, requires_grad=True), torch.rand(2, 7) < 0.7
    assert get_route(pool, h).name == "fused"
    setattr(pool, name, WRAPPERS[cause](getattr(pool, name)))
    assert get_route(pool, h).name == route
    assert f"{name} {cause}" in get_route(pool, h).reason

    expected = with_gradients(by_hand(pool, h, mask), pool, h)
    spoiled = h.masked_fill(~mask[:, :, None], torch.nan)
    assert_close(with_gradients(pool(spoiled, mask, **ALL), pool, h), expected)
    stream = StreamingPool(pool)
    for part in (slice(0, 3), slice(3, 7)):
        stream.update(h[:, part], mask[:, part])
    assert_close(stream.result(), expected[0])


@pytest.mark.filterwarnings("ignore:sase-fast is using plain")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("padding", ["mask", "lengths", "packed"])
@pytest.mark.parametrize(
    "called", [("ws1",), ("gate",), ("ws2",), tuple(oracle.LAYERS)], ids="-".join
)
def test_the_rule_holds_with_called_layers(called, padding, dtype):
    options = {"bias": True, "gated": True, "input_dropout": 0.5, "hidden_dropout": 0.25}
    oracle.check(
        Case(called=called, padding=padding, dtype=dtype, **options), Backend("auto", "cpu", None)
    )


@pytest.mark.filterwarnings("ignore:sase-fast is using plain")
@pytest.mark.parametrize("name", ["ws1", "ws2"])
def test_hooks_see_the_callers_shapes_and_autocast(name):
    pool, seen = StructuredSelfAttention(6, 6, 6), []
    getattr(pool, name).register_forward_hook(lambda _, x, y: seen.append((x[0].shape, y.dtype)))
    getattr(pool, name).register_full_backward_hook(lambda *_: seen.append("backward"))
    h = torch.randn(7, 6, requires_grad=True)
    pool(h[None]).sum().backward()
    with torch.autocast("cpu", torch.bfloat16):
        assert pool(h).dtype == pool(h, cu_seqlens=[0, 2, 7]).dtype == torch.bfloat16
    assert seen == [((1, 7, 6), torch.float32), "backward", *[((7, 6), torch.bfloat16)] * 2]


def test_a_layer_that_gives_the_wrong_width_is_named():
    pool = StructuredSelfAttention(6, 5, 3, gated=True)
    pool.gate = nn.Sequential(nn.Linear(6, 4))
    with pytest.raises(ValueError, match=r"the result of the gate is .*\[2, 7, 4\]"):
        pool(torch.randn(2, 7, 6))
    pool.ws1 = pool.gate
    with pytest.raises(ValueError, match=r"the result of ws1 has shape \[2, 7, 4\]"):
        pool(torch.randn(2, 7, 6))


def test_asking_for_the_route_warns_of_nothing_and_draws_nothing():
    pool, h = StructuredSelfAttention(6, 5, 3, hidden_dropout=0.5), torch.randn(2, 7, 6)
    assert get_route(pool, h, lengths=[7, 2])[:2] == ("fused", "cpp")
    called = []
    pool.ws2.register_forward_hook(lambda *_: called.append(True))
    state = torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        route = get_route(pool, h)
    assert (route.name, route.backend, called) == ("plain", "reference", [])
    assert torch.equal(state, torch.get_rng_state())
    with pytest.warns(RuntimeWarning, match=route.reason):
        pool(h)


def test_asking_for_the_route_raises_what_the_call_would():
    pool, h = StructuredSelfAttention(6, 5, 3, backend="cpp"), torch.randn(2, 7, 6)
    with pytest.raises(ValueError, match="lengths holds 8"):
        get_route(pool, h, lengths=[8, 2])
    with pytest.raises(TypeError, match="expected h's dtype"):
        get_route(pool, h.bfloat16())
    with torch.autocast("cpu", torch.bfloat16):
        assert get_route(pool, h.bfloat16()).name == "fused"
    with pytest.raises(TypeError, match="backend 'cpp' cannot run: h is float64"):
        get_route(pool.double(), h.double())
    with pytest.raises(TypeError, match="module is a Linear"):
        get_route(pool.ws1, h)


def test_a_lazy_layer_learns_its_size_and_is_then_read():
    pool, h = StructuredSelfAttention(6, 5, 3), torch.randn(2, 7, 6)
    pool.ws1 = nn.LazyLinear(5)
    assert get_route(pool, h).name == "split"
    first = pool(h)
    assert get_route(pool, h).name == "fused"
    assert_close(pool(h), first)


def test_a_cause_that_can_be_fixed_warns_once_and_a_named_kernel_raises():
    pool, h = StructuredSelfAttention(6, 5, 3), torch.randn(2, 7, 6)
    hook = pool.ws2.register_forward_hook(lambda *_: None)
    with pytest.warns(RuntimeWarning, match="ws2 has a hook.*remove its hooks") as seen:
        pool(h), pool(h[0]), pool(h, return_penalty=True)
    assert len(seen) == 1
    pool.backend = "cpp"
    with pytest.raises(TypeError, match="backend 'cpp' cannot run: ws2 has a hook"):
        pool(h)
    hook.remove()
    assert get_route(pool, h).name == "fused"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda t: t.double(), "float64"),
        (lambda t: t.to("meta"), "no kernel runs on meta"),
        (lambda t: t.as_subclass(Doubling), "tensor subclass"),
    ],
)
def test_other_causes_take_the_plain_route_quietly(change, reason):
    h = change(torch.randn(2, 7, 6))
    pool = StructuredSelfAttention(6, 5, 3, dtype=h.dtype, device=h.device)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert pool(h).shape == (2, 3, 6)
    assert get_route(pool, h).name == "plain"
    assert reason in get_route(pool, h).reason


@pytest.mark.parametrize("norm", [torch.nn.utils, torch.nn.utils.parametrizations])
def test_asking_for_the_route_takes_no_step_of_spectral_norm(norm):
    pool = StructuredSelfAttention(6, 5, 3)
    norm.spectral_norm(pool.ws1)
    for buffer in pool.buffers():
        buffer.normal_()
    before = {name: t.clone() for name, t in pool.state_dict().items()}
    assert get_route(pool, torch.randn(2, 7, 6)).name == "fused"
    assert_close(dict(pool.state_dict()), before, rtol=0, atol=0)
    assert all(module.training for module in pool.modules())


def test_large_bfloat16_projections_are_fused_without_amx():
    large, h = StructuredSelfAttention(512, 256, 2).bfloat16(), torch.randn(2, 9, 512).bfloat16()
    assert get_route(large, h).name == "fused"
    oracle.check(Case(d=512, da=256, dtype=torch.bfloat16), Backend("auto", "cpu", None))


def test_amx_takes_large_projections_of_its_dtype(amx):
    amx.add(torch.bfloat16)
    pool, h = StructuredSelfAttention(256, 128, 500).bfloat16(), torch.randn(2, 9, 256).bfloat16()
    assert get_route(pool, h, lengths=[9, 1]).name == "split"
    assert get_route(pool, h.mT.contiguous().mT).name == "fused"
    assert get_route(pool.half(), h.half()).name == "fused"
    assert get_route(StructuredSelfAttention(256, 16, 2).bfloat16(), h).name == "fused"


def test_a_subclass_has_its_say_in_the_function():
    h, w1, w2 = torch.randn(7, 6), torch.randn(5, 6), torch.randn(3, 5)
    assert_close(attention_pool(h, w1.as_subclass(Doubling), w2), attention_pool(h, 2 * w1, w2))


class Tagged(torch.Tensor):
    pass


def test_a_subclass_compiles_whole():
    torch.compiler.reset()
    pool, h = StructuredSelfAttention(6, 5, 3), torch.randn(2, 7, 6)
    m = torch.compile(pool, backend="eager", fullgraph=True)(h.as_subclass(Tagged))
    assert_close(m.as_subclass(torch.Tensor), pool(h))


@pytest.mark.filterwarnings("ignore:sase-fast is using plain")
def test_the_scores_of_a_called_layer_may_be_changed_in_place():
    pool = StructuredSelfAttention(6, 5, 1)
    pool.ws2 = nn.Sequential(pool.ws2, nn.Sigmoid())
    pool(torch.randn(2, 7, 6), return_scores=True)[1].mul_(2).sum().backward()
    assert pool.ws1.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("name", quick_and_slow("ws1", "ws2"))
def test_each_route_compiles_whole_and_once_for_all_sizes(name):
    torch.compiler.reset()
    pool = StructuredSelfAttention(6, 5, 3, bias=True, gated=True)
    setattr(pool, name, Adapted(getattr(pool, name)))
    compiled = torch.compile(pool, fullgraph=True, dynamic=True, backend="aot_eager")
    with (
        torch._dynamo.config.patch(error_on_recompile=True),
        warnings.catch_warnings(record=True) as seen,
    ):
        warnings.simplefilter("always")
        for batch, n in [(2, 7), (4, 300)]:
            h, mask = torch.randn(batch, n, 6, requires_grad=True), torch.rand(batch, n) < 0.8
            got = with_gradients(compiled(h, mask, **ALL), pool, h)
            assert_close(got, with_gradients(by_hand(pool, h, mask), pool, h))
    assert sum("ws2 is a" in str(warning.message) for warning in seen) == (name == "ws2")


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_a_trace_holds_plain_operations_and_serves_other_sizes():
    pool = StructuredSelfAttention(4, 3, 2).requires_grad_(False)

    def packed(h, cu_seqlens):
        return pool(h, cu_seqlens=cu_seqlens, **ALL)

    traced = torch.jit.trace(packed, (torch.randn(5, 4), torch.tensor([0, 2, 5])))
    assert "sase_fast::" not in str(traced.graph)
    args = torch.randn(20, 4), torch.tensor([0, 1, 1, 17, 20])
    assert_close(traced(*args), packed(*args))
