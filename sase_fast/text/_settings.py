"""Sizes and training settings."""

import math
from dataclasses import dataclass, fields, replace

_CHOICES = {
    "pooling": ("attention", "max"),
    "head": ("dense", "pruned"),
    "optimiser": ("adam", "sgd", "adagrad"),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    embedding_dim: int = 100
    embedding_scale: float = 0.1  # the spread of random embeddings
    lstm_units: int = 64  # u, each way
    attention_dim: int = 64  # da
    hops: int = 4  # r
    pooling: str = "attention"
    head: str = "dense"
    hidden_units: int = 128  # of the dense head
    row_units: int = 16  # p, of the pruned head
    column_units: int = 2  # q, likewise
    dropout: float = 0.5
    word_dropout: float = 0.1  # the share of training words read as unknown
    penalty: float = 0.05  # parts the hops on sentences; longer texts need more
    optimiser: str = "adam"
    learning_rate: float = 2e-3
    weight_decay: float = 0.0
    clip: float = 5.0  # on the gradient's norm; 0 for none
    average: float = 1.0  # the model kept is a moving average over this many epochs; 0 for none
    batch_size: int = 32
    epochs: int = 5

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if name in _CHOICES:
                valid, expected = value in _CHOICES[name], " or ".join(_CHOICES[name])
            elif field.type is int:
                valid, expected = isinstance(value, int) and value >= 1, "an integer from 1 up"
            else:
                limit = 1 if name.endswith("dropout") else math.inf
                valid = isinstance(value, (int, float)) and 0 <= value < limit
                expected = "a number from 0 " + ("to below 1" if limit == 1 else "up")
            if not valid:
                raise ValueError(f"{name} is {value!r}, expected {expected}")


# The paper's sizes. Its optimisers and penalties do not learn from random embeddings: docs/text.md.
_PAPER = Settings(lstm_units=300, attention_dim=350, hops=30, learning_rate=1e-3)
PRESETS = {
    "small": Settings(),
    "pairs": Settings(embedding_scale=1.0, dropout=0.1, word_dropout=0.0, epochs=6),
    "age": replace(_PAPER, hidden_units=2000, row_units=25, column_units=20, batch_size=16),
    "yelp": replace(_PAPER, hidden_units=3000, row_units=150, column_units=10),
    "snli": replace(
        _PAPER,
        embedding_dim=300,
        embedding_scale=1.0,
        attention_dim=150,
        hidden_units=4000,
        row_units=300,
        column_units=10,
        dropout=0.0,
        word_dropout=0.0,
    ),
}
