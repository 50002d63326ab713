"""Running the C++ kernel on one layer, and the memory that it writes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.copies import contiguous
from ..._core.extension import load_extension
from ..._core.plan_cache import PLANS
from ..._core.signature import signature
from . import shapes
from .types import WEIGHTS, Inputs, Options, Outputs


class Overrides(NamedTuple):
    """For tests: choices in place of the kernel's own. Give both counts of parts, or neither."""

    always_int16: bool = False
    always_bfloat16: bool = False
    batch_parts: int = 0
    unit_parts: int = 0


overrides = Overrides()


class Settings(NamedTuple):
    """See csrc/ops/recurrent/args.h."""

    lstm: bool
    sequences: int
    n: int
    features: int
    units: int
    directions: int
    input_dtype: int
    output_dtype: int
    bfloat16: bool
    tf32: bool
    always_int16: bool
    always_bfloat16: bool
    batch_parts: int
    unit_parts: int


obstacle = load_extension({f"Recurrent{r.__name__}": r for r in (Settings, Inputs, Outputs)})
if obstacle is None:
    import sase_fast._C as extension


class PreparedKernel(NamedTuple):
    """The kernel, for inputs of one signature."""

    settings: Settings
    options: Options
    strided: bool  # the kernel reads x with any strides, and nothing else
    output_shape: shapes.Shape
    state_shape: shapes.Shape


def _check_and_prepare(x: Inputs, options: Options, sequences: int) -> PreparedKernel:
    if obstacle is not None:
        raise RuntimeError(f"the C++ kernel cannot run: {obstacle.reason}")
    shapes.check_inputs(x, options, sequences)
    settings = Settings(
        lstm=options.lstm,
        sequences=sequences,
        n=len(x.x if x.batch_sizes is None else x.batch_sizes),
        features=0 if x.w_ih is None else x.x.shape[2],
        units=x.units,
        directions=x.directions,
        input_dtype=extension.DTYPES[str(x.x.dtype)],
        output_dtype=extension.DTYPES[str(options.dtype)],
        bfloat16=options.bfloat16,
        tf32=options.tf32,
        **overrides._asdict(),
    )
    strided = not all(t is None or t.is_contiguous() for t in x[1:])
    return PreparedKernel(settings, options, strided, *shapes.output_shapes(x, sequences))


def prepare(x: Inputs, options: Options) -> PreparedKernel | None:
    """Checks the inputs, once for each signature. None if they cannot be read as they lie."""
    if (described := signature(x)) is None or x.x.is_meta:
        return None
    sequences = 0
    if x.batch_sizes is not None:
        shapes.check_batch_sizes(x.batch_sizes, len(x.x))
        sequences = x.sequences
    key = "recurrent", described, options, sequences, overrides
    return PLANS.get(key) or PLANS.keep(key, _check_and_prepare(x, options, x.sequences))


def _contiguous_after_first(record: Any) -> Any:
    return record[0], *[t if t is None else contiguous(t) for t in record[1:]]


def empty_outputs(
    x: Inputs, options: Options, output: shapes.Shape, state: shapes.Shape, saved_tokens: int | None
) -> Outputs:
    empty, saved = x.x.new_empty, None
    if saved_tokens is not None:
        saved = empty(shapes.saved_shape(x, options, saved_tokens), dtype=torch.float32)
    hn = empty(state, dtype=options.dtype)
    cn = torch.empty_like(hn) if options.lstm else None
    return Outputs(empty(output, dtype=options.dtype), hn, cn, saved)


def empty_gradients(x: Inputs, needed: Sequence[bool]) -> Inputs:
    """Those of the weights are float32."""
    grads: list[Any] = [None] * len(x)
    for i, (name, t, need) in enumerate(zip(Inputs._fields, x, needed, strict=False)):
        if need and t is not None:
            grads[i] = t.new_empty(t.shape, dtype=torch.float32 if name in WEIGHTS else t.dtype)
    return Inputs._make(grads)


def forward(prepared: PreparedKernel, x: Inputs, saved_tokens: int | None) -> Outputs:
    """For a backward to follow, `saved_tokens` is at least the number of real ones."""
    settings, options, strided, output_shape, state_shape = prepared
    out = empty_outputs(x, options, output_shape, state_shape, saved_tokens)
    inputs = _contiguous_after_first(x) if strided else x
    extension.recurrent_forward(settings, inputs, out, torch.get_num_threads())
    return out


def backward(
    prepared: PreparedKernel,
    x: Inputs,
    saved: Tensor,
    grad_outputs: Outputs,
    needed: Sequence[bool],
) -> Inputs:
    """`needed` has a flag for each of DIFFERENTIABLE."""
    shapes.check_backward(x, prepared.options, saved, grad_outputs)
    grads = empty_gradients(x, needed)
    extension.recurrent_backward(
        prepared.settings,
        _contiguous_after_first(x) if prepared.strided else x,
        (None, None, None, saved.contiguous()),
        _contiguous_after_first(grad_outputs),
        grads,
        torch.get_num_threads(),
    )
    return grads
