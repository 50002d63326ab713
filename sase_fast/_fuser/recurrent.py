"""Making a recurrent layer an ordinary graph break, under this package's backends alone.

Dynamo gives up on the rest of a function as soon as it reads an attribute that holds an LSTM, GRU
or RNN, so pooling written after one would never reach a backend. Deferring the break to the call
lets it resume there, as it does for a module under torch.compiler.disable.

An nn.TransformerEncoder in inference is deferred too, as traced it would not zero its padding.
"""

from typing import TypeVar

from . import _torch

Backend = TypeVar("Backend")
_MARK = "_sase_fast_resumes"


def resumes_after_recurrent_layers(backend: Backend) -> Backend:
    setattr(backend, _MARK, True)
    return backend


def resumes(backend: object) -> bool:
    return hasattr(backend, _MARK)


_torch.defer_layers(asks=resumes)
