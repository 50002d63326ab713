"""Running a user's model, and leaving no trace of it."""

import inspect
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from . import torch_private


def call_with_copied_containers(model: Any, inputs: Any, keywords: dict[str, Any]) -> Any:
    """In new lists and dicts, as the model may change those that it gets."""
    inputs, keywords = torch_private.tree_map_only(Tensor, lambda t: t, (inputs, keywords))
    return model(*inputs, **keywords)


def modules_of(model: Any, *inputs: Any) -> list[nn.Module]:
    """Outermost first. Those of a function or another object are the ones that it names itself."""
    owners = [model, getattr(model, "__self__", None), *torch_private.tree_leaves(inputs)]
    owners += [value for owner in owners[:2] for value in getattr(owner, "__dict__", {}).values()]
    if isinstance(model, partial):
        owners += modules_of(model.func, model.args, model.keywords)
    elif inspect.isroutine(model) and hasattr(model, "__code__"):
        named = inspect.getclosurevars(model)
        owners += [*named.nonlocals.values(), *named.globals.values()]
    roots = [owner for owner in owners if isinstance(owner, nn.Module)]
    return list(dict.fromkeys(module for root in roots for module in root.modules()))


def _save_random_state(undo: ExitStack) -> None:
    undo.callback(random.setstate, random.getstate())
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_initialized():
        undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    if numpy := sys.modules.get("numpy"):
        undo.callback(numpy.random.set_state, numpy.random.get_state())


def _put_back(t: Tensor, before: Tensor) -> None:
    with torch.inference_mode(t.is_inference()):
        if t.shape != before.shape:  # as a quantiser's observers do to their buffers
            t.data = before
        elif not t.is_meta and not torch.equal(t, before):
            t.data.copy_(before)


def _is_dense(t: Any) -> bool:
    return isinstance(t, Tensor) and t.layout == torch.strided and not t.is_nested


def saved_state(model: Any, *inputs: Any, weights: bool = True) -> ExitStack:
    """Closing it restores the modules' classes, attributes, buffers and weights, the inputs, and
    the random state."""
    undo = ExitStack()
    _save_random_state(undo)
    held = torch_private.tree_leaves(inputs)
    for module in modules_of(model, *inputs):
        undo.callback(setattr, module, "training", module.training)
        if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
            continue  # its first call makes it what it is
        undo.callback(object.__setattr__, module, "__class__", type(module))
        for box in [vars(module), *vars(module).values()]:  # weights and buffers are in dicts
            if isinstance(box, dict):
                undo.callback(box.update, dict(box))
                undo.callback(box.clear)
                held += box.values()
            elif isinstance(box, list | deque | set):
                undo.callback(box.update if isinstance(box, set) else box.extend, list(box))
                undo.callback(box.clear)
    for value in {id(value): value for value in held}.values():
        if isinstance(value, torch.Generator):
            undo.callback(value.set_state, value.get_state())
        elif isinstance(value, nn.Parameter) and not weights:
            continue
        elif _is_dense(value) and not nn.parameter.is_lazy(value):
            undo.callback(_put_back, value, value.detach().clone())
    return undo


@contextmanager
def empty_compile_cache() -> Iterator[None]:
    """Empties torch.compile's in-memory cache, so that these count against no recompile limit."""
    torch.compiler.reset()
    try:
        yield
    finally:
        torch.compiler.reset()
