"""Calls that a tracer does not look into. They are checked and planned when they run."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Proxy

from . import torch_private


def recorded(function: Callable[..., Any], arguments: dict[str, Any], *others: object) -> Any:
    """One node of torch.fx.symbolic_trace, or None if it traces no argument and no other."""
    for value in (*arguments.values(), *others):
        if isinstance(value, Proxy):
            return value.tracer.create_proxy("call_function", function, (), arguments)
    return None


def must_leave_the_graph(attention: object, scores: object) -> bool:
    """A compiled graph is one autograd node, so M could not depend on an A or S that it returns."""
    return bool(attention or scores) and torch.is_grad_enabled() and torch_private.may_break_graph()


@torch_private.uncompiled
def between_graphs(function: Callable[..., Any], variables: dict[str, Any]) -> Any:
    """`variables` are the function's locals, to which Dynamo may have added some of its own."""
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return function(**{name: variables[name] for name in names})
