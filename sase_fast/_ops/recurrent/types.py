"""One layer's arguments, in one or both directions. See csrc/ops/recurrent/args.h.

D is the number of directions, and G that of gates: 4 in an LSTM, and 3 in a GRU.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Inputs(NamedTuple):
    """Their gradients have the same record, with None for those that are not wanted."""

    x: Tensor  # [n, B, features]; or with batch_sizes, packed as [tokens, 1, features]
    h0: Tensor | None  # [D, B, units]; None stands for zeros
    c0: Tensor | None
    w_ih: Tensor | None  # [G units, features]; or None if x is the projection, [.., D G units]
    w_hh: Tensor  # [G units, units]
    b_ih: Tensor | None  # [G units]
    b_hh: Tensor | None
    w_ih_reverse: Tensor | None
    w_hh_reverse: Tensor | None
    b_ih_reverse: Tensor | None
    b_hh_reverse: Tensor | None
    lengths: Tensor | None = None  # [B]
    batch_sizes: Tensor | None = None  # [n]

    @property
    def directions(self) -> int:
        return 1 if self.w_hh_reverse is None else 2

    @property
    def units(self) -> int:
        return self.w_hh.shape[1]

    @property
    def sequences(self) -> int:
        return self.x.shape[1] if self.batch_sizes is None else int(self.batch_sizes[0])


DIFFERENTIABLE = Inputs._fields[:-2]
WEIGHTS = DIFFERENTIABLE[3:]


class Options(NamedTuple):
    lstm: bool  # or else a GRU
    dtype: torch.dtype  # of the outputs
    bfloat16: bool  # the products may round their operands to bfloat16
    tf32: bool

    @property
    def gates(self) -> int:
        return 4 if self.lstm else 3


class Outputs(NamedTuple):
    """Their gradients have the same record, with None for zeros."""

    output: Tensor  # as x, with D units features
    hn: Tensor  # [D, B, units]
    cn: Tensor | None
    saved: Tensor | None = None  # what the kernel's backward reads
