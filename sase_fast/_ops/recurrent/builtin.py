"""torch's own layer, for what the kernel does not cover. It is given lengths by packing."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from ..._core import torch_private
from ..._core.padding import checked_bounds, unpack

States = tuple[Tensor, ...]  # h and an LSTM's c, each [layers × directions, B, units]


def forward(module: nn.RNNBase, input: Any, hx: Any) -> Any:
    builtin: Any = nn.LSTM if isinstance(module, nn.LSTM) else nn.GRU
    return builtin.forward(module, input, hx)


def with_lengths(
    module: nn.RNNBase, x: Tensor, initial: States, lengths: Tensor
) -> tuple[Tensor, States]:
    """x and the output are [n, B, features]. No initial states stand for zeros."""
    lstm, (n, batch, _) = isinstance(module, nn.LSTM), x.shape
    hx = (initial if lstm else initial[0]) if initial else None
    lengths = lengths.cpu()
    if not torch_private.jit_tracing():
        lengths = checked_bounds(lengths, n, offsets=False)
        if batch == 0:  # which cannot be packed
            axes = (0, 1) if module.batch_first else (0, 0)
            output, last = forward(module, x.transpose(*axes), hx)
            return output.transpose(*axes), (last if lstm else (last,))

    # Packing refuses an empty sequence, so each gets one token of zeros, whose results are dropped.
    real = (torch.arange(n, device="cpu")[:, None] < lengths).to(x.device)[:, :, None]
    packed = pack_padded_sequence(x.where(real, 0), lengths.clamp(min=1), enforce_sorted=False)
    packed, last = forward(module, packed, hx)
    if torch_private.jit_tracing():  # the exporter to ONNX looks for this very call
        output = nn.utils.rnn.pad_packed_sequence(packed, total_length=n)[0]
    else:
        output = unpack(packed)[0].transpose(0, 1)
        output = torch.constant_pad_nd(output, (0, 0, 0, 0, 0, n - len(output)))
    pairs = zip(last if lstm else (last,), initial or (0, 0), strict=False)
    return output.where(real, 0), tuple(t.where(real[0], first) for t, first in pairs)
