"""Backward's workspaces and launches."""

import torch

from ..._ops.pool.types import Gradients, GradOutputs, Outputs
from .. import finish, gradients, layout, tiles
from . import forward, products
from .call import Call, any_present, dense
from .start import Arguments, Starter

DELTA = Starter(finish.delta_kernel)
SCORE_GRADIENT = Starter(gradients.score_gradient_kernel)
HIDDEN_GRADIENT = Starter(gradients.hidden_gradient_kernel)
INPUT_GRADIENT = Starter(gradients.input_gradient_kernel)

# What delta_kernel and score_gradient_kernel may write. A call sets those that it needs.
_NOT_WRITTEN = dict.fromkeys(
    ("delta", "q", "attention", "ds", "real_rows", "grad_scores", "grad_attention")
)


def _given(call: Call, saved: Outputs, grad_outputs: GradOutputs, needs_hidden: bool) -> Arguments:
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
        "dm": None if call.dm_to_values_only else dense(grad_outputs.dm),
        "dsum": dense(grad_outputs.dsum),
        "dgram": dense(grad_outputs.dgram),
        "dscores": dense(grad_outputs.dscores),
        "dattention": dense(grad_outputs.dattention),
        "dpenalty": dense(grad_outputs.dpenalty),
    }


def _delta(call: Call, a: Arguments, db2: torch.Tensor | None) -> None:
    """Sets δ and Q, and writes them and b2's gradient."""
    r = a["R"]
    a["delta"] = call.floats(call.sequences, r)
    if any_present(a["dgram"], a["dpenalty"]):
        a["q"] = call.workspace((call.sequences, r, r))
    a["part_db2"] = None if db2 is None else call.floats(call.sequences, r)
    reads_tokens = any_present(a["dattention"], None if db2 is None else a["dscores"])
    step = 2048 if reads_tokens else tiles.within(1024, a["DV"], least=128)
    DELTA(call.sequences * r, a | {"STEP": step, "num_warps": 4, "num_stages": 1})
    if db2 is not None:
        products.sum_rows(call, a["part_db2"], db2)


def _to_attention(call: Call, a: Arguments, result: torch.Tensor) -> None:
    if any_present(a["dgram"], a["dpenalty"]):  # for Q
        _delta(call, a, None)
    call.start_tiles(SCORE_GRADIENT, "R", "HOPS", a | {"grad_attention": result})


def _to_scores(call: Call, a: Arguments, result: torch.Tensor) -> None:
    # A later call sums these rows for b2, and they must cancel. In TF32 they do only if δ comes
    # from the same rounded products as dA, so dA is written first.
    products_of = "dm", "dgram", "dpenalty"
    rounds = a["PRECISION"] == "tf32" and any_present(*map(a.get, products_of))
    if rounds and a["dattention"] is None:
        dattention = call.floats(*result.shape)
        _to_attention(call, a, dattention)
        a = a | dict.fromkeys((*products_of, "q")) | {"dattention": dattention}
    _delta(call, a, None)
    call.start_tiles(SCORE_GRADIENT, "R", "HOPS", a | {"grad_scores": result})


def run(call: Call, saved: Outputs, grad_outputs: GradOutputs, grads: Gradients) -> None:
    stops_early = any_present(grads.scores, grads.attention)
    a = (
        call.arguments("backward")
        | _given(call, saved, grad_outputs, not stops_early)
        | _NOT_WRITTEN
    )
    if grads.scores is not None:
        _to_scores(call, a, grads.scores)
    elif grads.attention is not None:
        _to_attention(call, a, grads.attention)
    else:
        _to_inputs(call, a, grad_outputs, grads)


def _to_inputs(call: Call, a: Arguments, grad_outputs: GradOutputs, grads: Gradients) -> None:
    x, split = call.x, call.layer.split
    first = products.Results(grads.w1, grads.b1, grads.gate_weight, grads.gate_bias)
    wants_dz = any_present(grads.h, grads.gate, *first)
    wants_ds, wants_weights = wants_dz or grads.w2 is not None, any_present(grads.w2, *first)
    dpooled = grads.h if x.values is None else grads.values

    if wants_ds or grads.b2 is not None:
        _delta(call, a, grads.b2)
    a["attention"] = None if dpooled is None else call.by_token(a["R_ROW"])
    a["ds"] = call.by_token(a["R_ROW"]) if wants_ds else None
    if wants_weights and any_present(x.lengths, x.cu_seqlens):
        a["real_rows"] = call.workspace((call.batch, call.n), torch.bool)
    if any_present(a["attention"], a["ds"]):
        call.start_tiles(SCORE_GRADIENT, "R", "HOPS", a)

    hidden, a["dm"] = a["hidden"].view(call.batch, call.n, -1), dense(grad_outputs.dm)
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

    real_rows = a["mask"] if a["real_rows"] is None else a["real_rows"]
    if grads.w2 is not None:
        t, second = hidden if a["t"] is None else a["t"], products.Results(grads.w2)
        products.for_a_layer(call, a["ds"], t, real_rows, second, first=False)
    if any_present(*first):
        products.for_a_layer(call, a["dz"], a["h"], real_rows, first, first=True)


def _input_gradient(call: Call, a: Arguments) -> None:
    a["WIDTH"] = a["dx"].shape[2]
    call.start_tiles(INPUT_GRADIENT, "WIDTH", "COLUMNS", a)
