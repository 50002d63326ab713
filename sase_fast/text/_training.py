"""The training loop."""

import copy
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch
from rich.progress import track
from torch import Tensor, nn

from .._console import Console
from . import _batches, _vectors
from ._batches import Example, Text
from ._memory_estimate import require_memory_to_train
from ._metrics import Metrics
from ._model import Diverged, TextModel
from ._settings import PRESETS, Settings
from ._vocabulary import Vocabulary

_SAMPLE = 512  # training examples on which each epoch is checked, where there is no dev
_DIVERGED_LOSS = 1000  # no model that is merely wrong is this sure of itself


class _Labelled(NamedTuple):
    examples: list[Example]
    targets: Tensor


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
        raise ValueError(f"{name} has the label {unknown[0]!r}, which the training data lacks")
    return torch.tensor([ids[label] for label in labels])


def _require_words(texts: Sequence[Text], pairs: bool) -> None:
    _batches.require_texts(texts, pairs)
    for side in zip(*map(_batches.sides, texts), strict=True):
        if not any(map(str.strip, side)):
            raise ValueError("every text of the training data is empty" + " on one side" * pairs)


def _untrained(
    texts: Sequence[Text],
    labels: list[str],
    s: Settings,
    pairs: bool,
    vectors: str | PathLike[str] | None,
    device: torch.device,
) -> TextModel:
    sides = [side for text in texts for side in _batches.sides(text)]
    vocabulary = Vocabulary.of(sides)
    rows = {} if vectors is None else _vectors.read(Path(vectors), vocabulary)
    if rows:
        s = replace(s, embedding_dim=len(next(iter(rows.values()))))

    build = partial(TextModel, vocabulary.words, labels, s, pairs)
    require_memory_to_train(build, len(texts), len(vocabulary.encode(max(sides, key=len))), device)
    model = build()
    for i, row in rows.items():
        model.network.encoder.embedding.weight.data[i] = torch.from_numpy(row)
    model.network.to(device)
    return model


def make_optimiser(network: nn.Module, s: Settings) -> torch.optim.Optimizer:
    weights, rate, decay = network.parameters(), s.learning_rate, s.weight_decay
    if s.optimiser == "adam":
        return torch.optim.Adam(weights, rate, weight_decay=decay, fused=True)
    kind = torch.optim.SGD if s.optimiser == "sgd" else torch.optim.Adagrad
    return kind(weights, rate, weight_decay=decay)


def step(
    network: nn.Module,
    optimiser: torch.optim.Optimizer,
    batch: list[Tensor],
    targets: Tensor,
    s: Settings,
) -> float:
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


class _Trainer:
    """Trains a copy of the network, which the network follows as a moving average."""

    def __init__(self, network: nn.Module, data: _Labelled, s: Settings) -> None:
        self.kept, self.data, self.s = network, data, s
        self.live = copy.deepcopy(network)
        self.optimiser, self.steps = make_optimiser(self.live, s), 0

    def epoch(self, shown: Callable[[list[list[int]]], Iterable[list[int]]]) -> float:
        """The mean loss."""
        (examples, targets), s = self.data, self.s
        groups, total = _batches.groups(examples, s.batch_size, shuffle=True), 0.0
        device = next(self.live.parameters()).device
        for group in shown(groups):
            batch = list(_batches.collate(examples, group, device))
            loss = step(self.live, self.optimiser, batch, targets[group].to(device), s)
            total += len(group) * loss
            self.steps += 1
            share = 1 / max(1, min(self.steps / 4, s.average * len(groups)))
            for kept, new in zip(self.kept.parameters(), self.live.parameters(), strict=True):
                kept.data.lerp_(new.data, share)
        # No later loss would show what the last step did.
        if not all(weight.square().sum().isfinite() for weight in self.kept.state_dict().values()):
            raise Diverged("the weights overflowed")
        return total / len(examples)


def _sample(data: _Labelled) -> _Labelled:
    chosen = torch.randperm(len(data.targets), generator=torch.Generator().manual_seed(0))[:_SAMPLE]
    return _Labelled([data.examples[i] for i in chosen], data.targets[chosen])


def _warn_if_nothing_was_learned(
    accuracy: float, targets: Tensor, labels: list[str], of: str
) -> None:
    counts = targets.bincount()
    majority = int(counts.max()) / len(targets)
    if accuracy <= majority < 1:
        logging.getLogger("sase_fast").warning(
            f"the model is no better than the majority label: it is right on {accuracy:.1%} of "
            f"{of}, and {labels[counts.argmax()]!r:.60} is on {majority:.1%}; "
            "try more epochs, another learning rate or a lower penalty"
        )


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
        vectors: a GloVe or word2vec text file, whose width replaces ``embedding_dim``.
        on_best: called with the model after each epoch that is the best so far, as to save it.
    """
    if not all(isinstance(label, str) for label in labels):
        raise TypeError("labels holds something other than strings")
    if len(known := sorted(set(labels))) < 2:
        raise ValueError(f"the training data has the labels {known}, expected two or more")
    targets = _targets("the training data", texts, labels, known)
    pairs, device = isinstance(texts[0], (tuple, list)), torch.device(device)
    _require_words(texts, pairs)
    s = settings or PRESETS["pairs" if pairs else "small"]
    console = Console(stderr=True, quiet=not progress)

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        model = _untrained(texts, known, s, pairs, vectors, device)
        if (pool := model.network.encoder.pool) is not None:
            pool.backend = backend
        data = _Labelled(model._encode(texts), targets)
        check = (
            _Labelled(model._encode(dev[0]), _targets("dev", *dev, known)) if dev else _sample(data)
        )
        trainer, best = _Trainer(model.network, data, s), _Best(0.0, 0, {})
        for epoch in range(1, s.epochs + 1):
            title, hidden = f"epoch {epoch}/{s.epochs}", not (progress and console.is_terminal)
            bar = partial(track, description=title, console=console, transient=True, disable=hidden)
            try:
                loss = trainer.epoch(bar)
                metrics = Metrics(model)
                metrics.add(check.examples, check.targets.tolist())
                if metrics.loss > _DIVERGED_LOSS:
                    raise Diverged(f"the loss became {metrics.loss:.3g}")
            except Diverged as error:
                raise ValueError(
                    f"training diverged in epoch {epoch}; lower the learning rate"
                ) from error
            if not dev or metrics.accuracy >= best.accuracy:
                best = _Best(metrics.accuracy, epoch, copy.deepcopy(model.network.state_dict()))
                if on_best:
                    on_best(model)
            line = f"{title}: loss {loss:.3f}"
            line += f", dev accuracy {metrics.accuracy:.1%}" if dev else ""
            line += "" if metrics.overlap is None else f", hop overlap {metrics.overlap:.2f}"
            console.print(line)
    model.network.load_state_dict(best.state)
    model.network.eval()
    if dev:
        console.print(f"kept epoch {best.epoch}, with dev accuracy {best.accuracy:.1%}")
    _warn_if_nothing_was_learned(
        best.accuracy, check.targets, known, "dev" if dev else "the training rows tried"
    )
    return model
