"""The shapes, dtypes and devices that go together, for a caller's arguments and an op's alike.

An error names the argument, what came and what was expected.
"""

import torch
from torch import Tensor

from ..._core.extension import KERNEL_DTYPES
from .types import GradOutputs, Inputs, Options, Outputs

Shape = tuple[int, ...]
ANY = -1  # stands for any size above 0
IN_A_MODULE = {
    "w1": "ws1.weight",
    "b1": "ws1.bias",
    "w2": "ws2.weight",
    "b2": "ws2.bias",
    "gate_weight": "gate.weight",
    "gate_bias": "gate.bias",
}


def _on_hs_device(name: str, t: Tensor, h: Tensor) -> None:
    if t.device != h.device:
        raise ValueError(f"{name} is on {t.device}, expected h's device, {h.device}")


def _has_shape(name: str, t: Tensor, shape: Shape, meaning: str) -> None:
    if t.shape == shape:
        return
    fits = t.dim() == len(shape)
    for size, wanted in zip(t.shape, shape, strict=False):
        fits = fits and (size > 0 if wanted == ANY else size == wanted)
    if not fits:
        sizes = ", ".join("any above 0" if size == ANY else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(t.shape)}, expected {meaning} = [{sizes}]")


def _like_h(name: str, t: Tensor, h: Tensor, other_dtypes: tuple[torch.dtype, ...] = ()) -> None:
    if t.dtype != h.dtype and t.dtype not in other_dtypes:
        raise TypeError(
            f"{name} is {t.dtype}, expected h's dtype, {h.dtype}. "
            "Convert one of them with `.to(dtype)`, or call it under torch.autocast"
        )
    _on_hs_device(name, t, h)


def _check_tensor(name: str, t: Tensor, shape: Shape, dtype: torch.dtype, h: Tensor) -> None:
    if t.shape != shape or t.dtype != dtype or t.device != h.device:
        raise ValueError(
            f"{name} is {t.dtype} {list(t.shape)} on {t.device}, "
            f"expected {dtype} {list(shape)} on {h.device}"
        )


def check_h(h: Tensor, packed: bool) -> None:
    """As a caller gives it: the op's always has a batch axis."""
    if h.dtype not in KERNEL_DTYPES and h.dtype != torch.float64:
        raise TypeError(f"h is {h.dtype}, expected float32, bfloat16, float16 or float64")
    if h.dim() not in ((2,) if packed else (2, 3)) or h.shape[-1] == 0:
        expected = "[total, d] with cu_seqlens" if packed else "[B, n, d] or [n, d]"
        raise ValueError(f"h has shape {list(h.shape)}, expected {expected}, and d above 0")


def _check_features(h: Tensor, w1: Tensor, from_module: bool) -> None:
    """Blames h for a width that is not w1's, where h is the likelier cause."""
    if w1.dim() != 2 or h.shape[-1] == w1.shape[1]:
        return
    channels_first = h.shape[-2] == w1.shape[1]
    if channels_first or from_module:
        width = "input_dim" if from_module else "w1's d"
        hint = ". If it is channels-first, pass `h.transpose(-1, -2)`" if channels_first else ""
        raise ValueError(
            f"h has shape {list(h.shape)}, expected {width} = {w1.shape[1]} on its last axis{hint}"
        )
    if h.shape[-1] == w1.shape[0]:
        raise ValueError(
            f"w1 has shape {list(w1.shape)}, expected [da, d] with h's d = {h.shape[-1]}. "
            "If it is stored as (in, out), pass `w1.t()`"
        )


def check_weights(
    x: Inputs, other_dtypes: tuple[torch.dtype, ...], from_module: bool = False
) -> None:
    """Each has h's dtype, or one of the others."""

    def check(name: str, shape: Shape, meaning: str) -> None:
        if (weight := getattr(x, name)) is not None:
            name = IN_A_MODULE[name] if from_module else name
            _like_h(name, weight, x.h, other_dtypes)
            _has_shape(name, weight, shape, meaning)

    if x.w1 is not None:
        _check_features(x.h, x.w1, from_module)
    d = x.h.shape[-1]
    check("w1", (ANY, d), "[da, d]")
    da = ANY if x.w1 is None else x.w1.shape[0]
    check("w2", (ANY, da), "[r, da]")
    check("b1", (da,), "[da]")
    check("b2", (ANY if x.w2 is None else x.r,), "[r]")
    check("gate_weight", (da, d), "[da, d]")
    if x.gate_bias is not None and x.gate_weight is None:
        raise ValueError("got gate_bias alone, expected gate_weight with it")
    check("gate_bias", (da,), "[da]")


def _hint_for_mask(mask: Tensor, h: Tensor) -> str:
    shape, wanted = list(mask.shape), list(h.shape[:-1])
    if h.dim() == 3 and shape == wanted[:1]:
        return ". If it holds lengths, pass it as `lengths=`"
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1 and shape[:axis] + shape[axis + 1 :] == wanted:
            return f". Pass `mask.squeeze({axis})`"
    if shape == [wanted[0], 1, 1, wanted[-1]]:
        return ". Pass `mask[:, 0, 0]`"
    if shape == wanted[::-1]:
        return ". If h is time-major, pass `h.transpose(0, 1)`; if the mask is, `mask.t()`"
    return ""


def check_tokens(x: Inputs) -> None:
    """What goes with each token or sequence. Lengths and offsets may still be on the CPU."""
    h = x.h
    if x.values is not None:
        _like_h("values", x.values, h)
        _has_shape("values", x.values, (*h.shape[:-1], ANY), "h's shape with any last axis")
    if not x.padded:
        return
    given = [name for name in ("mask", "lengths", "cu_seqlens") if getattr(x, name) is not None]
    if len(given) > 1:
        raise ValueError(
            f"got {' and '.join(given)}, expected at most one of mask, lengths and cu_seqlens"
        )
    if x.mask is not None:
        _on_hs_device("mask", x.mask, h)
        if x.mask.shape != h.shape[:-1]:
            raise ValueError(
                f"mask has shape {list(x.mask.shape)}, expected {list(h.shape[:-1])}: "
                f"h's shape without its last axis{_hint_for_mask(x.mask, h)}"
            )
    if x.lengths is not None:
        _has_shape("lengths", x.lengths, (h.shape[0] if h.dim() == 3 else 1,), "[B]")
        if not x.lengths.is_cpu:
            _on_hs_device("lengths", x.lengths, h)
    if x.cu_seqlens is not None:
        _has_shape("cu_seqlens", x.cu_seqlens, (ANY,), "[B + 1]")
        if not x.cu_seqlens.is_cpu:
            _on_hs_device("cu_seqlens", x.cu_seqlens, h)


def check_kernel_inputs(x: Inputs, options: Options) -> None:
    """What a kernel takes on trust, though a stored graph or a wrapped layer can give anything."""
    h = x.h
    if h.dim() != 3 or h.dtype not in KERNEL_DTYPES or h.shape[2] == 0 or x.w2 is None:
        raise ValueError("these arguments did not come from sase_fast.attention_pool")
    check_weights(x, (torch.float32,))  # which an op may get beside 16-bit tokens
    if x.w1 is not None:
        strays = x.gate is not None
    else:
        _has_shape("the result of ws1", h, (*h.shape[:2], x.da), "[B, n, da]")
        strays = x.b1 is not None or x.gate_weight is not None or options.input_drop != 0
    if strays or (x.w1 is None and x.values is None):
        raise ValueError("these arguments mix the fused route's with the split route's")

    check_tokens(x)
    batch, n, width = h.shape
    if x.gate is not None:
        _check_tensor("the result of the gate", x.gate, (batch, n, width), h.dtype, h)
    if x.mask is not None:
        _check_tensor("mask", x.mask, (batch, n), torch.bool, h)
    if x.lengths is not None:
        _check_tensor("lengths", x.lengths, (batch,), torch.int64, h)
    if x.cu_seqlens is not None:
        _check_tensor("cu_seqlens", x.cu_seqlens, (x.sequences + 1,), torch.int64, h)
        _has_shape("a packed h", h, (1, n, width), "[1, total, d]")
    if x.shift is not None:
        dtype = x.shift.dtype if x.shift.dtype in KERNEL_DTYPES else torch.float32
        _check_tensor("shift", x.shift, (batch, n), dtype, h)
    if options.input_drop or options.hidden_drop:
        if x.seeds is None:
            raise ValueError("got dropout without seeds")
        _check_tensor("seeds", x.seeds, (3,), torch.int64, h)


def output_shapes(x: Inputs) -> dict[str, Shape]:
    """All but the hidden layer's, which is the backend's own affair."""
    (batch, n, _), sequences, r = x.h.shape, x.sequences, x.r
    return {
        "m": (sequences, r, x.pooled.shape[2]),
        "max": (sequences, r),
        "sum": (sequences, r),
        "gram": (sequences, r, r),
        "scores": (batch, r, n),
        "attention": (batch, r, n),
        "penalty": (sequences,),
    }


def for_caller(
    t: Tensor | None, dtype: torch.dtype, axes: int | None, copy: bool = False
) -> Tensor:
    """S or A with the caller's dtype and number of axes. Without `copy` it may reshape t itself.

    It is never a view. In training a route calls this before it makes M, to depend on the result.
    """
    assert t is not None
    squeeze = axes == 2 and t.dim() == 3
    if copy or t.dtype != dtype:
        return (t[0] if squeeze else t).to(dtype, memory_format=torch.contiguous_format, copy=True)
    return t.squeeze_(0) if squeeze else t


def check_backward(
    x: Inputs,
    saved: Outputs,
    grad_outputs: GradOutputs,
    hidden_shape: Shape,
    hidden_dtype: torch.dtype,
) -> None:
    h, shape = x.h, output_shapes(x) | {"hidden": hidden_shape}
    for name, t in zip(Outputs._fields, saved, strict=True):
        if t is not None:
            dtype = hidden_dtype if name == "hidden" else torch.float32
            dtype = h.dtype if name == "m" and t.dtype == h.dtype else dtype  # beside a returned A
            _check_tensor(name, t, shape[name], dtype, h)
    for name, t in zip(GradOutputs._fields, grad_outputs, strict=True):
        if t is not None:
            narrow = name in ("dm", "dattention") and t.dtype == h.dtype
            dtype = h.dtype if narrow else torch.float32
            _check_tensor(name, t, shape[name.removeprefix("d")], dtype, h)
    if grad_outputs.dattention is not None and saved.scores is None:
        raise ValueError("got dattention, expected the scores with it")
    if (grad_outputs.dgram is not None or grad_outputs.dpenalty is not None) and saved.gram is None:
        raise ValueError("got dgram or dpenalty, expected gram with it")
