"""From the caller's arguments to the op's: cast, checked, batched and planned."""

from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core import checks, torch_private
from ..._core.dropout import WHOLE, draw_seeds
from ..._core.plan_cache import PlanCache, Signature, require_allocated, signature
from ..._core.records import by_keywords
from . import launchers, padding, routes, shapes
from .launchers import self_check
from .plain import autocast_dtype
from .plan import Plan, with_kernel
from .types import DIFFERENTIABLE, NO_LAYERS, WEIGHTS, Inputs, Layers, Options, OutputFlags


class Request(NamedTuple):
    """A call's arguments that are not tensors."""

    backend: str = "auto"
    activation: str = "tanh"
    precision: str = "auto"
    input_dropout: float = 0.0
    hidden_dropout: float = 0.0
    recompute: bool = False
    attention: bool = False
    penalty: bool = False
    scores: bool = False
    partial: bool = False  # a result that can be merged: with max and sum, and G in P's place
    projected: bool = False  # h is the projection already, as on the split route
    from_module: bool = False  # errors then name its layers


new_request = by_keywords(Request)


class _Planned(NamedTuple):
    plan: Plan
    as_given: bool  # whether the op can take the caller's tensors with nothing done to them


_for_any_size: PlanCache[Plan] = PlanCache()
_for_one_size: PlanCache[_Planned] = PlanCache()


_weights_of = attrgetter(*WEIGHTS)


def _any_size(x: Inputs, described: Signature) -> Signature:
    """The part of x's signature that the weights' checks and the route rest on: not B or n."""
    h, weights = x.h, _weights_of(Inputs._make(described))
    features = h.dim() and (h.shape[-1], h.stride(-1) == 1)
    padding = x.mask is None, x.lengths is None, x.cu_seqlens is None
    return weights, h.dtype, h.device, h.dim(), features, padding


def check_options(activation: str, backend: str, precision: str) -> None:
    if activation not in ("tanh", "relu"):
        raise ValueError(f"activation is {activation!r}, expected 'tanh' or 'relu'")
    if backend not in launchers.NAMES:
        raise ValueError(f"backend is {backend!r}, expected one of {launchers.NAMES}")
    checks.known_precision(precision)


def _check(x: Inputs, request: Request, layers: Layers) -> None:
    """All but what goes with each token or sequence."""
    check_options(request.activation, request.backend, request.precision)
    needs_w1 = layers.ws1 is None and not request.projected
    required = {"h": True, "w1": needs_w1, "w2": layers.ws2 is None}
    for name, value in zip(Inputs._fields, x, strict=True):
        if value is not None or required.get(name, False):
            checks.tensor(name, value)
    shapes.check_h(x.h, packed=x.cu_seqlens is not None)
    shapes.check_weights(x, from_module=request.from_module)


def _plan_for_any_size(x: Inputs, request: Request, layers: Layers) -> Plan:
    _check(x, request, layers)
    tf32 = request.precision == "tf32"
    route = routes.choose(request.backend, x, layers, tf32)
    options = Options(
        backend=route.backend,
        relu=request.activation == "relu",
        input_drop=round(request.input_dropout * WHOLE),
        hidden_drop=round(request.hidden_dropout * WHOLE),
        auto=request.backend == "auto",
        tf32=tf32,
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
    )


def _autocast(x: Inputs) -> Inputs:
    if not isinstance(x.h, Tensor) or (dtype := autocast_dtype(x.h)) is None:
        return x
    floats = {name: getattr(x, name) for name in DIFFERENTIABLE}
    cast = {
        name: t.to(dtype)
        for name, t in floats.items()
        if isinstance(t, Tensor) and t.is_floating_point() and t.itemsize < 8
    }
    return x._replace(**cast)


def _batched(x: Inputs) -> Inputs:
    values, mask = (None if t is None else t[None] for t in (x.values, x.mask))
    return x._replace(h=x.h[None], values=values, mask=mask)


def _completed(x: Inputs, options: Options, *, direct: bool, checked: bool) -> Inputs:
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


def prepare(given: Inputs, request: Request, layers: Layers = NO_LAYERS) -> tuple[Inputs, Plan]:
    """`given` holds whatever the caller gave. It is checked and planned once for each signature."""
    observed, casting = torch_private.observed(), torch_private.any_autocast()
    if (observed or casting) and not (torch.compiler.is_compiling() or torch_private.jit_tracing()):
        require_allocated(given)
    if casting:
        given = _autocast(given)
    if observed or given.h is None or (described := signature(given)) is None:
        plan = _plan_for_any_size(given, request, layers)
        return _completed(given, plan.options, direct=False, checked=False), plan

    causes = None if layers is NO_LAYERS else tuple(layer and layer.cause for layer in layers)
    modes = torch.is_grad_enabled(), torch_private.forward_mode()
    setting = request, causes, modes, routes.forced, len(self_check.failures)
    try:
        found = _for_one_size.get((described, setting))
    except TypeError:  # an option that cannot be hashed
        check_options(request.activation, request.backend, request.precision)
        raise
    if found is not None and found.as_given:
        return given, found.plan
    if found is not None:
        return _completed(given, found.plan.options, direct=True, checked=True), found.plan

    key = _any_size(given, described), setting
    plan = _for_any_size.get(key) or _for_any_size.keep(
        key, _plan_for_any_size(given, request, layers)
    )
    x = _completed(given, plan.options, direct=True, checked=False)
    plan = with_kernel(plan, x, layers)
    _for_one_size.keep((described, setting), _Planned(plan, as_given=x is given))
    return x, plan


def route_of(given: Inputs, request: Request, layers: Layers) -> routes.Route:
    """With the call's errors, but without its warnings and its random draws."""
    x = _autocast(given)
    _check(x, request, layers)
    route = routes.choose(request.backend, x, layers, request.precision == "tf32", warn=False)
    _completed(x, Options(route.backend), direct=True, checked=False)
    return route
