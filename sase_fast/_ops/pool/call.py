"""One call: look up its plan, run it, and shape the results."""

from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..._core import torch_private
from ..._core.autocast import autocast_dtype
from ..._core.copies import cast
from ..._core.dropout import draw_seeds
from ..._core.plan_cache import PLANS
from ..._core.signature import Signature, require_allocated, signature
from . import casts, padding, routes, shapes
from .launchers import self_check, triton
from .plan import Plan, Run, check_call, check_options, for_size, make_plan, specialised_run
from .types import NO_LAYERS, WEIGHTS, Inputs, Layers, Options, Request

_weights_of = attrgetter(*WEIGHTS)


def call_pool(given: Inputs, request: Request, layers: Layers = NO_LAYERS) -> Any:
    """M, or a tuple of M and those of A, P and S that were asked for."""
    if torch_private.count_function_modes() and torch_private.only_default_device():
        return torch_private.without_default_device(_call_restoring, given, request, layers)
    x, plan, run = look_up(given, request, layers)
    out = run(x, layers)

    m = cast(out.m, plan.dtype)
    if plan.one_sequence:
        m = m[0]
    if not (request.attention or request.penalty or request.scores):
        return m
    results = [m]
    if request.attention:
        results.append(shapes.for_caller(out.attention, plan.dtype, plan.axes))
    if request.penalty:
        assert out.penalty is not None
        results.append(out.penalty[0] if plan.one_sequence else out.penalty)
    if request.scores:
        results.append(shapes.for_caller(out.scores, plan.dtype, plan.axes))
    return tuple(results)


def _call_restoring(given: Inputs, request: Request, layers: Layers, restoring: Any) -> Any:
    return call_pool(given, request, with_default_device(layers, restoring))


def with_default_device(layers: Layers, restoring: Any) -> Layers:
    """Our own allocations all name their device. The user's layers may rely on the default."""
    if layers is NO_LAYERS or restoring is None:
        return layers
    return Layers._make(
        layer and layer._replace(call=partial(restoring, layer.call)) for layer in layers
    )


def look_up(
    given: Inputs, request: Request, layers: Layers = NO_LAYERS
) -> tuple[Inputs, Plan, Run]:
    """The inputs as a kernel takes them, their plan, and the function to run on them.

    `given` holds whatever the caller gave. It is checked and planned once for each signature.
    """
    needs_dispatcher = torch_private.needs_dispatcher()
    if needs_dispatcher and not (torch.compiler.is_compiling() or torch_private.jit_tracing()):
        require_allocated(given)
    if torch_private.any_autocast():
        given, request = _autocast(given, request, layers)
    if needs_dispatcher or given.h is None or (described := signature(given)) is None:
        plan = for_size(make_plan(given, request, layers), given, request, layers)
        return (
            _kernel_inputs(given, plan.options, direct=False, checked=False),
            plan,
            plan.run_generic,
        )

    key = (
        described,
        request,
        None if layers is NO_LAYERS else tuple([layer and layer.cause for layer in layers]),
        torch_private.records_gradients(),
        torch_private.forward_mode(),
        routes.forced,
        given.h.is_cuda and triton.cublas_has_tf32(),
        len(self_check.failures),
    )
    try:
        found = PLANS.get(key)
    except TypeError:  # an option that cannot be hashed
        check_options(request.activation, request.backend, request.precision)
        raise
    if found is not None:
        plan, run, as_given = found
        x = given if as_given else _kernel_inputs(given, plan.options, direct=True, checked=True)
        return x, plan, run

    any_size = "any size", _any_size(given), key[1:]
    plan = PLANS.get(any_size) or PLANS.keep(any_size, make_plan(given, request, layers))
    plan = for_size(plan, given, request, layers)
    x = _kernel_inputs(given, plan.options, direct=True, checked=False)
    run = specialised_run(plan, given, x, layers)
    PLANS.keep(key, (plan, run, x is given))
    return x, plan, run


def route_of(given: Inputs, request: Request, layers: Layers) -> routes.Route:
    """With the call's errors, but without its warnings and its random draws."""
    x, request = _autocast(given, request, layers)
    check_call(x, request, layers)
    route = routes.choose(request.backend, x, layers, request.precision == "tf32", warn=False)
    _kernel_inputs(x, Options(route.backend), direct=True, checked=False)
    return routes.at_this_size(route, x, request, layers)


def _any_size(x: Inputs) -> Signature:
    """The part of x's signature that the weights' checks and the route rest on: not B or n."""
    h, weights = x.h, signature(_weights_of(x))
    features = h.dim() and (h.shape[-1], h.stride(-1) == 1)
    padding = x.mask is None, x.lengths is None, x.cu_seqlens is None
    return weights, h.dtype, h.device, h.dim(), features, padding


def _autocast(x: Inputs, request: Request, layers: Layers) -> tuple[Inputs, Request]:
    if not isinstance(x.h, Tensor) or (dtype := autocast_dtype(x.h)) is None:
        return x, request
    return casts.cast_now_or_later(x, request, dtype, layers)


def _batched(x: Inputs) -> Inputs:
    values, mask = (None if t is None else t[None] for t in (x.values, x.mask))
    return x._replace(h=x.h[None], values=values, mask=mask)


def _kernel_inputs(x: Inputs, options: Options, *, direct: bool, checked: bool) -> Inputs:
    """What has to be done afresh on every call."""
    if x.padded:
        x = padding.with_op_dtypes(x)
    if not checked:
        shapes.check_tokens(x)
    x = padding.with_checked_bounds(x, direct)
    if x.h.dim() == 2:
        x = _batched(x)
    if options.input_drop or options.hidden_drop:
        x = x._replace(seeds=draw_seeds(x.h.device))
    return x
