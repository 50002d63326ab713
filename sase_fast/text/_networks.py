"""The paper's models. Tokens are ids [B, n], padded on the right, with their lengths [B]."""

from typing import Any

import torch
from torch import Tensor, nn

from .._ops.pool.module import StructuredSelfAttention
from .._ops.recurrent.module import LSTM
from . import _stored
from ._settings import Settings

_DEFAULT = Settings()


class Encoder(nn.Module):
    """Embeddings, a BiLSTM and pooling. No result depends on padding or on other texts."""

    def __init__(self, vocabulary_size: int, settings: Settings = _DEFAULT) -> None:
        super().__init__()
        s = settings
        self.embedding = nn.Embedding(vocabulary_size, s.embedding_dim)
        nn.init.normal_(self.embedding.weight, std=s.embedding_scale)
        self.dropout = nn.Dropout(s.dropout)
        self.lstm = LSTM(s.embedding_dim, s.lstm_units, batch_first=True, bidirectional=True)
        self.width, self.rows = 2 * s.lstm_units, s.hops if s.pooling == "attention" else 1
        self.pool = None
        if s.pooling == "attention":
            self.pool = StructuredSelfAttention(self.width, s.attention_dim, s.hops)

    def forward(self, tokens: Tensor, lengths: Tensor, *, return_attention: bool = False) -> Any:
        """M [B, r, 2u] and the penalty [B], with the attention [B, r, n] between them if asked."""
        n = tokens.shape[1]
        if not n:  # an LSTM needs a step
            tokens = tokens.new_zeros(len(tokens), 1)
        positions, ends = torch.arange(tokens.shape[1], device=tokens.device), lengths.to(tokens)
        real = positions < ends[:, None]
        words = self.dropout(self.embedding(tokens.masked_fill(~real, 0)))
        h = self.lstm(words, lengths=lengths.long())[0]

        if self.pool is not None:
            out = self.pool(h, real, return_attention=return_attention, return_penalty=True)
            return (out[0], out[1][:, :, :n], out[2]) if return_attention else out
        if return_attention:
            raise ValueError("this model uses max pooling, and has no attention")
        m = h.masked_fill(~real[:, :, None], -torch.inf).amax(1, keepdim=True)
        return m.masked_fill(ends[:, None, None] == 0, 0), m.new_zeros(len(m))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _stored.join_directions(self)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        _stored.rename_keys(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _PrunedLayer(nn.Module):
    """Each row of M feeds p units of its own, and each column q."""

    def __init__(self, rows: int, width: int, p: int, q: int) -> None:
        super().__init__()
        self.by_row = nn.Parameter(torch.randn(rows, width, p) * width**-0.5)
        self.by_column = nn.Parameter(torch.randn(width, rows, q) * rows**-0.5)
        self.bias = nn.Parameter(torch.zeros(rows * p + width * q))

    def forward(self, m: Tensor) -> Tensor:
        rows = torch.einsum("brd,rdp->brp", m, self.by_row)
        columns = torch.einsum("brd,drq->bdq", m, self.by_column)
        return torch.cat([rows.flatten(1), columns.flatten(1)], 1) + self.bias


def _head(encoder: Encoder, classes: int, s: Settings) -> nn.Module:
    hidden: nn.Module
    if s.head == "pruned":
        hidden = _PrunedLayer(encoder.rows, encoder.width, s.row_units, s.column_units)
        units = len(hidden.bias)
    else:
        units = s.hidden_units
        hidden = nn.Sequential(nn.Flatten(), nn.Linear(encoder.rows * encoder.width, units))
    drop = nn.Dropout(s.dropout)
    return nn.Sequential(drop, hidden, nn.ReLU(), drop, nn.Linear(units, classes))


class Classifier(nn.Module):
    """Sentiment and author profiling."""

    def __init__(self, vocabulary_size: int, classes: int, settings: Settings = _DEFAULT) -> None:
        super().__init__()
        self.encoder = Encoder(vocabulary_size, settings)
        self.head = _head(self.encoder, classes, settings)

    def forward(self, tokens: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [B, classes] and the penalty [B]."""
        m, penalty = self.encoder(tokens, lengths)
        return self._classify(m), penalty

    def _classify(self, m: Tensor) -> Any:
        return self.head(m)


class PairClassifier(nn.Module):
    """Entailment, by the gated encoder: each side's rows times their own matrices, multiplied."""

    def __init__(self, vocabulary_size: int, classes: int, settings: Settings = _DEFAULT) -> None:
        super().__init__()
        self.encoder = Encoder(vocabulary_size, settings)
        # Starting from the identity, the product measures agreement from the first step.
        self.factors = nn.Parameter(
            torch.eye(self.encoder.width).repeat(2, self.encoder.rows, 1, 1)
        )
        self.head = _head(self.encoder, classes, settings)

    def forward(
        self,
        premise: Tensor,
        premise_lengths: Tensor,
        hypothesis: Tensor,
        hypothesis_lengths: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Logits [B, classes] and the mean of both sides' penalties [B]."""
        first, first_penalty = self.encoder(premise, premise_lengths)
        second, second_penalty = self.encoder(hypothesis, hypothesis_lengths)
        return self._classify(first, second), (first_penalty + second_penalty) / 2

    def _classify(self, first: Tensor, second: Tensor) -> Any:
        sides = torch.einsum("sbrd,srde->sbre", torch.stack([first, second]), self.factors)
        return self.head(sides[0] * sides[1])
