"""One epoch of gradient steps."""

import copy
import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import _batches
from ._batches import Labelled
from ._lazy_adam import LazyAdam
from ._model import Diverged
from ._networks import Classifier, PairClassifier
from ._settings import Settings


class _Dropout(nn.Module):
    """From 16 random bits for each value. torch's own draws would lead an epoch's time."""

    def __init__(self, p: float, bits: np.random.BitGenerator) -> None:
        super().__init__()
        self.bits, self.dropped = bits, min(round(p * 2**16), 2**16 - 1)

    def forward(self, x: Tensor) -> Tensor:
        if not self.dropped:
            return x
        draws = self.bits.random_raw(-(-x.numel() // 4)).view(np.uint16)[: x.numel()]
        factors = (draws >= self.dropped) * np.float32(2**16 / (2**16 - self.dropped))
        return x * torch.from_numpy(factors).view(x.shape).to(x.dtype)


def _make_optimiser(network: nn.Module, s: Settings) -> torch.optim.Optimizer:
    weights, rate, decay = network.parameters(), s.learning_rate, s.weight_decay
    if s.optimiser == "adam":
        return torch.optim.Adam(weights, rate, weight_decay=decay, fused=True)
    kind = torch.optim.SGD if s.optimiser == "sgd" else torch.optim.Adagrad
    return kind(weights, rate, weight_decay=decay)


class Trainer:
    """Trains a copy of the network, which the network follows as a moving average."""

    def __init__(self, network: Classifier | PairClassifier, data: Labelled, s: Settings) -> None:
        self.kept, self.data, self.s = network, data, s
        # Moving it puts a copied LSTM's weights back into the one block that cuDNN reads.
        self.live = copy.deepcopy(network).to(next(network.parameters()).device)
        self.optimiser, self.steps = _make_optimiser(self.live, s), 0
        self._weights, self._means = list(self.live.parameters()), list(network.parameters())
        self._device, self._bits = self._weights[0].device, np.random.SFC64()
        if self._device.type == "cpu":
            for name, module in network.named_modules(remove_duplicate=False):
                if isinstance(module, nn.Dropout):
                    self.live.set_submodule(name, _Dropout(module.p, self._bits))

    def state_dict(self) -> dict[str, Any]:
        parts = {name: getattr(self, name).state_dict() for name in ("kept", "live", "optimiser")}
        return parts | {"steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in ("kept", "live", "optimiser"):
            getattr(self, name).load_state_dict(state[name])
        self.steps = state["steps"]

    def step(self, batch: list[Tensor], targets: Tensor, share: float) -> float:
        """The loss. The average moves `share` of the way to the new weights."""
        logits, penalty = self.live(*batch)
        loss = nn.functional.cross_entropy(logits, targets) + self.s.penalty * penalty.mean()
        if not math.isfinite(value := loss.item()):
            raise Diverged(f"the loss became {value}")
        loss.backward()
        if self.s.clip:  # as clip_grad_norm_, whose norms are slower and which always multiplies
            grads = [weight.grad.ravel() for weight in self._weights if weight.grad is not None]
            norm = torch.stack([grad.dot(grad) for grad in grads]).sum().sqrt()
            if norm > self.s.clip:
                nn.utils.clip_grads_with_norm_(self._weights, self.s.clip, norm)
        self.optimiser.step()
        with torch.no_grad():
            for mean, weight in zip(self._means, self._weights, strict=True):
                weight.grad = None
                mean.lerp_(weight, share)
        return float(value)

    def _lazy_adam(self, steps: int) -> LazyAdam | None:
        """Weight decay gives every row a gradient, and a GPU is quick over all of them."""
        adam = self.optimiser
        in_numpy = self._device.type == "cpu" and self._weights[0].itemsize >= 4
        if not isinstance(adam, torch.optim.Adam) or self.s.weight_decay or not in_numpy:
            return None
        tables = self.live.encoder.embedding.weight, self.kept.encoder.embedding.weight
        return LazyAdam(adam, *tables, steps)

    def epoch(self, shown: Callable[[list[Tensor]], Iterable[Tensor]]) -> float:
        """The mean loss. Every random draw follows from torch's seed."""
        (examples, targets), s = self.data, self.s
        groups, total = _batches.groups(examples, s.batch_size, shuffle=True), 0.0
        self._bits.state = np.random.SFC64(int(torch.randint(2**62, ()))).state
        lazy = self._lazy_adam(len(groups))
        for group in shown(groups):
            batch = _batches.collate(examples, group, self._device)
            for ids in batch[::2]:
                ids.masked_fill_(torch.rand_like(ids, dtype=torch.float32) < s.word_dropout, 0)
            self.steps += 1
            share = 1 / max(1, min(self.steps / 4, s.average * len(groups)))
            with lazy.step(batch[::2], share) if lazy else nullcontext():
                total += len(group) * self.step(batch, targets[group].to(self._device), share)
        if lazy:
            lazy.finish()
        # No later loss would show what the last step did.
        if not all(weight.square().sum().isfinite() for weight in self.kept.state_dict().values()):
            raise Diverged("the weights overflowed")
        return total / len(targets)
