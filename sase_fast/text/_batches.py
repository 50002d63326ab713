"""Batches of texts of similar length."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._vocabulary import Vocabulary

Text = str | tuple[str, str]
MAX_PADDED = 32_768  # tokens in a batch, unless one text alone has more


def inference_batch(hops: int, width: int) -> int:
    """Texts in a batch, outside training: more where M and A Aᵀ are small."""
    return max(128, 2**19 // (hops * (hops + width)))


def sides(text: Text) -> tuple[str, ...]:
    return (text,) if isinstance(text, str) else tuple(text)


def require_texts(texts: Sequence[Text], pairs: bool) -> None:
    if isinstance(texts, str):
        raise TypeError("texts is one string, expected a list of them")
    for i, text in enumerate(texts):
        if isinstance(text, str) and not pairs:
            continue
        two = isinstance(text, (tuple, list)) and len(text) == 2
        if not (pairs and two and all(isinstance(side, str) for side in text)):
            expected = "a pair of strings" if pairs else "a string"
            raise TypeError(f"text {i + 1} is {text!r:.60}, expected {expected}")


class Side(NamedTuple):
    """Single texts, or the first or second texts of pairs."""

    ids: Tensor  # of every token, text after text, and then one more, which serves as padding
    starts: Tensor
    lengths: Tensor

    @classmethod
    def of(cls, vocabulary: Vocabulary, texts: Iterable[str]) -> "Side":
        ids, ends = array("q"), [0]
        for text in texts:
            ids.fromlist(vocabulary.encode(text))
            ends.append(len(ids))
        ids.append(0)
        bounds = torch.tensor(ends, device="cpu")
        return cls(torch.from_numpy(np.frombuffer(ids, np.int64)), bounds[:-1], bounds.diff())

    def select(self, texts: Tensor) -> "Side":
        return Side(self.ids, self.starts.take(texts), self.lengths.take(texts))

    def padded(self) -> Tensor:
        """[texts, n], with id 0 for padding."""
        ids, starts, lengths = (t.numpy() for t in self)
        positions = np.arange(lengths.max())
        real = positions < lengths[:, None]
        return torch.from_numpy(ids[np.where(real, starts[:, None] + positions, -1)])


Examples = Sequence[Side]  # one, or two for pairs


class Labelled(NamedTuple):
    examples: Examples
    targets: Tensor


def encode(vocabulary: Vocabulary, texts: Sequence[Text], pairs: bool) -> Examples:
    require_texts(texts, pairs)
    both: Any = ([text[0] for text in texts], [text[1] for text in texts]) if pairs else [texts]
    return [Side.of(vocabulary, side) for side in both]


def groups(examples: Examples, size: int, shuffle: bool) -> list[Tensor]:
    """The places of each batch's examples."""
    lengths = torch.stack([side.lengths for side in examples]).amax(0)
    # Noise on the lengths mixes the batches anew in each epoch.
    order = (
        lengths * (1 + 0.3 * torch.rand(len(lengths), device="cpu")) if shuffle else lengths
    ).argsort(stable=True)
    sizes: list[int] = []
    longest = 0
    for length in lengths[order].tolist():
        longest = max(longest, length)
        if not sizes or sizes[-1] == size or (sizes[-1] + 1) * longest > MAX_PADDED:
            sizes.append(0)
            longest = length
        sizes[-1] += 1
    found = order.split(sizes)
    return [found[i] for i in torch.randperm(len(found)).tolist()] if shuffle else list(found)


def collate(examples: Examples, group: Tensor, device: torch.device) -> list[Tensor]:
    """Tokens and lengths, for each side in turn."""
    chosen = [side.select(group) for side in examples]
    return [t for side in chosen for t in (side.padded().to(device), side.lengths)]
