"""Every private torch name that the compile backend uses, each with its reason.

A new torch may move any of these; `make test-torch` shows whether it has.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.misc import DelayGraphBreakVariable

# The only way to see the ATen operations under a call, and to walk their arguments.
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis


def inductor(module: fx.GraphModule, inputs: list[Any], mode: str | None, options: Any) -> Any:
    """What torch.compile does with its default backend, for a graph that is already captured."""
    settings = torch._inductor.list_mode_options(mode or "default") | (options or {})
    backend: Any = torch._dynamo.lookup_backend("inductor")
    return backend(module, inputs, config_patches=settings)


def fake_mode_of(examples: list[Any]) -> Any:
    return next((t.fake_mode for t in examples if hasattr(t, "fake_mode")), None)


@contextmanager
def replaying(fake_mode: Any) -> Iterator[None]:
    """Runs a captured graph again as Dynamo ran it, and leaves no new symbols behind."""
    shapes = fake_mode.shape_env
    fresh = shapes.ignore_fresh_unbacked_symbols() if shapes else nullcontext()
    with fake_mode, fresh, enable_python_dispatcher():
        yield


def literal(t: Tensor) -> float | None:
    """The number that a fake tensor holds just now, if it was made from one."""
    known = getattr(t, "constant", None)
    if known is None or known.numel() != 1 or known.is_complex():
        return None
    with _disable_current_modes():
        return float(known.detach())


def as_stored(number: float, dtype: torch.dtype) -> float:
    """Rounded as a tensor of that dtype would hold it, whatever is tracing."""
    with _disable_current_modes():
        return float(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype))


def storage_id(t: Tensor) -> int:
    """Fake tensors have no address by which to tell aliases."""
    return int(t.untyped_storage()._cdata)


def arguments_of(op: Any) -> Any:
    """Their names and defaults, and which of them are written to."""
    return op._schema.arguments


def holds_a_graph(target: Any) -> bool:
    """Checkpointing, cond and their like."""
    return isinstance(target, torch._ops.HigherOrderOperator)


# A symbolic size can be compared and computed with, and adds no guard, only as an expression.
def expression(size: torch.SymInt) -> Any:
    return size.node.expr


def example_size(size: torch.SymInt) -> Any:
    return size.node.hint


def evaluated(size: Any, symbols: dict[Any, Any]) -> Any:
    return sympy_interp(PythonReferenceAnalysis, symbols, size)


class _Deferred(DelayGraphBreakVariable):
    """Its attributes are read and guarded as usual. Calling it, or a method, breaks the graph."""

    _nonvar_fields = DelayGraphBreakVariable._nonvar_fields | {"module"}

    def __init__(self, module: torch.nn.Module, **options: Any) -> None:
        super().__init__(**options)
        self.module = module

    def attribute(self, tx: Any, name: str) -> Any:
        # Dynamo would take an attribute that it does not know for one that is not None.
        value = getattr(self.module, name, self.attribute)  # one that is absent goes as a method
        if self.source and not inspect.ismethod(value):
            return VariableBuilder(tx, AttrSource(self.source, name))(value)
        return getattr(super(), _GET_ATTRIBUTE)(tx, name)


# Dynamo's method for reading an attribute was renamed in torch 2.14.
_GET_ATTRIBUTE = "var_getattr" if hasattr(_Deferred, "var_getattr") else "tp_getattro_impl"
setattr(_Deferred, _GET_ATTRIBUTE, _Deferred.attribute)


def _backends(backend: Any) -> Iterator[Any]:
    """The backend that is compiling, and each one that it wraps."""
    while backend is not None:
        yield backend
        inner = getattr(backend, "_torchdynamo_orig_backend", None)
        backend = inner or getattr(backend, "compiler_fn", None)


def defer_recurrent_layers(asks: Callable[[Any], bool]) -> None:
    """Under a backend that `asks`, Dynamo breaks the graph at the layer's call. It has no hook."""
    wrap_module = VariableBuilder.wrap_module

    def wrap(builder: VariableBuilder, module: torch.nn.Module) -> Any:
        refused = isinstance(module, torch.nn.RNNBase) and not torch._dynamo.config.allow_rnn
        if refused and any(map(asks, _backends(builder.tx.output.compiler_fn))):
            builder.install_guards(GuardBuilder.TYPE_MATCH)  # another model may hold None there
            return _Deferred(module, source=builder.source, msg="a recurrent layer runs eagerly")
        return wrap_module(builder, module)

    VariableBuilder.wrap_module = wrap  # type: ignore[method-assign, assignment]
