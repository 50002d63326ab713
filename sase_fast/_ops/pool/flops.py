"""What FlopCounterMode counts for the ops: the products of a hand-written pooler, padding included.

Under backend="auto" its hooks bring the plain route, whose products it counts by itself.
"""

from typing import Any

from ..._core import torch_private
from ..._core.records import pick
from .ops import POOL, POOL_BACKWARD, POOL_BACKWARD_TO
from .types import DIFFERENTIABLE, Inputs


def _forward(*args: Any, **_: Any) -> int:
    named = POOL.named(args)
    x = pick(Inputs, named)
    batch, n, d = x.h.shape
    projection = 0 if x.w1 is None else d * x.da * (2 if x.gated else 1)
    gram = x.r * x.r if named["gram"] or named["penalty"] else 0
    return 2 * batch * n * (projection + x.r * (x.da + x.pooled.shape[2]) + gram)


def _backward(*args: Any, **_: Any) -> int:
    named = POOL_BACKWARD.named(args)
    x = pick(Inputs, named)
    needed = {name for name, need in zip(DIFFERENTIABLE, named["needed"], strict=True) if need}
    batch, n, d = x.h.shape
    # Each product is made once more for each of its operands that has a gradient.
    ds, dt = bool(needed - {"values"}), bool(needed - {"values", "w2", "b2"})
    projections = len(needed & {"w1", "gate_weight"})
    if "h" in needed and x.w1 is not None:
        projections += 2 if x.gated else 1
    scorings = dt + ("w2" in needed)
    poolings = (ds and not named.get("dm_to_values_only")) + (
        ("h" if x.values is None else "values") in needed
    )
    grams = 2 if ds and (named["dgram"] is not None or named["dpenalty"] is not None) else 0
    by_hop = scorings * x.da + poolings * x.pooled.shape[2] + grams * x.r
    return 2 * batch * n * (projections * d * x.da + x.r * by_hop)


def _backward_to(*args: Any, **_: Any) -> int:
    named = POOL_BACKWARD_TO.named(args)
    x = pick(Inputs, named)
    pooling = 0 if named["dm_to_values_only"] else x.pooled.shape[2]
    grams = 0 if named["dpenalty"] is None else 2 * x.r
    return 2 * x.h.shape[0] * x.h.shape[1] * x.r * (pooling + grams)


def tell_counters() -> None:
    """Those that are counting now. Registering for all would import Triton with the package."""
    for formulas in torch_private.formulas_of_flop_counters():
        formulas.setdefault(POOL.overload.overloadpacket, _forward)
        formulas.setdefault(POOL_BACKWARD.overload.overloadpacket, _backward)
        formulas.setdefault(POOL_BACKWARD_TO.overload.overloadpacket, _backward_to)
