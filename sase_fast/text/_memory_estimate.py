"""Refusing sizes that cannot be trained, before anything of that size is made."""

from collections.abc import Callable

import torch

from .._memory import require_memory
from ._batches import inference_batch
from ._model import TextModel

_COPIES = 8  # of the weights: live, averaged, two of the best, gradient, two moments, a save's
_KEPT = 6  # LSTM values kept for the backward pass, for each token and feature of H
_ADVICE = "lower the hops, the LSTM's units or the attention's width"


def require_memory_to_train(
    build: Callable[[], TextModel], texts: int, longest: int, device: torch.device
) -> None:
    """`longest` is in tokens. The estimate errs low, so that nothing that fits is refused."""
    try:
        with torch.device("meta"):
            model = build()
    except (RuntimeError, TypeError):  # a size that overflows
        raise ValueError(f"no memory can hold a model of these sizes; {_ADVICE}") from None
    encoder = model.network.encoder
    weights = sum(weight.numel() for weight in model.network.parameters())
    batch = max(model.settings.batch_size, inference_batch(encoder.rows, encoder.width))
    grams = min(texts, batch) * encoder.rows**2  # A Aᵀ
    states = longest * (_KEPT * encoder.width + encoder.rows)
    need = 4 * (_COPIES * weights + 2 * grams + states)
    what = f"training {weights:,} weights on texts of up to {longest:,} tokens"
    require_memory(what, need, device, _ADVICE)
