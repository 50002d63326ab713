"""The arguments of y = dropout(activation(x Wᵀ + b)). See csrc/ops/linear/args.h."""

from typing import NamedTuple

import torch
from torch import Tensor

ACTIVATIONS = (None, "relu", "gelu", "tanh")


class Inputs(NamedTuple):
    """Backward has only what torch's layer would: x for the weight's gradient, and the reverse.

    Their gradients have the same record, with None for those that are not wanted.
    """

    x: Tensor | None  # [..., in_features]
    weight: Tensor | None  # [out_features, in_features]
    bias: Tensor | None = None  # [out_features]
    mask: Tensor | None = None  # [...] bool
    seeds: Tensor | None = None  # [3] int64, when there is dropout


class Options(NamedTuple):
    activation: str | None
    drop: int  # dropout's rate, in units of 2^-24
    dtype: torch.dtype  # of y
    tf32: bool

    @property
    def saved_dtype(self) -> torch.dtype | None:
        if self.activation is None:
            return None
        return torch.bool if self.activation == "relu" else torch.float32


class Outputs(NamedTuple):
    y: Tensor | None  # [..., out_features]
    # z = x Wᵀ + b, or for ReLU whether z > 0. Its padding holds anything.
    saved: Tensor | None = None
