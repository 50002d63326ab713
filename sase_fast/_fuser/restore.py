"""Running a user's model, and leaving no trace of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from . import _torch


def modules_of(model: Any) -> list[nn.Module]:
    """Also for a module's method. Those that a function uses cannot be known."""
    owner = getattr(model, "__self__", model)
    return list(owner.modules()) if isinstance(owner, nn.Module) else []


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
        with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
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
