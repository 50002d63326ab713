"""torch.fx.symbolic_trace: a call becomes one node, which is checked and planned when it runs."""

from collections.abc import Callable
from typing import Any

from torch.fx import Proxy


def recorded(function: Callable[..., Any], arguments: dict[str, Any], *others: object) -> Any:
    """The node's result, or None if no argument and none of the others is being traced."""
    for value in (*arguments.values(), *others):
        if isinstance(value, Proxy):
            return value.tracer.create_proxy("call_function", function, (), arguments)
    return None
