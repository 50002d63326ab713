"""What runs a call: the kernel, torch's own layer, or a loop of plain operations."""

from collections.abc import Callable, Iterable

from torch import Tensor, nn

from ..._core import torch_private
from ..._core.extension import AMX_DTYPES, KERNEL_DTYPES, warn_if_unusable
from . import autograd, kernel, onnx, reference, split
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


def choose(
    module: nn.RNNBase, x: Tensor, others: Iterable[Tensor | None], lengths: bool
) -> Layer | None:
    """The function that runs each layer, or None for torch's own module."""
    exporting = torch_private.exporting() and not torch_private.jit_tracing()
    if exporting and not module.proj_size and torch_private.exporting_onnx():
        return onnx.layer
    # torch's LSTM has no forward mode, and neither of its layers works under vmap.
    transformed = torch_private.transforming() or torch_private.forward_mode()
    if transformed and not module.proj_size:
        return reference.layer
    if why_no_kernel(module, x, others) is None:
        # A graph serves every size and CPU.
        return split.layer if AMX_DTYPES and not torch_private.tracing() else autograd.layer
    # Packing reads the lengths, which an exported program does not know.
    return reference.layer if exporting and lengths and not module.proj_size else None
