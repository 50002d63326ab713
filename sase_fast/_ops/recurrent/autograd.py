"""The kernel as one autograd node: called directly, or as an op for whatever observes the call."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..._core import torch_private
from ..._core.copies import contiguous
from ..._core.records import by_name, pick
from ..._core.registration import LIBRARY
from ..._core.saving import with_autocast_copies, with_views
from ..._core.signature import require_allocated, signature
from ..._core.vjp import vjp
from . import kernel, reference, shapes
from .ops import RECURRENT, RECURRENT_BACKWARD, tell_flop_counters
from .types import DIFFERENTIABLE, WEIGHTS, Inputs, Options, Outputs

_WEIGHTS = [Inputs._fields.index(name) for name in WEIGHTS]
_FLOATS = [Inputs._fields.index(name) for name in DIFFERENTIABLE]  # x is the first


def _through_reference(
    x: Inputs, options: Options, grad_outputs: Outputs, needed: Sequence[bool]
) -> Sequence[Tensor | None]:
    """A backward that can itself be differentiated."""
    require_allocated(x)
    given = {name: t for name, t in by_name(grad_outputs).items() if t is not None}

    def outputs(wrt: dict[str, Any]) -> dict[str, Tensor]:
        out = reference.layer(x._replace(**wrt), options)
        return {name: getattr(out, name) for name in given}

    wrt = {name: getattr(x, name) for name in compress(DIFFERENTIABLE, needed)}
    return [*map(vjp(outputs, wrt, given).get, DIFFERENTIABLE)]


def _through_kernel(
    x: Inputs, options: Options, saved: Tensor, grad_outputs: Outputs, needed: Sequence[bool]
) -> Sequence[Tensor | None]:
    # A saved tensor's .data may have been replaced since forward, so all is checked again.
    direct = not torch_private.needs_dispatcher() and signature(grad_outputs._replace(saved=saved))
    if direct and (prepared := kernel.prepare(x, options)):
        return kernel.backward(prepared, x, saved, grad_outputs, needed)
    tell_flop_counters()
    grads = RECURRENT_BACKWARD.overload(*x, *options, saved, *grad_outputs[:3], needed)
    return [grad if need else None for grad, need in zip(grads, needed, strict=True)]


def _save(ctx: Any, x: Inputs, options: Options, saved: Tensor | None) -> None:
    """Backward does not read the outputs, so the caller may change them in place."""
    ctx.options = options
    ctx.save_for_backward(*x, saved)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, doutput: Any, dhn: Any, dcn: Any, *_: Any) -> tuple[Tensor | None, ...]:
    *tensors, saved = ctx.saved_tensors
    x, options = Inputs._make(tensors), ctx.options
    grad_outputs = Outputs(doutput, dhn, dcn if options.lstm else None)
    needed = ctx.needs_input_grad[: len(DIFFERENTIABLE)]
    grads: Sequence[Tensor | None]
    if all(t is None for t in grad_outputs):
        grads = ()
    elif torch.is_grad_enabled() or torch_private.forward_mode():
        grads = _through_reference(x, options, grad_outputs, needed)
    else:
        if saved is None:  # the graph was exported for inference
            saved = RECURRENT.overload(*x, *options, True)[3]
        grads = _through_kernel(x, options, saved, grad_outputs, needed)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


def _setup_op(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    named, out = RECURRENT.named(inputs), Outputs(*output)
    _save(ctx, pick(Inputs, named), pick(Options, named), out.saved if named["save"] else None)
    ctx.mark_non_differentiable(out.saved, *[] if named["lstm"] else [out.cn])


torch.library.register_autograd(
    f"sase_fast::{RECURRENT.name}", _backward, setup_context=_setup_op, lib=LIBRARY
)


class Recurrent(torch.autograd.Function):
    """Takes the fields of Inputs, and then the prepared kernel."""

    backward = staticmethod(_backward)

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        x, prepared = Inputs._make(args[:-1]), args[-1]
        out = kernel.forward(prepared, x, shapes.real_tokens(x))
        _save(ctx, x, prepared.options, out.saved)
        return out[:3]


_apply = torch_private.bare_apply(Recurrent)


def layer(x: Inputs, options: Options) -> Outputs:
    records = torch_private.records_gradients()
    trains = records and any([t is not None and t.requires_grad for t in x])  # noqa: C419
    if trains:  # torch saves a copy of a batch-first x, so programs may change theirs in place
        x = with_autocast_copies(
            x, _FLOATS if x.x.is_contiguous() else _FLOATS[1:], keep_dtype=True
        )
        x = x._replace(x=contiguous(x.x))
        # torch never compiles its own layers, so its GRU keeps forward's weights then too.
        x = with_views(x, _WEIGHTS, copy=torch.compiler.is_compiling())
    if not torch_private.needs_dispatcher() and (prepared := kernel.prepare(x, options)):
        return Outputs(*_apply(*x, prepared)) if trains else kernel.forward(prepared, x, None)
    tell_flop_counters()
    output, hn, cn, _ = RECURRENT.overload(*x, *options, trains)
    return Outputs(output, hn, cn if options.lstm else None)
