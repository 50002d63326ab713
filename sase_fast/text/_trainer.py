"""One epoch of gradient steps."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from . import _batches
from ._batches import Labelled
from ._model import Diverged
from ._settings import Settings


def make_optimiser(network: nn.Module, s: Settings) -> torch.optim.Optimizer:
    weights, rate, decay = network.parameters(), s.learning_rate, s.weight_decay
    if s.optimiser == "adam":
        return torch.optim.Adam(weights, rate, weight_decay=decay, fused=True)
    kind = torch.optim.SGD if s.optimiser == "sgd" else torch.optim.Adagrad
    return kind(weights, rate, weight_decay=decay)


class Trainer:
    """Trains a copy of the network, which the network follows as a moving average."""

    def __init__(self, network: nn.Module, data: Labelled, s: Settings) -> None:
        self.kept, self.data, self.s = network, data, s
        self.live = copy.deepcopy(network)
        self.optimiser, self.steps = make_optimiser(self.live, s), 0

    def state_dict(self) -> dict[str, Any]:
        parts = {name: getattr(self, name).state_dict() for name in ("kept", "live", "optimiser")}
        return parts | {"steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in ("kept", "live", "optimiser"):
            getattr(self, name).load_state_dict(state[name])
        self.steps = state["steps"]

    def step(self, batch: list[Tensor], targets: Tensor) -> float:
        network, optimiser, s = self.live, self.optimiser, self.s
        for tokens in batch[::2]:
            tokens.masked_fill_(torch.rand_like(tokens, dtype=torch.float32) < s.word_dropout, 0)
        logits, penalty = network(*batch)
        loss = nn.functional.cross_entropy(logits, targets) + s.penalty * penalty.mean()
        if not loss.isfinite():
            raise Diverged(f"the loss became {loss.item()}")
        optimiser.zero_grad()
        loss.backward()
        if s.clip:
            nn.utils.clip_grad_norm_(network.parameters(), s.clip)
        optimiser.step()
        return float(loss.item())

    def epoch(self, shown: Callable[[list[Tensor]], Iterable[Tensor]]) -> float:
        """The mean loss."""
        (examples, targets), s = self.data, self.s
        groups, total = _batches.groups(examples, s.batch_size, shuffle=True), 0.0
        device = next(self.live.parameters()).device
        for group in shown(groups):
            loss = self.step(_batches.collate(examples, group, device), targets[group].to(device))
            total += len(group) * loss
            self.steps += 1
            share = 1 / max(1, min(self.steps / 4, s.average * len(groups)))
            for kept, new in zip(self.kept.parameters(), self.live.parameters(), strict=True):
                kept.data.lerp_(new.data, share)
        # No later loss would show what the last step did.
        if not all(weight.square().sum().isfinite() for weight in self.kept.state_dict().values()):
            raise Diverged("the weights overflowed")
        return total / len(targets)
