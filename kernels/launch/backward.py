"""Backward's workspaces and launches."""

import torch

from ..._terms.outputs import Arriving, Gradients, Outputs
from .. import finish, gradients, layout, tiles
from . import forward, products
from .call import Call, any_present, dense
from .start import Arguments, Starter

DELTA = Starter(finish.delta_kernel)
SCORE_GRADIENT = Starter(gradients.score_gradient_kernel)
HIDDEN_GRADIENT = Starter(gradients.hidden_gradient_kernel)
INPUT_GRADIENT = Starter(gradients.input_gradient_kernel)


def _given(call: Call, saved: Outputs, arriving: Arriving, needs_hidden: bool) -> Arguments:
    scores, hidden = dense(saved.scores), dense(saved.hidden)
    if scores is None or (hidden is None and needs_hidden):
        scores, hidden = forward.rebuilt(call, layout.hidden_shape(call.x))
    return {
        "scores": scores,
        "hidden": hidden,
        "m": dense(saved.m),
        "maximum": dense(saved.max),
        "total": dense(saved.sum),
        "gram": dense(saved.gram),
        "dm": None if call.detached else dense(arriving.dm),
        "dsum": dense(arriving.dsum),
        "dgram": dense(arriving.dgram),
        "dscores": dense(arriving.dscores),
        "dattention": dense(arriving.dattention),
        "dpenalty": dense(arriving.dpenalty),
    }


def _delta(call: Call, a: Arguments) -> None:
    """Sets δ and Q, and writes them."""
    r = a["R"]
    a["delta"] = call.floats(call.sequences, r)
    if any_present(a["dgram"], a["dpenalty"]):
        a["q"] = call.workspace((call.sequences, r, r))
    step = 2048 if a["dattention"] is not None else tiles.within(1024, a["DV"], least=128)
    DELTA(call.sequences * r, a | {"STEP": step, "num_warps": 4, "num_stages": 1})


def run(call: Call, saved: Outputs, arriving: Arriving, grads: Gradients) -> None:
    x, split = call.x, call.layer.split
    first = products.Results(grads.w1, grads.b1, grads.gate_weight, grads.gate_bias)
    second = products.Results(grads.w2, grads.b2)
    wants_dz = any_present(grads.h, grads.gate, *first)
    wants_ds, wants_weights = wants_dz or any_present(*second), any_present(*first, *second)
    dpooled = grads.h if x.values is None else grads.values

    stops_early = any_present(grads.scores, grads.attention)
    a = call.arguments("backward") | _given(call, saved, arriving, not stops_early)
    a["delta"] = a["q"] = None
    needs_q = stops_early and any_present(arriving.dgram, arriving.dpenalty)
    if wants_ds or grads.scores is not None or needs_q:
        _delta(call, a)

    a["grad_scores"], a["grad_attention"] = grads.scores, grads.attention
    a["attention"] = None if dpooled is None else call.by_token(a["R_ROW"])
    a["ds"] = call.by_token(a["R_ROW"]) if wants_ds else None
    a["real_rows"] = real_rows = None
    if wants_weights and any_present(x.lengths, x.cu_seqlens):
        a["real_rows"] = real_rows = call.workspace((call.batch, call.n), torch.bool)
    call.start_tiles(SCORE_GRADIENT, "R", "HOPS", a)
    if stops_early:
        return

    hidden, a["dm"] = a["hidden"].view(call.batch, call.n, -1), dense(arriving.dm)
    a["dz"] = call.by_token(hidden.shape[2]) if wants_dz and not split else None
    a["dprojection"], a["dgate"] = grads.h if split else None, grads.gate
    a["t"] = None if call.t_is_hidden or grads.w2 is None else call.by_token(a["DA_ROW"])
    if wants_dz or a["t"] is not None:
        call.start_tiles(HIDDEN_GRADIENT, "DA", "UNITS", a)

    if grads.h is not None and not split:
        terms = {"attention": a["attention"] if x.values is None else None}
        _input_gradient(call, a | terms | {"dx": grads.h})
    if grads.values is not None:
        _input_gradient(call, a | {"dz": None, "dx": grads.values})

    real_rows = a["mask"] if real_rows is None else real_rows
    if any_present(*second):
        t = hidden if a["t"] is None else a["t"]
        products.for_a_layer(call, a["ds"], t, real_rows, second, first=False)
    if any_present(*first):
        products.for_a_layer(call, a["dz"], a["h"], real_rows, first, first=True)


def _input_gradient(call: Call, a: Arguments) -> None:
    a["WIDTH"] = a["dx"].shape[2]
    if a["GATED"] and a["dz"] is not None:  # two products share the shared memory of one
        a["DEPTH"] = max(16, a["DEPTH"] // 2)
    call.start_tiles(INPUT_GRADIENT, "WIDTH", "COLUMNS", a)
