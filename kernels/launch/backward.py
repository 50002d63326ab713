"""Backward's workspaces and launches."""

import torch

from ..._ops.pool.types import Gradients, GradOutputs, Outputs
from .. import gradients, layout, tiles, whole_sequence
from . import forward, matmul
from .cached_kernel import Arguments, CachedKernel
from .context import Context, aligned, any_present

DELTA = CachedKernel(whole_sequence.delta_kernel)
SCORE_GRADIENT = CachedKernel(gradients.score_gradient_kernel)
HIDDEN_GRADIENT = CachedKernel(gradients.hidden_gradient_kernel)
INPUT_GRADIENT = CachedKernel(gradients.input_gradient_kernel)

# What delta_kernel and score_gradient_kernel may write. A call sets those that it needs.
_NOT_WRITTEN = dict.fromkeys(
    ("delta", "q", "attention", "ds", "real_rows", "grad_scores", "grad_attention")
)


def _given(
    ctx: Context, saved: Outputs, grad_outputs: GradOutputs, needs_hidden: bool
) -> Arguments:
    scores, hidden = aligned(saved.scores), aligned(saved.hidden)
    if scores is None or (hidden is None and needs_hidden):
        scores, hidden = forward.recompute(ctx, layout.hidden_shape(ctx.x))
    return {
        "scores": scores,
        "hidden": hidden,
        "m": aligned(saved.m),
        "maximum": aligned(saved.max),
        "total": aligned(saved.sum),
        "gram": aligned(saved.gram),
        "dm": None if ctx.dm_to_values_only else aligned(grad_outputs.dm),
        "dsum": aligned(grad_outputs.dsum),
        "dgram": aligned(grad_outputs.dgram),
        "dscores": aligned(grad_outputs.dscores),
        "dattention": aligned(grad_outputs.dattention),
        "dpenalty": aligned(grad_outputs.dpenalty),
    }


def _delta(ctx: Context, a: Arguments, db2: torch.Tensor | None) -> None:
    """Sets δ and Q, and writes them and b2's gradient."""
    r = a["R"]
    a["delta"] = ctx.empty32(ctx.sequences, r)
    if any_present(a["dgram"], a["dpenalty"]):
        a["q"] = ctx.empty((ctx.sequences, r, r))
    a["part_db2"] = None if db2 is None else ctx.empty32(ctx.sequences, r)
    reads_tokens = any_present(a["dattention"], None if db2 is None else a["dscores"])
    step = 2048 if reads_tokens else tiles.tile_size(1024, a["DV"], least=128)
    warps = 4
    if ctx.setup.short_sequences:  # many programs with little to do
        step, warps = min(step, 256), 1
    DELTA(ctx.sequences * r, a | {"STEP": step, "num_warps": warps, "num_stages": 1})
    if db2 is not None:
        matmul.sum_rows(ctx, a["part_db2"], db2)


def _to_attention(ctx: Context, a: Arguments, result: torch.Tensor) -> None:
    if any_present(a["dgram"], a["dpenalty"]):  # for Q
        _delta(ctx, a, None)
    ctx.launch_tiles(SCORE_GRADIENT, "R", "HOPS", a | {"grad_attention": result})


def _to_scores(ctx: Context, a: Arguments, result: torch.Tensor) -> None:
    # A later call sums these rows for b2, and they must cancel. In TF32 they do only if δ comes
    # from the same rounded products as dA, so dA is written first.
    by_matmul = "dm", "dgram", "dpenalty"
    rounds = ctx.tf32 and a["PRECISION"] != "scalar" and any_present(*map(a.get, by_matmul))
    if rounds and a["dattention"] is None:
        dattention = ctx.empty32(*result.shape)
        _to_attention(ctx, a, dattention)
        a = a | dict.fromkeys((*by_matmul, "q")) | {"dattention": dattention}
    _delta(ctx, a, None)
    ctx.launch_tiles(SCORE_GRADIENT, "R", "HOPS", a | {"grad_scores": result})


def run(ctx: Context, saved: Outputs, grad_outputs: GradOutputs, grads: Gradients) -> None:
    stops_early = any_present(grads.scores, grads.attention)
    a = ctx.arguments("backward") | _given(ctx, saved, grad_outputs, not stops_early) | _NOT_WRITTEN
    if grads.scores is not None:
        _to_scores(ctx, a, grads.scores)
    elif grads.attention is not None:
        _to_attention(ctx, a, grads.attention)
    else:
        _to_inputs(ctx, a, grad_outputs, grads)


def _to_inputs(ctx: Context, a: Arguments, grad_outputs: GradOutputs, grads: Gradients) -> None:
    x, split = ctx.x, ctx.layer.split
    first = matmul.MatmulOutputs(grads.w1, grads.b1, grads.gate_weight, grads.gate_bias)
    wants_dz = any_present(grads.h, grads.gate, *first)
    wants_ds, wants_weights = wants_dz or grads.w2 is not None, any_present(grads.w2, *first)
    dpooled = grads.h if x.values is None else grads.values

    if wants_ds or grads.b2 is not None:
        _delta(ctx, a, grads.b2)
    a["attention"] = None if dpooled is None else ctx.empty_by_token(a["R_ROW"])
    a["ds"] = ctx.empty_by_token(a["R_ROW"]) if wants_ds else None
    if wants_weights and any_present(x.lengths, x.cu_seqlens):
        a["real_rows"] = ctx.empty((ctx.batch, ctx.n), torch.bool)
    if any_present(a["attention"], a["ds"]):
        ctx.launch_tiles(SCORE_GRADIENT, "R", "HOPS", a)

    hidden, a["dm"] = a["hidden"].view(ctx.batch, ctx.n, -1), aligned(grad_outputs.dm)
    a["dz"] = ctx.empty_by_token(hidden.shape[2]) if wants_dz and not split else None
    a["dprojection"], a["dgate"] = grads.h if split else None, grads.gate
    a["t"] = None if ctx.t_is_hidden or grads.w2 is None else ctx.empty_by_token(a["DA_ROW"])
    if wants_dz or a["t"] is not None:
        ctx.launch_tiles(HIDDEN_GRADIENT, "DA", "UNITS", a)

    if grads.h is not None and not split:
        if x.values is not None:
            _input_gradient_via_w1(ctx, a, grads.h, addend=None)
        elif ctx.setup.dh_in_two_steps:
            _input_gradient(ctx, a | {"dz": None}, grads.h)
            _input_gradient_via_w1(ctx, a, grads.h, addend=grads.h)
        else:
            _input_gradient(ctx, a, grads.h)
    if grads.values is not None:
        _input_gradient(ctx, a | {"dz": None}, grads.values)

    real_rows = a["mask"] if a["real_rows"] is None else a["real_rows"]
    if grads.w2 is not None:
        t, second = hidden if a["t"] is None else a["t"], matmul.MatmulOutputs(grads.w2)
        matmul.weight_gradients(ctx, a["ds"], t, real_rows, second, first=False)
    if any_present(*first):
        matmul.weight_gradients(ctx, a["dz"], a["h"], real_rows, first, first=True)


def _input_gradient(ctx: Context, a: Arguments, dx: torch.Tensor) -> None:
    """dx = Aᵀ dM, plus dZ w1 if there is a dZ."""
    a = a | {"dx": dx, "WIDTH": dx.shape[2], "addend": None}
    ctx.launch_tiles(INPUT_GRADIENT, "WIDTH", "COLUMNS", a)


def _input_gradient_via_w1(
    ctx: Context, a: Arguments, dh: torch.Tensor, addend: torch.Tensor | None
) -> None:
    """dh = dZ w1 + addend."""
    a = a | ctx.arguments("backward", by_sequence=False)
    a |= {"dx": dh, "WIDTH": dh.shape[2], "addend": addend, "attention": None}
    ctx.launch_rows(INPUT_GRADIENT, "WIDTH", "COLUMNS", a)
