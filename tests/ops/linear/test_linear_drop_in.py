"""FusedLinear does what Linear, an activation and Dropout do, under the rest of PyTorch."""

import copy
import io
import pickle
from contextlib import nullcontext

import pytest
import torch
import ways
from oracle import ACTIVATIONS
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from sase_fast import FusedLinear
from sase_fast._ops.linear import call, kernel
from sase_fast._ops.linear.ops import LINEAR, LINEAR_BACKWARD


@pytest.fixture(params=ACTIVATIONS)
def layer(request, launches):
    return FusedLinear(6, 20, activation=request.param)


def example():
    return torch.randn(3, 7, 6, requires_grad=True), torch.rand(3, 7) < 0.7


def by_hand(layer):
    def forward(x, mask):
        z = nn.functional.linear(x, layer.weight, layer.bias)
        return ACTIVATIONS[layer.activation](z) * mask[..., None]

    return forward


def results(forward, layer, x, mask):
    y = forward(x, mask)
    return y, *torch.autograd.grad(y.float().sin().sum(), [x, *layer.parameters()])


def exported(layer):
    sizes = {0: torch.export.Dim.DYNAMIC}
    file = io.BytesIO()
    with torch.no_grad():
        program = torch.export.export(layer, example(), dynamic_shapes=(sizes, sizes))
    torch.export.save(program, file)
    module = torch.export.load(file).module()
    return lambda *args: torch.func.functional_call(module, dict(layer.named_parameters()), args)


WAYS = {
    "as it is": lambda layer: layer,
    "compiled": lambda layer: torch.compile(layer, backend="aot_eager", fullgraph=True),
    "exported": exported,
    "fx": lambda layer: torch.fx.symbolic_trace(Caller(layer)),
    "checkpointed": lambda layer: lambda *args: checkpoint(layer, *args, use_reentrant=False),
}


class Caller(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, mask):
        return self.layer(x, mask)


@pytest.mark.parametrize("way", WAYS)
def test_the_kernel_under_the_rest_of_pytorch(layer, launches, way):
    torch.compiler.reset()
    given = example()
    assert_close(results(WAYS[way](layer), layer, *given), results(by_hand(layer), layer, *given))
    assert launches[-1] == "backward"


def test_what_the_kernel_leaves_to_torch(layer, launches):
    x, mask = example()
    expected = by_hand(layer)(x, mask)
    assert_close(torch.vmap(layer)(x, mask), expected)
    tangents = [
        torch.func.jvp(lambda t, f=f: f(t, mask), (x,), (x,)) for f in (layer, by_hand(layer))
    ]
    assert_close(*tangents)
    assert_close(
        layer.double()(x.double().masked_fill(~mask[..., None], torch.nan), mask).float(), expected
    )
    assert layer.to("meta")(x.double().to("meta"), lengths=[1, 2, 3]).shape == expected.shape
    assert not launches


@pytest.mark.parametrize(
    ("dtype", "options", "onednn", "fewest"),
    [
        (torch.float32, {"activation": "relu"}, True, 16_384),
        (torch.float32, {"activation": "tanh"}, True, 5462),
        (torch.float32, {"dropout": 0.5}, True, 253),
        (torch.float32, {"activation": "gelu"}, False, 16_384),
        (torch.float32, {"activation": "gelu"}, True, 1),
        (torch.bfloat16, {}, False, 1024),
        (torch.bfloat16, {}, True, 17),
        (torch.float16, {}, True, 1024),
    ],
)
def test_a_small_call_is_torchs_own(monkeypatch, dtype, options, onednn, fewest):
    """`fewest` is the number of tokens from which the kernel runs."""
    monkeypatch.setattr(call, "AMX_DTYPES", set())
    monkeypatch.setattr(call, "_HAS_ONEDNN", onednn)
    monkeypatch.setattr(call, "_HAS_AVX512", True)
    launches = ways.recorded_passes(kernel, monkeypatch)
    layer = FusedLinear(16, 16, **options)

    def fused(tokens):
        launches.clear()
        layer(torch.randn(tokens, 16, dtype=dtype))
        return bool(launches)

    for autocast in (dtype != torch.float32, False):
        layer.to(torch.float32 if autocast else dtype)
        with torch.autocast("cpu", dtype) if autocast else nullcontext():
            assert fused(fewest)
            assert fewest == 1 or not fused(fewest - 1)


@pytest.mark.parametrize("shape", [(), (1,), (1, 20)], ids=str)
def test_a_bias_that_broadcasts(layer, shape):
    layer.bias = nn.Parameter(torch.randn(shape))
    given = example()
    assert_close(results(layer, layer, *given), results(by_hand(layer), layer, *given))


@pytest.mark.slow
def test_onnx_gets_standard_operators(layer):
    x, mask = example()
    program = torch.onnx.export(layer.eval(), (x.detach(), mask), verbose=False)
    assert_close(program(x.detach(), mask)[0], by_hand(layer)(x, mask))


def test_second_derivatives(layer):
    x, mask = example()

    def second(forward):
        first = torch.autograd.grad(
            forward(x, mask).sin().sum(), [x, layer.weight], create_graph=True
        )
        return torch.autograd.grad(sum(g.square().sum() for g in first), [x, *layer.parameters()])

    assert_close(second(layer), second(by_hand(layer)), rtol=1e-4, atol=1e-4)


def test_dropout_has_its_rate_and_every_backward_sees_its_draw(launches):
    layer, x = FusedLinear(6, 200, dropout=0.3), torch.randn(500, 6)
    y = layer(x)
    kept = y != 0
    assert 0.69 < kept.float().mean() < 0.71
    assert_close(y, layer.eval()(x) * kept / 0.7)
    for again in (False, True):
        grad = torch.autograd.grad(y.sum(), layer.bias, retain_graph=True, create_graph=again)[0]
        assert_close(grad, kept.sum(0) / 0.7, rtol=1e-5, atol=0)
    assert not torch.equal(layer.train()(x), y)


def test_it_saves_no_dropout_mask_and_not_its_output(launches):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        FusedLinear(6, 20, dropout=0.5)(torch.randn(50, 6))
    assert [t.numel() for t in saved] == [50 * 6, 3]  # x and the seeds


def test_changes_in_place_that_torchs_layers_allow(layer):
    x, mask = example()
    expected = torch.autograd.grad(2 * by_hand(layer)(x.detach(), mask).sum(), layer.weight)
    y = layer(x.detach(), mask).mul_(2)
    with torch.no_grad():
        layer.weight.zero_(), layer.bias.zero_(), mask.zero_()
    assert_close(torch.autograd.grad(y.sum(), layer.weight), expected)


def test_autocast(layer, launches):
    given = example()
    with torch.autocast("cpu", torch.bfloat16):
        got = results(layer, layer, *given)
    assert [t.dtype for t in got] == [torch.bfloat16, *[torch.float32] * 3]
    assert_close(got[0].float(), by_hand(layer)(*given), rtol=0.02, atol=0.02)
    assert launches == ["forward", "backward"]


def test_copies_and_state_dicts(launches):
    layer, x = FusedLinear(6, 20, False, activation="relu", dropout=0.5).eval(), torch.randn(4, 6)
    theirs = nn.Linear(6, 20, False)
    theirs.load_state_dict(layer.state_dict())
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_close(other(x), theirs(x).relu())
        assert repr(other).endswith("bias=False, activation='relu', dropout=0.5)")
    assert b"_ops" not in pickle.dumps(layer)


def test_flops_are_counted_as_torchs(layer):
    counts, given = [], example()
    for forward in (layer, by_hand(layer)):
        with FlopCounterMode(display=False) as counter:
            forward(*given).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activation": "elu"}, ValueError, "activation is 'elu', expected one of"),
        ({"dropout": 2}, ValueError, "dropout is 2"),
        ({"precision": "fast"}, ValueError, "precision is 'fast'"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        FusedLinear(6, 20, **options)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"mask": torch.ones(7, 3, dtype=torch.bool)}, ValueError, r"\[7, 3\], expected \[3, 7\]"),
        ({"mask": torch.ones(3, 7)}, TypeError, "expected bool or integer"),
        ({"mask": [1, 2, 3]}, TypeError, "lengths="),
        ({"lengths": [1, 2, 8]}, ValueError, "lengths holds 8"),
        ({"lengths": [1, 2]}, ValueError, r"expected \[B, n, features\] and \[B\]"),
        ({"lengths": [1, 2, 3], "mask": torch.ones(3, 7)}, ValueError, "at most one"),
        ({"x": torch.ones(3, 5)}, RuntimeError, "cannot be multiplied"),
        ({"x": torch.ones(3, 6).half()}, RuntimeError, "dtype"),
    ],
)
def test_bad_calls(launches, given, error, message):
    with pytest.raises(error, match=message):
        FusedLinear(6, 20)(**{"x": torch.ones(3, 7, 6)} | given)


def test_the_ops_check_what_they_are_given():
    x, weight, options = torch.ones(4, 6), torch.ones(5, 6), ("relu", 0, torch.float32, False)
    with pytest.raises(RuntimeError, match="bias is"):
        LINEAR.overload(x, weight, torch.ones(4), None, None, *options, True)
    for saved, error in [(None, ValueError), (torch.ones(3, 5, dtype=torch.bool), RuntimeError)]:
        with pytest.raises(error, match="saved"):
            LINEAR_BACKWARD.overload(
                x, weight, None, None, None, saved, torch.ones(4, 5), *options, x.dtype, True
            )
    args = x.requires_grad_(), weight, None, None, None, *options, True
    torch.library.opcheck(LINEAR.overload, args)


def test_a_differentiable_backward_of_an_empty_batch(layer):
    (grad,) = torch.autograd.grad(layer(torch.ones(0, 6)).sum(), layer.weight, create_graph=True)
    assert_close(grad, torch.zeros(20, 6))
