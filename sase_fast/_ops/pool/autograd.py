"""The kernels' derivative, and the three ways that a call is attached to it as one node."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import torch_private
from ..._core.copies import contiguous, copy_of
from ..._core.records import by_name, pick
from ..._core.registration import LIBRARY
from ..._core.signature import require_allocated
from . import flops, kernel, plain, skip_m
from .ops import POOL, POOL_BACKWARD, POOL_BACKWARD_TO, flags_of
from .padding import with_copies
from .types import (
    DIFFERENTIABLE,
    M_ALONE,
    GradOutputs,
    Inputs,
    Options,
    OutputFlags,
    Outputs,
    new_grad_outputs,
    new_outputs,
)

_INPUTS = len(Inputs._fields)


def to_save(out: Outputs, hidden: bool = True) -> Outputs:
    """The caller may change A and P in place, so backward goes by S and G."""
    return new_outputs(
        m=out.m,
        max=out.max,
        sum=out.sum,
        gram=out.gram,
        scores=out.scores,
        hidden=out.hidden if hidden else None,
    )


def _save(ctx: Any, x: Inputs, options: Options, out: Outputs, skips_m: bool) -> None:
    ctx.options, ctx.skips_m = options, skips_m
    ctx.save_for_backward(*x, *to_save(out))
    ctx.set_materialize_grads(False)


def records(tensors: Sequence[Any]) -> tuple[Inputs, Outputs]:
    """From their fields, end to end."""
    return Inputs._make(tensors[:_INPUTS]), Outputs._make(tensors[_INPUTS:])


def _for_the_caller(out: Outputs, x: Inputs, flags: OutputFlags) -> Outputs:
    """Backward reads M and S, so the caller gets copies that may be changed in place."""
    if (dtype := x.h.dtype) != torch.float32:  # their cast to h's dtype is a copy
        return out.only(flags)
    if flags == M_ALONE:
        return new_outputs(m=copy_of(out.m, dtype))
    out = out.only(flags)
    return out._replace(
        m=copy_of(out.m, dtype), scores=None if out.scores is None else copy_of(out.scores, dtype)
    )


def through_kernel(
    x: Inputs, options: Options, saved: Outputs, grad_outputs: GradOutputs, needed: Sequence[str]
) -> dict[str, Tensor]:
    """`needed` names inputs, or else the "scores" or the "attention" alone."""
    of_inputs = needed[0] in DIFFERENTIABLE
    if not torch_private.needs_dispatcher() and (
        prepared := kernel.for_backward(x, options, saved, grad_outputs)
    ):
        grads = kernel.backward(prepared, x, saved, grad_outputs, needed, direct=True)
        found = {name: getattr(grads, name) for name in needed}
    else:
        flops.tell_counters()
        named = by_name(x, options, saved, grad_outputs)
        named |= {"needed": [name in needed for name in DIFFERENTIABLE], "target": needed[0]}
        if not of_inputs:
            return {needed[0]: POOL_BACKWARD_TO.overload(*POOL_BACKWARD_TO.ordered(named))}
        returned = POOL_BACKWARD.overload(*POOL_BACKWARD.ordered(named))
        found = {name: returned[DIFFERENTIABLE.index(name)] for name in needed}
    if x.h.dtype == torch.float32 or not of_inputs:
        return found
    return {name: grad.to(getattr(x, name).dtype) for name, grad in found.items()}


def needs_reference(x: Inputs, grad_outputs: GradOutputs) -> bool:
    """Whether this backward may itself be differentiated."""
    if not (torch.is_grad_enabled() or torch_private.forward_mode()):
        return False
    if not torch.compiler.is_compiling():
        require_allocated(x)
        require_allocated(grad_outputs)
    return True


def input_gradients(
    x: Inputs, options: Options, saved: Outputs, grad_outputs: GradOutputs, needs: dict[str, bool]
) -> tuple[Tensor | None, ...]:
    """One for each of the node's arguments, which `needs` has by name."""
    needed = [name for name in DIFFERENTIABLE if needs[name]]
    if needs_reference(x, grad_outputs):
        grads = plain.gradients(x, options, saved.max, grad_outputs, needed)
    else:
        grads = through_kernel(x, options, saved, grad_outputs, needed)
    return tuple(map(grads.get, needs))


@functools.lru_cache(maxsize=64)
def with_dm_to_values_only(options: Options) -> Options:
    return options._replace(dm_to_values_only=True)


def _without_reading_m(
    x: Inputs, options: Options, saved: Outputs, grad_outputs: GradOutputs, needs: dict[str, bool]
) -> tuple[Tensor | None, ...]:
    """See skip_m.py."""
    if not torch.compiler.is_compiling():
        require_allocated(grad_outputs)
    dm, da = contiguous(grad_outputs.dm), None
    grad_outputs = grad_outputs._replace(dm=dm)
    if skip_m.sums_delta_in_tiles(options, x.r, x.h.shape[1]):
        saved = saved._replace(m=None)  # type: ignore[arg-type]  # a kernel that needs it raises
        return input_gradients(x, options, saved, grad_outputs, needs)
    saved = saved._replace(m=dm)  # for its shape: neither call reads it
    if any(needs[name] for name in DIFFERENTIABLE if name != "values"):
        da = through_kernel(x, options, saved, grad_outputs, ["attention"])["attention"]
    from_da = new_grad_outputs(dm=dm, dattention=da)
    return input_gradients(x, with_dm_to_values_only(options), saved, from_da, needs)


def _backward(ctx: Any, names: Sequence[str], douts: Outputs) -> tuple[Tensor | None, ...]:
    """`names` are those of forward's arguments, and `douts` has each output's gradient."""
    x, saved = records(ctx.saved_tensors)
    needs = dict(zip(names, ctx.needs_input_grad, strict=False))
    grad_outputs = new_grad_outputs(
        dm=torch.zeros_like(saved.m) if douts.m is None else douts.m,
        dsum=douts.sum,
        dgram=douts.gram,
        dscores=douts.scores,
        dattention=douts.attention,
        dpenalty=douts.penalty,
    )
    if (
        ctx.skips_m
        and all(t is None for t in (douts.sum, douts.scores, douts.attention))
        and not needs_reference(x, grad_outputs)
    ):
        return _without_reading_m(x, ctx.options, saved, grad_outputs, needs)
    return input_gradients(x, ctx.options, saved, grad_outputs, needs)


def _setup_op(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    named, returned = POOL.named(inputs), Outputs(*output)
    ctx.flags, options = flags_of(named), pick(Options, named)
    out = returned.only(ctx.flags)
    # A profiled call gets a direct call's bits. A graph's sizes may be unknown.
    skips_m = (
        type(out.m) is Tensor
        and not torch_private.tracing()
        and out.scores is not None
        and skip_m.pays(options, out.m.shape, out.scores.shape)
    )
    _save(ctx, with_copies(pick(Inputs, named)), options, out, skips_m)
    unused = [t for t, wanted in zip(returned, out, strict=True) if wanted is None]
    ctx.mark_non_differentiable(returned.max, returned.hidden, *unused)


def _op_backward(ctx: Any, *douts: Any) -> tuple[Tensor | None, ...]:
    return _backward(ctx, POOL.names, Outputs(*douts).only(ctx.flags))


torch.library.register_autograd(
    f"sase_fast::{POOL.name}", _op_backward, setup_context=_setup_op, lib=LIBRARY
)


class AttentionPoolOp(torch.autograd.Function):
    """torch.func cannot use a registered derivative, and torch.export would drop this one."""

    generate_vmap_rule = True
    setup_context = staticmethod(_setup_op)
    backward = staticmethod(_op_backward)

    @staticmethod
    def forward(*args: Any) -> Any:
        return POOL.overload(*args)


def through_op(
    x: Inputs, options: Options, flags: OutputFlags, saved_flags: OutputFlags
) -> Outputs:
    """For whatever observes the call."""
    if torch_private.transforming():
        # vmap's backward may be cut into other calls, whose S would be rounded otherwise.
        saved_flags = saved_flags._replace(
            hidden=False, scores=saved_flags.scores or torch.is_grad_enabled()
        )
        returned = AttentionPoolOp.apply(*POOL.ordered(by_name(x, options, saved_flags)))
    else:
        returned = POOL.overload(*POOL.ordered(by_name(x, options, saved_flags)))
    out = Outputs(*returned)
    if out.m.requires_grad or torch_private.transforming():
        return _for_the_caller(out, x, flags)
    return out.only(flags)


# Not in the class, whose attributes compiled autograd cannot read.
_DIRECT_ARGUMENTS = ("prepared", "flags", "saved_flags", "skips_m", *Inputs._fields)


class AttentionPool(torch.autograd.Function):
    """For a call that nothing observes, whose padding is its own. Returns the fields of Outputs."""

    @staticmethod
    def forward(
        ctx: Any,
        prepared: kernel.PreparedKernel,
        flags: OutputFlags,
        saved_flags: OutputFlags,
        skips_m: bool,
        *tensors: Any,
    ) -> Any:
        x = Inputs._make(tensors)
        # A checkpoint's other pass may have been traced, and its backward then reads this M.
        if skips_m and not (flags.statistics or torch_private.saved_tensor_hooks(False)):
            out = kernel.forward(prepared, x, saved_flags, final_m=True)
            placeholder = out.m.new_empty_strided(out.m.shape, (0, 0, 0))
            _save(ctx, x, prepared.options, out._replace(m=placeholder), skips_m)
            return tuple(out.only(flags))
        out = kernel.forward(prepared, x, saved_flags)
        _save(ctx, x, prepared.options, out, skips_m)
        if flags.statistics:
            ctx.mark_non_differentiable(out.max)
        out = _for_the_caller(out, x, flags)
        if x.h.dtype != torch.float32 and not flags.statistics:
            out = out._replace(m=copy_of(out.m, x.h.dtype))  # here, so that dM is not widened
        return tuple(out)

    @staticmethod
    def backward(ctx: Any, *douts: Any) -> tuple[Tensor | None, ...]:
        return _backward(ctx, _DIRECT_ARGUMENTS, Outputs._make(douts))


apply_direct = torch_private.bare_apply(AttentionPool)
