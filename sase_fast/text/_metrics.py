"""How often a model is right, and how much its hops overlap."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ._batches import Examples
from ._model import TextModel


def _overlap(a: Tensor) -> Tensor:
    """The mean cosine between two different rows of A [..., r, n]. 0 where A is all zeros."""
    hops, unit = a.shape[-2], nn.functional.normalize(a.double(), dim=-1)
    # The square of the rows' sum is the sum of every cosine, each row's with itself included.
    return (unit.sum(-2).square().sum(-1) - hops).clamp(min=0) / (hops * (hops - 1))


class Metrics:
    """Running totals, so that a file can be scored a part at a time. Labels are ids."""

    def __init__(self, model: TextModel) -> None:
        self.rows: Counter[int] = Counter()
        self.correct: Counter[int] = Counter()
        self._model, self._losses, self._overlaps, self._texts = model, 0.0, 0.0, 0

    def add(self, examples: Examples, targets: Sequence[int] | Tensor) -> None:
        targets = torch.as_tensor(targets)
        for places, logits, attention in self._model._predictions(examples):
            wanted = targets[places]
            self.rows.update(wanted.tolist())
            self.correct.update(wanted[logits.argmax(1) == wanted].tolist())
            self._losses += float(nn.functional.cross_entropy(logits, wanted, reduction="sum"))
            for side, a in zip(examples, attention, strict=False):
                if a.shape[1] > 1 and a.numel():
                    self._overlaps += float(_overlap(a).sum())
                    self._texts += int(side.lengths[places].count_nonzero())

    @property
    def accuracy(self) -> float:
        return self.correct.total() / self.rows.total()

    @property
    def loss(self) -> float:
        """The mean cross-entropy."""
        return self._losses / self.rows.total()

    @property
    def overlap(self) -> float | None:
        """The mean over texts that have a token. None with fewer than two hops."""
        return self._overlaps / self._texts if self._texts else None
