"""The launcher of the C++ kernel, which reads each record's fields by name."""

import functools
from typing import Any, NamedTuple

import torch

from ...._core.extension import Obstacle, load_extension
from ..types import WEIGHTS, Gradients, GradOutputs, Inputs, Options, Outputs

__all__ = ["extension", "hidden_layout", "launch_for", "obstacle", "why_plain", "why_split"]

_TOKENS = ("h", "values", "gate")
_LARGE_BYTES = 4 << 20
_GROUP = 16  # the hidden layer is saved in groups of this many tokens: kGroup in csrc

always_int16 = False  # for tests: a call that may take integers does, however slow they are


class KernelSettings(NamedTuple):
    """See csrc/ops/pool/args.h."""

    batch: int
    n: int
    sequences: int
    d: int
    da: int
    r: int
    dv: int
    gated: bool
    relu: bool
    input_drop: int
    hidden_drop: int
    detached: bool
    tf32: bool
    always_int16: bool
    hidden_is_seen: bool
    dtype: int
    shift_dtype: int


_RECORDS = KernelSettings, Inputs, Outputs, GradOutputs, Gradients
_missing = load_extension({record.__name__: record for record in _RECORDS})
if _missing is None:
    import sase_fast._C as extension


def obstacle(device: torch.device) -> Obstacle | None:
    if _missing is None and device.type != "cpu":
        return Obstacle(f"h is on {device}, expected the CPU", wrong_device=True)
    return _missing


# PyTorch's 16-bit products use these instructions, and ours do not. AVX512-BF16 has twice an FMA's
# rate, and AMX sixteen times.
_UNITS = {
    name
    for name in ("avx512_bf16", "amx_bf16", "amx_fp16")
    if torch.cpu.get_capabilities().get(name)
}
_AMX_FOR = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}


def why_split(x: Inputs, tf32: bool) -> str | None:
    if x.w1 is None or x.h.dtype == torch.float32:
        return None
    if x.h.stride(-1) != 1:  # PyTorch copies such tokens, or multiplies sequence by sequence
        return None
    da, d = x.w1.shape
    if _AMX_FOR[x.h.dtype] in _UNITS:  # measured in bfloat16, where it repays a mask's copy
        return "PyTorch multiplies with this CPU's AMX" if d * da >= 1 << 15 else None
    if x.h.dtype != torch.bfloat16 or "avx512_bf16" not in _UNITS:
        return None
    mostly_projection = d * da >= 1 << 17 and 2 * x.r * (d + da) <= d * da
    copied = x.mask is not None or x.lengths is not None
    if mostly_projection and not copied:  # as measured, copies eat the gain
        return "PyTorch multiplies bfloat16 faster on this CPU"
    return None


def why_plain(x: Inputs) -> str | None:
    return None


def hidden_layout(x: Inputs) -> tuple[tuple[int, ...], torch.dtype]:
    groups = (x.h.shape[0] * x.h.shape[1] + _GROUP - 1) // _GROUP
    return (groups * _GROUP, 2 * x.da if x.gated else x.da), torch.float32


@functools.cache
def _dtype_code(dtype: torch.dtype) -> int:
    return extension.DTYPES[str(dtype)]


def _not_dense(record: Any) -> list[str]:
    """The kernel reads tokens as they lie. All else it reads in order, and floats as float32."""
    return [
        name
        for name, t in zip(record._fields, record, strict=True)
        if t is not None and name not in _TOKENS and (t.itemsize == 2 or not t.is_contiguous())
    ]


def _dense(record: Any, names: list[str]) -> Any:
    if not names:
        return record
    tensors = {name: getattr(record, name) for name in names}
    widened = {name: t.float() if t.is_floating_point() else t for name, t in tensors.items()}
    return record._replace(**{name: t.contiguous() for name, t in widened.items()})


class _Launch:
    ROUNDS_GRADIENTS = False

    def __init__(self, x: Inputs, options: Options, direct: bool) -> None:
        batch, n, d = x.h.shape
        self.settings = KernelSettings(
            batch=batch,
            n=n,
            sequences=x.sequences,
            d=d,
            da=x.da,
            r=x.r,
            dv=x.pooled.shape[2],
            gated=x.gated,
            relu=options.relu,
            input_drop=options.input_drop,
            hidden_drop=options.hidden_drop,
            detached=options.dm_to_values_only,
            tf32=options.tf32,
            always_int16=always_int16,
            hidden_is_seen=not direct,
            dtype=_dtype_code(x.h.dtype),
            shift_dtype=_dtype_code((x.h if x.shift is None else x.shift).dtype),
        )
        self.copied = _not_dense(x)
        self.copied_in_backward: tuple[list[str], list[str]] | None = None

    def forward(self, x: Inputs, out: Outputs) -> None:
        x = _dense(x, self.copied) if self.copied else x
        extension.pool_forward(self.settings, x, out, torch.get_num_threads())

    def backward(
        self, x: Inputs, saved: Outputs, grad_outputs: GradOutputs, grads: Gradients
    ) -> None:
        if self.copied_in_backward is None:
            self.copied_in_backward = _not_dense(saved), _not_dense(grad_outputs)
        of_x, (of_saved, of_grad_outputs) = self.copied, self.copied_in_backward
        if of_x and (grads.scores is not None or grads.attention is not None):
            of_x = [name for name in of_x if name not in WEIGHTS]  # which it does not read then
        x, saved, grad_outputs = (
            _dense(x, of_x),
            _dense(saved, of_saved),
            _dense(grad_outputs, of_grad_outputs),
        )
        extension.pool_backward(
            self.settings, x, saved, grad_outputs, grads, torch.get_num_threads()
        )

    def copy_of(self, output: torch.Tensor) -> torch.Tensor:
        """With thousands of hops, a clone's page faults would take a sixth of a training step."""
        if output.nbytes < _LARGE_BYTES:
            return output.clone()
        copy = torch.empty_like(output)
        extension.prefer_huge_pages(copy.data_ptr(), copy.nbytes)
        return copy.copy_(output)


def launch_for(x: Inputs, options: Options, direct: bool) -> _Launch:
    return _Launch(x, options, direct)
