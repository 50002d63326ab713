"""The shapes that the kernel reads and writes. It trusts them, so they are checked here."""

import operator

import torch
from torch import Tensor

from ..._core.extension import KERNEL_DTYPES
from .types import WEIGHTS, Inputs, Options, Outputs

_GROUP = 16  # units are saved in whole groups: kGroup in csrc
_SPOKEN = {name: name.replace("w_", "weight_").replace("b_", "bias_") for name in WEIGHTS}
Shape = tuple[int, ...]


def _require(name: str, t: Tensor, shape: Shape, dtypes: tuple[torch.dtype, ...]) -> None:
    name = _SPOKEN.get(name, name)
    if t.shape != shape:
        raise RuntimeError(f"{name} has shape {list(t.shape)}, expected {list(shape)}")
    if t.dtype not in dtypes:
        raise RuntimeError(f"{name} is {t.dtype}, expected {' or '.join(map(str, dtypes))}")
    if not t.is_cpu:
        raise RuntimeError(f"{name} is on {t.device}, expected the CPU, where the input is")


def check_batch_sizes(sizes: Tensor, tokens: int) -> None:
    _require("batch_sizes", sizes, (sizes.numel(),), (torch.int64,))
    counts = sizes.tolist()
    if not counts or counts[-1] < 1 or any(map(operator.lt, counts, counts[1:])):
        raise ValueError(f"batch_sizes is {counts!r:.60}, expected positive counts that never rise")
    if sum(counts) != tokens:
        raise ValueError(f"batch_sizes counts {sum(counts)} tokens, and the data has {tokens}")


def check_inputs(x: Inputs, options: Options, sequences: int) -> None:
    if x.x.dim() != 3 or x.w_hh.dim() != 2 or 0 in (x.x.shape[2], x.units):
        found = f"x has shape {list(x.x.shape)} and weight_hh {list(x.w_hh.shape)}"
        raise RuntimeError(f"{found}, expected [n, B, features] and [gates × units, units]")
    if x.batch_sizes is not None and (x.lengths is not None or x.x.shape[1] != 1):
        raise RuntimeError("got batch_sizes, expected x as [tokens, 1, features] and no lengths")
    if (x.w_ih_reverse is not None) != (x.w_ih is not None and x.directions == 2):
        raise RuntimeError(
            "got weights that differ between the directions, expected the same kinds"
        )
    if options.dtype not in KERNEL_DTYPES or (x.c0 is not None and not options.lstm):
        raise RuntimeError("expected outputs in float32 or 16 bits, and c0 for an LSTM alone")
    rows, state = options.gates * x.units, (x.directions, sequences, x.units)
    weights = (rows, x.x.shape[2]), (rows, x.units), (rows,), (rows,)
    if x.w_ih is None and (x.x.shape[2], x.x.stride(2)) != (x.directions * rows, 1):
        raise RuntimeError("got no weight_ih, expected x to be every gate's projection, contiguous")
    expected = x.x.shape, state, state, *weights, *weights
    for name, t, shape in zip(Inputs._fields, x, expected, strict=False):
        if t is not None:
            _require(name, t, shape, KERNEL_DTYPES)
    if x.lengths is not None:
        _require("lengths", x.lengths, (sequences,), (torch.int64,))


def output_shapes(x: Inputs, sequences: int) -> tuple[Shape, Shape]:
    """Of the output, and of each state."""
    n, batch, _ = x.x.shape
    return (n, batch, x.directions * x.units), (x.directions, sequences, x.units)


def saved_shape(x: Inputs, options: Options, tokens: int) -> Shape:
    """See saved_floats in csrc/ops/recurrent/kernel.h."""
    return x.directions, tokens, (options.gates + 2) * ((x.units + _GROUP - 1) // _GROUP * _GROUP)


def real_tokens(x: Inputs) -> int:
    n, batch, _ = x.x.shape
    return n * batch if x.lengths is None else int(x.lengths.clamp(0, n).sum())


def real_mask(x: Tensor, lengths: Tensor) -> Tensor:
    """[n, B, 1], and false on the padding of a time-major x."""
    steps = torch.arange(x.shape[0], device=x.device)
    return (steps[:, None] < lengths.to(x.device))[:, :, None]


def check_backward(x: Inputs, options: Options, saved: Tensor, grad_outputs: Outputs) -> None:
    tokens = max(real_tokens(x), saved.shape[1] if saved.dim() == 3 else 0)
    _require("saved", saved, saved_shape(x, options, tokens), (torch.float32,))
    output, state = output_shapes(x, x.sequences)
    for name, t, shape in zip(Outputs._fields, grad_outputs, (output, state, state), strict=False):
        if t is not None:
            _require(f"the gradient of {name}", t, shape, (options.dtype,))
