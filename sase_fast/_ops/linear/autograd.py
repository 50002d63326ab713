"""The kernel as one autograd node: called directly, or as an op for whatever observes the call.

The saved z is an output with a gradient of its own, so a second derivative recomputes nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import torch_private
from ..._core.autocast import without_autocast
from ..._core.records import pick
from ..._core.registration import LIBRARY
from ..._core.saving import with_autocast_copies, with_views
from ..._core.signature import require_allocated
from . import kernel, reference
from .kernel import BackwardInputs
from .ops import LINEAR, LINEAR_BACKWARD, tell_flop_counters
from .types import Inputs, Options

_X, _WEIGHT = ([Inputs._fields.index(name)] for name in ("x", "weight"))


def _save(ctx: Any, x: Any, options: Options, saved: Tensor | None) -> None:
    """No more than torch's layer does, and not y, so the same changes in place are allowed."""
    tokens = x.x if x.weight.requires_grad else None
    weight = x.weight if x.x.requires_grad else None
    ctx.save_for_backward(tokens, weight, None, x.mask, x.seeds, saved)
    ctx.options, ctx.x_dtype, ctx.weight_dtype = options, x.x.dtype, x.weight.dtype
    ctx.set_materialize_grads(False)


def _through_kernel(ctx: Any, given: BackwardInputs, of_bias: bool) -> Sequence[Tensor | None]:
    options, x_dtype = ctx.options, ctx.x_dtype
    if not torch_private.needs_dispatcher() and (prepared := kernel.prepare(given, options)):
        return kernel.backward(prepared, given, x_dtype, of_bias, ctx.weight_dtype)
    tell_flop_counters()
    return LINEAR_BACKWARD.overload(*given, *options, x_dtype, of_bias)  # type: ignore[no-any-return]


def _backward(ctx: Any, dy: Any, dz: Any) -> tuple[Tensor | None, ...]:
    options, needed = ctx.options, ctx.needs_input_grad
    dz = dz if options.saved_dtype == torch.float32 else None
    if dy is None and dz is None:
        return (None,) * len(needed)
    given = BackwardInputs._make((*ctx.saved_tensors, torch.zeros_like(dz) if dy is None else dy))
    grads: Sequence[Tensor | None]
    if dz is not None or torch.is_grad_enabled() or torch_private.forward_mode():
        require_allocated(given)
        with without_autocast(given.dy):
            grads = reference.gradients(Inputs(*given[:5]), options, given.saved, given.dy, dz)
    else:
        grads = _through_kernel(ctx, given, needed[2])
    return tuple([grads[i] if need else None for i, need in enumerate(needed)])


def _setup_op(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    named = LINEAR.named(inputs)
    options, saved = pick(Options, named), output[1]
    _save(
        ctx, pick(Inputs, named), options, saved if named["save"] and options.activation else None
    )
    if options.saved_dtype != torch.float32 or (
        not torch_private.exporting() and torch.compiler.is_compiling()
    ):
        ctx.mark_non_differentiable(saved)  # a compiler would send it zeros


torch.library.register_autograd(
    f"sase_fast::{LINEAR.name}", _backward, setup_context=_setup_op, lib=LIBRARY
)


class Linear(torch.autograd.Function):
    """Takes the fields of Inputs, and then the prepared kernel."""

    backward = staticmethod(_backward)

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        x, prepared = Inputs._make(args[:-1]), args[-1]
        y, saved = kernel.forward(prepared, x, save=True)
        _save(ctx, x, prepared.options, saved)
        return y, saved


_apply = torch_private.bare_apply(Linear)


def layer(x: Inputs, options: Options, trains: bool) -> Any:
    if trains and x.x is not None and x.x.requires_grad:  # only dx reads the weight
        x = with_views(with_autocast_copies(x, _WEIGHT), _WEIGHT)
    if trains and x.weight is not None and x.weight.requires_grad:  # and only dW reads x
        x = with_autocast_copies(x, _X)
    if not torch_private.needs_dispatcher() and (prepared := kernel.prepare(x, options)):
        return (_apply(*x, prepared) if trains else kernel.forward(prepared, x, save=False))[0]
    tell_flop_counters()
    # An exported graph may be asked for gradients later.
    return LINEAR.overload(*x, *options, trains or torch_private.exporting())[0]
