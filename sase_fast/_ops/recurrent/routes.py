"""What runs a call: the kernel, torch's own layer, or a loop of plain operations."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from ..._core import torch_private
from ..._core.autocast import autocast_dtype
from ..._core.extension import AMX_DTYPES, KERNEL_DTYPES, warn_if_unusable
from . import autograd, kernel, onnx, reference
from .types import Inputs, Options, Outputs

Layer = Callable[[Inputs, Options], Outputs]


def why_no_kernel(module: nn.RNNBase, x: Tensor, others: Iterable[Tensor | None]) -> str | None:
    if not (x.is_cpu or x.is_meta):
        return f"the input is on {x.device}"
    if x.dtype not in KERNEL_DTYPES:
        return f"the input is {x.dtype}"
    if module.proj_size:
        return "it has a proj_size"
    if torch_private.jit_tracing():
        return "torch.jit.trace records torch's own operations"
    for t in (x, *others):
        if t is not None and type(t) not in torch_private.PLAIN_TYPES:
            return "a tensor is a subclass, which may change any operation"
    return warn_if_unusable(kernel.obstacle)


def amx_is_faster(module: nn.RNNBase, x: Tensor, batch: int, ragged: bool, trains: bool) -> bool:
    """Whether torch's layer should win with AMX. The limits are estimates: docs/recurrent.md."""
    if not (x.is_cpu and (autocast_dtype(x) or x.dtype) in AMX_DTYPES):
        return False
    if torch_private.needs_dispatcher(or_profiles=False):  # torch's layer would break a graph
        return False
    depth = module.hidden_size + module.input_size
    work = batch * module.hidden_size * depth  # multiply-adds in one gate of one step
    if not ragged and isinstance(module, nn.LSTM):  # which oneDNN runs as a whole
        return batch > 1 and work >= 1 << 15
    # Otherwise torch has a loop of small operations, and a packed backward is quadratic.
    return depth >= 128 and work >= 1 << 20 and not (ragged and trains)


def choose(
    module: nn.RNNBase, x: Tensor, others: Sequence[Tensor | None], batch: int, lengths: bool
) -> Layer | None:
    """The function that runs each layer, or None for torch's own module. A packed x has 2 axes."""
    exporting = torch_private.exporting() and not torch_private.jit_tracing()
    if exporting and not module.proj_size and torch_private.exporting_onnx():
        return onnx.layer
    # torch's LSTM has no forward mode, and neither of its layers works under vmap.
    transformed = torch_private.transforming() or torch_private.forward_mode()
    if transformed and not module.proj_size:
        return reference.layer
    if why_no_kernel(module, x, others) is None:
        if not AMX_DTYPES:
            return autograd.layer
        given = [t.requires_grad for t in (x, *others) if t is not None]
        trains = torch.is_grad_enabled() and any(given)
        ragged = lengths or x.dim() == 2
        return None if amx_is_faster(module, x, batch, ragged, trains) else autograd.layer
    # Packing reads the lengths, which an exported program does not know.
    return reference.layer if exporting and lengths and not module.proj_size else None
