"""Layers that run eagerly, as an ordinary graph break, under this package's backends alone.

Dynamo gives up on the rest of a function as soon as it reads an attribute that holds an LSTM, GRU
or RNN, so pooling written after one would never reach a backend. Deferring the break to the call
lets it resume there, as it does for a module under torch.compiler.disable.

An nn.TransformerEncoder in inference runs eagerly too, as traced it would not zero its padding.
"""

from typing import TypeVar

from . import torch_private

Backend = TypeVar("Backend")
_MARK = "_sase_fast_eager_layers"


def with_eager_layers(backend: Backend) -> Backend:
    setattr(backend, _MARK, True)
    return backend


def has_eager_layers(backend: object) -> bool:
    return hasattr(backend, _MARK)


torch_private.defer_layers(applies_to=has_eager_layers)
torch_private.break_graph_at_unpacking()
