"""Forward's workspaces and launches."""

import torch
from torch import Tensor

from ..._ops.pool.types import Inputs, Outputs
from .. import layers, merge, pool, tiles, whole_sequence
from . import matmul
from .cached_kernel import Arguments, CachedKernel
from .context import Context, Setup, ceil_div, parts_of

HIDDEN, SCORE = CachedKernel(layers.hidden_kernel), CachedKernel(layers.score_kernel)
POOL, MERGE = CachedKernel(pool.pool_kernel), CachedKernel(merge.merge_kernel)
ATTENTION = CachedKernel(whole_sequence.attention_kernel)
PENALTY = CachedKernel(whole_sequence.penalty_kernel)

PROGRAMS_PER_PROCESSOR = 4  # evens out ragged batches; the partial results grow with it, not with n
_PARTS = {"part_m": "m", "part_max": "maximum", "part_sum": "total", "part_gram": "gram"}


def _stage_hidden(ctx: Context, a: Arguments) -> None:
    """Sets T, if it is to be written before pool_kernel, and writes it."""
    a["t"] = None
    if "hidden" not in ctx.setup.kinds:
        return
    if ctx.t_is_hidden and a["hidden"] is not None:
        a["t"], a["hidden"] = a["hidden"], None
    else:
        a["t"] = ctx.empty_by_token(a["DA_ROW"])
    ctx.launch_rows(HIDDEN, "DA", "UNITS", a | ctx.arguments("hidden", by_sequence=False))


def _chunk(x: Inputs, setup: Setup) -> int:
    """The tokens of one program."""
    tile = setup.row("forward").tokens
    if setup.layer.many_hops:
        return tile
    return tile * ceil_div(parts_of(x, tile), PROGRAMS_PER_PROCESSOR * setup.processors)


def fits_one_tile(x: Inputs, setup: Setup) -> bool:
    """Whether every sequence does. A packed batch's lengths are not known on the host."""
    return x.cu_seqlens is None and x.h.shape[1] <= setup.row("forward").tokens


def rounds_m_for_free(x: Inputs, setup: Setup) -> bool:
    """pool_kernel adds up its tiles in a float32 M. A merge or a product after it can round M."""
    merges = parts_of(x, _chunk(x, setup)) > x.sequences
    return setup.layer.many_hops or merges or fits_one_tile(x, setup)


def _over_chunks(ctx: Context, a: Arguments) -> None:
    if ctx.layer.many_hops:
        ctx.launch_tiles(SCORE, "R", "HOPS", a)
    else:
        POOL(parts_of(ctx.x, a["chunk"]), a)


def _pool(ctx: Context, a: Arguments) -> None:
    """Fills those of m, maximum, total, gram, scores and hidden that are present."""
    _stage_hidden(ctx, a)
    a["chunk"] = _chunk(ctx.x, ctx.setup)
    parts, r, m = parts_of(ctx.x, a["chunk"]), a["R"], a["m"]
    rounded = m is not None and m.dtype != torch.float32
    merges = parts > ctx.sequences or (rounded and not fits_one_tile(ctx.x, ctx.setup))
    if merges:
        a["part_max"], a["part_sum"] = ctx.empty32(parts, r), ctx.empty32(parts, r)
        a["part_m"] = None if m is None else ctx.empty32(parts, r, a["DV"])
        a["part_gram"] = None if a["gram"] is None else ctx.empty32(parts, r, r)
    a["statistics"] = int(a["maximum"] is not None)
    if not a["statistics"] and (merges or not rounded):
        # A flag and any float32 pointer, so that calls with and without them share their binaries.
        a["maximum"] = a["total"] = a["part_m"] if merges else m
    if not merges:
        _over_chunks(ctx, a | {part: a[whole] for part, whole in _PARTS.items()})
        return
    _over_chunks(ctx, a | {"statistics": 1})
    a = a | tiles.reduction_options(ctx.setup.merge_columns) | {"parts": parts}
    MERGE(ctx.sequences * r * (1 if m is None else ceil_div(a["DV"], a["COLUMNS"])), a)


def recompute(ctx: Context, hidden_shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The scores and the hidden layer, for a backward that was not given them."""
    scores, hidden = ctx.empty32(ctx.batch, ctx.layer.r, ctx.n), ctx.empty(hidden_shape)
    a = ctx.arguments("forward") | dict.fromkeys(_PARTS) | {"scores": scores, "hidden": hidden}
    _stage_hidden(ctx, a)
    _over_chunks(ctx, a | {"chunk": _chunk(ctx.x, ctx.setup), "statistics": 0})
    return scores, hidden


def _penalty(ctx: Context, a: Arguments, gram: Tensor, penalty: Tensor) -> None:
    hops = tiles.tile_size(tiles.MAX_HOPS, a["R"])
    hop_blocks = ceil_div(a["R"], hops)
    terms = penalty if hop_blocks == 1 else ctx.empty32(ctx.sequences, hop_blocks)
    small = {"HOPS": hops, "num_warps": 4, "num_stages": 1, "maxnreg": None}
    PENALTY(ctx.sequences * hop_blocks, a | small | {"gram": gram, "penalty": terms})
    if hop_blocks > 1:
        torch.sum(terms, 1, out=penalty)
        if ctx.recorder is not None:
            ctx.recorder.only_kernels = False


def run(ctx: Context, out: Outputs) -> None:
    r, many_hops = ctx.layer.r, ctx.layer.many_hops
    scores, maximum, total, gram = out.scores, out.max, out.sum, out.gram
    second_pass = many_hops or out.attention is not None
    if second_pass and scores is None:
        scores = ctx.empty32(ctx.batch, r, ctx.n)
    if second_pass and maximum is None:
        maximum, total = ctx.empty32(ctx.sequences, r), ctx.empty32(ctx.sequences, r)
    if out.penalty is not None and gram is None:
        gram = ctx.empty32(ctx.sequences, r, r)

    a = ctx.arguments("forward")
    a["m"], a["gram"] = (None, None) if many_hops else (out.m, gram)
    a["maximum"], a["total"], a["scores"], a["hidden"] = maximum, total, scores, out.hidden
    _pool(ctx, a)

    if second_pass:
        a["attention"] = out.attention
        a["exponentials"] = e = ctx.empty_by_token(a["R_ROW"]) if many_hops else None
        small = {"TOKENS": 64, "HOPS": min(64, a["HOPS"]), "num_warps": 4, "maxnreg": None}
        ctx.launch_tiles(ATTENTION, "R", "HOPS", a | small)
        if e is not None and total is not None:
            matmul.per_sequence(ctx, e, a["v"], out.m, total, None)
            if gram is not None:
                matmul.per_sequence(ctx, e, e, gram, total, total)
    if out.penalty is not None and gram is not None:
        _penalty(ctx, a, gram, out.penalty)
