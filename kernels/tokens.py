"""Which tokens a program takes, and blocks of rows in memory.

Each program takes a chunk of one sequence. A packed batch's lengths are not known on the host, so
sequence b gets the programs from offsets[b] // chunk + b on, which is always enough.
"""

import triton
import triton.language as tl

# A new batch size or length must not compile anything.
jit_any_size = triton.jit(
    do_not_specialize=[
        *("n", "sequences", "chunk", "parts", "input_drop", "hidden_drop"),
        *("h_batch", "h_token", "v_batch", "v_token"),
    ]
)


@triton.jit
def _offset(offsets: tl.tensor, sequence: tl.tensor, n: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(offsets + sequence), 0), n)


@triton.jit
def first_part(
    sequence: tl.tensor, offsets: tl.tensor, n: tl.tensor, chunk: tl.tensor
) -> tl.tensor:
    if offsets is None:
        part = sequence * tl.cdiv(n.to(tl.int64), chunk)
    else:
        part = _offset(offsets, sequence, n) // chunk + sequence
    return part


@triton.jit
def extent(sequence: tl.tensor, offsets: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, ...]:
    """A sequence's index along h's first axis, and its start and end along the second."""
    if offsets is None:
        batch, start, end = sequence, sequence * 0, n.to(tl.int64)
    else:
        batch = sequence * 0
        start, end = _offset(offsets, sequence, n), _offset(offsets, sequence + 1, n)
    return batch, start, end


@triton.jit
def locate(
    part: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor, chunk: tl.tensor
) -> tuple[tl.tensor, ...]:
    """A program's sequence, and the extent of its chunk. In bounds whatever offsets holds."""
    if offsets is None:
        sequence = part // tl.cdiv(n.to(tl.int64), chunk)
    else:
        sequence, above = part * 0, sequences.to(tl.int64)
        while above - sequence > 1:
            middle = (sequence + above) // 2
            reached = first_part(middle, offsets, n, chunk) <= part
            sequence, above = tl.where(reached, middle, sequence), tl.where(reached, above, middle)
    batch, start, end = extent(sequence, offsets, n)
    start += tl.maximum(part - first_part(sequence, offsets, n, chunk), 0) * chunk
    return sequence, batch, start, tl.minimum(start + chunk, end)


@triton.jit
def tile(
    mask: tl.tensor,
    batch: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    n: tl.tensor,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Positions along n, rows of [B n], which of them are real, and whether any is."""
    positions = start + tl.arange(0, TOKENS)
    rows, real = batch * n + positions, positions < end
    if mask is not None:
        real &= tl.load(mask + rows, real, 0) != 0
    return positions, rows, real, tl.max(real.to(tl.int32)) > 0


@triton.jit
def token_pointers(
    tensor: tl.tensor,
    batch_stride: tl.tensor,
    token_stride: tl.tensor,
    batch: tl.tensor,
    positions: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Strides come in units of gcd(WIDTH, 8): multiplying here proves wide loads aligned."""
    return tensor + (batch * batch_stride + positions * token_stride) * min(WIDTH & -WIDTH, 8)


@triton.jit
def load_rows(
    starts: tl.tensor, wanted: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """[rows, columns], with zeros for rows not wanted and columns past WIDTH."""
    inside = wanted[:, None] & (columns < WIDTH)[None, :]
    return tl.load(starts[:, None] + columns[None, :], inside, 0.0)


@triton.jit
def store_rows(
    starts: tl.tensor, wanted: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, x: tl.tensor
) -> None:
    tl.store(starts[:, None] + columns[None, :], x, wanted[:, None] & (columns < WIDTH)[None, :])
