"""One call's arguments by name, and the grids over its tokens. Each kernel takes those it names."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.torch_private import allows_tf32
from ..._ops.pool.types import Inputs, Options
from .. import tiles
from .cached_kernel import Arguments, CachedKernel
from .card import Card
from .replay import Recorder


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def parts_of(x: Inputs, chunk: int) -> int:
    """How many chunks of that many tokens there are, as tokens.py numbers them."""
    batch, n, _ = x.h.shape
    return batch * ceil_div(n, chunk) if x.cu_seqlens is None else n // chunk + x.sequences


def any_present(*tensors: object) -> bool:
    return any(t is not None for t in tensors)


def aligned(t: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    """Contiguous and aligned, as every binary assumes. It is copied only if it is not."""
    if t is None:
        return None
    if dtype is not None and t.dtype != dtype:
        t = t.to(dtype)
    if t.is_contiguous() and t.data_ptr() % 16 == 0:
        return t
    return t.clone(memory_format=torch.contiguous_format)


def token_rows(t: Tensor) -> tuple[Tensor, int, int]:
    """A [B, n, width] tensor and its strides as token_pointers takes them, copied if need be."""
    (batch, n, width), (by_batch, by_token, by_feature) = t.shape, t.stride()
    by_batch, by_token = by_batch if batch > 1 else 0, by_token if n > 1 else 0
    unit = math.gcd(width, 8)
    if (by_feature != 1 and width > 1) or by_batch % unit or by_token % unit or t.data_ptr() % 16:
        t, by_batch, by_token = t.clone(memory_format=torch.contiguous_format), n * width, width
    return t, by_batch // unit, by_token // unit


class Setup(NamedTuple):
    """What is the same for every call of one signature."""

    options: Options
    layer: tiles.LayerSpec
    card: Card
    kinds: dict[str, str]  # of tiles, for each kind of work
    max_tile_tokens: int
    dh_in_two_steps: bool
    merge_columns: int
    processors: int  # that the work is cut up for: the card's, but for a probe

    def row(self, work: str, by_sequence: bool = True) -> tiles.Tiles:
        """A tile that is cut down to a sequence has too few tokens for more than four warps."""
        row = self.card.tiles[self.kinds[work]]
        fits = not by_sequence or work == "product" or row.tokens <= self.max_tile_tokens
        return row if fits else row._replace(tokens=self.max_tile_tokens, warps=4)

    @property
    def short_sequences(self) -> bool:
        return self.max_tile_tokens < tiles.NO_LIMIT

    @property
    def tf32(self) -> bool:
        """Torch's setting is read anew, as it may change between calls."""
        return self.layer.float32 and (self.options.tf32 or allows_tf32())


class Context:
    def __init__(self, x: Inputs, setup: Setup, recorder: Recorder | None) -> None:
        options, layer, card = setup.options, setup.layer, setup.card
        self.x, self.layer, self.card, self.recorder = x, layer, card, recorder
        self.setup, self.processors = setup, setup.processors
        self.batch, self.n, _ = x.h.shape
        self.sequences, self.tf32 = x.sequences, setup.tf32
        self.dm_to_values_only = options.dm_to_values_only
        self.t_is_hidden = not (layer.gated or options.hidden_drop or options.gelu)
        dtype = x.h.dtype
        h, h_batch, h_token = keys = token_rows(x.h)
        v, v_batch, v_token = keys if x.values is None else token_rows(x.values)
        self.inputs: Arguments = {
            "device": card.index,
            "recorder": recorder,
            "h": h,
            "h_batch": h_batch,
            "h_token": h_token,
            "v": v,
            "v_batch": v_batch,
            "v_token": v_token,
            "w1": aligned(x.w1, dtype),
            "w2": aligned(x.w2, dtype),
            "b1": aligned(x.b1, dtype),
            "b2": aligned(x.b2, dtype),
            "wg": aligned(x.gate_weight, dtype),
            "bg": aligned(x.gate_bias, dtype),
            "gate": aligned(x.gate),
            "mask": aligned(x.mask),
            "lengths": aligned(x.lengths),
            "offsets": aligned(x.cu_seqlens),
            "seeds": aligned(x.seeds),
            "shift": aligned(x.shift),
            "input_drop": options.input_drop or None,
            "hidden_drop": options.hidden_drop or None,
            "n": self.n,
            "sequences": self.sequences,
        }

    def arguments(self, work: str, by_sequence: bool = True) -> Arguments:
        """A new dict, for a key of schedule.kinds. For launch_rows, tiles are not `by_sequence`."""
        row, hopper = self.setup.row(work, by_sequence), tiles.is_hopper(self.card.capability)
        return self.inputs | tiles.kernel_options(self.layer, row, self.tf32, work, hopper)

    def launch_tiles(self, kernel: CachedKernel, width: str, step: str, a: Arguments) -> None:
        """A program for each tile of tokens and each block of an axis, as own_tile expects."""
        kernel(parts_of(self.x, a["TOKENS"]) * ceil_div(a[width], a[step]), a)

    def launch_rows(self, kernel: CachedKernel, width: str, step: str, a: Arguments) -> None:
        """A program for each tile of all B n tokens and each block, as own_rows expects."""
        kernel(ceil_div(self.batch * self.n, a["TOKENS"]) * ceil_div(a[width], a[step]), a)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        """A workspace, by default of h's dtype."""
        t = self.x.h.new_empty(shape, dtype=dtype)
        if self.recorder is not None:
            self.recorder.workspaces.append(t)
        return t

    def empty_by_token(self, width: int) -> Tensor:
        """[B, n, width]. Only real tokens' rows are written, and only those are read."""
        return self.empty((self.batch, self.n, width))

    def empty32(self, *shape: int) -> Tensor:
        return self.empty(shape, torch.float32)
