"""The layout of the hidden layer that forward saves. It can be read without importing Triton."""

from .._ops.pool.types import Inputs


def padded(size: int) -> int:
    """Rows of 16 keep the GPU's loads wide and its weight gradients on tensor cores."""
    return (size + 15) // 16 * 16


def hidden_shape(x: Inputs) -> tuple[int, int]:
    """A row for each token: the activation's units, then the gate's."""
    return x.h.shape[0] * x.h.shape[1], padded(x.da) * (2 if x.gated else 1)
