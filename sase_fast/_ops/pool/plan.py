"""Planning a call: its checks, its route, and the function that runs it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from ..._core import checks, torch_private
from ..._core.activations import ACTIVATIONS
from ..._core.dropout import RATE_DENOMINATOR
from ..._core.padding import COPY
from ..._core.saving import with_views
from . import (
    autograd,
    casts,
    chain,
    flops,
    kernel,
    launchers,
    padding,
    plain,
    plain16,
    routes,
    shapes,
    skip_m,
)
from .types import NO_LAYERS, WEIGHTS, Inputs, Layers, Options, OutputFlags, Outputs, Request

# Gives the outputs that were asked for. Once cast to h's dtype, they may be changed in place.
Run = Callable[[Inputs, Layers], Outputs]
_WEIGHTS = [Inputs._fields.index(name) for name in WEIGHTS]


def check_options(activation: str, backend: str, precision: str) -> None:
    if activation not in tuple(ACTIVATIONS):  # which also takes what cannot be hashed
        raise ValueError(f"activation is {activation!r}, expected 'tanh', 'relu' or 'gelu'")
    if backend not in launchers.NAMES:
        raise ValueError(f"backend is {backend!r}, expected one of {launchers.NAMES}")
    checks.known_precision(precision)


def check_call(x: Inputs, request: Request, layers: Layers) -> None:
    """All but what goes with each token or sequence."""
    check_options(request.activation, request.backend, request.precision)
    needs_w1 = layers.ws1 is None and not request.projected
    required = {"h": True, "w1": needs_w1, "w2": layers.ws2 is None}
    for name, value in zip(Inputs._fields, x, strict=True):
        if value is not None or required.get(name, False):
            checks.tensor(name, value)
    shapes.check_h(x.h, packed=x.cu_seqlens is not None)
    other_dtypes = () if request.cast_to is None else (torch.float32, request.cast_to)
    shapes.check_weights(x, other_dtypes, from_module=request.from_module)


class Plan(NamedTuple):
    """All that holds for any B and n, until `for_size` has seen it."""

    route: routes.Route
    options: Options
    flags: OutputFlags
    recompute: bool
    axes: int | None  # of the A and S that the caller gets; None if they get neither
    dtype: torch.dtype  # of M, A and S
    has_yet_to_cast: bool  # the inputs, to that dtype
    one_sequence: bool  # M and P have no batch axis

    def run_generic(self, x: Inputs, layers: Layers) -> Outputs:
        """The Run that assumes nothing of the inputs, the layers or who observes the call."""
        if self.has_yet_to_cast:
            x = casts.cast_inputs(x, self.dtype)
        if self.route is routes.PLAIN_16:
            return plain16.pool(x, self.options, self.flags, self.axes)
        if self.route.name == routes.PLAIN:
            return plain.pool(x, self.options, self.flags, layers, callers_axes=self.axes)
        if self.route.name == routes.SPLIT:
            x = plain.split(x, self.options, layers)
        training = x.needs_gradients()
        if not torch_private.needs_dispatcher():
            x = padding.with_copies(x, padding.shared_with_caller(x)) if training else x
            if prepared := kernel.for_forward(x, _kernel_options(self), direct=True):
                return _run_kernel(self, prepared, training)(x, layers)
        return _through_ops(self, x, training)


def make_plan(x: Inputs, request: Request, layers: Layers) -> Plan:
    """`x` is as the caller gave it, or as autocast made it."""
    check_call(x, request, layers)
    tf32 = request.precision == "tf32"
    route = routes.choose(request.backend, x, layers, tf32)
    options = Options(
        backend=route.backend,
        relu=request.activation == "relu",
        gelu=request.activation == "gelu",
        input_drop=round(request.input_dropout * RATE_DENOMINATOR),
        hidden_drop=round(request.hidden_dropout * RATE_DENOMINATOR),
        auto=request.backend == "auto",
        tf32=tf32,
        dm_to_values_only=request.dm_to_values_only,
    )
    flags = OutputFlags(
        statistics=request.partial,
        gram=request.penalty and request.partial,
        penalty=request.penalty and not request.partial,
        attention=request.attention,
        scores=request.scores,
    )
    return Plan(
        route=route,
        options=options,
        flags=flags,
        recompute=request.recompute,
        axes=x.h.dim() if (request.attention or request.scores) and not request.partial else None,
        dtype=request.cast_to or x.h.dtype,
        has_yet_to_cast=request.cast_to is not None,
        one_sequence=x.h.dim() == 2 and x.cu_seqlens is None,  # a packed h is a batch
    )


def for_size(plan: Plan, x: Inputs, request: Request, layers: Layers) -> Plan:
    """The plan for x's own B and n."""
    route = routes.at_this_size(plan.route, x, request, layers)
    return plan if route is plan.route else plan._replace(route=route)


def specialised_run(plan: Plan, given: Inputs, x: Inputs, layers: Layers) -> Run:
    """A quicker Run, for calls that nothing observes and that have the signature of `given`.

    `x` is what became of `given` on its way to the kernel.
    """
    if plan.route.name == routes.PLAIN or layers != NO_LAYERS or x.h.is_meta:
        return plan.run_generic
    training, split = x.needs_gradients(), plan.route.name == routes.SPLIT
    if plan.has_yet_to_cast:
        if split or plan.route.backend != "cpp":
            return plan.run_generic
        return _run_kernel(plan, kernel.prepare_to_cast(x, plan.options, plan.dtype), training)
    if split:
        z = x.h.new_empty((*x.h.shape[:2], x.da))  # for its signature
        x = plain.with_projection(x, z, z if x.gated else None)
    run = _run_kernel(plan, kernel.prepare(x, _kernel_options(plan), direct=True), training)
    if training and (shared := padding.shared_with_caller(given)):
        run = _after_copying(shared, run)
    return _after_projecting(plan.options, training, run) if split else run


def _kernel_options(plan: Plan) -> Options:
    """On the split route PyTorch drops the input, as it makes the projection."""
    return plan.options._replace(input_drop=0) if plan.route.name == routes.SPLIT else plan.options


def _run_kernel(plan: Plan, prepared: kernel.PreparedKernel, training: bool) -> Run:
    """Without the dispatcher, whose Python wrappers take as long as a sentence's arithmetic."""
    if not training:
        flags, final_m = plan.flags, not plan.flags.statistics
        return lambda x, _: kernel.forward(prepared, x, flags, final_m)
    direct = _train_directly(plan, prepared)
    if plan.dtype == torch.float32:
        return direct

    # In 16 bits a direct call saves narrower tensors than the op does. A checkpoint's second pass
    # must save what its first did, though a profiler may have started in between.
    def train(x: Inputs, layers: Layers) -> Outputs:
        hooked = torch_private.saved_tensor_hooks(False)
        return _through_ops(plan, x, training=True) if hooked else direct(x, layers)

    return train


def _train_directly(plan: Plan, prepared: kernel.PreparedKernel) -> Run:
    flags, axes = plan.flags, plan.axes
    saved_flags = flags.for_backward(hidden=not plan.recompute)
    if axes is None:
        m, scores = prepared.shapes["m"], prepared.shapes["scores"]
        skips_m = saved_flags.scores and skip_m.pays(prepared.options, m, scores)
        apply = partial(autograd.apply_direct, prepared, flags, saved_flags, skips_m)
        return lambda x, _: Outputs._make(apply(*with_views(x, _WEIGHTS)))
    return lambda x, _: chain.chained(
        prepared, with_views(x, _WEIGHTS), prepared.options, flags, saved_flags, axes
    )


def _after_copying(places: list[int], run: Run) -> Run:
    return lambda x, layers: run(padding.with_copies(x, places), layers)


def _after_projecting(options: Options, training: bool, run: Run) -> Run:
    def infer(x: Inputs, layers: Layers) -> Outputs:
        with torch_private.below_autograd():
            return run(plain.split(x, options, layers, zero_padding=False), layers)

    def train(x: Inputs, layers: Layers) -> Outputs:
        return run(plain.split(x, options, layers), layers)

    return train if training else infer


def _through_ops(plan: Plan, x: Inputs, training: bool) -> Outputs:
    """For whatever observes the call, and for tensors that only the dispatcher can read."""
    flops.tell_counters()
    options = _kernel_options(plan)
    compiling, exporting = torch.compiler.is_compiling(), torch_private.exporting()
    x = with_views(x, _WEIGHTS) if training else x
    if training and compiling and not exporting:
        x = padding.with_copies(x, padding.shared_with_caller(x), COPY.overload)
    # An exported graph may be asked for gradients later, and vmap hides the need for them.
    transformed = torch_private.transforming() and torch.is_grad_enabled()
    chains = not compiling if transformed else training or exporting
    if plan.axes is not None and chains:
        return chain.through_op(x, options, plan.flags, plan.recompute, plan.axes)
    saved_flags = plan.flags.for_backward(hidden=training and not plan.recompute)
    return autograd.through_op(x, options, plan.flags, saved_flags)
