"""The ops `pool` and `pool_backward`, which stored programs call. Today's ops do their work."""

from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._terms.outputs import DIFFERENTIABLE, Gradients, Outputs
from .._terms.partial import nonzero_sum
from .library import LIBRARY, Op
from .registration import POOL, POOL_BACKWARD

_INPUTS = (
    "Tensor h, Tensor w1, Tensor w2, Tensor? b1, Tensor? b2, Tensor? wg, Tensor? bg, "
    "Tensor? values, Tensor? mask, Tensor? offsets, Tensor? seeds, Tensor? shift, "
    "bool relu, int input_drop, int hidden_drop, str backend"
)
_GRADIENTS = ("h", "w1", "w2", "b1", "b2", "gate_weight", "gate_bias", "values")
_RENAMED = {"wg": "gate_weight", "bg": "gate_bias", "offsets": "cu_seqlens"}

_POOL = Op(
    "pool",
    f"{_INPUTS}, bool gram, bool scores, bool hidden",
    "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
_POOL_BACKWARD = Op(
    "pool_backward",
    f"{_INPUTS}, Tensor max, Tensor sum, Tensor? scores, Tensor? hidden, "
    "Tensor dm, Tensor? q, Tensor delta, Tensor? dscores, bool[] needed",
    "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)


def _renamed(op: Op, args: tuple[Any, ...]) -> dict[str, Any]:
    named = {_RENAMED.get(name, name): value for name, value in op.named(args).items()}
    return named | {"gate": None, "lengths": None, "auto": False}


def _pool(*args: Any) -> tuple[Tensor | None, ...]:
    out = Outputs(*POOL.overload(**_renamed(_POOL, args), attention=False, penalty=False))
    return out.m, out.max, out.sum, out.gram, out.scores, out.hidden


def _pool_backward(*args: Any) -> tuple[Tensor, ...]:
    named = _renamed(_POOL_BACKWARD, args)
    q, delta = named.pop("q"), named.pop("delta")
    needed = [
        name
        for name, need in zip(_GRADIENTS, named.pop("needed"), strict=True)
        if need and named[name] is not None
    ]
    # Its caller brings Q and δ. With M and G at zero, these gradients give the same two.
    returned = POOL_BACKWARD.overload(
        **named,
        m=torch.zeros_like(named["dm"]),
        gram=None if q is None else torch.zeros_like(q),
        dgram=None if q is None else q / 2,
        dsum=-delta / nonzero_sum(named["sum"]),
        dattention=None,
        dpenalty=None,
        needed=[name in needed for name in DIFFERENTIABLE],
    )
    return tuple(getattr(Gradients(*returned), name) for name in _GRADIENTS)


for _op, _body in ((_POOL, _pool), (_POOL_BACKWARD, _pool_backward)):
    LIBRARY.impl(_op.name, _body, "CompositeImplicitAutograd")
    _torch.vmap_through(LIBRARY, _op.name, _body)
