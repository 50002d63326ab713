"""The forward that `optimize` gives a module. For a small input it adds one comparison.

Dynamo takes seconds to import, so all that needs it is in dispatch.py, which a call imports.
"""

import functools
import inspect
import math
import types
from importlib import import_module
from typing import Any

from torch import fx, nn
from torch.compiler import is_dynamo_compiling

from .._core import warnings
from .._core.arguments import input_size
from .._core.torch_private import in_jit_trace
from .subclass import can_be_subclassed, change_class, original_of, subclass_of

STATE = "_sase_fast_watch"  # the attribute that holds a module's Watch
_WATCHES = "_sase_fast_watches"  # one that marks its class


class Watch:
    """What is known of one module. Each list has an entry for eval mode, and one for training."""

    def __init__(self, precision: str, is_model: bool, traces: bool = True) -> None:
        self.precision, self.is_model = precision, is_model
        # From these input sizes on, a call is traced eagerly, or runs its capture.
        self.trace_from: list[float] = [0 if traces else math.inf] * 2
        self.capture_from: list[float] = [math.inf] * 2
        self.least = list(self.trace_from)  # the smaller of the two
        self.captures: list[Any] = [None, None]
        self.traced_calls = [0, 0]
        self.may_warn = is_model  # that it has found nothing

    def update(self, training: bool, **sizes: float) -> None:
        for name, size in sizes.items():
            getattr(self, name)[training] = size
        self.least[training] = min(self.trace_from[training], self.capture_from[training])

    def __reduce__(self) -> Any:
        """A copy finds its poolings anew."""
        return Watch, (self.precision, self.is_model)


@functools.cache
def _dispatch() -> Any:
    try:
        return import_module(".dispatch", __package__).dispatch
    except (ImportError, AttributeError) as error:  # torch has moved a private name
        warnings.warn_of_plain(f"it cannot look for poolings on this torch ({error})")
        return lambda watch, size, module, forward, args, kwargs: forward(module, *args, **kwargs)


def with_own_code(function: Any, scope: dict[str, Any] | None = None) -> Any:
    """A copy. Dynamo keeps its graphs, and counts its recompilations, by a function's code."""
    code = function.__code__.replace()
    return types.FunctionType(code, scope or function.__globals__, closure=function.__closure__)


def watched(cls: Any) -> tuple[tuple[type, ...], dict[str, Any]]:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (watch := self.__dict__.get(STATE)) is not None:
            least = watch.least[self.training]
            if least != math.inf and not in_jit_trace():
                size = input_size((args, kwargs) if kwargs else args)
                if size >= least:
                    return _dispatch()(watch, size, self, cls.forward, args, kwargs)
        return cls.forward(self, *args, **kwargs)

    method: Any = functools.wraps(cls.forward)(with_own_code(forward))
    method.__signature__ = inspect.signature(cls.forward)  # for getfullargspec
    return (), {"forward": method, _WATCHES: True}


def can_watch(module: nn.Module) -> bool:
    """Whether its call goes to an ordinary method of its class, which stays there."""
    if isinstance(module, fx.GraphModule) or not can_be_subclassed(type(module)):
        return False
    found = (vars(cls)["forward"] for cls in type(module).__mro__ if "forward" in vars(cls))
    return isinstance(next(found), types.FunctionType) and "forward" not in vars(module)


def install(
    module: nn.Module, precision: str, is_model: bool = False, traces: bool = True
) -> Watch | None:
    """A module that does not trace its own calls only runs the capture that it is given."""
    if not can_watch(module):
        return None
    if not hasattr(module, _WATCHES) and not change_class(
        module, lambda cls: subclass_of(cls, watched)
    ):
        return None
    watch = vars(module)[STATE] = Watch(precision, is_model, traces)
    return watch


def remove(module: nn.Module) -> None:
    if vars(module).pop(STATE, None) is not None:
        change_class(module, original_of)
