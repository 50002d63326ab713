"""Adam and the moving average on an embedding table, without a pass over all of it in each step.

A step has gradients for its own words' rows only, yet Adam moves every row, by its momentum. Here a
row's steps without a gradient are put off until it is next read, and then taken all at once:

    m, v    decay by β₁ and β₂ at each of them
    w       moves along m / (√v + ε), which keeps its direction
    mean    is a weighted sum of those w

That is exact, except that ε is taken to decay with √v. So this is not torch's SparseAdam, which
skips those steps, and moves a rare word a tenth as far.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_NEGLIGIBLE = 1e-20  # the least factor, which keeps denormals out


class _Missed(NamedTuple):
    """What the steps that a row has missed come to: arrays or tensors, by row."""

    on_m: Any  # the factors
    on_v: Any
    distance: Any  # that w has moved, in units of m / (√v + ε)
    share: Any  # of the first w in the mean
    mean_distance: Any
    eps: Any  # beside that √v, which has no bias correction


class LazyAdam:
    """For one epoch. `weight` is the optimiser's, and `mean` its moving average."""

    def __init__(
        self, optimiser: torch.optim.Adam, weight: Tensor, mean: Tensor, steps: int
    ) -> None:
        (self._options,), self._weight, self._mean = optimiser.param_groups, weight, mean
        self._state = state = optimiser.state[weight]
        if not state:  # as its first step would make it
            zeros = {name: torch.zeros_like(weight.data) for name in ("exp_avg", "exp_avg_sq")}
            state.update(step=torch.zeros((), dtype=torch.float32), **zeros)
        self._tables = weight.data, state["exp_avg"], state["exp_avg_sq"], mean.data
        self._done = 0
        self._last = np.zeros(len(weight), np.int64)  # the step up to which each row is current
        none = _Missed(1, 1, 0, 0, 0, self._options["eps"])
        self._missed = np.outer(none, np.ones(steps + 1))  # for each value of _last

    def _install(self, w: Tensor, m: Tensor, v: Tensor, mean: Tensor) -> None:
        self._weight.grad = None
        self._weight.data, self._mean.data = w, mean
        self._state.update(exp_avg=m, exp_avg_sq=v)

    def _catch_up(self, tensors: Sequence[Tensor], last: np.ndarray) -> None:
        (w, m, v, mean), numbers = tensors, self._missed[:, last, None]
        missed = _Missed(*torch.from_numpy(numbers).to(w.dtype))
        direction = m / v.sqrt().add_(missed.eps)
        mean.lerp_(w, missed.share).addcmul_(direction, missed.mean_distance, value=-1)
        w.addcmul_(direction, missed.distance, value=-1)
        m.mul_(missed.on_m)
        v.mul_(missed.on_v)

    def _count_step(self, share: float) -> None:
        (beta1, beta2), t = self._options["betas"], float(self._state["step"])
        self._done += 1
        missed = _Missed(*self._missed[:, : self._done])
        for factors, beta in ((missed.on_m, beta1), (missed.on_v, beta2)):
            np.maximum(factors * beta, _NEGLIGIBLE, out=factors)
        unbias = (1 - beta2**t) ** 0.5
        rate = self._options["lr"] * unbias / (1 - beta1**t)
        missed.distance[:] += rate * (missed.on_m - _NEGLIGIBLE) / np.sqrt(missed.on_v)
        missed.share[:] += share * (1 - missed.share)
        missed.mean_distance[:] += share * (missed.distance - missed.mean_distance)
        missed.eps[-1] *= unbias / beta2**0.5

    @contextmanager
    def step(self, tokens: Sequence[Tensor], share: float) -> Iterator[None]:
        """Inside, the tables have only these tokens' rows, and the tokens are renumbered to match.

        The caller takes an ordinary step, in which `mean` moves `share` of the way to `weight`.
        """
        used = np.zeros(len(self._last), np.bool_)
        for ids in tokens:
            used[ids.numpy()] = True
        used[0] = True  # which the encoder reads for padding
        rows, numbers = np.flatnonzero(used), np.empty_like(self._last)
        numbers[rows] = np.arange(len(rows))
        for ids in tokens:
            ids.copy_(torch.from_numpy(numbers[ids.numpy()]))
        parts = [torch.from_numpy(table.numpy().take(rows, 0)) for table in self._tables]
        self._catch_up(parts, self._last[rows])
        self._install(*parts)
        try:
            yield
        finally:
            self._install(*self._tables)
        for table, part in zip(self._tables, parts, strict=True):
            table.numpy()[rows] = part.numpy()  # by rows, where index_copy_ goes by values
        self._count_step(share)
        self._last[rows] = self._done

    def finish(self) -> None:
        """Brings every row up to date."""
        self._catch_up(self._tables, self._last)
