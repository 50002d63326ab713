"""From the op's outputs to what the caller asked for."""

from typing import Any

import torch
from torch import Tensor

from . import partial
from .plan import Plan, run
from .prepare import Request, prepare
from .types import NO_LAYERS, Inputs, Layers


def _by_token(t: Tensor | None, plan: Plan, dtype: torch.dtype) -> Tensor:
    """A or S, as the caller gets it. In training the route has seen to that."""
    assert t is not None
    t = t if t.dtype == dtype else t.to(dtype)
    return t[0] if plan.axes == 2 and t.dim() == 3 else t


def pooled(given: Inputs, request: Request, layers: Layers = NO_LAYERS) -> Any:
    """M, or a tuple of M and those of A, P and S that were asked for."""
    x, plan = prepare(given, request, layers)
    out = run(plan, x, layers)

    dtype = x.h.dtype
    one_sequence = given.h.dim() == 2 and x.cu_seqlens is None  # a packed h is a batch
    m = out.m if out.m.dtype == dtype else out.m.to(dtype)  # asking is quicker than an idle call
    m = m[0] if one_sequence else m
    if not (request.attention or request.penalty or request.scores):
        return m
    results = [m]
    if request.attention:
        results.append(_by_token(out.attention, plan, dtype))
    if request.penalty:
        assert out.penalty is not None
        results.append(out.penalty[0] if one_sequence else out.penalty)
    if request.scores:
        results.append(_by_token(out.scores, plan, dtype))
    return tuple(results)


def finished(whole: partial.Partial, dtype: torch.dtype, one_sequence: bool) -> Any:
    """What a merge gives the caller: M, or with a Gram matrix M and P."""
    m = whole.m.to(dtype, memory_format=torch.contiguous_format, copy=True)
    m = m[0] if one_sequence else m
    if whole.gram is None:
        return m
    p = partial.penalty(whole.gram).to(torch.promote_types(dtype, torch.float32))
    return m, p[0] if one_sequence else p
