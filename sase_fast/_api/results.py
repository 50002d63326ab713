"""From the op's outputs to what the caller asked for."""

from typing import Any

import torch
from torch import Tensor

from .._backends import plain
from .._op import routes
from .._op.plan import Plan, run
from .._terms import partial
from .._terms.inputs import NO_LAYERS, Inputs, Layers
from . import attribution
from .prepare import Request, prepare


def _by_token(name: str, t: Tensor | None, m: Tensor, plan: Plan, dtype: torch.dtype) -> Tensor:
    """A or S, as the caller gets it, unless the route has seen to that."""
    assert t is not None
    t = t if t.dtype == dtype else t.to(dtype)
    t = t[0] if plan.axes == 2 and t.dim() == 3 else t
    if plan.route.name != routes.PLAIN or not plain.leads_gradients(plan.options, dtype):
        attribution.watch(name, t, m)
    return t


def pooled(given: Inputs, request: Request, layers: Layers = NO_LAYERS) -> Any:
    """M, or a tuple of M and those of A, P and S that were asked for."""
    x, plan = prepare(given, request, layers)
    out = run(plan, x, layers)

    dtype = x.h.dtype
    one_sequence = (
        plan.axes == 2 and x.cu_seqlens is None
    )  # a packed h has two axes, and yet a batch
    m = out.m if out.m.dtype == dtype else out.m.to(dtype)  # asking is quicker than an idle call
    m = m[0] if one_sequence else m
    if not (request.attention or request.penalty or request.scores):
        return m
    results = [m]
    if request.attention:
        results.append(_by_token("attention", out.attention, out.m, plan, dtype))
    if request.penalty:
        assert out.penalty is not None
        results.append(out.penalty[0] if one_sequence else out.penalty)
    if request.scores:
        results.append(_by_token("scores", out.scores, out.m, plan, dtype))
    return tuple(results)


def finished(whole: partial.Partial, dtype: torch.dtype, one_sequence: bool) -> Any:
    """What a merge gives the caller: M, or with a Gram matrix M and P."""
    m = whole.m.to(dtype, memory_format=torch.contiguous_format, copy=True)
    m = m[0] if one_sequence else m
    if whole.gram is None:
        return m
    p = partial.penalty(whole.gram).to(torch.promote_types(dtype, torch.float32))
    return m, p[0] if one_sequence else p
