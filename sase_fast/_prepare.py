"""From the caller's arguments to the op's: checked, cast, batched, and given a backend."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _backends, _checks
from ._dropout import WHOLE, draw_seeds
from ._reference_backend import autocast_dtype
from ._signature import Inputs

Bounds = Tensor | Sequence[int]
_NAMES = ("h", "w1", "w2", "b1", "b2", "gate_weight", "gate_bias", "values")


def prepare(
    floats: Sequence[Tensor | None],  # in the order of Inputs
    mask: Tensor | None,
    lengths: Bounds | None,
    cu_seqlens: Bounds | None,
    activation: str,
    input_dropout: float,
    hidden_dropout: float,
    backend: str,
) -> Inputs:
    _checks.options(activation, backend)
    for i, value in enumerate(floats):
        if value is not None or i < 3:
            _checks.tensor(_NAMES[i], value)
    if (mask is not None) + (lengths is not None) + (cu_seqlens is not None) > 1:
        named = {"mask": mask, "lengths": lengths, "cu_seqlens": cu_seqlens}
        given = " and ".join(name for name, value in named.items() if value is not None)
        raise ValueError(f"got {given}, expected at most one of mask, lengths and cu_seqlens")

    assert floats[0] is not None
    if (dtype := autocast_dtype(floats[0])) is not None:
        floats = [
            t.to(dtype) if t is not None and t.is_floating_point() and t.itemsize < 8 else t
            for t in floats
        ]
    h, w1, w2, b1, b2, wg, bg, values = floats
    assert h is not None and w1 is not None and w2 is not None  # noqa: PT018
    _checks.tokens(h, packed=cu_seqlens is not None)
    _checks.like_h("w1", w1, h, (-1, h.shape[-1]), "[da, d]")
    da, d = w1.shape
    _checks.like_h("w2", w2, h, (-1, da), "[r, da]")
    if b1 is not None:
        _checks.like_h("b1", b1, h, (da,), "[da]")
    if b2 is not None:
        _checks.like_h("b2", b2, h, (w2.shape[0],), "[r]")
    if wg is not None:
        _checks.like_h("gate_weight", wg, h, (da, d), "[da, d]")
    if bg is not None:
        if wg is None:
            raise ValueError("got gate_bias alone, expected gate_weight with it")
        _checks.like_h("gate_bias", bg, h, (da,), "[da]")
    if values is not None:
        _checks.like_h("values", values, h, (*h.shape[:-1], -1), "h's shape with any last axis")

    offsets = None if cu_seqlens is None else _checks.bounds("cu_seqlens", cu_seqlens, h)
    if mask is not None:
        mask = _checks.mask(mask, h)
        mask = mask[None] if h.dim() == 2 else mask
    elif lengths is not None:
        counts = _checks.bounds("lengths", lengths, h)
        mask = torch.arange(h.shape[-2], device=h.device) < counts[:, None]
    if h.dim() == 2:
        h, values = h[None], None if values is None else values[None]

    rates = round(input_dropout * WHOLE), round(hidden_dropout * WHOLE)
    seeds = draw_seeds(h.device) if rates[0] or rates[1] else None
    options = activation == "relu", *rates, _backends.choose(backend, h)
    return Inputs(h, w1, w2, b1, b2, wg, bg, values, mask, offsets, seeds, None, *options)
