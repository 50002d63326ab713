"""torch.autocast, for operations that cast their own inputs and then choose their own dtypes."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from . import torch_private


def autocast_dtype(h: Tensor) -> torch.dtype | None:
    if not torch_private.any_autocast() or h.is_meta:
        return None
    kind = h.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def without_autocast(h: Tensor) -> AbstractContextManager[Any]:
    if autocast_dtype(h) is None:
        return nullcontext()
    return torch.autocast(h.device.type, enabled=False)
