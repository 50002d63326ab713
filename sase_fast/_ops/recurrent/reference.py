"""One layer as a loop of plain operations, which has derivatives of every order and mode."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..._core.autocast import without_autocast
from ..._core.padding import unpack
from .shapes import real_mask
from .types import WEIGHTS, Inputs, Options, Outputs


def _lstm_cell(from_x: Tensor, from_h: Tensor, _: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = (from_x + from_h).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru_cell(from_x: Tensor, from_h: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    (xr, xz, xn), (hr, hz, hn) = from_x.chunk(3, -1), from_h.chunk(3, -1)
    z = (xz + hz).sigmoid()
    return (1 - z) * (xn + (xr + hr).sigmoid() * hn).tanh() + z * h, c


def _direction(x: Inputs, lstm: bool, real: Tensor | None, reverse: int) -> tuple[Tensor, ...]:
    """`real` [n, B, 1] marks the tokens at which a state moves on."""
    w_ih, w_hh, b_ih, b_hh = (getattr(x, name) for name in WEIGHTS[4 * reverse :][:4])
    zeros = x.x.new_zeros(x.x.shape[1], x.units)
    h, c = (zeros if state is None else state[reverse] for state in (x.h0, x.c0))
    cell, outputs = _lstm_cell if lstm else _gru_cell, []
    if w_ih is None:
        projection = x.x.chunk(x.directions, 2)[reverse] + (0 if b_ih is None else b_ih)
    else:
        projection = linear(x.x, w_ih, b_ih)
    steps = list(enumerate(projection.unbind()))
    for t, from_x in steps[::-1] if reverse else steps:
        after = cell(from_x, linear(h, w_hh, b_hh), h, c)
        h, c = after if real is None else (after[0].where(real[t], h), after[1].where(real[t], c))
        outputs.append(h)
    return torch.stack(outputs[::-1] if reverse else outputs), h, c


def layer(x: Inputs, options: Options) -> Outputs:
    """In at least float32, like the kernel, so that only the results are rounded."""
    wide = torch.promote_types(options.dtype, torch.float32)
    x = Inputs._make([t.to(wide) if t is not None and t.is_floating_point() else t for t in x])
    real = None
    if x.batch_sizes is not None:
        tokens, mask = unpack(torch.nn.utils.rnn.PackedSequence(x.x.squeeze(1), x.batch_sizes))
        x, real = x._replace(x=tokens.transpose(0, 1)), mask.t()[:, :, None]
    elif x.lengths is not None:
        real = real_mask(x.x, x.lengths)
    if real is not None:
        x = x._replace(x=x.x.where(real, 0))
    with without_autocast(x.x):
        parts = [_direction(x, options.lstm, real, reverse) for reverse in range(x.directions)]
    output = torch.cat([part[0] for part in parts], 2)
    if real is not None:
        output = output.where(real, 0) if x.batch_sizes is None else output[real[:, :, 0]][:, None]
    hn, cn = (torch.stack([part[i] for part in parts]).to(options.dtype) for i in (1, 2))
    return Outputs(output.to(options.dtype), hn, cn if options.lstm else None)
