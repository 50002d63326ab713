"""Autocast's casts. In inference the C++ kernel makes them as it reads, and so needs no copy of h.

Backward needs that copy, since the caller may change h in place before then.
"""

import torch
from torch import Tensor

from ..._core import torch_private
from ..._core.copies import cast
from ..._core.extension import AMX_DTYPES
from ..._core.signature import require_allocated
from .types import DIFFERENTIABLE, NO_LAYERS, Inputs, Layers, Request

_FLOATS = [Inputs._fields.index(name) for name in DIFFERENTIABLE]


def cast_inputs(x: Inputs, dtype: torch.dtype) -> Inputs:
    """As autocast does, this leaves float64 alone. The checks refuse whatever else it leaves."""
    if not (torch.compiler.is_compiling() or torch_private.jit_tracing()):
        require_allocated(x)
    tensors = list(x)
    for place in _FLOATS:
        t = tensors[place]
        if isinstance(t, Tensor) and t.is_floating_point() and t.itemsize < 8:
            tensors[place] = cast(t, dtype)
    return Inputs._make(tensors)


def _kernel_can_cast(x: Inputs, dtype: torch.dtype, layers: Layers) -> bool:
    """`x` has had no checks. With AMX, PyTorch may make the products, and needs the casts."""
    if torch_private.needs_dispatcher() or not x.h.is_cpu or dtype in AMX_DTYPES:
        return False
    if layers != NO_LAYERS or x.w1 is None:
        return False
    for t in x:
        if t is None:
            continue
        if type(t) not in torch_private.REAL_TYPES:
            return False
        if t.dtype not in (torch.float32, dtype) and t.is_floating_point():
            return False
    return x.pooled.dtype == x.h.dtype and not x.needs_gradients()


def cast_now_or_later(
    x: Inputs, request: Request, dtype: torch.dtype, layers: Layers = NO_LAYERS
) -> tuple[Inputs, Request]:
    """The inputs in `dtype`, or else as they are and a request that says so."""
    if _kernel_can_cast(x, dtype, layers):
        return x, request._replace(cast_to=dtype)
    if request.cast_to is not None:
        request = request._replace(cast_to=None)
    return cast_inputs(x, dtype), request
