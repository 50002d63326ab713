"""A classifier together with its vocabulary and labels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor

from . import _batches, _storage
from ._batches import Example, Text
from ._heatmap import Entry, Heatmap
from ._networks import Classifier, PairClassifier
from ._settings import Settings
from ._vocabulary import Vocabulary, spans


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
        self._columns: dict[str, str] = {}  # those of the training file, for the commands
        self.network = (PairClassifier if pairs else Classifier)(len(words), len(labels), settings)

    def save(self, folder: str | PathLike[str]) -> None:
        """An interrupted or failed save leaves the folder's earlier model whole."""
        description = {
            "settings": asdict(self.settings),
            "pairs": self._pairs,
            "columns": self._columns,
            "labels": self.labels,
            "words": self._vocabulary.words,
        }
        _storage.save(Path(folder), description, self.network.state_dict())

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
        result = torch.empty(len(texts), 1 + self._pairs, encoder.rows, encoder.width)
        for side in range(1 + self._pairs):
            one_side = [example[side : side + 1] for example in examples]
            for group, m in self._run(one_side, lambda *batch: encoder(*batch)[0]):
                result[group, side] = m
        return result if self._pairs else result[:, 0]

    def heatmap(self, texts: Sequence[Text]) -> Heatmap:
        """Shows itself in a notebook; `str()` of it is a self-contained page."""
        examples, encoder = self._encode(texts), self.network.encoder
        singles = [(ids,) for example in examples for ids in example]
        attention: dict[int, Tensor] = {}
        for group, a in self._run(
            singles, lambda *batch: encoder(*batch, return_attention=True)[1]
        ):
            attention |= {
                i: rows[:, : len(singles[i][0])] for i, rows in zip(group, a, strict=True)
            }
        strings = [side for text in texts for side in _batches.sides(text)]
        passages = [(text, spans(text), attention[i]) for i, text in enumerate(strings)]
        count, (chances, best) = 1 + self._pairs, self._logits(examples).softmax(1).max(1)
        entries = [
            Entry(self.labels[best[i]], float(chances[i]), passages[i * count : (i + 1) * count])
            for i in range(len(examples))
        ]
        return Heatmap(entries, encoder.rows)

    def _encode(self, texts: Sequence[Text]) -> list[Example]:
        return _batches.encode(self._vocabulary, texts, self._pairs)

    def _logits(self, examples: Sequence[Example]) -> Tensor:
        logits = torch.empty(len(examples), len(self.labels))
        for group, rows in self._run(examples, lambda *batch: self.network(*batch)[0]):
            logits[group] = rows
        return logits

    def _run(
        self, examples: Sequence[Example], function: Callable[..., Tensor]
    ) -> Iterator[tuple[list[int], Tensor]]:
        device, training = self.network.encoder.embedding.weight.device, self.network.training
        self.network.eval()
        try:
            for group in _batches.groups(examples, 128, shuffle=False):
                with torch.no_grad():
                    result = function(*_batches.collate(examples, group, device))
                yield group, result.float().cpu()
        finally:
            self.network.train(training)
