"""The public function."""

from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..._core import checks, tracing
from ..._core.padding import Bounds, as_tensor, is_jagged
from ..._core.torch_private import fx_tracing
from . import padding
from .call import call_pool
from .types import new_inputs, new_request


class _Keywords(TypedDict, total=False):
    """Those that do not change the type of the result."""

    mask: Tensor | None
    lengths: Bounds | None
    cu_seqlens: Bounds | None
    values: Tensor | None
    gate_weight: Tensor | None
    gate_bias: Tensor | None
    activation: str
    dropout_p: float
    recompute: bool
    backend: str
    precision: str


@overload
def attention_pool(
    h: Tensor,
    w1: Tensor,
    w2: Tensor,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    *,
    return_attention: Literal[False] = False,
    return_penalty: Literal[False] = False,
    return_scores: Literal[False] = False,
    **others: Unpack[_Keywords],
) -> Tensor: ...
@overload
def attention_pool(
    h: Tensor,
    w1: Tensor,
    w2: Tensor,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    *,
    return_attention: Literal[True],
    return_penalty: bool = False,
    return_scores: bool = False,
    **others: Unpack[_Keywords],
) -> tuple[Tensor, ...]: ...
@overload
def attention_pool(
    h: Tensor,
    w1: Tensor,
    w2: Tensor,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    *,
    return_attention: bool = False,
    return_penalty: Literal[True],
    return_scores: bool = False,
    **others: Unpack[_Keywords],
) -> tuple[Tensor, ...]: ...
@overload
def attention_pool(
    h: Tensor,
    w1: Tensor,
    w2: Tensor,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    *,
    return_attention: bool = False,
    return_penalty: bool = False,
    return_scores: Literal[True],
    **others: Unpack[_Keywords],
) -> tuple[Tensor, ...]: ...
@overload
def attention_pool(
    h: Tensor,
    w1: Tensor,
    w2: Tensor,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    *,
    return_attention: bool = False,
    return_penalty: bool = False,
    return_scores: bool = False,
    **others: Unpack[_Keywords],
) -> Tensor | tuple[Tensor, ...]: ...
def attention_pool(
    h: Tensor,
    w1: Tensor,
    w2: Tensor,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    lengths: Bounds | None = None,
    cu_seqlens: Bounds | None = None,
    values: Tensor | None = None,
    gate_weight: Tensor | None = None,
    gate_bias: Tensor | None = None,
    activation: str = "tanh",
    dropout_p: float = 0.0,
    return_attention: bool = False,
    return_penalty: bool = False,
    return_scores: bool = False,
    recompute: bool = False,
    backend: str = "auto",
    precision: str = "auto",
) -> Any:
    """Pools tokens into r rows: ``A = softmax(w2 tanh(w1 hᵀ + b1) + b2)`` and ``M = A h``.

    Args:
        h: ``[B, n, d]``, or ``[n, d]`` for outputs with no batch axis. Any strides. A jagged
            nested tensor gives what its tokens and ``cu_seqlens`` would.
        w1, w2, b1, b2: ``[da, d]``, ``[r, da]``, ``[da]`` and ``[r]``.
        mask: h's shape without its last axis, bool or integer; nonzero marks a real token.
        lengths: ``[B]`` counts of leading real tokens, in place of a mask.
        cu_seqlens: ``[B + 1]`` offsets into a packed ``h [total, d]``, in place of a mask.
            Attention and scores are then ``[r, total]``.
        values: pooled in place of h, which is then only scored. Any last axis.
        gate_weight, gate_bias: the hidden layer times ``sigmoid(gate_weight hᵀ + gate_bias)``.
        activation: ``"tanh"``, ``"relu"`` or ``"gelu"``.
        dropout_p: on the hidden layer, and on the gate independently. Always applied.
        return_attention, return_penalty, return_scores: add ``A [B, r, n]``,
            ``‖A Aᵀ − I‖² [B]`` and ``S [B, r, n]`` to the result, in that order.
        recompute: backward rebuilds the hidden layer, for less memory and a third more arithmetic.
        backend: ``"auto"``, or ``"cpp"``, ``"triton"`` or ``"reference"``, which run or raise.
        precision: ``"tf32"`` allows faster products, as accurate as TF32, on a CPU too.

    Returns:
        ``M [B, r, d]``, or with any ``return_*`` flag a tuple of M and what was asked for.
    """
    if torch.compiler.is_compiling():
        if tracing.must_leave_the_graph(h, return_attention, return_scores):
            return tracing.between_graphs(attention_pool, dict(locals()))
    elif fx_tracing() and (node := tracing.recorded(attention_pool, dict(locals()))) is not None:
        return node
    if type(dropout_p) is not float or dropout_p != 0:
        checks.probability("dropout_p", dropout_p)
    x = new_inputs(
        h=h,
        w1=w1,
        w2=w2,
        b1=b1,
        b2=b2,
        gate_weight=gate_weight,
        gate_bias=gate_bias,
        values=values,
        mask=mask,
        lengths=None if lengths is None else as_tensor("lengths", lengths),
        cu_seqlens=None if cu_seqlens is None else as_tensor("cu_seqlens", cu_seqlens),
    )
    if type(h) is not Tensor and is_jagged(h):
        x = padding.flattened(x, trim=return_attention or return_scores)
    request = new_request(
        backend=backend,
        activation=activation,
        precision=precision,
        hidden_dropout=dropout_p,
        recompute=bool(recompute),
        attention=bool(return_attention),
        penalty=bool(return_penalty),
        scores=bool(return_scores),
    )
    return call_pool(x, request)


attention_pool.__module__ = "sase_fast"
