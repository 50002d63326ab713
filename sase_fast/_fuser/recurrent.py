"""Making a recurrent layer an ordinary graph break, under this package's backends alone.

Dynamo gives up on the rest of a function as soon as it reads an attribute that holds an LSTM, GRU
or RNN, so pooling written after one would never reach a backend. Deferring the break to the call
lets it resume there, as it does for a module under torch.compiler.disable.
"""

import functools
from typing import Any, TypeVar

import torch
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.misc import DelayGraphBreakVariable

Backend = TypeVar("Backend")
_wrap_module = VariableBuilder.wrap_module


def resumes_after_recurrent_layers(backend: Backend) -> Backend:
    backend._sase_fast_resumes = True  # type: ignore[attr-defined]
    return backend


def _asked_for(backend: Any) -> bool:
    while backend is not None and not hasattr(backend, "_sase_fast_resumes"):
        inner = getattr(backend, "_torchdynamo_orig_backend", None)
        backend = inner or getattr(backend, "compiler_fn", None)
    return backend is not None


class _Recurrent(DelayGraphBreakVariable):
    """Sizes such as num_layers are read as usual; anything else breaks the graph when called."""

    _nonvar_fields = DelayGraphBreakVariable._nonvar_fields | {"module"}

    def __init__(self, module: torch.nn.Module, **options: Any) -> None:
        super().__init__(**options)
        self.module = module

    def var_getattr(self, tx: Any, name: str) -> Any:
        value = vars(self.module).get(name)
        if isinstance(value, (int, float, str)) and self.source:
            return VariableBuilder(tx, AttrSource(self.source, name))(value)
        return super().var_getattr(tx, name)


@functools.wraps(_wrap_module)
def _wrap(builder: VariableBuilder, module: torch.nn.Module) -> Any:
    refused = isinstance(module, torch.nn.RNNBase) and not torch._dynamo.config.allow_rnn
    if refused and _asked_for(builder.tx.output.compiler_fn):
        return _Recurrent(module, source=builder.source, msg="a recurrent layer runs eagerly")
    return _wrap_module(builder, module)


VariableBuilder.wrap_module = _wrap  # type: ignore[method-assign, assignment]
