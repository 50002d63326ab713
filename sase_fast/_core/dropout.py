"""Dropout as a hash of seed, token and column.

Every backend makes the same draw from the same seeds, so no mask is stored and a backward of any
order, on any backend, sees forward's draw.
"""

import torch
from torch import Tensor

RATE_DENOMINATOR = 1 << 24  # rates are integers out of this
_LOW = 0xFFFFFFFF


def draw_seeds(device: torch.device) -> Tensor:
    return torch.randint(1 << 31, (3,), device=device)


def scale(rate: int) -> float:
    return RATE_DENOMINATOR / (RATE_DENOMINATOR - rate) if rate < RATE_DENOMINATOR else 0.0


def mix(x: Tensor) -> Tensor:
    # Both multipliers are below 2^31, so the products fit int64.
    x = (x ^ x >> 16) * 0x21F0AAAD & _LOW
    x = (x ^ x >> 15) * 0x735A2D97 & _LOW
    return x ^ x >> 15


def dropout(x: Tensor, rate: int, seed: Tensor) -> Tensor:
    """`x` is [B, n, width], and its tokens are numbered through the batch."""
    rows = torch.arange(x.shape[0] * x.shape[1], device=x.device).view(x.shape[:2])
    keys = mix(mix(rows & _LOW) ^ seed)
    columns = torch.arange(x.shape[-1], device=x.device)
    draws = mix(keys[:, :, None] + columns * 0x61C88647 & _LOW) >> 8
    return x * (draws >= rate) * scale(rate)
