"""The training loop."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from . import _batches
from ._batches import Text
from ._model import TextModel
from ._settings import PRESETS, Settings
from ._vocabulary import Vocabulary


def _targets(name: str, texts: Sequence[Text], labels: Sequence[str], known: list[str]) -> Tensor:
    if not len(texts) == len(labels) > 0:
        raise ValueError(
            f"{name} has {len(texts)} texts and {len(labels)} labels, expected as many of each"
        )
    ids = {label: i for i, label in enumerate(known)}
    if unknown := [label for label in labels if label not in ids]:
        raise ValueError(f"{name} has the label {unknown[0]!r}, which the training data lacks")
    return torch.tensor([ids[label] for label in labels])


def _untrained(
    texts: Sequence[Text], labels: list[str], s: Settings, pairs: bool, vectors: Path | None
) -> TextModel:
    vocabulary = Vocabulary.of(side for text in texts for side in _batches.sides(text))
    rows = {} if vectors is None else vocabulary.read_vectors(vectors)
    if rows:
        s = replace(s, embedding_dim=len(next(iter(rows.values()))))
    model = TextModel(vocabulary.words, labels, s, pairs)
    for i, row in rows.items():
        model.network.encoder.embedding.weight.data[i] = torch.from_numpy(row)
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
        raise ValueError(f"the loss became {loss.item()}; lower the learning rate")
    optimiser.zero_grad()
    loss.backward()
    if s.clip:
        nn.utils.clip_grad_norm_(network.parameters(), s.clip)
    optimiser.step()
    return float(loss.item())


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
) -> TextModel:
    """Trains a classifier of texts, or of pairs of texts.

    Args:
        settings: by default the preset ``small``, or ``pairs`` for pairs.
        dev: texts and labels. The epoch that is best on them is kept; without them, the last.
        vectors: a GloVe or word2vec text file, whose width replaces ``embedding_dim``.
    """
    if not all(isinstance(label, str) for label in labels):
        raise TypeError("labels holds something other than strings")
    if len(known := sorted(set(labels))) < 2:
        raise ValueError(f"the training data has the labels {known}, expected two or more")
    targets = _targets("the training data", texts, labels, known)
    dev_targets = None if dev is None else _targets("dev", *dev, known)
    pairs, device = isinstance(texts[0], (tuple, list)), torch.device(device)
    _batches.require_texts(texts, pairs)
    s = settings or PRESETS["pairs" if pairs else "small"]
    console = Console(stderr=True, quiet=not progress, highlight=False)

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        model = _untrained(texts, known, s, pairs, None if vectors is None else Path(vectors))
        examples, dev_examples = model._encode(texts), model._encode(dev[0] if dev else [])
        if (pool := model.network.to(device).encoder.pool) is not None:
            pool.backend = backend
        live = copy.deepcopy(model.network)  # model.network follows it as a moving average
        optimiser, steps, best = make_optimiser(live, s), 0, None
        for epoch in range(1, s.epochs + 1):
            groups, title = (
                _batches.groups(examples, s.batch_size, shuffle=True),
                f"epoch {epoch}/{s.epochs}",
            )
            total, hidden = 0.0, not (progress and console.is_terminal)
            for group in track(groups, title, console=console, transient=True, disable=hidden):
                batch = list(_batches.collate(examples, group, device))
                total += len(group) * step(live, optimiser, batch, targets[group].to(device), s)
                steps += 1
                share = 1 / max(1, min(steps / 4, s.average * len(groups)))
                for kept, new in zip(model.network.parameters(), live.parameters(), strict=True):
                    kept.data.lerp_(new.data, share)

            line = f"{title}: loss {total / len(examples):.3f}"
            if dev_targets is not None:
                accuracy = float(
                    (model._logits(dev_examples).argmax(1) == dev_targets).double().mean()
                )
                line += f", dev accuracy {accuracy:.1%}"
                if best is None or accuracy >= best[0]:
                    best = accuracy, epoch, copy.deepcopy(model.network.state_dict())
            console.print(line)
    if best is not None:
        model.network.load_state_dict(best[2])
        console.print(f"kept epoch {best[1]}, with dev accuracy {best[0]:.1%}")
    model.network.eval()
    return model
