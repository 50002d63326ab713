"""Running a user's model, and leaving no trace of it."""

import inspect
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import _torch


def modules_of(model: Any) -> list[nn.Module]:
    """Outermost first. Those of a function are the ones that it names itself."""
    owners = [model, getattr(model, "__self__", None)]
    if isinstance(model, partial):
        owners += [*modules_of(model.func), *model.args, *model.keywords.values()]
    elif inspect.isroutine(model) and hasattr(model, "__code__"):
        named = inspect.getclosurevars(model)
        owners += [*named.nonlocals.values(), *named.globals.values()]
    roots = [owner for owner in owners if isinstance(owner, nn.Module)]
    return list(dict.fromkeys(module for root in roots for module in root.modules()))


@contextmanager
def _same_random_state() -> Iterator[None]:
    numpy = sys.modules.get("numpy")
    states = random.getstate(), numpy and numpy.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            yield
    finally:
        random.setstate(states[0])
        if numpy:
            numpy.random.set_state(states[1])


@contextmanager
def unchanged(model: Any, *inputs: Any) -> Iterator[None]:
    """Restores the weights, buffers, modes and inputs, and the random state."""
    modules = modules_of(model)
    modes = [module.training for module in modules]
    buffers = [(m, *named) for m in modules for named in m.named_buffers(recurse=False)]
    tensors: list[Any] = [t for m in modules for t in m.parameters(recurse=False)]
    tensors += [t for _, _, t in buffers] + _torch.tree_leaves(inputs)
    dense = [t for t in tensors if isinstance(t, Tensor) and t.layout == torch.strided]
    saved = [(t, t.detach().clone()) for t in dense if not nn.parameter.is_lazy(t)]
    try:
        with _same_random_state():
            yield
    finally:
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
        for module, name, buffer in buffers:  # the model may have put another in its place
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
        for t, before in saved:
            if not t.is_meta and not torch.equal(t, before):
                with torch.inference_mode(t.is_inference()):
                    t.data.copy_(before)


@contextmanager
def own_compilations() -> Iterator[None]:
    """Empties torch.compile's in-memory cache, so that these count against no recompile limit."""
    torch.compiler.reset()
    try:
        yield
    finally:
        torch.compiler.reset()
