"""Launching yᵀ x over the tokens: for each sequence, or over the whole batch for a layer."""

from typing import NamedTuple

from torch import Tensor

from .. import matmul, tiles
from .cached_kernel import Arguments, CachedKernel
from .context import Context, any_present, ceil_div, parts_of, token_rows

PRODUCT, SUM = CachedKernel(matmul.product_kernel), CachedKernel(matmul.sum_kernel)


class MatmulOutputs(NamedTuple):
    """Those that are wanted. With a gate, y has its columns in a second half."""

    product: Tensor | None = None
    sums: Tensor | None = None  # of y's columns
    gate_product: Tensor | None = None
    gate_sums: Tensor | None = None


def _arguments(ctx: Context, y: Tensor, y_width: int, x: Tensor, x_width: int) -> Arguments:
    a, row = ctx.arguments("product"), ctx.setup.row("product")
    a["x"], a["x_batch"], a["x_token"] = token_rows(x)
    a |= {"y": y, "Y_WIDTH": y_width, "Y_ROW": y.shape[2], "X_WIDTH": x_width, "X_ROW": x.shape[2]}
    a["Y_STEP"] = tiles.tile_size(row.units, y_width, least=min(16, a["HOPS"]))
    a["X_STEP"] = tiles.tile_size(row.columns, x_width)
    return a


def _blocks(a: Arguments) -> int:
    return ceil_div(a["Y_WIDTH"], a["Y_STEP"]) * ceil_div(a["X_WIDTH"], a["X_STEP"])


def _split_k_parts(ctx: Context, a: Arguments) -> int:
    """Enough to fill the chip once with large blocks, or several times with small ones."""
    each = max(1, min(4, 128 * 256 // (a["Y_STEP"] * a["X_STEP"])))
    return max(1, each * ctx.processors // _blocks(a))


def _reduction_options(ctx: Context, size: int) -> Arguments:
    return tiles.reduction_options(tiles.reduction_columns(size, size, ctx.card.processors))


def _split_k(ctx: Context, a: Arguments, parts: int, rows: int, results: MatmulOutputs) -> None:
    y_width, x_width = a["Y_WIDTH"], a["X_WIDTH"]
    product = any_present(results.product, results.gate_product)
    sums = any_present(results.sums, results.gate_sums)
    a["part_product"] = ctx.empty32(parts, y_width, x_width) if product else None
    a["part_sums"] = ctx.empty32(parts, y_width) if sums else None
    PRODUCT(parts * _blocks(a), a)
    size = y_width * x_width
    a |= results._asdict() | _reduction_options(ctx, size)
    SUM(a["sequences"] * ceil_div(size, a["COLUMNS"]), a | {"ROWS": rows, "parts": parts})


def sum_rows(ctx: Context, terms: Tensor, result: Tensor) -> None:
    """Fills result [width] from float32 terms [rows, width]."""
    rows, width = terms.shape
    a = ctx.arguments("product") | MatmulOutputs(sums=result)._asdict()
    a |= {"part_product": None, "part_sums": terms}
    a |= {"offsets": None, "sequences": 1, "n": rows, "chunk": 1, "parts": rows}
    a |= {"Y_WIDTH": width, "X_WIDTH": 1, "ROWS": width}
    a |= _reduction_options(ctx, width)
    SUM(ceil_div(width, a["COLUMNS"]), a)


def per_sequence(
    ctx: Context,
    y: Tensor,
    x: Tensor,
    result: Tensor,
    y_divisors: Tensor,
    x_divisors: Tensor | None,
) -> None:
    """Fills result [sequences, y's width, x's width]. A divisor is for one column of a sequence."""
    _, y_width, x_width = result.shape
    a = _arguments(ctx, y, y_width, x, x_width)
    a |= {"y_divisors": y_divisors, "x_divisors": x_divisors, "input_drop": None}
    wanted = _split_k_parts(ctx, a)
    if wanted <= 2 * ctx.sequences:  # as it always is for one launch of the first-use check
        a |= {"chunk": ctx.n + 1, "part_product": result, "part_sums": None}
        PRODUCT(ctx.sequences * _blocks(a), a)
    else:
        a["chunk"] = a["DEPTH"] * ceil_div(parts_of(ctx.x, a["DEPTH"]), wanted)
        _split_k(ctx, a, parts_of(ctx.x, a["chunk"]), y_width, MatmulOutputs(product=result))


def weight_gradients(
    ctx: Context,
    dy: Tensor,
    inputs: Tensor,
    real_rows: Tensor | None,
    results: MatmulOutputs,
    *,
    first: bool,
) -> None:
    """The gradients of the first or second layer, from those of its outputs and from its inputs."""
    layer, tokens = ctx.layer, ctx.batch * ctx.n
    rows, width = (layer.da, layer.d) if first else (layer.r, layer.da)
    if not any_present(results.product, results.gate_product):
        width = 1  # a bias alone needs one block
    # The batch is taken as one sequence.
    x = inputs.reshape(1, tokens, inputs.shape[2])
    a = _arguments(ctx, dy, dy.shape[2] if first else rows, x, width)
    a |= {"mask": real_rows, "lengths": None, "offsets": None, "sequences": 1, "n": tokens}
    a |= {"y_divisors": None, "x_divisors": None, "input_drop": a["input_drop"] if first else None}
    if a["input_drop"] is not None:  # the draws for a wide block would spill
        a["X_STEP"] = min(a["X_STEP"], 64)
    a["chunk"] = a["DEPTH"] * ceil_div(ceil_div(tokens, a["DEPTH"]), _split_k_parts(ctx, a))
    _split_k(ctx, a, ceil_div(tokens, a["chunk"]), rows, results)
