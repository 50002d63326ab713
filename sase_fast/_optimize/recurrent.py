"""Giving a model's own LSTMs and GRUs our kernels. No compiler is involved."""

from typing import Any

from torch import nn

from .._ops.recurrent.module import GRU, LSTM
from .subclass import can_be_subclassed, change_class, original_of, subclass_of

_OURS: dict[type, type] = {nn.LSTM: LSTM, nn.GRU: GRU}
_TORCHS = {ours: theirs for theirs, ours in _OURS.items()}
REPLACED = "_sase_fast_replaced"  # an attribute, which tells these from the user's own LSTM or GRU


def over_our_layer(cls: type) -> tuple[tuple[type, ...], dict[str, Any]]:
    """A subclass keeps its own forward, whose `super().forward` is then ours."""
    return (LSTM if issubclass(cls, nn.LSTM) else GRU,), {}


def replace(module: nn.Module, precision: str) -> None:
    if not isinstance(module, nn.LSTM | nn.GRU) or hasattr(module, "precision"):
        return
    if not can_be_subclassed(type(module)):
        return
    if change_class(module, lambda cls: _OURS.get(cls) or subclass_of(cls, over_our_layer)):
        vars(module).update({"precision": precision, REPLACED: True})


def restore(module: nn.Module) -> None:
    if REPLACED in vars(module):
        change_class(module, lambda cls: _TORCHS.get(cls) or original_of(cls))
        if not isinstance(module, LSTM | GRU):  # unless a library has since subclassed it
            del vars(module)[REPLACED], vars(module)["precision"]
