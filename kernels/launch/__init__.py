"""The launcher. Nothing in it reads a tensor's values, so nothing waits for the GPU."""

import copy
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ..._core.torch_private import allows_tf32
from ..._ops.pool.types import Gradients, GradOutputs, Inputs, Options, Outputs
from .. import schedule, tiles
from . import backward, forward
from .cached_kernel import current_stream, has_launch_hooks
from .card import card_of
from .context import Context, Setup
from .replay import Recorder, Recording


def layer_spec(x: Inputs, activation: str = "tanh") -> tiles.LayerSpec:
    return tiles.LayerSpec(
        d=x.h.shape[-1],
        da=x.da,
        r=x.r,
        dv=x.pooled.shape[-1],
        float32=x.h.dtype == torch.float32,
        split=x.w1 is None,
        gated=x.gated,
        activation=activation,
    )


def batch_spec(x: Inputs, tf32: bool = False) -> schedule.BatchSpec:
    """Like layer_spec, it also takes an h that has no batch axis yet."""
    sequences = x.h.shape[:-2].numel() if x.cu_seqlens is None else x.cu_seqlens.numel() - 1
    masked = x.mask is not None or x.lengths is not None
    return schedule.BatchSpec(x.h.shape[:-1].numel(), sequences, masked, tf32)


def _fill_for_empty_input(out: Outputs, r: int) -> None:
    values = {"max": -torch.inf, "scores": -torch.inf, "penalty": r}
    for name, t in zip(Outputs._fields, out, strict=True):
        if t is not None:
            t.fill_(values.get(name, 0))


class Launch:
    rounds_gradients = True
    narrow_hidden = False

    def __init__(self, x: Inputs, options: Options, direct: bool) -> None:
        layer, batch = layer_spec(x, options.activation), batch_spec(x, options.tf32)
        card = card_of(x.h.device)
        self.setup = Setup(
            options,
            layer,
            card,
            schedule.kinds(layer, batch, card.processors),
            schedule.max_tile_tokens(batch),
            schedule.dh_in_two_steps(layer, batch, card.processors),
            tiles.merge_columns(layer, x.sequences, card.processors),
            card.processors,
        )
        self.index = x.h.get_device()  # −1 for the CPU
        self.empty = batch.tokens == 0 or x.sequences == 0
        may_round = not (layer.float32 or layer.many_hops)
        self.pool_rounds_m = may_round and forward.fits_one_tile(x, self.setup)
        self.rounds_m = self.empty or forward.rounds_m_for_free(x, self.setup)
        self.fills_hidden = x.padded and not direct  # an op's every output must be repeatable
        self.recordings: dict[Hashable, Recording | None] = {}  # None if not recordable
        self.used = False  # a size that comes once is not worth recording
        # Is asked before each call that is not replayed. True if it has done the call itself.
        self.stand_in: Callable[..., bool] | None = None

    @property
    def options(self) -> Options:
        return self.setup.options

    def probe_sizes(self, m_dtype: torch.dtype) -> list[tuple[int, int]]:
        """Small B and n that run this call's binaries, on full tiles and on part of one."""
        rows = [self.setup.row(work, by_sequence=work != "hidden") for work in self.setup.kinds]
        n = 3 * max(row.tokens for row in rows) + 5
        if m_dtype == torch.float32 or not self.pool_rounds_m:
            return [(2, n)]
        tile = self.setup.row("forward").tokens  # a longer sequence would take other binaries
        return [(2 * (n // tile), tile), (2, tile - 3)]

    def binaries(self) -> Hashable:
        """What picks them, besides the tensors' presence and dtypes."""
        drops = self.options.input_drop > 0, self.options.hidden_drop > 0
        setup = self.setup
        flags = (
            setup.tf32,
            self.options.dm_to_values_only,
            setup.dh_in_two_steps,
            self.pool_rounds_m,
        )
        return (
            setup.card.index,
            setup.layer,
            drops,
            flags,
            setup.max_tile_tokens,
            setup.merge_columns,
            *setup.kinds.values(),
        )

    def forget_calls(self) -> None:
        self.recordings, self.used = {}, False

    def with_the_same_binaries(self, options: Options, processors: int) -> "Launch":
        """For any B and n above 0, cut up as for a card with that many multiprocessors."""
        other = copy.copy(self)
        other.setup = self.setup._replace(options=options, processors=processors)
        other.recordings, other.used, other.stand_in = {}, True, None
        return other

    def _run(self, work: Callable[..., None], x: Inputs, *records: Any) -> None:
        if self.index >= 0 and self.index != torch.cuda.current_device():
            with torch.cuda.device(self.index):
                return self._run(work, x, *records)
        card = self.setup.card
        # The signature settles everything but the flag, and which results are wanted.
        key = work, allows_tf32(), *[None if t is None else t.dtype for t in records[-1]]
        fields: tuple[Any, ...] = sum(records, x)  # all the tuples, end to end
        repeatable = not card.being_tuned and not has_launch_hooks()
        recording = self.recordings.get(key) if repeatable else None
        if recording is not None and recording.replay(fields, current_stream(card.index)):
            return None
        if self.stand_in is not None and self.stand_in(self, x, *records):
            return None

        recorder = Recorder() if repeatable and self.used and key not in self.recordings else None
        work(Context(x, self.setup, recorder), *records)
        self.used = True
        if recorder is not None:
            self.recordings[key] = recorder.finish(fields)
        return None

    def forward(self, x: Inputs, out: Outputs) -> None:
        if self.empty:
            _fill_for_empty_input(out, x.r)
            return
        if self.fills_hidden and out.hidden is not None:
            out.hidden.zero_()
        self._run(forward.run, x, out)

    def backward(
        self, x: Inputs, saved: Outputs, grad_outputs: GradOutputs, grads: Gradients
    ) -> None:
        if self.empty:
            for grad in grads:
                if grad is not None:
                    grad.zero_()
            return
        if (
            not grad_outputs.dm.is_contiguous() or grad_outputs.dm.dtype != x.h.dtype
        ):  # as from m.sum()
            grad_outputs = grad_outputs._replace(dm=grad_outputs.dm.to(x.h.dtype).contiguous())
        self._run(backward.run, x, saved, grad_outputs, grads)
