"""A training run: its checks, its epochs, and the state from which it can go on."""

import copy
import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from rich.progress import track
from torch import Tensor

from .._console import Console
from . import _batches, _vectors
from ._batches import Labelled, Text
from ._memory_estimate import require_memory_to_train
from ._metrics import Metrics
from ._model import Diverged, TextModel
from ._rows import short
from ._settings import PRESETS, Settings
from ._trainer import Trainer
from ._vocabulary import Vocabulary

_SAMPLE = 512  # training examples on which each epoch is checked, where there is no dev
_DIVERGED_LOSS = 1000  # no model that is merely wrong is this sure of itself


class _Best(NamedTuple):
    accuracy: float
    epoch: int
    state: dict[str, Tensor]


def _targets(name: str, texts: Sequence[Text], labels: Sequence[str], known: list[str]) -> Tensor:
    if not len(texts) == len(labels) > 0:
        raise ValueError(
            f"{name} has {len(texts)} texts and {len(labels)} labels, expected as many of each"
        )
    ids = {label: i for i, label in enumerate(known)}
    if unknown := [label for label in labels if label not in ids]:
        raise ValueError(
            f"{name} has the label {short(str(unknown[0]))}, which the training data lacks"
        )
    return torch.tensor([ids[label] for label in labels])


def _require_words(texts: Sequence[Text], pairs: bool) -> None:
    _batches.require_texts(texts, pairs)
    for side in zip(*map(_batches.sides, texts), strict=True):
        if not any(map(str.strip, side)):
            raise ValueError("every text of the training data is empty" + " on one side" * pairs)


def _digest(names: Iterable[Any], arrays: Iterable[Tensor | np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(list(names)).encode())
    for array in arrays:
        digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()


def _sample(data: Labelled) -> Labelled:
    chosen = torch.randperm(len(data.targets), generator=torch.Generator().manual_seed(0))[:_SAMPLE]
    return Labelled([side.select(chosen) for side in data.examples], data.targets[chosen])


def _warn_if_nothing_was_learned(
    accuracy: float, targets: Tensor, labels: list[str], of: str
) -> None:
    counts = targets.bincount()
    majority = int(counts.max()) / len(targets)
    if accuracy <= majority < 1:
        logging.getLogger("sase_fast").warning(
            f"the model is no better than the majority label: it is right on {accuracy:.1%} of "
            f"{of}, and {short(labels[counts.argmax()])} is on {majority:.1%}; "
            "try more epochs, another learning rate or a lower penalty"
        )


class Training:
    """Takes the arguments of `train`. `model` is as of the last finished `epoch`."""

    def __init__(
        self,
        texts: Sequence[Text],
        labels: Sequence[str],
        settings: Settings | None,
        dev: tuple[Sequence[Text], Sequence[str]] | None,
        vectors: str | PathLike[str] | None,
        seed: int,
        device: torch.device,
        backend: str,
    ) -> None:
        if not all(isinstance(label, str) for label in labels):
            raise TypeError("labels holds something other than strings")
        if len(known := sorted(set(labels))) < 2:
            shown = ", ".join(map(short, known))
            raise ValueError(f"the training data has the labels [{shown}], expected two or more")
        targets = _targets("the training data", texts, labels, known)
        pairs = isinstance(texts[0], (tuple, list))
        _require_words(texts, pairs)
        self._seed, self._device, self._has_dev = int(seed), device, bool(dev)
        self.epoch, self._best = 0, _Best(0.0, 0, {})

        s = settings or PRESETS["pairs" if pairs else "small"]
        vocabulary = Vocabulary.of(side for text in texts for side in _batches.sides(text))
        data = Labelled(_batches.encode(vocabulary, texts, pairs), targets)
        self._vectors = {} if vectors is None else _vectors.read(Path(vectors), vocabulary)
        if self._vectors:
            s = replace(s, embedding_dim=len(next(iter(self._vectors.values()))))
        build = partial(TextModel, vocabulary.words, known, s, pairs)
        longest = max(int(side.lengths.max()) for side in data.examples)
        require_memory_to_train(build, len(texts), longest, device)
        with self._seeded(seed):
            self.model = build()
        encoder = self.model.network.to(device).encoder
        if self._vectors:
            rows = torch.from_numpy(np.stack(list(self._vectors.values())))
            encoder.embedding.weight.data[list(self._vectors)] = rows.to(encoder.embedding.weight)
        if encoder.pool is not None:
            encoder.pool.backend = backend
        self._trainer, self._check = Trainer(self.model.network, data, s), _sample(data)
        if dev:
            self._check = Labelled(self.model._encode(dev[0]), _targets("dev", *dev, known))

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            torch.manual_seed(seed)
            yield

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that an epoch's result depends on, by the names that a message gives it."""

        def of(data: Labelled, names: Iterable[Any] = ()) -> str:
            return _digest(names, [data.targets, *(t for side in data.examples for t in side)])

        settings = {k: v for k, v in asdict(self.model.settings).items() if k != "epochs"}
        names = self.model._vocabulary.words, self.model.labels
        return settings | {
            "seed": self._seed,
            "the training data": of(self._trainer.data, names),
            "the dev data": of(self._check) if self._has_dev else None,
            "the vectors file": _digest(self._vectors, self._vectors.values()),
        }

    def state_dict(self) -> dict[str, Any]:
        best = self._best._replace(state={}) if self._best.epoch == self.epoch else self._best
        return {"epoch": self.epoch, "best": tuple(best), "trainer": self._trainer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._trainer.load_state_dict(state["trainer"])
        self.epoch, best = state["epoch"], _Best(*state["best"])
        best = best._replace(state=best.state or self.model.network.state_dict())
        self._best = copy.deepcopy(best)

    def _run_epoch(self, console: Console) -> str:
        """A line that reports it."""
        epoch, model = self.epoch + 1, self.model
        title, hidden = (
            f"epoch {epoch}/{model.settings.epochs}",
            console.quiet or not console.is_terminal,
        )
        bar = partial(track, description=title, console=console, transient=True, disable=hidden)
        # With a seed for each epoch, no generator's state has to be stored.
        seed = np.random.SeedSequence([self._seed % 2**64, epoch]).generate_state(1)[0]
        try:
            with self._seeded(int(seed)):
                loss = self._trainer.epoch(bar)
            metrics = Metrics(model)
            metrics.add(*self._check)
            if metrics.loss > _DIVERGED_LOSS:
                raise Diverged(f"the loss became {metrics.loss:.3g}")
        except Diverged as error:
            raise ValueError(
                f"training diverged in epoch {epoch}; lower the learning rate"
            ) from error
        self.epoch = epoch
        if not self._has_dev or metrics.accuracy >= self._best.accuracy:
            self._best = _Best(metrics.accuracy, epoch, copy.deepcopy(model.network.state_dict()))
        line = f"{title}: loss {loss:.3f}"
        line += f", dev accuracy {metrics.accuracy:.1%}" if self._has_dev else ""
        return line + ("" if metrics.overlap is None else f", hop overlap {metrics.overlap:.2f}")

    def run(self, progress: bool, after_epoch: Callable[[bool], object]) -> TextModel:
        """The epochs that are left. `after_epoch` is told whether it is the best so far."""
        console, model = Console(stderr=True, quiet=not progress), self.model
        while self.epoch < model.settings.epochs:
            line = self._run_epoch(console)
            after_epoch(self._best.epoch == self.epoch)
            console.print(line)
        accuracy, epoch, state = self._best
        model.network.load_state_dict(state)
        model.network.eval()
        if self._has_dev:
            console.print(f"kept epoch {epoch}, with dev accuracy {accuracy:.1%}")
        checked = "dev" if self._has_dev else "the training rows tried"
        _warn_if_nothing_was_learned(accuracy, self._check.targets, model.labels, checked)
        return model


def train(
    texts: Sequence[Text],
    labels: Sequence[str],
    settings: Settings | None = None,
    *,
    dev: tuple[Sequence[Text], Sequence[str]] | None = None,
    vectors: str | PathLike[str] | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    backend: str = "auto",
    progress: bool = True,
    on_best: Callable[[TextModel], object] | None = None,
) -> TextModel:
    """Trains a classifier of texts, or of pairs of texts.

    Args:
        settings: by default the preset ``small``, or ``pairs`` for pairs.
        dev: texts and labels. The epoch that is best on them is kept; without them, the last.
        vectors: a GloVe or word2vec file, whose width replaces ``embedding_dim``.
        on_best: called with the model after each epoch that is the best so far, as to save it.
    """
    training = Training(texts, labels, settings, dev, vectors, seed, torch.device(device), backend)
    return training.run(progress, lambda is_best: is_best and on_best and on_best(training.model))
