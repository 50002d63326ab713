"""What pooling in parts asks of a module. Its `forward` never sees the whole sequence, so nothing
may change what goes into it or comes out."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..._core import torch_private
from .module import StructuredSelfAttention
from .partial import Partial, penalty
from .plan import Run
from .types import Inputs, Layers

_HINT = (
    "which pooling in parts cannot follow. Do that step yourself, on the tokens or the result, and "
    "pass StructuredSelfAttention.from_linears(module.ws1, module.ws2, module.gate), with the "
    "module's options"
)


def _raise_unsupported(cause: str) -> NoReturn:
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
        _raise_unsupported(f"is a {kind.__name__} with a forward of its own")
    if "forward" in vars(module) and not _only_moves_tensors(module):
        _raise_unsupported("has a replaced forward")
    if not torch_private.SEES_HOOKS:
        raise RuntimeError(f"pooling in parts must see hooks, but {torch_private.why_no_kernel()}")
    if torch_private.pre_hooks(module) or torch_private.has_later_hooks(module):
        _raise_unsupported("has a hook")


def _require_read_only_hooks(module: nn.Module, kind: str, *arguments: Tensor | None) -> None:
    """Global hooks are mostly meant for other layers. Those of this kind may only look."""
    for hook in torch_private.global_hooks_of_users().get(kind, ()):
        copies = [None if t is None else t.detach().clone() for t in arguments]
        result = hook(module, *[(t,) for t in copies])
        results = () if result is None else result if isinstance(result, tuple) else (result,)
        changed_in_place = any(
            not torch.allclose(copy, t, rtol=0, atol=0, equal_nan=True)
            for copy, t in zip(copies, arguments, strict=True)
            if copy is not None and t is not None
        )
        if changed_in_place or any(t is not copies[0] for t in results):
            _raise_unsupported(f"is changed by a global {kind}")


def pool_part(module: nn.Module, h: Tensor, x: Inputs, run: Run, layers: Layers) -> Partial:
    """Runs one part. Global hooks see its tokens `h`, and its own gradients of them and of M."""
    if not torch_private.has_global_hooks():
        return Partial.of(run(x, layers))
    _require_read_only_hooks(module, "forward pre-hook", h)
    shape, dtype, has_dh = h.shape, h.dtype, x.h.requires_grad and torch_private.records_gradients()
    arrived: list[Tensor] = []  # dM, until dh is there too

    def on_dm(dm: Tensor | None) -> None:
        if dm is None:
            return
        _require_read_only_hooks(module, "backward pre-hook", dm)
        if has_dh:
            arrived[:] = [dm]
        else:
            _require_read_only_hooks(module, "backward hook", None, dm)

    def on_dh(dh: Tensor | None) -> None:
        dh = None if dh is None else dh.reshape(shape).to(dtype)
        _require_read_only_hooks(module, "backward hook", dh, arrived.pop() if arrived else None)

    if has_dh:  # through a view, which no other use of h sends a gradient to
        x = x._replace(h=x.h.view_as(x.h))
        x.h.register_hook(on_dh)
    part = Partial.of(run(x, layers))
    if part.m.requires_grad:
        part.m.register_hook(on_dm)
    return part


def after_global_hooks(module: nn.Module, result: Any) -> Any:
    """Forward hooks get the whole result, as from a call, and no inputs."""
    hooks = torch_private.global_hooks_of_users() if torch_private.has_global_hooks() else {}
    for hook in hooks.get("forward hook", ()):
        changed = hook(module, (), result)
        result = result if changed is None else changed
    return result


def merged_result(whole: Partial, dtype: torch.dtype, one_sequence: bool) -> Any:
    """What a merge gives the caller: M, or with a Gram matrix M and P."""
    m = whole.m.to(dtype, memory_format=torch.contiguous_format, copy=True)
    m = m[0] if one_sequence else m
    if whole.gram is None:
        return m
    p = penalty(whole.gram).to(torch.promote_types(dtype, torch.float32))
    return m, p[0] if one_sequence else p
