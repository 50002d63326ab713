"""A call's plan, and running it on its route."""

from typing import NamedTuple

import torch

from .. import _torch
from .._backends import plain
from .._terms.inputs import NO_LAYERS, Inputs, Layers, Options
from .._terms.outputs import Outputs, Wanted
from . import autograd, kernel, routes
from . import released as released  # registers the ops that stored programs call


class Plan(NamedTuple):
    route: routes.Route
    options: Options
    wanted: Wanted
    recompute: bool
    axes: int | None  # of the caller's h, and so of their A and S; None for a partial result
    # These two hold for the very inputs that were planned for, in a call that nothing observes.
    ready: kernel.Ready | None = None
    kept: Wanted | None = None  # in training: `wanted`, and what backward reads

    def for_other_inputs(self) -> "Plan":
        return self._replace(ready=None, kept=None)

    def kernel_options(self) -> Options:
        """On the split route PyTorch drops the input, as it makes the projection."""
        split = self.route.name == routes.SPLIT
        return self.options._replace(input_drop=0) if split else self.options


def _needs_gradients(x: Inputs) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in x)


def _kept(plan: Plan, training: bool) -> Wanted:
    wanted, hidden = plan.wanted, training and not plan.recompute
    return Wanted(
        statistics=True,
        gram=wanted.gram or wanted.penalty,
        scores=wanted.scores or wanted.attention or hidden,
        attention=wanted.attention,
        penalty=wanted.penalty,
        hidden=hidden,
    )


def made_ready(plan: Plan, x: Inputs, layers: Layers) -> Plan:
    """For checked and readable inputs, in a call that nothing observes."""
    if plan.route.name == routes.PLAIN or layers != NO_LAYERS or x.h.is_meta:
        return plan
    kept = _kept(plan, training=True) if _needs_gradients(x) else None
    if plan.route.name == routes.SPLIT:
        z = x.h.new_empty((*x.h.shape[:2], x.da))  # for its signature
        x = plain.with_projection(x, z, z if x.gated else None)
    return plan._replace(ready=kernel.make_ready(x, plan.kernel_options(), direct=True), kept=kept)


def run(plan: Plan, x: Inputs, layers: Layers) -> Outputs:
    """The outputs that the plan wants. Once cast to h's dtype, they may be changed in place."""
    ready, kept = plan.ready, plan.kept
    if ready is None:
        if plan.route.name == routes.PLAIN:
            return plain.pool(x, plan.options, plan.wanted, layers, callers_axes=plan.axes)
        if plan.route.name == routes.SPLIT:
            x = plain.split(x, plan.options, layers)
        options, training = plan.kernel_options(), _needs_gradients(x)
        ready = None if _torch.observed() else kernel.for_forward(x, options, direct=True)
        if ready is None:  # a graph that is recorded without gradients may be asked for them later
            return autograd.through_op(x, options, plan.wanted, _kept(plan, training))
        kept = _kept(plan, training) if training else None
    elif plan.route.name == routes.SPLIT:
        if kept is None:
            with _torch.below_autograd():
                x = plain.split_planned(x, plan.options, training=False)
                return kernel.forward(ready, x, plan.wanted)
        x = plain.split_planned(x, plan.options, training=True)
    if kept is None:
        return kernel.forward(ready, x, plan.wanted)
    return autograd.direct(ready, x, plan.wanted, kept, plan.axes)
