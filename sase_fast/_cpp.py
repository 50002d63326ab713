"""The launcher of the C++ kernel. The fields are in the order of csrc/call.h."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _C
from ._signature import KERNEL_DTYPES, Inputs, Upstream


def _run(backward: bool, sizes: Sequence[int], buffers: Sequence[Tensor | None]) -> None:
    addresses = [0 if t is None else t.data_ptr() for t in buffers]
    (_C.backward if backward else _C.forward)(sizes, addresses, torch.get_num_threads())


def _sizes(x: Inputs) -> tuple[int, ...]:
    h, pooled = x.h, x.pooled
    (batch, n, d), (r, da) = h.shape, x.w2.shape
    return (
        *(batch, n, x.sequences, d, da, r, pooled.shape[2], KERNEL_DTYPES.index(h.dtype)),
        *(*h.stride(), *pooled.stride(), x.relu, x.input_drop, x.hidden_drop),
    )


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if t is None else t.contiguous() for t in tensors]


def _inputs(x: Inputs) -> list[Tensor | None]:
    weights = _dense(x.w1, x.w2, x.b1, x.b2, x.wg, x.bg)
    if x.h.dtype != torch.float32:
        weights = [None if w is None else w.float() for w in weights]
    return [x.h, *weights, x.values, *_dense(x.mask, x.offsets, x.seeds)]


def forward(x: Inputs, outputs: Sequence[Tensor | None]) -> None:
    """Fills M, max, sum, gram, scores and hidden."""
    _run(False, _sizes(x), [*_inputs(x), *outputs, *[None] * 12])


def backward(x: Inputs, up: Upstream, grads: Sequence[Tensor | None]) -> None:
    """Fills the gradients, which are in the order of Inputs."""
    saved = _dense(None, up.max, up.sum, None, up.scores, up.hidden)
    arriving = _dense(up.dm, up.q, up.delta, up.dscores)
    _run(True, _sizes(x), [*_inputs(x), *saved, *arriving, *grads])
