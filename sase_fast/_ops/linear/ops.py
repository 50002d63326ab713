"""The ops that torch.compile, torch.export and the profiler see: schemas, fakes and FLOPs."""

from typing import Any

from torch import Tensor

from ..._core import torch_private
from ..._core.records import Named, pick
from ..._core.registration import Op, pick_dense, readable, returned
from . import kernel
from .kernel import BackwardInputs
from .types import Inputs, Options

_OPTIONS = "str? activation, int drop, ScalarType dtype, bool tf32"
# Returns the fields of Outputs. One that is None there has shape [0].
LINEAR = Op(
    "linear",
    f"Tensor x, Tensor weight, Tensor? bias, Tensor? mask, Tensor? seeds, {_OPTIONS}, bool save",
    "(Tensor, Tensor)",
)
# Returns the gradients of x, the weight and the bias, or shape [0].
LINEAR_BACKWARD = Op(
    "linear_backward",
    "Tensor? x, Tensor? weight, Tensor? bias, Tensor? mask, Tensor? seeds, Tensor? saved, "
    f"Tensor dy, {_OPTIONS}, ScalarType x_dtype, bool of_bias",
    "(Tensor, Tensor, Tensor)",
)


def _forward(named: Named) -> tuple[Tensor, ...]:
    x = pick_dense(Inputs, named)
    prepared = readable(kernel.prepare(x, pick(Options, named)))
    return returned(named["x"], kernel.forward(prepared, x, named["save"]))


def _forward_fake(named: Named) -> tuple[Tensor, ...]:
    x = named["x"]
    shape = *x.shape[:-1], named["weight"].shape[0]
    return returned(x, kernel.empty_outputs(x, shape, pick(Options, named), named["save"]))


def _backward(named: Named) -> tuple[Tensor, ...]:
    given = pick_dense(BackwardInputs, named)
    prepared = readable(kernel.prepare(given, pick(Options, named)))
    grads = kernel.backward(prepared, given, named["x_dtype"], named["of_bias"])
    return returned(given.dy, grads[:3])


def _backward_fake(named: Named) -> tuple[Tensor, ...]:
    given = pick(BackwardInputs, named)
    return returned(given.dy, kernel.empty_gradients(given, named["x_dtype"], named["of_bias"])[:3])


LINEAR.register(_forward, _forward_fake)
LINEAR_BACKWARD.register(_backward, _backward_fake)


def _forward_flops(x: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    """Padding included, as torch counts it."""
    return 2 * x.numel() * weight.shape[0]


def _backward_flops(*args: Any, **_: Any) -> int:
    given = pick(BackwardInputs, LINEAR_BACKWARD.named(args))
    return 2 * given.dy.numel() * sum(t.shape[-1] for t in given[:2] if t is not None)


def tell_flop_counters() -> None:
    for formulas in torch_private.formulas_of_flop_counters():
        formulas.setdefault(LINEAR.overload.overloadpacket, _forward_flops)
        formulas.setdefault(LINEAR_BACKWARD.overload.overloadpacket, _backward_flops)
