"""From the op's outputs to what the caller asked for."""

from typing import Any

import torch

from .._op.plan import run
from .._terms import partial
from .._terms.inputs import NO_LAYERS, Inputs, Layers
from .prepare import Request, prepare


def pooled(given: Inputs, request: Request, layers: Layers = NO_LAYERS) -> Any:
    """M, or a tuple of M and those of A, P and S that were asked for."""
    x, plan = prepare(given, request, layers)
    out = run(plan, x, layers)

    dtype, two_axes = x.h.dtype, given.h.dim() == 2
    one_sequence = two_axes and x.cu_seqlens is None  # a packed h has two axes, and yet a batch
    m = out.m if out.m.dtype == dtype else out.m.to(dtype)  # asking is quicker than an idle call
    m = m[0] if one_sequence else m
    if not (request.attention or request.penalty or request.scores):
        return m
    results = [m]
    if request.attention:
        assert out.attention is not None
        results.append(out.attention[0] if two_axes else out.attention)
    if request.penalty:
        assert out.penalty is not None
        results.append(out.penalty[0] if one_sequence else out.penalty)
    if request.scores:
        assert out.scores is not None
        s = out.scores.to(dtype)
        results.append(s[0] if two_axes else s)
    return tuple(results)


def finished(whole: partial.Partial, dtype: torch.dtype, one_sequence: bool) -> Any:
    """What a merge gives the caller: M, or with a Gram matrix M and P."""
    m = whole.m.to(dtype, memory_format=torch.contiguous_format, copy=True)
    m = m[0] if one_sequence else m
    if whole.gram is None:
        return m
    p = partial.penalty(whole.gram).to(torch.promote_types(dtype, torch.float32))
    return m, p[0] if one_sequence else p
