"""The launcher of the C++ kernel. The fields are in the order of csrc/call.h."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _C
from ._signature import KERNEL_DTYPES, Inputs, Upstream

_CODES = {dtype: i for i, dtype in enumerate(KERNEL_DTYPES)}


def _run(backward: bool, sizes: Sequence[int], buffers: Sequence[Tensor | None]) -> None:
    addresses = [0 if t is None else t.data_ptr() for t in buffers]
    (_C.backward if backward else _C.forward)(sizes, addresses, torch.get_num_threads())


def _sizes(x: Inputs) -> tuple[int, ...]:
    h, pooled = x.h, x.pooled
    (batch, n, d), (r, da) = h.shape, x.w2.shape
    shapes = batch, n, x.sequences, d, da, r, pooled.shape[2], _CODES[h.dtype]
    options = x.relu, x.input_drop, x.hidden_drop, 0 if x.shift is None else _CODES[x.shift.dtype]
    return shapes + h.stride() + pooled.stride() + options


def _dense(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if t is None else t.contiguous() for t in tensors]


def _inputs(x: Inputs) -> list[Tensor | None]:
    dense = _dense((*x[1:7], None, x.mask, x.offsets, x.seeds, x.shift))
    if x.h.dtype != torch.float32:
        dense = [t.float() if t is not None and t.is_floating_point() else t for t in dense]
    dense[6] = x.values  # it keeps its dtype and strides, as h does
    return [x.h, *dense]


def forward(x: Inputs, outputs: Sequence[Tensor | None]) -> None:
    """Fills M, max, sum, gram, scores and hidden."""
    _run(False, _sizes(x), [*_inputs(x), *outputs, *[None] * 12])


def backward(x: Inputs, up: Upstream, grads: Sequence[Tensor | None]) -> None:
    """Fills the gradients, which are in the order of Inputs."""
    saved = _dense((None, up.max, up.sum, None, up.scores, up.hidden))
    arriving = _dense((up.dm, up.q, up.delta, up.dscores))
    _run(True, _sizes(x), [*_inputs(x), *saved, *arriving, *grads])
