"""What PyTorch does of a call: the projection on the split route, and all of it on the plain one.

It gives the reference wide sums, dropout, padding and the layers that have to be called.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..._core import torch_private
from ..._core.autocast import autocast_dtype, without_autocast
from ..._core.dropout import dropout
from ..._core.layers import Wrapped
from ..._core.padding import COPY
from ..._core.vjp import vjp
from . import partial, reference, softmax
from .shapes import for_caller
from .types import (
    NO_LAYERS,
    DropoutSite,
    GradOutputs,
    Inputs,
    Layers,
    Options,
    OutputFlags,
    Outputs,
    new_inputs,
)
from .wide_gradient import WideGradient


def _linear(
    t: Tensor,
    wrapped: Wrapped | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Keeps t's dtype. A wrapped layer runs in `dtype`, as it would in the user's model."""
    if wrapped is not None:
        return wrapped.call(t.to(dtype)).to(t.dtype)
    assert weight is not None
    if weight.dtype != t.dtype or (bias is not None and bias.dtype != t.dtype):
        weight, bias = weight.to(t.dtype), None if bias is None else bias.to(t.dtype)
    if not torch_private.any_autocast() or autocast_dtype(t) == t.dtype:  # leaving it is slow
        return linear(t, weight, bias).contiguous()  # as a prepared kernel expects
    with without_autocast(t):
        return linear(t, weight, bias).contiguous()


def _dropper(x: Inputs, options: Options) -> reference.Drop:
    def drop(t: Tensor, site: DropoutSite) -> Tensor:
        rate = options.input_drop if site == DropoutSite.INPUT else options.hidden_drop
        return dropout(t, rate, x.seeds[int(site)]) if rate and x.seeds is not None else t

    return drop


def real_tokens(x: Inputs) -> Tensor | None:
    """The mask [B, n], also where lengths stand for it."""
    if x.lengths is None:  # a copy, as torch's backward would crash on one that is freed meanwhile
        return None if x.mask is None else x.mask.clone()
    return torch.arange(x.h.shape[1], device=x.h.device) < x.lengths[:, None]


def zeroed(t: Tensor, mask: Tensor | None) -> Tensor:
    """Padding may hold NaN, which a product with 0 would keep, in a weight's gradient too."""
    return t if mask is None else torch.where(mask[:, :, None], t, 0)


def _project(
    h: Tensor, x: Inputs, options: Options, layers: Layers
) -> tuple[Tensor, Tensor | None]:
    """h w1ᵀ + b1, and the gate's like. `h` is x's, with its padding zeroed."""
    keys = _dropper(x, options)(h, DropoutSite.INPUT) if options.input_drop else h
    z = _linear(keys, layers.ws1, x.w1, x.b1, x.h.dtype)
    if layers.gate is None and x.gate_weight is None:
        return z, None
    return z, _linear(keys, layers.gate, x.gate_weight, x.gate_bias, x.h.dtype)


def with_projection(x: Inputs, z: Tensor, gate: Tensor | None) -> Inputs:
    """A kernel's share of a split call: the projection in h's place, and h as the values."""
    return new_inputs(
        h=z,
        w2=x.w2,
        b2=x.b2,
        values=x.pooled,
        gate=gate,
        mask=x.mask,
        lengths=x.lengths,
        cu_seqlens=x.cu_seqlens,
        seeds=x.seeds,
        shift=x.shift,
    )


def _inductor_may_pad(z: Tensor) -> bool:
    """On a GPU it may pad a matmul whose rows are not aligned. Its backward then expects the saved
    result to have the first call's strides, and fails at the next length. A copy has its own."""
    if torch_private.exporting() or torch_private.transforming():
        return False
    return z.requires_grad and not z.is_cpu and z.shape[-1] % 8 != 0


def split(x: Inputs, options: Options, layers: Layers, zero_padding: bool = True) -> Inputs:
    """The kernel does not read padding. A NaN there reaches only a weight's gradient or a layer."""
    h = zeroed(x.h, real_tokens(x)) if zero_padding and x.padded else x.h
    z, gate = _project(h, x, options, layers)
    if torch.compiler.is_compiling() and _inductor_may_pad(z):
        z, gate = COPY.overload(z), None if gate is None else COPY.overload(gate)
    return with_projection(x, z, gate)


class _Padded(NamedTuple):
    """Where the tokens of a packed batch lie in a padded one."""

    rows: Tensor  # [B, n]
    mask: Tensor


def _padded_places(total: int, cu_seqlens: Tensor) -> _Padded:
    lengths = cu_seqlens[1:] - cu_seqlens[:-1]
    n: Any = total
    if torch_private.jit_tracing():  # a trace would keep a number as a constant
        n = lengths.max()
    elif not lengths.is_meta and lengths.shape[0]:
        n = lengths.max().item()
        torch_private.assume(n >= 0)
    positions = torch.arange(n, device=lengths.device)
    rows = (cu_seqlens[:-1, None] + positions).clamp(0, total - 1)
    return _Padded(rows=rows, mask=positions < lengths[:, None])


def _by_sequence(t: Tensor, places: _Padded | None, fill: float) -> Tensor:
    """[B, r, n], also from a packed [1, r, total]."""
    if places is None:
        return t
    return torch.where(places.mask[:, :, None], t[0].t()[places.rows], fill).transpose(1, 2)


def _returned(
    t: Tensor, x: Inputs, axes: int, softmax_of: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """S or A as the caller gets it, and zeros of t's shape whose gradient goes to that tensor.

    What follows is made from t.detach() plus the zeros: t's digits, and the caller's graph.
    """
    may_train = t.requires_grad or torch_private.transforming()
    if not may_train or torch_private.exporting_onnx():
        return for_caller(t, x.h.dtype, axes, copy=True), None
    gradient = WideGradient()
    if softmax_of is not None and softmax.can_attach(t):
        given = softmax.attach(softmax_of, t, x.cu_seqlens, gradient, x.h.dtype, axes)
    else:
        given = for_caller(t, x.h.dtype, axes, copy=True)
        if given.dtype != t.dtype:
            gradient.receive_in_cast(given)
    wide = gradient.widen(given, t.dtype)
    return given, (wide - wide.detach()).reshape(t.shape)


def _values(x: Inputs, mask: Tensor | None) -> Tensor:
    return zeroed(x.pooled.to(torch.promote_types(x.h.dtype, torch.float32)), mask)


def _from_scores(
    s: Tensor,
    values: Tensor,
    cu_seqlens: Tensor | None,
    flags: OutputFlags,
    maximum: Tensor | None,
    through: Callable[[Tensor], tuple[Tensor, Tensor | None]] | None = None,
) -> Outputs:
    """`through` takes A to the one to return, and to zeros that get M's and G's gradient."""
    places = None
    if cu_seqlens is not None:
        places = _padded_places(s.shape[2], cu_seqlens)
        values = zeroed(values[0, places.rows], places.mask)

    parts, attention = reference.softmax(_by_sequence(s, places, -torch.inf), maximum), None
    if flags.attention or through is not None:
        attention = partial.attention(s, parts.max, parts.sum, cu_seqlens)
        attention, zeros = (attention, None) if through is None else through(attention)
        if zeros is not None:  # E = A ℓ
            total = parts.sum.detach()
            e = parts.e.detach() + _by_sequence(zeros, places, 0) * total[:, :, None]
            parts = parts._replace(e=e, sum=total)
    with without_autocast(values):
        whole = reference.pool(parts, values, flags.gram or flags.penalty)
    return Outputs(
        m=whole.m,
        max=whole.max,
        sum=whole.sum,
        gram=whole.gram,
        attention=attention if flags.attention else None,
        penalty=partial.penalty(whole.gram) if flags.penalty and whole.gram is not None else None,
    )


def pool(
    x: Inputs,
    options: Options,
    flags: OutputFlags,
    layers: Layers,
    maximum: Tensor | None = None,
    callers_axes: int | None = None,
) -> Outputs:
    """Takes a kernel's inputs too, fused or split, so that it can stand in for its backward.

    With `callers_axes`, A and S have the shape and dtype in which the caller gets them, and the
    later outputs depend on those very tensors.
    """
    wide, mask = torch.promote_types(x.h.dtype, torch.float32), real_tokens(x)
    h = zeroed(x.h.to(wide), mask)
    values = h if x.values is None else _values(x, mask)
    if x.w1 is None and layers.ws1 is None:
        z, gate = h, None if x.gate is None else zeroed(x.gate.to(wide), mask)
    else:
        z, gate = _project(h, x, options, layers)

    def ws2(t: Tensor) -> Tensor:
        return _linear(t, layers.ws2, x.w2, x.b2, x.h.dtype)

    s = reference.scores(z, gate, options.activation, _dropper(x, options), ws2)
    if x.shift is not None:
        s = (s + x.shift[:, None, :]).to(x.shift.dtype).to(s.dtype)
    if mask is not None:
        s = torch.where(mask[:, None, :], s, -torch.inf)

    scores = None
    if flags.scores and callers_axes is None:
        scores = s.clone(memory_format=torch.contiguous_format)
    elif flags.scores and callers_axes is not None:
        scores, zeros = _returned(s, x, callers_axes)
        if zeros is not None:  # −inf − (−inf) is no zero
            s = torch.where(zeros == 0, s.detach() + zeros, s)

    def through(a: Tensor) -> tuple[Tensor, Tensor | None]:
        if callers_axes is not None:
            return _returned(a, x, callers_axes, softmax_of=s)
        return a.contiguous(), torch.zeros_like(a) if options.dm_to_values_only else None

    cuts = flags.attention or options.dm_to_values_only
    out = _from_scores(s, values, x.cu_seqlens, flags, maximum, through if cuts else None)
    return out._replace(scores=scores)


def _vjp(
    outputs: Callable[[dict[str, Any], OutputFlags], Outputs],
    wrt: dict[str, Tensor],
    grad_outputs: GradOutputs,
) -> dict[str, Tensor]:
    """The gradients of the `wrt` tensors, which can be differentiated if grad mode is on."""
    arrived = zip(GradOutputs._fields, grad_outputs, strict=True)
    wide = torch.promote_types(grad_outputs.dm.dtype, torch.float32)
    given = {name.removeprefix("d"): t.to(wide) for name, t in arrived if t is not None}
    flags = OutputFlags(**{name: name in given for name in OutputFlags._fields})

    def named(wrt: dict[str, Any]) -> dict[str, Tensor]:
        out = outputs(wrt, flags)
        return {name: getattr(out, name) for name in given}

    return vjp(named, wrt, given)


def gradients(
    x: Inputs,
    options: Options,
    maximum: Tensor | None,
    grad_outputs: GradOutputs,
    needed: Sequence[str],
) -> dict[str, Tensor]:
    """A backward that can itself be differentiated."""

    def outputs(wrt: dict[str, Any], flags: OutputFlags) -> Outputs:
        return pool(x._replace(**wrt), options, flags, NO_LAYERS, maximum)

    return _vjp(outputs, {name: getattr(x, name) for name in needed}, grad_outputs)


def gradients_after_scorer(
    x: Inputs, saved: Outputs, grad_outputs: GradOutputs, wrt: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The same from forward's scores on.

    `wrt` has zeros that stand for the "scores" or the "attention", and may have what is pooled.
    """

    def outputs(wrt: dict[str, Any], flags: OutputFlags) -> Outputs:
        assert saved.scores is not None
        tokens = {name: t for name, t in wrt.items() if name in Inputs._fields}
        values = _values(x._replace(**tokens), real_tokens(x))
        through = (lambda a: (a, wrt["attention"])) if "attention" in wrt else None
        s = saved.scores + wrt.get("scores", 0)
        return _from_scores(s, values, x.cu_seqlens, flags, saved.max, through)

    return _vjp(outputs, wrt, grad_outputs)
