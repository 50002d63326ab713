"""Up to b2c665b, an Encoder had an LSTM for each direction. Its stored files still name both."""

from typing import Any

from torch import nn

from .._ops.recurrent.module import LSTM

_SUFFIXES = {"rightward": "", "leftward": "_reverse"}
_PARAMETERS = "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"


def rename_keys(state_dict: dict[str, Any], prefix: str) -> None:
    for side, suffix in _SUFFIXES.items():
        for name in _PARAMETERS:
            if (key := f"{prefix}{side}.{name}") in state_dict:
                state_dict[f"{prefix}lstm.{name}{suffix}"] = state_dict.pop(key)


def join_directions(encoder: nn.Module) -> None:
    """The parameters keep their order and identity, so that a stored optimiser still fits.

    A weight that a hook computes, as in pruning, becomes a parameter with its last value.
    """
    children: dict[str, Any] = dict(encoder.named_children())
    if (first := children.get("rightward")) is None:
        return
    sizes = first.input_size, first.hidden_size
    lstm = LSTM(*sizes, batch_first=True, bidirectional=True, device="meta").train(first.training)
    for side, suffix in _SUFFIXES.items():
        for name in _PARAMETERS:
            t = getattr(children[side], name)
            setattr(lstm, name + suffix, t if isinstance(t, nn.Parameter) else nn.Parameter(t))
    lstm.flatten_parameters()
    for name, child in children.items():
        delattr(encoder, name)
        if name != "leftward":
            encoder.add_module(*("lstm", lstm) if child is first else (name, child))
