"""Arguments of the wrong kind. Each operation checks its own shapes."""

from numbers import Real

import torch
from torch import Tensor

PRECISIONS = ("auto", "tf32")
_NUMBERS = (float, int, Real)  # Real alone would do, and take ten times as long


def tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        hint = ". If it holds lengths, pass it as `lengths=`" if name == "mask" else ""
        raise TypeError(f"{name} is a {type(value).__name__}, expected a tensor{hint}")
    if value.layout != torch.strided or value.is_nested:
        hint = ", or a nested one with layout=torch.jagged" if name == "h" else ""
        raise TypeError(f"{name} is a sparse or nested tensor, expected a dense one{hint}")


def probability(name: str, value: object) -> None:
    if not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a number from 0 to 1")
    if not 0 <= value <= 1:  # type: ignore[operator]
        raise ValueError(f"{name} is {value}, expected a number from 0 to 1")


def known_precision(precision: object) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"precision is {precision!r}, expected one of {PRECISIONS}")
