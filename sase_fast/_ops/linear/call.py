"""One call: the kernel where it can run and gains, and otherwise torch's three operations."""

import torch
from torch import Tensor

from ..._core import torch_private
from ..._core.autocast import autocast_dtype
from ..._core.copies import contiguous
from ..._core.dropout import RATE_DENOMINATOR, draw_seeds
from ..._core.extension import AMX_DTYPES, KERNEL_DTYPES, warn_if_unusable
from . import autograd, kernel, reference
from .types import Inputs, Options

# Below these multiply-adds, in inference and in training, our Python takes longer than it saves.
# Tests set them to 0.
MIN_WORK = 1 << 20, 1 << 22
# One output of these takes torch as long as so many multiply-adds.
_TANH_WORK, _DROPOUT_WORK = 32, 1024
_SLOWDOWN_IN_16_BITS = 16  # of a small product in torch

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_HAS_AVX512 = torch.cpu.get_capabilities().get("avx512_bw")


def _torch_calls_onednn(dtype: torch.dtype, activation: str | None, work: int) -> bool:
    """Setting that call up takes longer than our Python does."""
    if dtype == torch.bfloat16:
        return bool(_HAS_ONEDNN and _HAS_AVX512) and work > 16**3
    return _HAS_ONEDNN and dtype == torch.float32 and activation == "gelu"


def _kernel_gains(
    x: Tensor, weight: Tensor, activation: str | None, p: float, trains: bool
) -> bool:
    work, dtype = x.numel() * weight.shape[0], autocast_dtype(x) or x.dtype
    outputs = work // (weight.shape[-1] or 1)
    product = work * _SLOWDOWN_IN_16_BITS if dtype.itemsize == 2 else work
    rest = outputs * (_TANH_WORK * (activation == "tanh") + _DROPOUT_WORK * (p > 0))
    return product + rest >= MIN_WORK[trains] or _torch_calls_onednn(dtype, activation, work)


def _result_dtype(x: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """None for what the kernel does not take. torch then runs it, or raises its own error."""
    dtypes = x.dtype, weight.dtype, weight.dtype if bias is None else bias.dtype
    if (cast := autocast_dtype(x)) is not None:
        return cast if all([dtype in KERNEL_DTYPES for dtype in dtypes]) else None  # noqa: C419
    return x.dtype if x.dtype in KERNEL_DTYPES and dtypes[0] == dtypes[1] == dtypes[2] else None


def _kernel_can_run(x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None) -> bool:
    for t in (x, weight, bias, mask):
        if t is not None and not (type(t) in torch_private.PLAIN_TYPES and t.is_cpu):
            return False
    if x.layout != torch.strided or weight.layout != torch.strided or x.is_nested:
        return False
    if weight.dim() != 2 or not (x.dim() and weight.numel()) or x.shape[-1] != weight.shape[1]:
        return False
    if bias is not None and (bias.dim() != 1 or bias.shape[0] != weight.shape[0]):
        return False  # torch broadcasts it
    if torch_private.transforming() or torch_private.forward_mode():
        return False
    if torch_private.jit_tracing() or torch_private.exporting_onnx():
        return False
    return warn_if_unusable(kernel.obstacle) is None


def call_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    activation: str | None,
    p: float,
    precision: str,
) -> Tensor:
    """`p` is dropout's probability, and 0 outside training."""
    trains = torch_private.records_gradients() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )
    # A compiled graph serves every size.
    if (
        torch.compiler.is_compiling() or _kernel_gains(x, weight, activation, p, trains)
    ) and _kernel_can_run(x, weight, bias, mask):
        dtype = _result_dtype(x, weight, bias)
        if dtype is not None and dtype not in AMX_DTYPES:
            options = Options(activation, round(p * RATE_DENOMINATOR), dtype, precision == "tf32")
            seeds = draw_seeds(x.device) if options.drop else None
            given = Inputs(contiguous(x), weight, bias, mask, seeds)
            return autograd.layer(given, options, trains)  # type: ignore[no-any-return]
    return reference.forward(x, weight, bias, mask, activation, p)
