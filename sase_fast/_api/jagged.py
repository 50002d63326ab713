"""A jagged nested tensor, as packed tokens and their cu_seqlens."""

import torch
from torch import Tensor

from .. import _torch
from .._terms.inputs import Inputs


def is_jagged(t: object) -> bool:
    return isinstance(t, Tensor) and t.layout == torch.jagged


def _packed(name: str, nested: Tensor) -> tuple[Tensor, Tensor]:
    if nested.dim() != 3 or _torch.ragged_axis(nested) != 1:
        raise ValueError(f"{name} is jagged with shape {list(nested.shape)}, expected [B, j, d]")
    tokens, offsets, lengths = _torch.parts_of_jagged(nested)
    if lengths is None:
        # Offsets may leave tokens out at either end. On a GPU the op skips those by itself.
        if offsets.is_cpu and not torch.compiler.is_compiling():
            first, last = int(offsets[0]), int(offsets[-1])
            if (first, last) != (0, len(tokens)):
                return tokens[first:last], offsets - first
        return tokens, offsets

    # There are holes between the sequences.
    cu_seqlens = torch.constant_pad_nd(lengths.cumsum(0), (1, 0))
    skipped = (offsets[:-1] - cu_seqlens[:-1]).repeat_interleave(lengths)
    return tokens[torch.arange(skipped.shape[0], device=tokens.device) + skipped], cu_seqlens


def flattened(x: Inputs) -> Inputs:
    """For a jagged h. Nothing is copied unless it has holes."""
    if x.padded:
        raise ValueError("h is a jagged tensor, expected no mask, lengths or cu_seqlens")
    h, cu_seqlens = _packed("h", x.h)
    if x.values is None:
        return x._replace(h=h, cu_seqlens=cu_seqlens)
    if not is_jagged(x.values):
        raise TypeError("values is not a jagged tensor, expected one, since h is")
    values, own = _packed("values", x.values)
    alike = x.values.shape[1] == x.h.shape[1]  # they share their offsets, which need not be read
    if not alike and not torch.equal(own, cu_seqlens):
        raise ValueError("values is jagged with other lengths, expected those of h")
    return x._replace(h=h, values=values, cu_seqlens=cu_seqlens)
