"""What goes into and comes out of the op, whichever backend runs it."""

from typing import NamedTuple

import torch
from torch import Tensor

DIFFERENTIABLE = 8  # the leading fields of Inputs that can have a gradient
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # in the order of csrc's Dtype


class Inputs(NamedTuple):
    h: Tensor  # [B, n, d], or [1, total, d] when packed
    w1: Tensor  # [da, d]; the weights have h's dtype, or all hold its values in float32
    w2: Tensor  # [r, da]
    b1: Tensor | None
    b2: Tensor | None
    wg: Tensor | None  # the gate, shaped like w1 and b1
    bg: Tensor | None
    values: Tensor | None  # h's shape, with dv for d
    mask: Tensor | None  # [B, n] bool
    offsets: Tensor | None  # [B + 1] int64, when packed
    seeds: Tensor | None  # [3] int64, when there is dropout
    shift: Tensor | None  # [B, n]: a model's additive mask; the scores are rounded to its dtype
    relu: bool
    input_drop: int  # rates in units of 2^-24
    hidden_drop: int
    backend: str

    @property
    def floats(self) -> tuple[Tensor | None, ...]:
        """Those that can have a gradient."""
        return self[:8]

    @property
    def weights(self) -> dict[str, Tensor | None]:
        """The scorer's parameters, by field name."""
        return dict(zip(self._fields[1:7], self[1:7], strict=True))

    @property
    def sequences(self) -> int:
        return self.h.shape[0] if self.offsets is None else self.offsets.shape[0] - 1

    @property
    def pooled(self) -> Tensor:
        return self.h if self.values is None else self.values

    @property
    def units(self) -> int:
        """Rows of the hidden layer, the gate's included."""
        return self.w1.shape[0] * (1 if self.wg is None else 2)


class Partial(NamedTuple):
    """Pooling over some tokens, in float32 or wider. With no token, max is −inf and the rest 0."""

    m: Tensor  # [B, r, dv]
    max: Tensor  # [B, r], not differentiable
    sum: Tensor  # [B, r]: Σ exp(S − max)
    gram: Tensor | None  # [B, r, r]: A Aᵀ
    scores: Tensor | None  # [B, r, n], or [1, r, total] when packed


def finite_max(maximum: Tensor) -> Tensor:
    """What to subtract from the scores: with no token, −inf − (−inf) would be NaN."""
    return maximum.masked_fill(maximum == -torch.inf, 0)


def nonzero_sum(total: Tensor) -> Tensor:
    """What to divide by: with no token, 0 / 0 would be NaN."""
    return total.masked_fill(total == 0, 1)


class Upstream(NamedTuple):
    """What the backward kernels take besides the inputs."""

    max: Tensor
    sum: Tensor
    scores: Tensor | None  # rebuilt when absent, as is hidden
    hidden: Tensor | None  # the activations before gating and dropout, in the backend's layout
    dm: Tensor  # [B, r, dv]
    q: Tensor | None  # [B, r, r]: dG + dGᵀ
    delta: Tensor  # [B, r]
    dscores: Tensor | None


def hidden_layout(x: Inputs) -> tuple[tuple[int, ...], torch.dtype]:
    rows = x.h.shape[0] * x.h.shape[1]
    if x.backend == "cpp":
        return ((rows + 15) // 16 * 16, x.units), torch.float32
    # Rows of 16 keep the GPU's loads wide and its weight gradients on tensor cores.
    padded = (x.w1.shape[0] + 15) // 16 * 16
    return (rows, padded if x.wg is None else 2 * padded), x.h.dtype


def require_consistent(x: Inputs, upstream: Upstream | None = None) -> None:
    """Guards the kernels' memory when a traced or exported graph calls the op unchecked."""
    h = x.h
    (batch, n, d), (r, da), dv = h.shape, x.w2.shape, x.pooled.shape[-1]
    dtype, device, count = h.dtype, h.device, x.sequences
    weights = torch.float32 if x.w1.dtype == torch.float32 else dtype
    shapes = ((da, d), (r, da), (da,), (r,), (da, d), (da,))
    expected: list[tuple[tuple[int, ...], torch.dtype]] = [(shape, weights) for shape in shapes]
    expected.append(((batch, n, dv), dtype))
    expected += ((batch, n), torch.bool), ((count + 1,), torch.int64), ((3,), torch.int64)
    expected.append(
        ((batch, n), dtype if x.shift is None or x.shift.itemsize == 2 else torch.float32)
    )
    names, tensors = Inputs._fields[1:12], x[1:12]
    if upstream is not None:
        hops, scores = ((count, r), torch.float32), ((batch, r, n), torch.float32)
        expected += hops, hops, scores, hidden_layout(x), ((count, r, dv), torch.float32)
        expected += ((count, r, r), torch.float32), hops, scores
        names, tensors = names + Upstream._fields, tensors + upstream  # type: ignore[assignment]
    for name, tensor, (shape, kind) in zip(names, tensors, expected, strict=True):
        if tensor is not None and (
            tensor.shape != shape or tensor.dtype != kind or tensor.device != device
        ):
            raise ValueError(
                f"{name} is {tensor.dtype} {list(tensor.shape)} on {tensor.device}, "
                f"expected {kind} {list(shape)} on {device}"
            )
    if (
        dtype not in KERNEL_DTYPES
        or 0 in (d, da, r, dv)
        or (x.offsets is not None and (batch != 1 or x.mask is not None or count < 0))
        or ((x.input_drop or x.hidden_drop) and x.seeds is None)
        or (x.bg is not None and x.wg is None)
    ):
        raise ValueError("these arguments did not come from sase_fast.attention_pool")
