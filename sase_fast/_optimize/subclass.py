"""Giving a module a subclass of its own class, made at run time, as torch's parametrize does.

A hook cannot replace a forward. A `forward` on the instance would stay bound to the original in
shallow copies, such as DataParallel's replicas, and Module.compile's place is not pickled.
"""

import dis
import re
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from .._core import torch_private

# From a class to the further bases and the methods of its subclass. Pickles name these functions.
Recipe = Callable[[type], tuple[tuple[type, ...], dict[str, Any]]]
_ORIGINAL = "_sase_fast_original_class"


class _Unregistered:
    """As the first base, it keeps a subclass out of any registry of the model's classes."""

    def __init_subclass__(cls) -> None:
        pass


@cache
def _takes_super_of_its_type(function: FunctionType) -> bool:
    names = [str(step.argval) for step in dis.get_instructions(function) if "LOAD" in step.opname]
    return bool(re.search(r"\bsuper (type\b|\w+ __class__)", " ".join(names)))


def can_be_subclassed(cls: type) -> bool:
    """In a subclass, `super(type(self), self).forward` would call itself."""
    methods = [m for base in cls.__mro__ for n, m in vars(base).items() if n != "__init__"]
    own = [m for m in methods if isinstance(m, FunctionType) and "super" in m.__code__.co_names]
    return not any(map(_takes_super_of_its_type, own))


@cache
def subclass_of(original: Any, recipe: Recipe) -> Any:
    """It has the same name, which reports, reprs and checkpoints show."""

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        function, args, *rest = original.__reduce_ex__(self, protocol)
        args = tuple(original if arg is made else arg for arg in args)
        return rebuilt, (recipe, function, args), *rest

    def __prepare_scriptable__(self: Any) -> Any:
        """TorchScript reads a forward's source, so it gets the original class."""
        if type(self) is made:
            torch_private.as_class_until_next_call(self, original)
        return getattr(original, "__prepare_scriptable__", lambda module: module)(self)

    bases, methods = recipe(original)
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    own = {f.__name__: f for f in (__reduce_ex__, __prepare_scriptable__)} | {_ORIGINAL: original}
    made = type(original)(
        original.__name__, (_Unregistered, original, *bases), names | own | methods
    )
    return made


def rebuilt(recipe: Recipe, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """For pickle and deepcopy, which then fill in its attributes."""
    module = function(*args)
    if not hasattr(module, _ORIGINAL):
        object.__setattr__(module, "__class__", subclass_of(module.__class__, recipe))
    return module


def original_of(cls: type) -> type:
    return vars(cls).get(_ORIGINAL, cls)  # type: ignore[no-any-return]


def change_class(module: nn.Module, change: Callable[[Any], type]) -> bool:
    """False if the class refuses, as one with its own metaclass may."""
    cls = type(module)
    try:
        if parametrize.is_parametrized(module):  # whose class has to stay on top, with one base
            own = {name: value for name, value in vars(cls).items() if name != "__dict__"}
            new: type = type(cls.__name__, (change(cls.__bases__[0]),), own)
        else:
            new = change(cls)
        object.__setattr__(module, "__class__", new)
    except Exception:
        return False
    return True
