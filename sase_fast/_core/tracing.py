"""Calls that a tracer does not look into. They are checked and planned when they run."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Proxy

from . import torch_private
from .padding import is_jagged


def recorded(function: Callable[..., Any], arguments: dict[str, Any], *others: object) -> Any:
    """One node of torch.fx.symbolic_trace, or None if it traces no argument and no other."""
    for value in (*arguments.values(), *others):
        if isinstance(value, Proxy):
            return value.tracer.create_proxy("call_function", function, (), arguments)
    return None


def recorded_as_leaf(module: torch.nn.Module, args: Any, kwargs: Any, weight: str) -> Any:
    """A node that calls the module, hooks and all, as torch.fx records torch's own layers.

    Where no argument is traced, the parameter of that name is. If neither is, this calls it.
    """
    values: list[Any] = []
    torch.fx.node.map_aggregate((args, kwargs), values.append)
    traced = [value for value in values if isinstance(value, Proxy)] or [getattr(module, weight)]
    if not isinstance(traced[0], Proxy):
        return torch.nn.Module.__call__(module, *args, **kwargs)
    tracer: Any = traced[0].tracer
    return tracer.create_proxy("call_module", tracer.path_of_module(module), args, kwargs)


def must_leave_the_graph(h: object, attention: object, scores: object) -> bool:
    """A compiled graph is one autograd node, so M could not depend on an A or S that it returns.

    Nor could their width depend on the offsets of a jagged h.
    """
    if not (attention or scores):
        return False
    return (torch.is_grad_enabled() or is_jagged(h)) and torch_private.may_break_graph()


@torch_private.uncompiled
def between_graphs(function: Callable[..., Any], variables: dict[str, Any]) -> Any:
    """`variables` are the function's locals, to which Dynamo may have added some of its own."""
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return function(**{name: variables[name] for name in names})
