"""A call's plan, and running it on its route."""

from typing import NamedTuple

import torch

from ..._core import torch_private
from ..._core.padding import COPY
from . import autograd, chain, flops, kernel, plain, routes
from .padding import with_own_padding
from .types import NO_LAYERS, Inputs, Layers, Options, OutputFlags, Outputs


class Plan(NamedTuple):
    route: routes.Route
    options: Options
    flags: OutputFlags
    recompute: bool
    axes: int | None  # of the A and S that the caller gets; None if they get neither
    # These two hold for the very inputs that were planned for, in a call that nothing observes.
    prepared: kernel.PreparedKernel | None = None
    kept: OutputFlags | None = None  # in training: `flags`, and what backward reads

    def for_other_inputs(self) -> "Plan":
        return self._replace(prepared=None, kept=None)

    def kernel_options(self) -> Options:
        """On the split route PyTorch drops the input, as it makes the projection."""
        split = self.route.name == routes.SPLIT
        return self.options._replace(input_drop=0) if split else self.options


def _kept(plan: Plan, training: bool) -> OutputFlags:
    return plan.flags.for_backward(hidden=training and not plan.recompute)


def with_kernel(plan: Plan, x: Inputs, layers: Layers) -> Plan:
    """For checked and readable inputs, in a call that nothing observes."""
    if plan.route.name == routes.PLAIN or layers != NO_LAYERS or x.h.is_meta:
        return plan
    kept = _kept(plan, training=True) if x.needs_gradients() else None
    if plan.route.name == routes.SPLIT:
        z = x.h.new_empty((*x.h.shape[:2], x.da))  # for its signature
        x = plain.with_projection(x, z, z if x.gated else None)
    return plan._replace(prepared=kernel.prepare(x, plan.kernel_options(), direct=True), kept=kept)


def _through_ops(plan: Plan, x: Inputs, options: Options, training: bool) -> Outputs:
    flops.tell_counters()
    compiling, exporting = torch.compiler.is_compiling(), torch_private.exporting()
    if training and compiling and not exporting:
        x = with_own_padding(x, COPY.overload)
    # An exported graph may be asked for gradients later, and vmap hides the need for them.
    transformed = torch_private.transforming() and torch.is_grad_enabled()
    chains = not compiling if transformed else training or exporting
    if plan.axes is not None and chains:
        return chain.through_op(x, options, plan.flags, plan.recompute, plan.axes)
    return autograd.through_op(x, options, plan.flags, _kept(plan, training))


def run(plan: Plan, x: Inputs, layers: Layers) -> Outputs:
    """The outputs that the plan wants. Once cast to h's dtype, they may be changed in place."""
    prepared, kept = plan.prepared, plan.kept
    if prepared is None:
        if plan.route.name == routes.PLAIN:
            return plain.pool(x, plan.options, plan.flags, layers, callers_axes=plan.axes)
        if plan.route.name == routes.SPLIT:
            x = plain.split(x, plan.options, layers)
        options, training = plan.kernel_options(), x.needs_gradients()
        prepared = None if torch_private.observed() else kernel.for_forward(x, options, direct=True)
        if prepared is None:
            return _through_ops(plan, x, options, training)
        kept = _kept(plan, training) if training else None
    elif plan.route.name == routes.SPLIT:
        if kept is None:
            with torch_private.below_autograd():
                x = plain.split_planned(x, plan.options, training=False)
                return kernel.forward(prepared, x, plan.flags)
        x = plain.split_planned(x, plan.options, training=True)
    if kept is None:
        return kernel.forward(prepared, x, plan.flags)
    if plan.axes is not None:
        return chain.chained(prepared, x, prepared.options, plan.flags, kept, plan.axes)
    return autograd.direct(prepared, x, plan.flags, kept)
