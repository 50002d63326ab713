"""Whether two runs of a whole model gave the same outputs and gradients."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._fuser.normalize import MAX_MASK_FILL


class Limits(NamedTuple):
    output: float
    gradient: float
    noise: float  # a gradient below this share of the largest may be rounding alone, as b2's is


FULL = Limits(output=2e-4, gradient=5e-3, noise=1e-3)
ROUNDED = Limits(output=5e-2, gradient=1e-1, noise=1e-1)  # 16 bits, or TF32


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor):  # a nested one
        value = value.unbind()
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{i}]", item) for i, item in enumerate(value))
    elif is_dataclass(value) and not isinstance(value, type):
        yield from ((f".{field.name}", getattr(value, field.name)) for field in fields(value))
    elif not callable(value) and not isinstance(value, ModuleType):
        yield from ((f".{key}", item) for key, item in getattr(value, "__dict__", {}).items())


def named_tensors(
    value: Any, name: str, within: frozenset[int] = frozenset()
) -> Iterator[tuple[str, Tensor]]:
    """Whatever numbers a model returns, each named as the caller would reach it."""
    if isinstance(value, Tensor) and not value.is_nested:
        yield name, value
    elif isinstance(value, int | float):
        yield name, torch.tensor(float(value), dtype=torch.float64)
    elif getattr(getattr(value, "dtype", None), "kind", "O") in "biuf":  # NumPy's
        yield name, torch.tensor(value.astype(float))
    elif id(value) not in within:
        for suffix, part in _parts(value):
            yield from named_tensors(part, name + suffix, within | {id(value)})


def _gap_and_size(got: Tensor | None, eager: Tensor | None, order: float) -> tuple[float, float]:
    """The norms of their difference and of eager's. An equal fill or NaN counts in neither."""
    if got is None or eager is None or got.shape != eager.shape:
        return math.inf, 1.0
    wide = torch.promote_types(eager.dtype, torch.float32)
    got, eager = got.to_dense().to(wide), eager.to_dense().to(wide)
    counted = ~((got == eager) & (eager.abs() >= -MAX_MASK_FILL / 2) | got.isnan() & eager.isnan())
    if not counted.any():
        return 0.0, 0.0
    gap, size = (float(t[counted].norm(order)) for t in (got - eager, eager))
    return (gap, size) if math.isfinite(gap) else (math.inf, 1.0)


def _relative(gap: float, size: float) -> float:
    return gap / size if size else math.inf if gap else 0.0


def output_errors(got: dict[str, Tensor], eager: dict[str, Tensor]) -> dict[str, float]:
    """The largest difference, relative to the largest value."""
    return {
        name: _relative(*_gap_and_size(got.get(name), eager.get(name), math.inf))
        for name in eager | got
    }


def gradient_errors(
    got: dict[str, Tensor], eager: dict[str, Tensor], limits: Limits
) -> dict[str, float]:
    """By the 2-norm, as rounding that turns one ReLU on or off moves a few entries far."""
    found = {}
    for name, either in (eager | got).items():
        zero = torch.zeros_like(either)
        found[name] = _gap_and_size(got.get(name, zero), eager.get(name, zero), 2)
    floor = limits.noise * max((size for _, size in found.values()), default=0)
    return {name: _relative(gap, max(size, floor)) for name, (gap, size) in found.items()}
