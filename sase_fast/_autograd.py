"""The op's derivative, and the one way in to it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _ops, _reference_backend
from ._signature import DIFFERENTIABLE, Inputs, Partial, Upstream

_TENSORS = Inputs._fields.index("relu")


def _setup(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    m, maximum, total, *optional = output
    ctx.options = inputs[_TENSORS : _ops.INPUTS]
    ctx.gram, ctx.scores, _ = wanted = inputs[_ops.INPUTS :]
    kept = [t if want else None for t, want in zip(optional, wanted, strict=True)]
    ctx.save_for_backward(*inputs[:_TENSORS], m, maximum, total, *kept)
    unused = [t for t, want in zip(optional[:2], wanted, strict=False) if not want]
    ctx.mark_non_differentiable(maximum, optional[2], *unused)
    ctx.set_materialize_grads(False)


def _through_reference(
    x: Inputs, maximum: Tensor, needed: Sequence[bool], arriving: dict[str, Tensor]
) -> list[Tensor | None]:
    """A backward that can itself be differentiated."""

    def outputs(free: dict[str, Any]) -> dict[str, Tensor]:
        result = _reference_backend.partial(
            x._replace(**free), "gram" in arriving, "scores" in arriving, maximum=maximum
        )
        return {name: getattr(result, name) for name in arriving}

    names = x._fields[:DIFFERENTIABLE]
    free = {name: getattr(x, name) for name, need in zip(names, needed, strict=True) if need}
    (grads,) = torch.func.vjp(outputs, free)[1](arriving)
    return [grads.get(name) for name in names]


def _backward(ctx: Any, *arriving: Any) -> tuple[Tensor | None, ...]:
    *tensors, m, maximum, total, gram, scores, hidden = ctx.saved_tensors
    x = Inputs(*tensors, *ctx.options)
    needed = list(ctx.needs_input_grad[:DIFFERENTIABLE])
    dm, _, dsum, dgram, dscores, _ = arriving
    dm = torch.zeros_like(m) if dm is None else dm
    dgram, dscores = dgram if ctx.gram else None, dscores if ctx.scores else None

    if torch.is_grad_enabled():
        named = {"m": dm, "sum": dsum, "gram": dgram, "scores": dscores}
        present = {name: grad for name, grad in named.items() if grad is not None}
        grads = _through_reference(x, maximum, needed, present)
    else:
        # δ = rowsum(dM ∘ M) + rowsum(G ∘ Q) − ℓ ∘ dℓ
        q = None if dgram is None else dgram + dgram.transpose(1, 2)
        delta = (dm * m).sum(-1)
        if q is not None:
            delta = delta + (gram * q).sum(-1)
        if dsum is not None:
            delta = delta - total * dsum
        upstream = Upstream(maximum, total, scores, hidden, dm, q, delta, dscores)
        results = _ops.pool_backward(*x, *upstream, needed)
        grads = [g.to(x.h.dtype) if need else None for g, need in zip(results, needed, strict=True)]
    return (*grads, *[None] * (len(ctx.needs_input_grad) - DIFFERENTIABLE))


torch.library.register_autograd(
    "sase_fast::pool", _backward, setup_context=_setup, lib=_ops.library
)


class _Transformable(torch.autograd.Function):
    """torch.func cannot use a registered derivative, and torch.export would drop this one."""

    generate_vmap_rule = True
    setup_context = staticmethod(_setup)  # type: ignore[assignment]
    backward = staticmethod(_backward)

    @staticmethod
    def forward(*args: Any) -> Any:
        return _ops.pool(*args)


def partial(x: Inputs, gram: bool, scores: bool, recompute: bool) -> Partial:
    """Pools on x's backend."""
    if x.backend == "reference":
        return _reference_backend.partial(x, gram, scores)
    transformed = torch._C._are_functorch_transforms_active()
    training = torch.is_grad_enabled() and any(
        isinstance(t, Tensor) and t.requires_grad for t in x[:DIFFERENTIABLE]
    )
    save = training and not recompute and not transformed
    run = _Transformable.apply if transformed else _ops.pool
    m, maximum, total, g, s, _ = run(*x, gram, scores or save, save)
    return Partial(m, maximum, total, g if gram else None, s if scores else None)
