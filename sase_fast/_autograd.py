"""The op's derivative, and the one way in to it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _ops, _reference_backend
from ._signature import DIFFERENTIABLE, Inputs, Partial, Upstream, require_consistent

_TENSORS = Inputs._fields.index("relu")
_PLAIN = Tensor, torch.nn.Parameter


def _unobserved(tensors: Sequence[Any]) -> bool:
    """Whether nothing traces, transforms, profiles or intercepts this call.

    The op's body is then called directly: for a sentence, the dispatcher and its two Python
    wrappers would take as long as the arithmetic.
    """
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    ):
        return False
    for t in tensors:
        if t is not None and (type(t) not in _PLAIN or t.is_neg() or not torch._C._has_storage(t)):
            return False
    return not tensors[0].is_meta


def _setup(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    m, maximum, total, *optional = output
    ctx.options = inputs[_TENSORS : _ops.INPUTS]
    ctx.gram, ctx.scores, _ = wanted = inputs[_ops.INPUTS :]
    kept = [t if want else None for t, want in zip(optional, wanted, strict=True)]
    ctx.save_for_backward(*inputs[:_TENSORS], m, maximum, total, *kept)
    unused = [t for t, want in zip(optional, (*wanted[:2], False), strict=True) if not want]
    ctx.mark_non_differentiable(maximum, *[t for t in unused if t is not None])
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
    # A tensor from a finished torch.func transform no longer tracks gradients by itself.
    wrapped = any(map(torch._C._functorch.is_functorch_wrapped_tensor, free.values()))
    if wrapped or torch._C._are_functorch_transforms_active():
        (grads,) = torch.func.vjp(outputs, free)[1](arriving)
    else:  # torch.func refuses to run under checkpointing's hooks
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            free = {name: t.view_as(t) for name, t in free.items()}  # h may be passed twice
            reached = {name: t for name, t in outputs(free).items() if t.requires_grad}
            found = torch.autograd.grad(
                list(reached.values()),
                list(free.values()),
                [arriving[name] for name in reached],
                create_graph=again,
                materialize_grads=True,
            )
        grads = dict(zip(free, found, strict=True))
    return [grads.get(name) for name in names]


def _backward(ctx: Any, *arriving: Any) -> tuple[Tensor | None, ...]:
    *tensors, m, maximum, total, gram, scores, hidden = ctx.saved_tensors
    x = Inputs(*tensors, *ctx.options)
    needed = list(ctx.needs_input_grad[:DIFFERENTIABLE])
    dm, _, dsum, dgram, dscores, _ = arriving
    dm = torch.zeros_like(m) if dm is None else dm
    dgram, dscores = dgram if ctx.gram else None, dscores if ctx.scores else None

    if torch.is_grad_enabled() or torch.autograd.forward_ad._current_level >= 0:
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
        if _unobserved((*tensors, *upstream)) and not dm._is_zerotensor():
            # A saved tensor's .data may have been replaced since forward.
            require_consistent(x, upstream)
            results = _ops.run_backward(x, upstream, needed)
        else:
            results = _ops.pool_backward(*x, *upstream, needed)
        grads = [g if need else None for g, need in zip(results, needed, strict=True)]
        if x.h.dtype != torch.float32:
            grads = [None if g is None else g.to(t) for g, t in zip(grads, x.floats, strict=True)]
    return (*grads, *[None] * (len(ctx.needs_input_grad) - DIFFERENTIABLE))


torch.library.register_autograd(
    "sase_fast::pool", _backward, setup_context=_setup, lib=_ops.library
)


class _Transformable(torch.autograd.Function):
    """torch.func cannot use a registered derivative, and torch.export would drop this one."""

    generate_vmap_rule = True
    setup_context = staticmethod(_setup)
    backward = staticmethod(_backward)

    @staticmethod
    def forward(*args: Any) -> Any:
        return _ops.pool(*args)


class _Direct(torch.autograd.Function):
    backward = staticmethod(_backward)

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        outputs = _ops.run_forward(Inputs._make(args[: _ops.INPUTS]), *args[_ops.INPUTS :])
        _setup(ctx, args, outputs)
        return tuple(outputs)


def partial(x: Inputs, gram: bool, scores: bool, recompute: bool) -> Partial:
    """Pools on x's backend."""
    if x.backend == "reference":
        return _reference_backend.partial(x, gram, scores)
    training = False
    if torch.is_grad_enabled():
        for t in x.floats:
            training = training or (t is not None and t.requires_grad)
    save = training and not recompute

    if not _unobserved(x[:_TENSORS]):
        transformed = torch._C._are_functorch_transforms_active()
        run, save = (_Transformable.apply, False) if transformed else (_ops.pool, save)
        outputs = run(*x, gram, scores or save, save)
    elif training:
        outputs = _Direct.apply(*x, gram, scores or save, save)
    else:
        outputs = _ops.run_forward(x, gram, scores, False)
    m, maximum, total, g, s, _ = outputs
    return Partial(m, maximum, total, g if gram else None, s if scores else None)
