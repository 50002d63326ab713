"""Forward's workspaces and launches."""

import torch
from torch import Tensor

from ..._ops.pool.types import Outputs
from .. import finish, merge, sweep, tiles
from . import products
from .call import Call, blocks
from .start import Arguments, Starter

HIDDEN, POOL = Starter(sweep.hidden_kernel), Starter(sweep.pool_kernel)
MERGE = Starter(merge.merge_kernel)
ATTENTION, PENALTY = Starter(finish.attention_kernel), Starter(finish.penalty_kernel)

PROGRAMS_PER_PROCESSOR = 4  # evens out ragged batches; the workspace grows with it, not with n
MOST_SHORT_WEIGHTS = 1 << 18  # that one program reads alone, while others would stand idle
_PARTS = {"part_m": "m", "part_max": "maximum", "part_sum": "total", "part_gram": "gram"}


def _stage_hidden(call: Call, a: Arguments) -> None:
    """Sets T, if it is to be written before the sweep, and writes it."""
    layer, a["t"] = call.layer, None
    weights = layer.d * layer.da * (2 if layer.gated else 1)
    wide = not layer.split and call.kinds["forward"] == "short" and weights > MOST_SHORT_WEIGHTS
    if not layer.many_hops and not wide:
        return
    if call.t_is_hidden and a["hidden"] is not None:
        a["t"], a["hidden"] = a["hidden"], None
    else:
        a["t"] = call.by_token(a["DA_ROW"])
    call.start_tiles(HIDDEN, "DA", "UNITS", a)


def _chunks(call: Call, a: Arguments) -> tuple[int, int]:
    """Sets the chunk. Returns the number of chunks, and of blocks of hops."""
    hop_blocks = blocks(a["R"], a["HOPS"])
    wanted = blocks(PROGRAMS_PER_PROCESSOR * call.processors, hop_blocks)
    a["chunk"] = a["TOKENS"] * blocks(call.parts(a["TOKENS"]), wanted)
    return call.parts(a["chunk"]), hop_blocks


def _sweep(call: Call, a: Arguments) -> None:
    """Fills those of m, maximum, total, gram, scores and hidden that are present."""
    _stage_hidden(call, a)
    (parts, hop_blocks), r = _chunks(call, a), a["R"]
    a["statistics"] = int(a["maximum"] is not None)
    if not a["statistics"]:  # a flag and any float32 pointer, as None would compile other binaries
        a["maximum"] = a["total"] = a["m"]
    if parts == call.sequences:
        for part, whole in _PARTS.items():
            a[part] = a[whole]
        POOL(parts * hop_blocks, a)
        return

    a["part_max"], a["part_sum"] = call.floats(parts, r), call.floats(parts, r)
    a["part_m"] = None if a["m"] is None else call.floats(parts, r, a["DV"])
    a["part_gram"] = None if a["gram"] is None else call.floats(parts, r, r)
    POOL(parts * hop_blocks, a | {"statistics": 1})
    a = a | tiles.summing(r * a["DV"], a["DV"], call.card.processors) | {"parts": parts}
    MERGE(call.sequences * r * (1 if a["m"] is None else blocks(a["DV"], a["COLUMNS"])), a)


def rebuilt(call: Call, hidden_shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The scores and the hidden layer, for a backward that was not given them."""
    scores, hidden = call.floats(call.batch, call.layer.r, call.n), call.workspace(hidden_shape)
    a = call.arguments("forward") | dict.fromkeys(_PARTS) | {"scores": scores, "hidden": hidden}
    _stage_hidden(call, a)
    parts, hop_blocks = _chunks(call, a)
    POOL(parts * hop_blocks, a | {"statistics": 0})
    return scores, hidden


def _penalty(call: Call, a: Arguments, gram: Tensor, penalty: Tensor) -> None:
    hops = tiles.within(tiles.MOST_HOPS, a["R"])
    hop_blocks = blocks(a["R"], hops)
    terms = penalty if hop_blocks == 1 else call.floats(call.sequences, hop_blocks)
    small = {"HOPS": hops, "num_warps": 4, "num_stages": 1, "maxnreg": None}
    PENALTY(call.sequences * hop_blocks, a | small | {"gram": gram, "penalty": terms})
    if hop_blocks > 1:
        torch.sum(terms, 1, out=penalty)
        if call.recorder is not None:
            call.recorder.only_kernels = False


def run(call: Call, out: Outputs) -> None:
    r, many_hops = call.layer.r, call.layer.many_hops
    scores, maximum, total, gram = out.scores, out.max, out.sum, out.gram
    second_pass = many_hops or out.attention is not None
    if second_pass and scores is None:
        scores = call.floats(call.batch, r, call.n)
    if second_pass and maximum is None:
        maximum, total = call.floats(call.sequences, r), call.floats(call.sequences, r)
    if out.penalty is not None and gram is None:
        gram = call.floats(call.sequences, r, r)

    a = call.arguments("forward")
    a["m"], a["gram"] = (None, None) if many_hops else (out.m, gram)
    a["maximum"], a["total"], a["scores"], a["hidden"] = maximum, total, scores, out.hidden
    _sweep(call, a)

    if second_pass:
        a["attention"] = out.attention
        a["exponentials"] = e = call.by_token(a["R_ROW"]) if many_hops else None
        small = {"TOKENS": 64, "HOPS": min(64, a["HOPS"]), "num_warps": 4, "maxnreg": None}
        call.start_tiles(ATTENTION, "R", "HOPS", a | small)
        if e is not None and total is not None:
            products.for_each_sequence(call, e, a["v"], out.m, total, None)
            if gram is not None:
                products.for_each_sequence(call, e, e, gram, total, total)
    if out.penalty is not None and gram is not None:
        _penalty(call, a, gram, out.penalty)
