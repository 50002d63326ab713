"""The ops in the sase_fast:: namespace: schemas, allocation, fake tensors and vmap."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _backends
from ._signature import DIFFERENTIABLE, Inputs, Upstream, hidden_layout, require_consistent

INPUTS = len(Inputs._fields)
_INPUT_SCHEMA = (
    "Tensor h, Tensor w1, Tensor w2, Tensor? b1, Tensor? b2, Tensor? wg, Tensor? bg, "
    "Tensor? values, Tensor? mask, Tensor? offsets, Tensor? seeds, Tensor? shift, "
    "bool relu, int input_drop, int hidden_drop, str backend"
)

# Library.define costs a few microseconds a call, and torch.library.custom_op several times that.
library = torch.library.Library("sase_fast", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag,)
library.define(  # M, max, sum, gram, scores, hidden; those not asked for have shape [0]
    f"pool({_INPUT_SCHEMA}, bool gram, bool scores, bool hidden)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
library.define(  # a gradient for each of the first eight inputs; those not needed have shape [0]
    f"pool_backward({_INPUT_SCHEMA}, Tensor max, Tensor sum, Tensor? scores, Tensor? hidden, "
    "Tensor dm, Tensor? q, Tensor delta, Tensor? dscores, bool[] needed)"
    f" -> ({', '.join(['Tensor'] * DIFFERENTIABLE)})",
    tags=_TAGS,
)
library.define("checked_bounds(Tensor bounds, SymInt n, bool offsets) -> Tensor", tags=_TAGS)

pool = torch.ops.sase_fast.pool.default
pool_backward = torch.ops.sase_fast.pool_backward.default
checked_bounds = torch.ops.sase_fast.checked_bounds.default


def _outputs(x: Inputs, gram: bool, scores: bool, hidden: bool) -> list[Tensor | None]:
    (batch, n, _), count, r = x.h.shape, x.sequences, x.w2.shape[0]
    m = x.h.new_empty(count, r, x.pooled.shape[2], dtype=torch.float32)
    outputs = [m, m.new_empty(count, r), m.new_empty(count, r), None, None, None]
    if gram:
        outputs[3] = m.new_empty((count, r, r))
    if scores:
        outputs[4] = m.new_empty((batch, r, n))
    if hidden:
        shape, dtype = hidden_layout(x)
        outputs[5] = m.new_empty(shape, dtype=dtype)
    return outputs


def _gradients(x: Inputs, needed: Sequence[bool]) -> list[Tensor | None]:
    """Those of h and values have their dtype; the weights' are summed in float32."""
    return [
        t.new_empty(t.shape, dtype=t.dtype if t.dim() == 3 else torch.float32)
        if need and t is not None
        else None
        for t, need in zip(x.floats, needed, strict=True)
    ]


def _returned(x: Inputs, tensors: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    return tuple([x.h.new_empty(0) if t is None else t for t in tensors])


def _require_runnable(x: Inputs, upstream: Upstream | None = None) -> None:
    require_consistent(x, upstream)
    if reason := _backends.obstacle(x.backend, x.h.device):
        raise ValueError(f"backend {x.backend!r} cannot run: {reason}")


def run_forward(x: Inputs, gram: bool, scores: bool, hidden: bool) -> list[Any]:
    """The op's body, for inputs that are already checked. Outputs not asked for are None."""
    outputs = _outputs(x, gram, scores, hidden)
    _backends.launcher(x.backend).forward(x, outputs)
    return outputs


def run_backward(x: Inputs, upstream: Upstream, needed: Sequence[bool]) -> list[Any]:
    grads = _gradients(x, needed)
    _backends.launcher(x.backend).backward(x, upstream, grads)
    return grads


def _pool(*args: Any) -> tuple[Tensor, ...]:
    x = Inputs._make(args[:INPUTS])
    _require_runnable(x)
    return _returned(x, run_forward(x, *args[INPUTS:]))


def _pool_fake(*args: Any) -> tuple[Tensor, ...]:
    x = Inputs._make(args[:INPUTS])
    return _returned(x, _outputs(x, *args[INPUTS:]))


def _pool_backward(*args: Any) -> tuple[Tensor, ...]:
    x, upstream = Inputs._make(args[:INPUTS]), Upstream._make(args[INPUTS:-1])
    _require_runnable(x, upstream)
    return _returned(x, run_backward(x, upstream, args[-1]))


def _pool_backward_fake(*args: Any) -> tuple[Tensor, ...]:
    x = Inputs._make(args[:INPUTS])
    return _returned(x, _gradients(x, args[-1]))


def _checked_bounds(bounds: Tensor, n: int, offsets: bool) -> Tensor:
    """Reads the values, so it is an op: compiled code then checks them too."""
    if offsets:
        first, last = int(bounds[0]), int(bounds[-1])
        if first != 0 or last != n:
            raise ValueError(f"cu_seqlens runs from {first} to {last}, expected 0 to {n} tokens")
        if falls := (bounds.diff() < 0).nonzero().flatten().tolist():
            before, after = bounds[falls[0] : falls[0] + 2].tolist()
            raise ValueError(f"cu_seqlens falls from {before} to {after}, expected rising offsets")
    elif wrong := bounds[(bounds < 0) | (bounds > n)].tolist():
        raise ValueError(f"lengths holds {wrong[0]}, expected 0 to n = {n}")
    return bounds.clone()


def _one_by_one(op: Callable[..., Any]) -> Callable[..., Any]:
    def rule(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        pairs = list(zip(args, dims, strict=True))
        results = [
            op(*[arg.select(dim, i) if isinstance(dim, int) else arg for arg, dim in pairs])
            for i in range(info.batch_size)
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        stacked = tuple(torch.stack(parts) for parts in zip(*results, strict=True))
        return stacked, (0,) * len(stacked)

    return rule


def _pool_vmap(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
    """With shared weights the mapped axis joins the batch, and one call serves."""
    x, (gram, scores, hidden) = Inputs._make(args[:INPUTS]), args[INPUTS:]
    mapped = {name: dim for name, dim in zip(x._fields, dims, strict=False) if dim is not None}
    per_token = {"h": x.h, "values": x.values, "mask": x.mask}
    tied_to_rows = any(t is not None for t in (x.offsets, x.seeds, x.shift))
    if hidden or tied_to_rows or mapped.keys() - per_token.keys():
        return _one_by_one(pool)(info, dims, *args)  # type: ignore[no-any-return]

    stacked = {
        name: t.movedim(mapped[name], 0) if name in mapped else t.expand(info.batch_size, *t.shape)
        for name, t in per_token.items()
        if t is not None
    }
    joined: dict[str, Any] = {name: t.flatten(0, 1) for name, t in stacked.items()}
    outputs = pool(*x._replace(**joined), gram, scores, False)
    axes = [0 if present else None for present in (True, True, True, gram, scores, False)]
    lead = stacked["h"].shape[:2]
    split = [
        t if axis is None else t.unflatten(0, lead) for t, axis in zip(outputs, axes, strict=True)
    ]
    return tuple(split), tuple(axes)


def _register(name: str, real: Any, fake: Any, vmap: Any) -> None:
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sase_fast::{name}", fake, lib=library)
    torch.library.register_vmap(f"sase_fast::{name}", vmap, lib=library)


_register("pool", _pool, _pool_fake, _pool_vmap)
_register("pool_backward", _pool_backward, _pool_backward_fake, _one_by_one(pool_backward))
_register(
    "checked_bounds",
    _checked_bounds,
    lambda bounds, n, offsets: torch.empty_like(bounds),
    _one_by_one(checked_bounds),
)
