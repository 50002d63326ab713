"""A classifier together with its vocabulary and labels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .._memory import require_memory
from . import _batches, _heatmap, _storage
from ._batches import Examples, Text
from ._heatmap import Entry, Heatmap
from ._networks import Classifier, PairClassifier
from ._settings import Settings
from ._vocabulary import Vocabulary, spans


class Diverged(ValueError):
    """A model's loss or weights have overflowed."""


class Predictions(NamedTuple):
    """The model's outputs for one batch."""

    places: Tensor
    logits: Tensor
    attention: list[Tensor]  # A [B, r, n] for each side, zero on padding; none under max pooling


class TextModel:
    """Comes from `train` or `TextModel.load`. Its methods take strings, or pairs of strings.

    Attributes:
        network: the `Classifier` or `PairClassifier`.
        labels: in the order of its logits.
        settings: what it was built and trained with.
    """

    def __init__(
        self, words: Sequence[str], labels: Sequence[str], settings: Settings, pairs: bool = False
    ) -> None:
        self.labels, self.settings, self._pairs = list(labels), settings, pairs
        self._vocabulary = Vocabulary(words)
        # Of the training file, for the commands: a role's name, or its "ROLE number".
        self._columns: dict[str, str] = {}
        self.network = (PairClassifier if pairs else Classifier)(len(words), len(labels), settings)

    def save(self, folder: str | PathLike[str]) -> None:
        """An interrupted or failed save leaves the folder's earlier model whole."""
        with _storage.locked(Path(folder)):
            _storage.write(Path(folder), self._packed())

    def _packed(self) -> _storage.Packed:
        description = {
            "settings": asdict(self.settings),
            "pairs": self._pairs,
            "columns": self._columns,
            "labels": self.labels,
            "words": self._vocabulary.words,
        }
        return _storage.pack(description, self.network.state_dict())

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> "TextModel":
        found, state = _storage.load(Path(folder))
        try:
            with torch.random.fork_rng([]):
                model = cls(
                    found["words"], found["labels"], Settings(**found["settings"]), found["pairs"]
                )
            model._columns = dict(found["columns"])
            model.network.load_state_dict(state)
        except (KeyError, TypeError, RuntimeError) as error:
            raise ValueError(f"{Path(folder, 'model.json')} is damaged: {error!r:.200}") from None
        model.network.eval()
        return model

    def probabilities(self, texts: Sequence[Text]) -> Tensor:
        """[texts, labels]."""
        return self._logits(self._encode(texts)).softmax(1)

    def predict(self, texts: Sequence[Text]) -> list[str]:
        return [self.labels[i] for i in self.probabilities(texts).argmax(1).tolist()]

    def embed(self, texts: Sequence[Text]) -> Tensor:
        """M for each text, [texts, r, 2u], or for both of each pair, [texts, 2, r, 2u]."""
        encoder, examples = self.network.encoder, self._encode(texts)
        shape = len(texts), 1 + self._pairs, encoder.rows, encoder.width
        need, what = 4 * torch.Size(shape).numel(), f"embedding {len(texts):,} texts at once"
        if need > 2**28:  # asking costs more than a small call does
            require_memory(what, need, torch.device("cpu"), "pass fewer, or use `sase-fast embed`")
        result = torch.empty(shape)
        for i, side in enumerate(examples):
            for group, (m,) in self._run([side], lambda *batch: encoder(*batch)[:1]):
                result[group, i] = m
        return result if self._pairs else result[:, 0]

    def heatmap(self, texts: Sequence[Text]) -> Heatmap:
        """Shows itself in a notebook; `str()` of it is a self-contained page."""
        if self.network.encoder.pool is None:
            raise ValueError("this model uses max pooling, and has no attention")
        examples, entries = self._encode(texts), {}
        _heatmap.require_fit(len(texts), sum(int(side.lengths.sum()) for side in examples))
        for places, logits, attention in self._predictions(examples):
            for row, i in enumerate(places.tolist()):
                probability, best = logits[row].softmax(0).max(0)
                passages = [
                    _heatmap.passage(text, spans(text), a[row, :, : side.lengths[i]])
                    for text, side, a in zip(
                        _batches.sides(texts[i]), examples, attention, strict=True
                    )
                ]
                entries[i] = Entry(self.labels[best], float(probability), passages)
        return Heatmap([entries[i] for i in range(len(texts))], self.network.encoder.rows)

    def _encode(self, texts: Sequence[Text]) -> Examples:
        return _batches.encode(self._vocabulary, texts, self._pairs)

    def _logits(self, examples: Examples) -> Tensor:
        logits = torch.empty(len(examples[0].lengths), len(self.labels))
        for group, (rows,) in self._run(examples, lambda *batch: self.network(*batch)[:1]):
            logits[group] = rows
        return logits

    def _predictions(self, examples: Examples) -> Iterator[Predictions]:
        """In no set order. One pass gives both logits and attention."""
        encoder = self.network.encoder

        def both(*batch: Tensor) -> list[Tensor]:
            if encoder.pool is None:
                return [self.network(*batch)[0]]
            sides = [
                encoder(tokens, lengths, return_attention=True)
                for tokens, lengths in zip(batch[::2], batch[1::2], strict=True)
            ]
            return [self.network._classify(*(m for m, _, _ in sides)), *(a for _, a, _ in sides)]

        for group, (logits, *attention) in self._run(examples, both):
            yield Predictions(group, logits, attention)

    def _run(
        self, examples: Examples, function: Callable[..., Sequence[Tensor]]
    ) -> Iterator[tuple[Tensor, list[Tensor]]]:
        device, training = self.network.encoder.embedding.weight.device, self.network.training
        encoder = self.network.encoder
        size = _batches.inference_batch(encoder.rows, encoder.width)
        self.network.eval()
        try:
            for group in _batches.groups(examples, size, shuffle=False):
                with torch.no_grad():
                    results = function(*_batches.collate(examples, group, device))
                if not results[0].isfinite().all():
                    raise Diverged(
                        "the model gives numbers that are not finite, as its training diverged; "
                        "train it with a lower learning rate"
                    )
                yield group, [result.float().cpu() for result in results]
        finally:
            self.network.train(training)
