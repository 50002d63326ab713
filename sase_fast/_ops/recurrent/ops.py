"""The ops that torch.compile, torch.export and the profiler see: schemas, fakes and FLOPs."""

from typing import Any

import torch
from torch import Tensor

from ..._core import torch_private
from ..._core.records import Named, pick
from ..._core.registration import Op, pick_dense, readable, returned
from ..._core.signature import signature
from . import kernel, shapes
from .types import DIFFERENTIABLE, Inputs, Options, Outputs

_ARGUMENTS = (
    "Tensor x, Tensor? h0, Tensor? c0, Tensor? w_ih, Tensor w_hh, Tensor? b_ih, Tensor? b_hh, "
    "Tensor? w_ih_reverse, Tensor? w_hh_reverse, Tensor? b_ih_reverse, Tensor? b_hh_reverse, "
    "Tensor? lengths, Tensor? batch_sizes, bool lstm, ScalarType dtype, bool bfloat16, bool tf32"
)
# Returns the fields of Outputs. Those that are None there have shape [0].
RECURRENT = Op("recurrent", f"{_ARGUMENTS}, bool save", "(Tensor, Tensor, Tensor, Tensor)")
# Returns the gradients of DIFFERENTIABLE. Those that `needed` does not mark have shape [0].
RECURRENT_BACKWARD = Op(
    "recurrent_backward",
    f"{_ARGUMENTS}, Tensor saved, Tensor? doutput, Tensor? dhn, Tensor? dcn, bool[] needed",
    f"({', '.join(['Tensor'] * len(DIFFERENTIABLE))})",
)


def _saved_tokens(named: Named) -> int | None:
    """A graph's shapes cannot follow the lengths. The rows of padding are never touched."""
    return named["x"].shape[0] * named["x"].shape[1] if named["save"] else None


def _forward(named: Named) -> tuple[Tensor, ...]:
    x = pick_dense(Inputs, named)
    prepared = readable(kernel.prepare(x, pick(Options, named)))
    return returned(x.x, kernel.forward(prepared, x, _saved_tokens(named)))


def _forward_fake(named: Named) -> tuple[Tensor, ...]:
    x = pick(Inputs, named)
    sequences: Any = x.x.shape[1]
    if x.batch_sizes is not None:
        sequences = torch.library.get_ctx().new_dynamic_size() if x.h0 is None else x.h0.shape[1]
    sizes = shapes.output_shapes(x, sequences)
    return returned(
        x.x, kernel.empty_outputs(x, pick(Options, named), *sizes, _saved_tokens(named))
    )


def _backward(named: Named) -> tuple[Tensor, ...]:
    x = pick_dense(Inputs, named)
    given = {name: named[f"d{name}"] for name in ("output", "hn", "cn")} | {"saved": named["saved"]}
    grad_outputs = pick_dense(Outputs, given)
    prepared = readable(kernel.prepare(x, pick(Options, named)))
    readable(signature(grad_outputs))
    grads = kernel.backward(
        prepared, x, named["saved"], grad_outputs._replace(saved=None), named["needed"]
    )
    return returned(x.x, grads[: len(DIFFERENTIABLE)])


def _backward_fake(named: Named) -> tuple[Tensor, ...]:
    x = pick(Inputs, named)
    return returned(x.x, kernel.empty_gradients(x, named["needed"])[: len(DIFFERENTIABLE)])


RECURRENT.register(_forward, _forward_fake)
RECURRENT_BACKWARD.register(_backward, _backward_fake)


def _flops(x: Inputs, with_w_ih: int, with_w_hh: int) -> int:
    """Padding included, as torch counts a GRU. Each weight takes part in so many products."""
    by_token = with_w_ih * (0 if x.w_ih is None else x.w_ih.numel()) + with_w_hh * x.w_hh.numel()
    return 2 * x.x.shape[0] * x.x.shape[1] * x.directions * by_token


def _forward_flops(*args: Any, **_: Any) -> int:
    return _flops(pick(Inputs, RECURRENT.named(args)), 1, 1)


def _backward_flops(*args: Any, **_: Any) -> int:
    named = RECURRENT_BACKWARD.named(args)
    needs = dict(zip(DIFFERENTIABLE, named["needed"], strict=True))
    return _flops(pick(Inputs, named), needs["x"] + needs["w_ih"], 1 + needs["w_hh"])


def tell_flop_counters() -> None:
    for formulas in torch_private.formulas_of_flop_counters():
        formulas.setdefault(RECURRENT.overload.overloadpacket, _forward_flops)
        formulas.setdefault(RECURRENT_BACKWARD.overload.overloadpacket, _backward_flops)
