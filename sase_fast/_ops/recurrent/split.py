"""The split route: PyTorch makes `x W_ihᵀ + b_ih`, the projection, with AMX. The kernel steps.

The state stays in float32, which it would not in torch's own layers.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..._core import torch_private
from ..._core.autocast import without_autocast
from ..._core.extension import AMX_DTYPES
from . import autograd, kernel, shapes
from .types import Inputs, Options, Outputs

_MAX_VALUES = 1 << 27  # of the projection, which the kernel would never hold whole


def _dtype(options: Options) -> torch.dtype:
    return torch.bfloat16 if options.bfloat16 else options.dtype


def _gains(x: Inputs, options: Options) -> bool:
    """The limits are where it gains even if PyTorch's rate is only twice the kernel's."""
    n, batch, features = x.x.shape
    values, real = n * batch * x.directions * options.gates * x.units, shapes.real_tokens(x)
    if values > _MAX_VALUES or 8 * real < 7 * n * batch:  # PyTorch multiplies the padding too
        return False
    return features >= max(128, x.units) and real >= 256 and values * features >= 1 << 26


def _projection(x: Inputs, dtype: torch.dtype) -> Tensor:
    """[n, B, D G units]. The bias is added before it is rounded, as the two may cancel."""

    def both(forward: Tensor | None, reverse: Tensor | None) -> Tensor:
        given, no_bias = (forward, reverse)[: x.directions], x.w_hh.new_zeros(len(x.w_hh))
        return torch.cat([(no_bias if t is None else t).to(dtype) for t in given])

    tokens, weight = x.x.contiguous().to(dtype), both(x.w_ih, x.w_ih_reverse)
    if x.lengths is not None and weight.requires_grad:  # a NaN in padding would reach its gradient
        real = torch.arange(len(tokens), device=tokens.device)[:, None] < x.lengths
        tokens = tokens.where(real[:, :, None], 0)
    with without_autocast(tokens):
        return linear(tokens, weight, both(x.b_ih, x.b_ih_reverse))


def layer(x: Inputs, options: Options) -> Outputs:
    """The kernel, which takes the split route where that is faster."""
    if (
        _dtype(options) in AMX_DTYPES
        and not torch_private.needs_dispatcher(or_profiles=False)  # a graph serves every CPU
        and kernel.prepare(x, options) is not None  # which checks the inputs
        and _gains(x, options)
    ):
        projection = _projection(x, _dtype(options))
        x = x._replace(x=projection, w_ih=None, b_ih=None, w_ih_reverse=None, b_ih_reverse=None)
    return autograd.layer(x, options)
