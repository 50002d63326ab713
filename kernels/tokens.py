"""Which tokens a program takes, and blocks of rows in memory.

Each program owns a chunk of one sequence, padding included. A packed batch's lengths are not known
on the host, so sequence b gets the programs from offsets[b] // chunk + b on, which always suffice.
"""

import triton
import triton.language as tl

# A new batch size or length must not compile anything. Every integer argument is listed here.
jit_any_size = triton.jit(
    do_not_specialize=[
        *("n", "sequences", "chunk", "parts", "statistics", "input_drop", "hidden_drop"),
        *("h_batch", "h_token", "v_batch", "v_token", "x_batch", "x_token"),
    ]
)


@triton.jit
def _clamped(bounds: tl.tensor, index: tl.tensor, n: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(bounds + index), 0), n)


@triton.jit
def _border(
    sequence: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor
) -> tl.tensor:
    """Where a packed sequence's programs start. The first and the last own any spare tokens."""
    inner = _clamped(offsets, sequence, n)
    return tl.where(sequence == 0, 0, tl.where(sequence == sequences, n, inner))


@triton.jit
def first_part(
    sequence: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor, chunk: tl.tensor
) -> tl.tensor:
    if offsets is None:
        part = sequence * tl.cdiv(n.to(tl.int64), chunk)
    else:
        part = _border(sequence, offsets, sequences, n) // chunk + sequence
    return part


@triton.jit
def real_extent(
    sequence: tl.tensor, lengths: tl.tensor, offsets: tl.tensor, n: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The positions along n between which a sequence's real tokens lie."""
    first, last = sequence * 0, n.to(tl.int64)
    if lengths is not None:
        last = _clamped(lengths, sequence, n)
    if offsets is not None:
        first, last = _clamped(offsets, sequence, n), _clamped(offsets, sequence + 1, n)
    return first, last


@triton.jit
def batch_of(sequence: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """A sequence's index along h's first axis."""
    return sequence if offsets is None else sequence * 0


@triton.jit
def locate(
    part: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor, chunk: tl.tensor
) -> tuple[tl.tensor, ...]:
    """A program's sequence, and the extent of its chunk. In bounds whatever offsets holds."""
    if offsets is None:
        sequence = part // tl.cdiv(n.to(tl.int64), chunk)
        start, end = sequence * 0, n.to(tl.int64)
    else:
        sequence, above = part * 0, sequences.to(tl.int64)
        while above - sequence > 1:
            middle = (sequence + above) // 2
            reached = first_part(middle, offsets, sequences, n, chunk) <= part
            sequence, above = tl.where(reached, middle, sequence), tl.where(reached, above, middle)
        start = _border(sequence, offsets, sequences, n)
        end = _border(sequence + 1, offsets, sequences, n)
    start += tl.maximum(part - first_part(sequence, offsets, sequences, n, chunk), 0) * chunk
    return sequence, batch_of(sequence, offsets), start, tl.minimum(start + chunk, end)


@triton.jit
def tile(
    mask: tl.tensor, lengths: tl.tensor, offsets: tl.tensor,
    sequence: tl.tensor, start: tl.tensor, end: tl.tensor, n: tl.tensor, TOKENS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Positions along n, rows of [B n], which of them are the program's, and which are real."""
    positions = start + tl.arange(0, TOKENS)
    rows, owned = batch_of(sequence, offsets) * n + positions, positions < end
    first, last = real_extent(sequence, lengths, offsets, n)
    real = positions < tl.minimum(end, last)
    if offsets is not None:
        real &= positions >= first
    if mask is not None:
        real &= tl.load(mask + rows, real, 0) != 0
    return positions, rows, owned, real


@triton.jit
def any_of(real: tl.tensor) -> tl.tensor:
    return tl.max(real.to(tl.int32)) > 0


@triton.jit
def own_tile(
    mask: tl.tensor, lengths: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """For a program with one tile and one block of columns. Neighbours share a tile, in cache."""
    BLOCKS: tl.constexpr = (WIDTH + STEP - 1) // STEP
    part = (tl.program_id(0) // BLOCKS).to(tl.int64)
    sequence, batch, start, end = locate(part, offsets, sequences, n, TOKENS)
    positions, rows, owned, real = tile(mask, lengths, offsets, sequence, start, end, n, TOKENS)
    columns = tl.program_id(0) % BLOCKS * STEP + tl.arange(0, STEP)
    return sequence, batch, positions, rows, owned, real, columns


@triton.jit
def own_rows(
    mask: tl.tensor, lengths: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, n: tl.tensor,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """As own_tile, but over the rows of [B n], so that short sequences share a tile."""
    BLOCKS: tl.constexpr = (WIDTH + STEP - 1) // STEP
    rows = (tl.program_id(0) // BLOCKS).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    batch = rows // n
    positions = rows - batch * n
    if offsets is None:
        owned = batch < sequences
        real = owned if lengths is None else positions < tl.load(lengths + batch, owned, 0)
    else:
        owned = rows < n
        real = (rows >= _clamped(offsets, 0, n)) & (rows < _clamped(offsets, sequences, n))
    if mask is not None:
        real &= tl.load(mask + rows, real, 0) != 0
    columns = tl.program_id(0) % BLOCKS * STEP + tl.arange(0, STEP)
    return batch, positions, rows, owned, real, columns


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
