"""How often a model is right, and how much its hops overlap."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor, nn

from ._batches import Example
from ._model import TextModel


def _overlap(a: Tensor) -> float:
    """The mean cosine between two different rows of A [r, n]."""
    hops, unit = len(a), nn.functional.normalize(a.double(), dim=1)
    # The square of the rows' sum is the sum of every cosine, each row's with itself included.
    return max(0.0, float(unit.sum(0).square().sum()) - hops) / (hops * (hops - 1))


class Metrics:
    """Running totals, so that a file can be scored a part at a time. Labels are ids."""

    def __init__(self, model: TextModel) -> None:
        self.rows: Counter[int] = Counter()
        self.correct: Counter[int] = Counter()
        self._model, self._losses, self._overlaps, self._texts = model, 0.0, 0.0, 0

    def add(self, examples: Sequence[Example], targets: Sequence[int]) -> None:
        for i, logits, attention in self._model._predictions(examples):
            self.rows[targets[i]] += 1
            self.correct[targets[i]] += int(logits.argmax()) == targets[i]
            self._losses -= float(logits.log_softmax(0)[targets[i]])
            for a in attention:
                if len(a) > 1 and a.numel():
                    self._overlaps += _overlap(a)
                    self._texts += 1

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
