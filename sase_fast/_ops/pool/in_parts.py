"""What pooling in parts asks of a module. Its `forward` never sees the whole sequence, so nothing
may change what goes into it or comes out."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..._core import torch_private
from .module import StructuredSelfAttention
from .partial import Partial, penalty

_HINT = (
    "which pooling in parts cannot follow. Do that step yourself, on the tokens or the result, and "
    "pass StructuredSelfAttention.from_linears(module.ws1, module.ws2, module.gate), with the "
    "module's options"
)


def _refuse(cause: str) -> NoReturn:
    raise TypeError(f"module {cause}, {_HINT}")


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
    if torch_private.pre_hooks(module) or torch_private.has_later_hooks(module):
        _refuse("has a hook")


def _require_idle(module: nn.Module, kind: str, *arguments: tuple[Tensor]) -> None:
    """Global hooks are mostly meant for other layers. Those of this kind may only look."""
    for hook in torch_private.global_hooks_of_users().get(kind, ()):
        given = [(t.detach().clone(),) for (t,) in arguments]
        result = hook(module, *given)
        results = () if result is None else result if isinstance(result, tuple) else (result,)
        pairs = zip(given, arguments, strict=True)
        same = all(torch.allclose(a, b, rtol=0, atol=0, equal_nan=True) for (a,), (b,) in pairs)
        if not same or any(t is not given[0][0] for t in results):
            _refuse(f"is changed by a global {kind}")


def check_global_hooks(module: nn.Module, h: Tensor, m: Tensor) -> None:
    """For one part and its M."""
    if not torch_private.has_global_hooks():
        return

    def in_backward(dm: Tensor | None) -> None:
        if dm is not None:
            _require_idle(module, "backward pre-hook", (dm,))
            _require_idle(module, "backward hook", (h,), (dm,))  # h stands for its gradient

    _require_idle(module, "forward pre-hook", (h,))
    if m.requires_grad:
        m.register_hook(in_backward)


def after_global_hooks(module: nn.Module, result: Any) -> Any:
    """Forward hooks get the whole result, as from a call, and no inputs."""
    hooks = torch_private.global_hooks_of_users() if torch_private.has_global_hooks() else {}
    for hook in hooks.get("forward hook", ()):
        changed = hook(module, (), result)
        result = result if changed is None else changed
    return result


def finished(whole: Partial, dtype: torch.dtype, one_sequence: bool) -> Any:
    """What a merge gives the caller: M, or with a Gram matrix M and P."""
    m = whole.m.to(dtype, memory_format=torch.contiguous_format, copy=True)
    m = m[0] if one_sequence else m
    if whole.gram is None:
        return m
    p = penalty(whole.gram).to(torch.promote_types(dtype, torch.float32))
    return m, p[0] if one_sequence else p
