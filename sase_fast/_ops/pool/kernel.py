"""Running a kernel: its launch, the memory that it writes, and the checks that guard it."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.plan_cache import PLANS
from ..._core.signature import Signature, signature
from . import launchers, shapes
from .launchers.protocol import Launch
from .types import (
    M_ALONE,
    WEIGHTS,
    Gradients,
    GradOutputs,
    Inputs,
    Options,
    OutputFlags,
    Outputs,
    new_gradients,
    new_outputs,
)


class PreparedKernel(NamedTuple):
    """A kernel, for inputs of one signature."""

    launch: Launch
    options: Options
    shapes: dict[str, shapes.Shape]  # of the outputs
    cast_to: torch.dtype | None = None  # if the kernel casts its float32 inputs


def prepare(x: Inputs, options: Options, direct: bool) -> PreparedKernel:
    """For inputs that have passed a caller's checks."""
    launch = launchers.KERNELS[options.backend].launch_for(x, options, direct)
    return PreparedKernel(launch=launch, options=options, shapes=shapes.output_shapes(x))


def prepare_to_cast(x: Inputs, options: Options, dtype: torch.dtype) -> PreparedKernel:
    """The same, for the forward that only the C++ kernel has: see casts.py."""
    launch = launchers.cpp.CppLaunch(x, options, direct=True, cast_to=dtype)
    return PreparedKernel(launch, options, shapes.output_shapes(x), cast_to=dtype)


def _check_and_prepare(x: Inputs, options: Options, direct: bool) -> PreparedKernel:
    shapes.check_kernel_inputs(x, options)
    if (backend := launchers.KERNELS.get(options.backend)) is None:
        raise ValueError(f"there is no kernel {options.backend!r}")
    if obstacle := backend.obstacle(x.h.device):
        raise ValueError(f"backend {options.backend!r} cannot run: {obstacle.reason}")
    return prepare(x, options, direct)


def for_forward(x: Inputs, options: Options, direct: bool) -> PreparedKernel | None:
    """For inputs that nothing vouches for, such as a graph's. None if they are not readable."""
    if (described := signature(x)) is None or x.h.is_meta:
        return None
    key = "forward", described, options, direct
    return PLANS.get(key) or PLANS.keep(key, _check_and_prepare(x, options, direct))


def for_backward(
    x: Inputs, options: Options, saved: Outputs, grad_outputs: GradOutputs
) -> PreparedKernel | None:
    """The same. A saved tensor's .data may have been replaced since forward."""
    described: list[Signature | None] = [signature(x), signature(saved), signature(grad_outputs)]
    if None in described or x.h.is_meta:
        return None
    key = "backward", *described, options
    if (found := PLANS.get(key)) is None:
        found = _check_and_prepare(x, options, direct=False)
        narrow = saved.hidden is not None and saved.hidden.dtype == x.h.dtype == torch.bfloat16
        hidden_layout = launchers.KERNELS[options.backend].hidden_layout(x, narrow)
        shapes.check_backward(x, saved, grad_outputs, *hidden_layout)
        PLANS.keep(key, found)
    return found


def _empty(like: Tensor, shape: shapes.Shape) -> Tensor:
    """Torch reads these arguments in two thirds of the time that it takes over new_empty's."""
    if len(shape) == 3:
        return like.new_empty_strided(shape, (shape[1] * shape[2], shape[2], 1))
    return like.new_empty_strided(shape, (shape[1], 1) if len(shape) == 2 else (1,))


def empty_outputs(
    x: Inputs,
    options: Options,
    shape: dict[str, shapes.Shape],
    flags: OutputFlags,
    rounded_m: bool = False,
    narrow_hidden: bool = False,
    cast_to: torch.dtype | None = None,
) -> Outputs:
    """M is float32, or if `rounded_m` of h's dtype after any cast."""
    h = x.h if cast_to is None else x.h.new_empty(0, dtype=cast_to)
    as_h = rounded_m or h.dtype == torch.float32
    m = _empty(h, shape["m"]) if as_h else h.new_empty(shape["m"], dtype=torch.float32)
    if flags == M_ALONE:
        return new_outputs(m)
    wide = m if m.dtype == torch.float32 else h.new_empty(0, dtype=torch.float32)
    hidden = None
    if flags.hidden:
        hidden_shape, dtype = launchers.KERNELS[options.backend].hidden_layout(x, narrow_hidden)
        hidden = _empty(wide if dtype == torch.float32 else h, hidden_shape)
    return new_outputs(
        m=m,
        max=_empty(wide, shape["max"]) if flags.statistics else None,
        sum=_empty(wide, shape["sum"]) if flags.statistics else None,
        gram=_empty(wide, shape["gram"]) if flags.gram else None,
        scores=_empty(wide, shape["scores"]) if flags.scores else None,
        attention=_empty(h, shape["attention"]) if flags.attention else None,
        penalty=_empty(wide, shape["penalty"]) if flags.penalty else None,
        hidden=hidden,
    )


def empty_gradients(x: Inputs, needed: Collection[str], rounded: bool = False) -> Gradients:
    """The weights' are float32, or if `rounded` of their own dtype."""
    grads: dict[str, Tensor] = {}
    for name in needed:
        if name in ("scores", "attention"):
            grads[name] = x.h.new_empty((x.h.shape[0], x.r, x.h.shape[1]), dtype=torch.float32)
            continue
        t = getattr(x, name)
        widen = not rounded and name in WEIGHTS and t.dtype != torch.float32
        grads[name] = t.new_empty(t.shape, dtype=torch.float32) if widen else _empty(t, t.shape)
    return new_gradients(**grads)


def forward(
    prepared: PreparedKernel, x: Inputs, flags: OutputFlags, final_m: bool = False
) -> Outputs:
    """A `final_m` is read by no merge and no backward, so the kernel may round it to h's dtype."""
    launch = prepared.launch
    rounded_m = final_m and launch.rounds_m
    out = empty_outputs(
        x,
        prepared.options,
        prepared.shapes,
        flags,
        rounded_m,
        launch.narrow_hidden,
        prepared.cast_to,
    )
    launch.forward(x, out)
    return out


def backward(
    prepared: PreparedKernel,
    x: Inputs,
    saved: Outputs,
    grad_outputs: GradOutputs,
    needed: Collection[str],
    direct: bool,
) -> Gradients:
    """The op returns float32 for the weights. A direct call saves their casts where it can."""
    grads = empty_gradients(x, needed, rounded=direct and prepared.launch.rounds_gradients)
    prepared.launch.backward(x, saved, grad_outputs, grads)
    return grads
