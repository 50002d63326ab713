"""Batches of texts of similar length."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ._vocabulary import Vocabulary

Text = str | tuple[str, str]
Example = tuple[Tensor, ...]  # the ids of a text, or of both texts of a pair
MAX_PADDED = 32_768  # tokens in a batch, unless one text alone has more
INFERENCE_BATCH = 128  # texts in a batch, outside training


def sides(text: Text) -> tuple[str, ...]:
    return (text,) if isinstance(text, str) else tuple(text)


def require_texts(texts: Sequence[Text], pairs: bool) -> None:
    if isinstance(texts, str):
        raise TypeError("texts is one string, expected a list of them")
    for i, text in enumerate(texts):
        two = isinstance(text, (tuple, list)) and len(text) == 2
        pair = two and all(isinstance(side, str) for side in text)
        if not (pair if pairs else isinstance(text, str)):
            expected = "a pair of strings" if pairs else "a string"
            raise TypeError(f"text {i + 1} is {text!r:.60}, expected {expected}")


def encode(vocabulary: Vocabulary, texts: Sequence[Text], pairs: bool) -> list[Example]:
    require_texts(texts, pairs)
    return [
        tuple(torch.tensor(vocabulary.encode(side), dtype=torch.long) for side in sides(text))
        for text in texts
    ]


def groups(examples: Sequence[Example], size: int, shuffle: bool) -> list[list[int]]:
    lengths = torch.tensor([max(map(len, example)) for example in examples])
    # Noise on the lengths mixes the batches anew in each epoch.
    order = (lengths * (1 + 0.3 * torch.rand(len(lengths))) if shuffle else lengths).argsort(
        stable=True
    )
    found: list[list[int]] = []
    longest = 0
    for i, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        longest = max(longest, length)
        if not found or len(found[-1]) == size or (len(found[-1]) + 1) * longest > MAX_PADDED:
            found.append([])
            longest = length
        found[-1].append(i)
    return [found[i] for i in torch.randperm(len(found))] if shuffle else found


def collate(
    examples: Sequence[Example], group: list[int], device: torch.device
) -> Iterator[Tensor]:
    """Tokens and lengths, for each side in turn."""
    for side in zip(*(examples[i] for i in group), strict=True):
        yield pad_sequence(list(side), batch_first=True).to(device)
        yield torch.tensor([len(ids) for ids in side])
