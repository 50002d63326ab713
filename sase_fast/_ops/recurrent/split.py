"""The split route: PyTorch makes the projection `x W_ihᵀ` with AMX, and the kernel runs the steps.

The state stays in float32, which it would not in torch's own layers.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..._core.autocast import without_autocast
from ..._core.copies import cast, contiguous
from ..._core.extension import AMX_DTYPES
from . import autograd, kernel, shapes
from .types import Inputs, Options, Outputs

# docs/recurrent.md says how these limits were fitted.
_MIN_FEATURES, _MIN_TOKENS, _MIN_MULTIPLY_ADDS = 128, 256, 1 << 26
_MAX_PADDING = 1 / 8  # which PyTorch multiplies too
_MAX_VALUES = 1 << 27  # of the projection, which the kernel would never hold whole


def _dtype(x: Inputs, options: Options) -> torch.dtype | None:
    """Of the product. Nothing is cast to float16, which overflows where the kernel does not."""
    if options.bfloat16:
        return torch.bfloat16
    return x.x.dtype if x.w_ih is not None and x.w_ih.dtype == x.x.dtype else None


def _gains(x: Inputs, options: Options) -> bool:
    n, batch, features = x.x.shape
    if features < _MIN_FEATURES or n * batch < _MIN_TOKENS:  # spares a small call the rest
        return False
    if kernel.prepare(x, options) is None:  # it checks the inputs, and that lengths can be read
        return False
    values, real = n * batch * x.directions * options.gates * x.units, shapes.real_tokens(x)
    return (
        features >= x.units
        and real >= max(_MIN_TOKENS, (1 - _MAX_PADDING) * n * batch)
        and values * features >= _MIN_MULTIPLY_ADDS
        and values <= _MAX_VALUES
    )


def _shift(b_ih: Tensor, b_hh: Tensor, lstm: bool, dtype: torch.dtype) -> Tensor:
    """b_ih + b_hh, rounded. A GRU's third gate multiplies its b_hh by r, so that is left out."""
    rows = len(b_hh) if lstm else len(b_hh) // 3 * 2
    shift = b_ih.detach().to(torch.float32, copy=True)
    shift[:rows] += b_hh.detach()[:rows]
    return shift.to(dtype).nan_to_num(0, 0, 0)


def _projected(x: Inputs, lstm: bool, dtype: torch.dtype) -> Inputs:
    """With [n, B, D G units] as x.

    Features far from 0 and a bias may cancel. So the projection is shifted by about that bias
    before it is rounded, and the kernel takes the shift back in float32.
    """
    tokens = cast(contiguous(x.x), dtype)
    weight = torch.cat([w.to(dtype) for w in (x.w_ih, x.w_ih_reverse) if w is not None])
    if x.lengths is not None and weight.requires_grad:  # a NaN in padding would reach its gradient
        tokens = tokens.where(shapes.real_mask(tokens, x.lengths), 0)
    shifts, rest = weight.new_zeros(x.directions, len(x.w_hh)), [x.b_ih, x.b_ih_reverse]
    for i, (b_ih, b_hh) in enumerate([(x.b_ih, x.b_hh), (x.b_ih_reverse, x.b_hh_reverse)]):
        if b_ih is not None and b_hh is not None:
            shifts[i] = shift = _shift(b_ih, b_hh, lstm, dtype)
            rest[i] = b_ih.float() - shift
    with without_autocast(tokens):
        projection = linear(tokens, weight, shifts.flatten())
    return x._replace(
        x=projection, w_ih=None, w_ih_reverse=None, b_ih=rest[0], b_ih_reverse=rest[1]
    )


def layer(x: Inputs, options: Options) -> Outputs:
    """The split route where it is faster, and otherwise the kernel alone."""
    dtype = _dtype(x, options)
    if dtype in AMX_DTYPES and _gains(x, options):
        x = _projected(x, options.lstm, dtype)
    return autograd.layer(x, options)
