"""The launcher. Nothing in it reads a tensor's values, so nothing waits for the GPU."""

import copy
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ..._terms.inputs import Inputs, Options
from ..._terms.outputs import Arriving, Gradients, Outputs
from .. import tiles
from . import backward, forward
from .call import Call, Setup, allows_tf32
from .card import card_of

_ALREADY_THERE = nullcontext()


def layer_of(x: Inputs, options: Options) -> tiles.Layer:
    return tiles.Layer(
        d=x.h.shape[2],
        da=x.da,
        r=x.r,
        dv=x.pooled.shape[2],
        float32=x.h.dtype == torch.float32,
        split=x.w1 is None,
        gated=x.gated,
        relu=options.relu,
    )


def _with_no_token(out: Outputs, r: int) -> None:
    values = {"max": -torch.inf, "scores": -torch.inf, "penalty": r}
    for name, t in zip(Outputs._fields, out, strict=True):
        if t is not None:
            t.fill_(values.get(name, 0))


class Launch:
    ROUNDS_GRADIENTS = True

    def __init__(self, x: Inputs, options: Options, direct: bool) -> None:
        layer, card = layer_of(x, options), card_of(x.h.device)
        tokens = x.h.shape[0] * x.h.shape[1]
        kinds = tiles.kinds(layer, tokens, x.sequences, card.processors)
        self.setup = Setup(options, layer, card, kinds, card.processors)
        self.index = x.h.get_device()  # −1 for the CPU
        self.empty = tokens == 0 or x.sequences == 0
        self.fills_hidden = x.padded and not direct  # an op's every output must be repeatable

    @property
    def options(self) -> Options:
        return self.setup.options

    @property
    def tf32(self) -> bool:
        return self.setup.layer.float32 and allows_tf32()

    @property
    def tile_tokens(self) -> int:
        return max(self.setup.card.tiles[kind].tokens for kind in self.setup.kinds.values())

    def binaries(self) -> Hashable:
        """What picks them, besides `tf32` and the tensors' presence and dtypes."""
        drops = self.options.input_drop > 0, self.options.hidden_drop > 0
        return self.setup.card.index, self.setup.layer, drops, *self.setup.kinds.values()

    def with_the_same_binaries(self, options: Options, processors: int) -> "Launch":
        """For any B and n above 0, cut up as for a card with that many multiprocessors."""
        other = copy.copy(self)
        other.setup = self.setup._replace(options=options, processors=processors)
        return other

    def _on_its_device(self) -> AbstractContextManager[Any]:
        if self.index < 0 or self.index == torch.cuda.current_device():
            return _ALREADY_THERE
        return torch.cuda.device(self.index)

    def forward(self, x: Inputs, out: Outputs) -> None:
        if self.empty:
            _with_no_token(out, x.r)
            return
        if self.fills_hidden and out.hidden is not None:
            out.hidden.zero_()
        with self._on_its_device():
            forward.run(Call(x, self.setup), out)

    def backward(self, x: Inputs, saved: Outputs, arriving: Arriving, grads: Gradients) -> None:
        if self.empty:
            for grad in grads:
                if grad is not None:
                    grad.zero_()
            return
        with self._on_its_device():
            backward.run(Call(x, self.setup), saved, arriving, grads)
