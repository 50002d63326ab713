"""The launcher of the C++ kernel, which reads each record's fields by name."""

import functools
from typing import Any, NamedTuple

import torch

from ...._core.copies import contiguous
from ...._core.extension import AMX_DTYPES, Obstacle, load_extension
from ...._core.records import by_keywords
from .. import skip_m
from ..types import Gradients, GradOutputs, Inputs, Options, Outputs

__all__ = ["extension", "hidden_layout", "launch_for", "obstacle", "why_plain", "why_split"]

_TOKENS = ("h", "values", "gate")
_GROUP = 16  # the hidden layer is saved in groups of this many tokens: kGroup in csrc

# For tests. A call that may take int16 does, however slow it is; and one in bfloat16 multiplies in
# bfloat16, by a model of the instruction if the CPU lacks it.
always_int16 = always_bfloat16 = False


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
    gelu: bool
    input_drop: int
    hidden_drop: int
    dm_to_values_only: bool
    may_sum_delta_in_tiles: bool
    tf32: bool
    always_int16: bool
    always_bfloat16: bool
    hidden_is_seen: bool
    casts_weights: bool
    dtype: int
    input_dtype: int
    shift_dtype: int


_new_settings = by_keywords(KernelSettings)
_RECORDS = KernelSettings, Inputs, Outputs, GradOutputs, Gradients
_missing = load_extension({record.__name__: record for record in _RECORDS})
if _missing is None:
    import sase_fast._C as extension


def obstacle(device: torch.device) -> Obstacle | None:
    if _missing is None and device.type != "cpu":
        return Obstacle(f"h is on {device}, expected the CPU", wrong_device=True)
    return _missing


def has_large_projection(x: Inputs) -> bool:
    """For AMX. Measured in bfloat16, where it repays a mask's copy."""
    return x.w1 is not None and x.w1.numel() * (1 + x.gated) >= 1 << 15


def why_split(x: Inputs, tf32: bool) -> str | None:
    if x.h.dtype not in AMX_DTYPES:
        return None
    if x.h.stride(-1) != 1:  # PyTorch copies such tokens, or multiplies sequence by sequence
        return None
    return "PyTorch multiplies with this CPU's AMX" if has_large_projection(x) else None


def why_plain(x: Inputs) -> str | None:
    return None


def hidden_layout(x: Inputs, narrow: bool) -> tuple[tuple[int, ...], torch.dtype]:
    """See csrc/ops/pool/stages/saved_hidden.h. In bfloat16 it holds the scores too, in float32."""
    rows = (x.h.shape[0] * x.h.shape[1] + _GROUP - 1) // _GROUP * _GROUP
    units = 2 * x.da if x.gated else x.da
    return ((rows, units + 2 * x.r), torch.bfloat16) if narrow else ((rows, units), torch.float32)


def _gains_by_narrow_hidden(x: Inputs) -> bool:
    """Where the products round it to bfloat16 anyway, and the scores take little room."""
    if any(t is not None and t.dtype != torch.bfloat16 for t in (x.w1, x.gate_weight, x.w2)):
        return False
    native = always_bfloat16 or extension.bfloat16_arithmetic() != "float32"
    return native and 4 * x.r <= (2 * x.da if x.gated else x.da)


@functools.cache
def _dtype_code(dtype: torch.dtype) -> int:
    return extension.DTYPES[str(dtype)]


def _to_copy(record: Any) -> list[str]:
    """The kernel reads tokens as they lie, all else in order, and the shift as float32."""
    return [
        name
        for name, t in zip(record._fields, record, strict=True)
        if t is not None
        and name not in _TOKENS
        and (not t.is_contiguous() or (name == "shift" and t.itemsize == 2))
    ]


def _with_copies(record: Any, names: list[str]) -> Any:
    if not names:
        return record
    copies = {name: contiguous(getattr(record, name)) for name in names}
    if "shift" in copies:
        copies["shift"] = copies["shift"].float()
    return record._replace(**copies)


class CppLaunch:
    rounds_gradients = rounds_m = True

    def __init__(
        self, x: Inputs, options: Options, direct: bool, cast_to: torch.dtype | None = None
    ) -> None:
        (batch, n, d), dtype = x.h.shape, cast_to or x.h.dtype
        self.settings = _new_settings(
            batch=batch,
            n=n,
            sequences=x.sequences,
            d=d,
            da=x.da,
            r=x.r,
            dv=x.pooled.shape[2],
            gated=x.gated,
            relu=options.relu,
            gelu=options.gelu,
            input_drop=options.input_drop,
            hidden_drop=options.hidden_drop,
            dm_to_values_only=options.dm_to_values_only,
            may_sum_delta_in_tiles=skip_m.sums_delta_in_tiles(options, x.r, n),
            tf32=options.tf32,
            always_int16=always_int16,
            always_bfloat16=always_bfloat16,
            hidden_is_seen=not direct,
            casts_weights=cast_to is not None,
            dtype=_dtype_code(dtype),
            input_dtype=_dtype_code(x.h.dtype),
            shift_dtype=_dtype_code(dtype if x.shift is None else x.shift.dtype),
        )
        # An op's outputs must not depend on the CPU, as compilers keep their shapes on disk.
        self.narrow_hidden = direct and dtype == torch.bfloat16 and _gains_by_narrow_hidden(x)
        self.copied = _to_copy(x)
        self.copied_in_backward: tuple[list[str], list[str]] | None = None

    def forward(self, x: Inputs, out: Outputs) -> None:
        x = _with_copies(x, self.copied) if self.copied else x
        extension.pool_forward(self.settings, x, out, torch.get_num_threads())

    def backward(
        self, x: Inputs, saved: Outputs, grad_outputs: GradOutputs, grads: Gradients
    ) -> None:
        if self.copied_in_backward is None:
            self.copied_in_backward = _to_copy(saved), _to_copy(grad_outputs)
        of_saved, of_grad_outputs = self.copied_in_backward
        extension.pool_backward(
            self.settings,
            _with_copies(x, self.copied),
            _with_copies(saved, of_saved),
            _with_copies(grad_outputs, of_grad_outputs),
            grads,
            torch.get_num_threads(),
        )


def launch_for(x: Inputs, options: Options, direct: bool) -> CppLaunch:
    return CppLaunch(x, options, direct)
