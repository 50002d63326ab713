"""What pooling in parts asks of a module. Its `forward` never sees the whole sequence, so nothing
may change what goes into it or comes out."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .. import _torch
from .module import StructuredSelfAttention

_MEND = (
    "which pooling in parts cannot follow. Do that step yourself, on the tokens or the result, and "
    "pass StructuredSelfAttention.from_linears(module.ws1, module.ws2, module.gate), with the "
    "module's options"
)


def _refuse(cause: str) -> NoReturn:
    raise TypeError(f"module {cause}, {_MEND}")


def _only_moves_tensors(module: nn.Module) -> bool:
    """Offloading by accelerate replaces each forward, and the layers' own hooks do all its work."""
    hook = getattr(module, "_hf_hook", None)
    hooks = getattr(hook, "hooks", [hook])
    return all(type(each).__name__ == "AlignDevicesHook" for each in hooks)


def require_plain_module(module: object) -> None:
    if not isinstance(module, StructuredSelfAttention):
        raise TypeError(f"module is a {type(module).__name__}, expected a StructuredSelfAttention")
    kind, base = type(module), StructuredSelfAttention
    if kind.forward is not base.forward or kind.__call__ is not base.__call__:
        _refuse(f"is a {kind.__name__} with a forward of its own")
    if "forward" in vars(module) and not _only_moves_tensors(module):
        _refuse("has a replaced forward")
    if _torch.pre_hooks(module) or _torch.has_later_hooks(module):
        _refuse("has a hook")


def _show_to_global_hooks(module: nn.Module, direction: str, h: Tensor, m: Tensor) -> None:
    """`h` and `m` stand for the module's input and output, or for their gradients."""
    for kind, hook in _torch.global_hooks_of_users():
        if not kind.startswith(direction):
            continue
        given = h.detach().clone(), m.detach().clone()
        arguments: Any = {
            "forward pre-hook": [given[:1]],
            "forward hook": [given[:1], given[1]],
            "forward hook with kwargs": [given[:1], {}, given[1]],
            "backward pre-hook": [given[1:]],
            "backward hook": [given[:1], given[1:]],
        }[kind]
        result = hook(module, *arguments)
        results = () if result is None else result if isinstance(result, tuple) else (result,)
        replaced = any(t is not given[0] and t is not given[1] for t in results)
        if replaced or not (_equal(given[0], h) and _equal(given[1], m)):
            _refuse(f"is changed by a global {kind}")


def _equal(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def require_idle_global_hooks(module: nn.Module, h: Tensor, m: Tensor) -> None:
    """Global hooks are mostly meant for other layers. They are shown a part, and may only look."""
    if not _torch.has_global_hooks():
        return

    def in_backward(dm: Tensor | None) -> None:
        if dm is not None:
            _show_to_global_hooks(module, "backward", torch.ones_like(h), dm)

    _show_to_global_hooks(module, "forward", h, m)
    if m.requires_grad:
        m.register_hook(in_backward)
