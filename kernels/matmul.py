"""yᵀ x, summed over the real tokens in float32: the weights' gradients, and many hops' M and G."""

import triton
import triton.language as tl

from .maths import dot, loop_bound, nonzero, round_to
from .scorer import load_keys
from .tokens import first_part, jit_any_size, load_rows, locate, store_rows, tile, token_pointers

SPAN = tl.constexpr(2048)  # tokens; padding at either end of a span costs nothing


@jit_any_size
def product_kernel(
    y: tl.tensor, x: tl.tensor, x_batch: tl.tensor, x_token: tl.tensor,
    mask: tl.tensor, lengths: tl.tensor, offsets: tl.tensor,
    sequences: tl.tensor, n: tl.tensor, chunk: tl.tensor, seeds: tl.tensor, input_drop: tl.tensor,
    y_divisors: tl.tensor, x_divisors: tl.tensor, part_product: tl.tensor, part_sums: tl.tensor,
    Y_WIDTH: tl.constexpr, Y_ROW: tl.constexpr, X_WIDTH: tl.constexpr, X_ROW: tl.constexpr,
    PRECISION: tl.constexpr, Y_STEP: tl.constexpr, X_STEP: tl.constexpr, DEPTH: tl.constexpr,
    COMPUTED_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One block of one chunk's product, and y's column sums. A row is its width plus padding."""
    Y_BLOCKS: tl.constexpr = (Y_WIDTH + Y_STEP - 1) // Y_STEP
    X_BLOCKS: tl.constexpr = (X_WIDTH + X_STEP - 1) // X_STEP
    part = (tl.program_id(0) // (Y_BLOCKS * X_BLOCKS)).to(tl.int64)
    left = tl.program_id(0) // X_BLOCKS % Y_BLOCKS * Y_STEP + tl.arange(0, Y_STEP)
    right = tl.program_id(0) % X_BLOCKS * X_STEP + tl.arange(0, X_STEP)
    sequence, batch, start, end = locate(part, offsets, sequences, n, chunk)

    product = tl.zeros((Y_STEP, X_STEP), tl.float32)
    # As a product with ones, a 16-bit y can stay in shared memory. TF32 would round a float32 one.
    ADDS: tl.constexpr = y.dtype.element_ty == tl.float32
    sums = tl.zeros((Y_STEP, DEPTH if ADDS else 16), tl.float32)
    ones = tl.full((DEPTH, 16), 1.0, tl.float32).to(y.dtype.element_ty)
    while start < end:
        _, _, _, in_span = tile(mask, lengths, offsets, sequence, start, end, n, SPAN)
        first = tl.min(tl.where(in_span, tl.arange(0, SPAN), SPAN))
        last = tl.max(tl.where(in_span, tl.arange(0, SPAN) + 1, 0))
        for k in tl.range(
            loop_bound(first), loop_bound(last), DEPTH,
            num_stages=None if input_drop is None else COMPUTED_STAGES,
        ):  # fmt: skip
            steps = k + tl.arange(0, DEPTH)
            positions, rows, real = start + steps, batch * n + start + steps, steps < last
            if mask is not None:
                real &= tl.load(mask + rows, real, 0) != 0
            y_block = load_rows(y + rows * Y_ROW, real, left, Y_ROW).T
            if part_product is not None:
                tokens = token_pointers(x, x_batch, x_token, batch, positions, X_ROW)
                x_block = load_keys(tokens, rows, real, right, seeds, input_drop, X_ROW)
                product = dot(y_block, x_block, product, PRECISION)
            if part_sums is not None:
                sums = sums + y_block if ADDS else dot(y_block, ones, sums, PRECISION)
        start += SPAN

    own = part * Y_WIDTH + left
    if y_divisors is not None:
        divisors = tl.load(y_divisors + sequence * Y_WIDTH + left, left < Y_WIDTH, 1.0)
        product /= nonzero(divisors)[:, None]
    if x_divisors is not None:
        divisors = tl.load(x_divisors + sequence * X_WIDTH + right, right < X_WIDTH, 1.0)
        product /= nonzero(divisors)[None, :]
    if part_product is not None:
        product = round_to(product, part_product.dtype.element_ty)
        store_rows(part_product + own * X_WIDTH, left < Y_WIDTH, right, X_WIDTH, product)
    if part_sums is not None and tl.program_id(0) % X_BLOCKS == 0:
        if ADDS:
            tl.store(part_sums + own, tl.sum(sums, 1), left < Y_WIDTH)
        else:
            store_rows(part_sums + own, left < Y_WIDTH, tl.arange(0, 16), 1, sums)


@triton.jit
def _reduce(
    terms: tl.tensor, result: tl.tensor, gate_result: tl.tensor,
    first: tl.tensor, last: tl.tensor, sequence: tl.tensor, places: tl.tensor,
    SIZE: tl.constexpr, KEPT: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Of each part's SIZE numbers, the first KEPT go to `result`. A gate's start halfway."""
    total = tl.zeros((PARTS, places.shape[0]), tl.float32)
    while first < last:
        ids = first + tl.arange(0, PARTS)
        total += load_rows(terms + ids * SIZE, ids < last, places, SIZE)
        first += PARTS
    summed = tl.sum(total, 0)
    if result is not None:
        rounded = round_to(summed, result.dtype.element_ty)
        tl.store(result + sequence * KEPT + places, rounded, places < KEPT)
    if gate_result is not None:
        rounded, at = round_to(summed, gate_result.dtype.element_ty), places - SIZE // 2
        tl.store(gate_result + at, rounded, (at >= 0) & (at < KEPT))


@jit_any_size
def sum_kernel(
    part_product: tl.tensor, part_sums: tl.tensor,
    product: tl.tensor, sums: tl.tensor, gate_product: tl.tensor, gate_sums: tl.tensor,
    offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor, chunk: tl.tensor, parts: tl.tensor,
    Y_WIDTH: tl.constexpr, X_WIDTH: tl.constexpr, ROWS: tl.constexpr,
    PARTS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds product_kernel's chunks in a fixed order, and rounds once, to each result's dtype."""
    BLOCKS: tl.constexpr = (Y_WIDTH * X_WIDTH + COLUMNS - 1) // COLUMNS
    sequence, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    first = first_part(sequence, offsets, sequences, n, chunk)
    last = tl.minimum(first_part(sequence + 1, offsets, sequences, n, chunk), parts)
    places = block.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    if part_product is not None:
        _reduce(
            part_product, product, gate_product, first, last, sequence, places,
            Y_WIDTH * X_WIDTH, ROWS * X_WIDTH, PARTS,
        )  # fmt: skip
    if part_sums is not None and block * COLUMNS < Y_WIDTH:
        _reduce(part_sums, sums, gate_sums, first, last, sequence, places, Y_WIDTH, ROWS, PARTS)
