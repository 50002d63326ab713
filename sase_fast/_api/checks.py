"""Arguments of the wrong kind. Shapes are the business of _terms/shapes.py."""

from numbers import Real

import torch
from torch import Tensor

from .. import _backends
from .._terms.inputs import PRECISIONS

_NUMBERS = (float, int, Real)  # Real alone would do, and take ten times as long


def tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        mend = ". If it holds lengths, pass it as `lengths=`" if name == "mask" else ""
        raise TypeError(f"{name} is a {type(value).__name__}, expected a tensor{mend}")
    if value.layout != torch.strided or value.is_nested:
        mend = ", or a nested one with layout=torch.jagged" if name == "h" else ""
        raise TypeError(f"{name} is a sparse or nested tensor, expected a dense one{mend}")


def probability(name: str, value: object) -> None:
    if not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a number from 0 to 1")
    if not 0 <= value <= 1:  # type: ignore[operator]
        raise ValueError(f"{name} is {value}, expected a number from 0 to 1")


def options(activation: str, backend: str, precision: str) -> None:
    if activation not in ("tanh", "relu"):
        raise ValueError(f"activation is {activation!r}, expected 'tanh' or 'relu'")
    if backend not in _backends.NAMES:
        raise ValueError(f"backend is {backend!r}, expected one of {_backends.NAMES}")
    known_precision(precision)


def known_precision(precision: object) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"precision is {precision!r}, expected one of {PRECISIONS}")
