"""A call's plan, and running it on its route."""

from typing import NamedTuple

import torch

from .. import _torch
from .._backends import plain
from .._terms.inputs import NO_LAYERS, Inputs, Layers, Options
from .._terms.outputs import Outputs, Wanted
from . import autograd, chain, flops, kernel, routes
from . import released as released  # registers the ops that stored programs call
from .bounds import COPY, with_own_padding


class Plan(NamedTuple):
    route: routes.Route
    options: Options
    wanted: Wanted
    recompute: bool
    axes: int | None  # of the A and S that the caller gets; None if they get neither
    # These two hold for the very inputs that were planned for, in a call that nothing observes.
    ready: kernel.Ready | None = None
    kept: Wanted | None = None  # in training: `wanted`, and what backward reads

    def for_other_inputs(self) -> "Plan":
        return self._replace(ready=None, kept=None)

    def kernel_options(self) -> Options:
        """On the split route PyTorch drops the input, as it makes the projection."""
        split = self.route.name == routes.SPLIT
        return self.options._replace(input_drop=0) if split else self.options


def _kept(plan: Plan, training: bool) -> Wanted:
    return plan.wanted.for_backward(hidden=training and not plan.recompute)


def made_ready(plan: Plan, x: Inputs, layers: Layers) -> Plan:
    """For checked and readable inputs, in a call that nothing observes."""
    if plan.route.name == routes.PLAIN or layers != NO_LAYERS or x.h.is_meta:
        return plan
    kept = _kept(plan, training=True) if x.needs_gradients() else None
    if plan.route.name == routes.SPLIT:
        z = x.h.new_empty((*x.h.shape[:2], x.da))  # for its signature
        x = plain.with_projection(x, z, z if x.gated else None)
    return plan._replace(ready=kernel.make_ready(x, plan.kernel_options(), direct=True), kept=kept)


def _through_ops(plan: Plan, x: Inputs, options: Options, training: bool) -> Outputs:
    flops.tell_counters()
    compiling, exporting = torch.compiler.is_compiling(), _torch.exporting()
    if training and compiling and not exporting:
        x = with_own_padding(x, COPY.overload)
    # An exported graph may be asked for gradients later, and vmap hides the need for them.
    transformed = _torch.transforming() and torch.is_grad_enabled()
    chains = not compiling if transformed else training or exporting
    if plan.axes is not None and chains:
        return chain.through_op(x, options, plan.wanted, plan.recompute, plan.axes)
    return autograd.through_op(x, options, plan.wanted, _kept(plan, training))


def run(plan: Plan, x: Inputs, layers: Layers) -> Outputs:
    """The outputs that the plan wants. Once cast to h's dtype, they may be changed in place."""
    ready, kept = plan.ready, plan.kept
    if ready is None:
        if plan.route.name == routes.PLAIN:
            return plain.pool(x, plan.options, plan.wanted, layers, callers_axes=plan.axes)
        if plan.route.name == routes.SPLIT:
            x = plain.split(x, plan.options, layers)
        options, training = plan.kernel_options(), x.needs_gradients()
        ready = None if _torch.observed() else kernel.for_forward(x, options, direct=True)
        if ready is None:
            return _through_ops(plan, x, options, training)
        kept = _kept(plan, training) if training else None
    elif plan.route.name == routes.SPLIT:
        if kept is None:
            with _torch.below_autograd():
                x = plain.split_planned(x, plan.options, training=False)
                return kernel.forward(ready, x, plan.wanted)
        x = plain.split_planned(x, plan.options, training=True)
    if kept is None:
        return kernel.forward(ready, x, plan.wanted)
    if plan.axes is not None:
        return chain.chained(ready, x, ready.options, plan.wanted, kept, plan.axes)
    return autograd.direct(ready, x, plan.wanted, kept)
