"""Running a kernel: its launch, the memory that it writes, and the checks that guard it."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _backends
from .._backends.launch import Launch
from .._terms import shapes
from .._terms.inputs import WEIGHTS, Inputs, Options
from .._terms.outputs import (
    M_ALONE,
    Arriving,
    Gradients,
    Outputs,
    Wanted,
    new_gradients,
    new_outputs,
)
from .signature import Signature, Store, signature


class Ready(NamedTuple):
    """A kernel, for inputs of one signature."""

    launch: Launch
    options: Options
    shapes: dict[str, shapes.Shape]  # of the outputs


_checked: Store[Ready] = Store()


def make_ready(x: Inputs, options: Options, direct: bool) -> Ready:
    """For inputs that have passed a caller's checks."""
    launch = _backends.KERNELS[options.backend].launch_for(x, options, direct)
    return Ready(launch=launch, options=options, shapes=shapes.output_shapes(x))


def _check_and_ready(x: Inputs, options: Options, direct: bool) -> Ready:
    shapes.check_kernel_inputs(x, options)
    if (backend := _backends.KERNELS.get(options.backend)) is None:
        raise ValueError(f"there is no kernel {options.backend!r}")
    if obstacle := backend.obstacle(x.h.device):
        raise ValueError(f"backend {options.backend!r} cannot run: {obstacle.reason}")
    return make_ready(x, options, direct)


def for_forward(x: Inputs, options: Options, direct: bool) -> Ready | None:
    """For inputs that nothing vouches for, such as a graph's. None if they are not readable."""
    if (described := signature(x)) is None or x.h.is_meta:
        return None
    key = described, options, direct
    return _checked.get(key) or _checked.keep(key, _check_and_ready(x, options, direct))


def for_backward(x: Inputs, options: Options, saved: Outputs, arriving: Arriving) -> Ready | None:
    """The same. A saved tensor's .data may have been replaced since forward."""
    described: list[Signature | None] = [signature(x), signature(saved), signature(arriving)]
    if None in described or x.h.is_meta:
        return None
    key = *described, options
    if (found := _checked.get(key)) is None:
        found = _check_and_ready(x, options, direct=False)
        hidden_layout = _backends.KERNELS[options.backend].hidden_layout(x)
        shapes.check_backward(x, saved, arriving, *hidden_layout)
        _checked.keep(key, found)
    return found


def _empty(like: Tensor, shape: shapes.Shape) -> Tensor:
    """Torch reads these arguments in two thirds of the time that it takes over new_empty's."""
    if len(shape) == 3:
        return like.new_empty_strided(shape, (shape[1] * shape[2], shape[2], 1))
    return like.new_empty_strided(shape, (shape[1], 1) if len(shape) == 2 else (1,))


def empty_outputs(
    x: Inputs, options: Options, shape: dict[str, shapes.Shape], wanted: Wanted
) -> Outputs:
    h = x.h
    single = h.dtype == torch.float32
    m = _empty(h, shape["m"]) if single else h.new_empty(shape["m"], dtype=torch.float32)
    if wanted == M_ALONE:
        return new_outputs(m)
    hidden = None
    if wanted.hidden:
        hidden_shape, dtype = _backends.KERNELS[options.backend].hidden_layout(x)
        hidden = _empty(m if dtype == torch.float32 else h, hidden_shape)
    return new_outputs(
        m=m,
        max=_empty(m, shape["max"]) if wanted.statistics else None,
        sum=_empty(m, shape["sum"]) if wanted.statistics else None,
        gram=_empty(m, shape["gram"]) if wanted.gram else None,
        scores=_empty(m, shape["scores"]) if wanted.scores else None,
        attention=_empty(h, shape["attention"]) if wanted.attention else None,
        penalty=_empty(m, shape["penalty"]) if wanted.penalty else None,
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


def forward(ready: Ready, x: Inputs, wanted: Wanted) -> Outputs:
    out = empty_outputs(x, ready.options, ready.shapes, wanted)
    ready.launch.forward(x, out)
    return out


def backward(
    ready: Ready,
    x: Inputs,
    saved: Outputs,
    arriving: Arriving,
    needed: Collection[str],
    direct: bool,
) -> Gradients:
    """The op returns float32 for the weights. A direct call saves their casts where it can."""
    grads = empty_gradients(x, needed, rounded=direct and ready.launch.ROUNDS_GRADIENTS)
    ready.launch.backward(x, saved, arriving, grads)
    return grads
