"""Errors that name the argument, what came and what was expected."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from . import _backends, _ops
from ._signature import KERNEL_DTYPES

_DTYPES = (*KERNEL_DTYPES, torch.float64)


def tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a tensor")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor, expected a dense one")


def tokens(h: Tensor, packed: bool) -> None:
    if h.dtype not in _DTYPES:
        raise TypeError(f"h is {h.dtype}, expected float32, bfloat16, float16 or float64")
    if h.dim() not in ((2,) if packed else (2, 3)) or h.shape[-1] == 0:
        expected = "[total, d] with cu_seqlens" if packed else "[B, n, d] or [n, d]"
        raise ValueError(f"h has shape {list(h.shape)}, expected {expected}, and d above 0")


def _beside(name: str, value: Tensor, h: Tensor) -> None:
    if value.device != h.device:
        raise ValueError(f"{name} is on {value.device}, expected h's device, {h.device}")


def like_h(name: str, value: Tensor, h: Tensor, shape: tuple[int, ...], symbols: str) -> None:
    """A −1 in `shape` stands for any size above 0."""
    if value.dtype != h.dtype:
        raise TypeError(f"{name} is {value.dtype}, expected h's dtype, {h.dtype}")
    _beside(name, value, h)
    fits = value.dim() == len(shape)
    for size, wanted in zip(value.shape, shape, strict=False):
        fits = fits and (size > 0 if wanted == -1 else size == wanted)
    if not fits:
        sizes = ", ".join("any above 0" if size == -1 else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(value.shape)}, expected {symbols} = [{sizes}]")


def mask(value: Tensor, h: Tensor) -> Tensor:
    """Returns the mask as bool."""
    tensor("mask", value)
    if value.is_floating_point() or value.is_complex():
        raise TypeError(
            f"mask is {value.dtype}, expected bool or integer. Pass `mask != 0` if 1 marks a real "
            "token, or `mask == 0` if the mask is additive"
        )
    _beside("mask", value, h)
    if value.shape != h.shape[:-1]:
        raise ValueError(
            f"mask has shape {list(value.shape)}, expected {list(h.shape[:-1])}: "
            "h's shape without its last axis"
        )
    return value if value.dtype == torch.bool else value != 0


def bounds(name: str, value: Any, h: Tensor) -> Tensor:
    """Returns lengths or cu_seqlens as int64 on h's device."""
    offsets = name == "cu_seqlens"
    if not isinstance(value, Tensor):
        try:
            empty = isinstance(value, Sequence) and len(value) == 0
            value = torch.tensor(value, dtype=torch.int64 if empty else None, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"{name} is {value!r:.40}, expected a tensor or list of ints") from None
    tensor(name, value)
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} is {value.dtype}, expected integers")
    if value.device.type != "cpu":
        _beside(name, value, h)
    if offsets:
        if value.dim() != 1 or value.shape[0] == 0:
            raise ValueError(f"cu_seqlens has shape {list(value.shape)}, expected [B + 1]")
    elif h.dim() == 2 and value.dim() == 0:
        value = value[None]
    elif value.shape != (batch := h.shape[0] if h.dim() == 3 else 1,):
        raise ValueError(f"lengths has shape {list(value.shape)}, expected [B] = [{batch}]")
    value = value.long()
    # Reading a GPU tensor would stall the stream; there, and in exported graphs, they are clamped.
    if value.device.type == "cpu" and not _backends.exporting():
        value = _ops.checked_bounds(value, h.shape[-2], offsets)
    return value.to(h.device, non_blocking=True)  # type: ignore[no-any-return]


def probability(name: str, value: object) -> None:
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a number from 0 to 1")
    if not 0 <= value <= 1:  # type: ignore[operator]
        raise ValueError(f"{name} is {value}, expected a number from 0 to 1")


def options(activation: str, backend: str) -> None:
    if activation not in ("tanh", "relu"):
        raise ValueError(f"activation is {activation!r}, expected 'tanh' or 'relu'")
    if backend not in _backends.NAMES:
        raise ValueError(f"backend is {backend!r}, expected one of {_backends.NAMES}")
