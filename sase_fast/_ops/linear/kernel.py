"""Running the C++ kernel, the checks that guard it, and the memory that it writes."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.copies import contiguous
from ..._core.dropout import RATE_DENOMINATOR
from ..._core.extension import KERNEL_DTYPES, load_extension
from ..._core.plan_cache import PLANS
from ..._core.signature import signature
from .types import ACTIVATIONS, Inputs, Options, Outputs


class Overrides(NamedTuple):
    """For tests: choices in place of the kernel's own. Give both counts of parts, or neither."""

    always_int16: bool = False
    always_bfloat16: bool = False
    token_parts: int = 0
    column_parts: int = 0


overrides = Overrides()


class Settings(NamedTuple):
    """See csrc/ops/linear/args.h."""

    tokens: int
    in_features: int
    out_features: int
    activation: int
    drop: int
    bfloat16: bool
    tf32: bool
    always_int16: bool
    always_bfloat16: bool
    token_parts: int
    column_parts: int


obstacle = load_extension({f"Linear{r.__name__}": r for r in (Settings, Inputs, Outputs)})
if obstacle is None:
    import sase_fast._C as extension


class PreparedKernel(NamedTuple):
    """The kernel, for tensors of one signature."""

    settings: Settings
    options: Options
    strided: bool  # it reads only contiguous tensors
    y_shape: tuple[int, ...]


class BackwardInputs(NamedTuple):
    """Inputs, and two more."""

    x: Tensor | None
    weight: Tensor | None
    bias: None
    mask: Tensor | None
    seeds: Tensor | None
    saved: Tensor | None
    dy: Tensor


def _check(record: Any, options: Options, shape: tuple[int, ...], in_features: int) -> None:
    """`shape` is y's. A graph's or a saved tensor may be anything, so nothing is taken on trust."""
    if options.activation not in ACTIVATIONS or not 0 <= options.drop <= RATE_DENOMINATOR:
        raise ValueError(f"got {options}, expected a known activation and a rate of at most 2^24")
    if options.drop and record.seeds is None:
        raise ValueError("got dropout, expected seeds with it")
    if options.activation is not None and getattr(record, "saved", True) is None:
        raise ValueError("got an activation, expected what forward saved of it")
    if not in_features or not shape[-1]:
        raise ValueError("got no features, expected at least one in and one out")
    expected = {
        "x": ((*shape[:-1], in_features), KERNEL_DTYPES),
        "weight": ((shape[-1], in_features), KERNEL_DTYPES),
        "bias": (shape[-1:], KERNEL_DTYPES),
        "mask": (shape[:-1], (torch.bool,)),
        "seeds": ((3,), (torch.int64,)),
        "saved": (shape, (options.saved_dtype,)),
        "dy": (shape, KERNEL_DTYPES),
    }
    for name, t in zip(record._fields, record, strict=True):
        sizes, dtypes = expected[name]
        if t is not None and not (t.shape == sizes and t.dtype in dtypes and t.is_cpu):
            raise RuntimeError(
                f"{name} is {t.dtype} {list(t.shape)} on {t.device}, expected "
                f"{' or '.join(map(str, dtypes))} {list(sizes)} on the CPU"
            )


def _sizes(record: Any) -> tuple[tuple[int, ...], int]:
    """y's shape, and in_features."""
    if isinstance(record, Inputs):
        assert record.x is not None and record.weight is not None  # noqa: PT018
        return (*record.x.shape[:-1], len(record.weight)), record.weight.shape[-1]
    either = record.weight if record.x is None else record.x
    return tuple(record.dy.shape), 1 if either is None else either.shape[-1]


def _check_and_prepare(record: Any, options: Options) -> PreparedKernel:
    if obstacle is not None:
        raise RuntimeError(f"the C++ kernel cannot run: {obstacle.reason}")
    shape, in_features = _sizes(record)
    _check(record, options, shape, in_features)
    settings = Settings(
        tokens=math.prod(shape[:-1]),
        in_features=in_features,
        out_features=shape[-1],
        activation=ACTIVATIONS.index(options.activation),
        drop=options.drop,
        bfloat16=options.dtype == torch.bfloat16,
        tf32=options.tf32,
        **overrides._asdict(),
    )
    strided = not all(t is None or t.is_contiguous() for t in record)
    return PreparedKernel(settings, options, strided, shape)


def prepare(record: Inputs | BackwardInputs, options: Options) -> PreparedKernel | None:
    """Checks the tensors, once for each signature. None if they cannot be read as they lie."""
    if (described := signature(record)) is None:
        return None
    key = "linear", described, options, overrides
    return PLANS.get(key) or PLANS.keep(key, _check_and_prepare(record, options))


def _contiguous(record: Any) -> Any:
    return record._make([t if t is None else contiguous(t) for t in record])


def empty_outputs(like: Any, shape: tuple[int, ...], options: Options, save: bool) -> Outputs:
    y = like.new_empty(*shape, dtype=options.dtype)  # torch is slower to parse a tuple
    saved_dtype = options.saved_dtype if save else None
    return Outputs(y, None if saved_dtype is None else like.new_empty(*shape, dtype=saved_dtype))


def empty_gradients(
    given: BackwardInputs,
    x_dtype: torch.dtype,
    of_bias: bool,
    weight_dtype: torch.dtype = torch.float32,
) -> Inputs:
    """The bias's gradient is always float32."""
    x, weight, dy = given.x, given.weight, given.dy
    empty, (*tokens, units) = dy.new_empty, dy.shape
    return Inputs(
        x=None if weight is None else empty(*tokens, weight.shape[1], dtype=x_dtype),
        weight=None if x is None else empty(units, x.shape[-1], dtype=weight_dtype),
        bias=empty(units, dtype=torch.float32) if of_bias else None,
    )


def forward(prepared: PreparedKernel, x: Inputs, save: bool) -> Outputs:
    settings, options, strided, shape = prepared
    out = empty_outputs(x.x, shape, options, save)
    x = _contiguous(x) if strided else x
    extension.linear_forward(settings, x, out, torch.get_num_threads())
    return out


def backward(
    prepared: PreparedKernel,
    given: BackwardInputs,
    x_dtype: torch.dtype,
    of_bias: bool,
    weight_dtype: torch.dtype = torch.float32,
) -> Inputs:
    """The kernel rounds dW to `weight_dtype`. With few tokens, a cast would double its time."""
    grads = empty_gradients(given, x_dtype, of_bias, weight_dtype)
    *x, saved, dy = _contiguous(given) if prepared.strided else given
    extension.linear_backward(
        prepared.settings, tuple(x), (None, saved), (dy, None), grads, torch.get_num_threads()
    )
    return grads
