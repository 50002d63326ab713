"""The public layer."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..._core import checks, torch_private, tracing
from ..._core.padding import COPY, Bounds, as_int64, as_tensor, checked_on_device
from .call import call_linear
from .types import ACTIVATIONS


def _checked_mask(mask: Tensor, x: Tensor) -> Tensor:
    checks.tensor("mask", mask)
    if mask.shape != x.shape[:-1]:
        raise ValueError(
            f"mask has shape {list(mask.shape)}, expected {list(x.shape[:-1])}: x's, less its "
            "features. If it holds lengths, pass it as `lengths=`"
        )
    if mask.is_floating_point() or mask.is_complex():
        raise TypeError(f"mask is {mask.dtype}, expected bool or integers, true for a real token")
    mask = mask.to(x.device, torch.bool)
    if not torch.is_grad_enabled():
        return mask
    # The caller may refill it before backward, or have made it in inference mode.
    compiled = torch.compiler.is_compiling() and not torch_private.exporting()
    return COPY.overload(mask) if compiled else mask.clone()


def _mask_of_lengths(given: Bounds, x: Tensor) -> Tensor:
    lengths = as_int64("lengths", as_tensor("lengths", given))
    if x.dim() != 3 or lengths.shape != x.shape[:1]:
        raise ValueError(
            f"x has shape {list(x.shape)} and lengths {list(lengths.shape)}, "
            "expected [B, n, features] and [B]"
        )
    n, direct = x.shape[1], not torch_private.needs_dispatcher()
    lengths = checked_on_device(lengths, n, x, offsets=False, direct=direct)
    return torch.arange(n, device=x.device) < lengths.to(x.device)[:, None]


class FusedLinear(nn.Linear):
    """``dropout(activation(x Wᵀ + b))``, fused on CPUs. It has ``nn.Linear``'s parameters.

    Args:
        activation: ``"relu"``, ``"gelu"``, ``"tanh"`` or None.
        dropout: The probability with which training drops an output.
        precision: ``"tf32"`` allows faster products on a CPU, as accurate as TF32.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        activation: str | None = None,
        dropout: float = 0.0,
        precision: str = "auto",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation is {activation!r}, expected one of {ACTIVATIONS}")
        checks.probability("dropout", dropout)
        checks.known_precision(precision)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation, self.dropout, self.precision = activation, float(dropout), precision

    def forward(
        self, x: Tensor, mask: Tensor | None = None, lengths: Bounds | None = None
    ) -> Tensor:
        """``mask`` is true for real tokens, or ``lengths [B]`` counts them. Padding gives zeros."""
        # With no `*`, as the TorchScript exporter to ONNX passes every default by position.
        if lengths is not None:
            if mask is not None:
                raise ValueError("got both mask and lengths, expected at most one")
            mask = _mask_of_lengths(lengths, x)
        elif mask is not None:
            mask = _checked_mask(mask, x)
        p = self.dropout if self.training else 0.0
        return call_linear(x, self.weight, self.bias, mask, self.activation, p, self.precision)

    if TYPE_CHECKING:  # nn.Module's own returns Any
        __call__ = forward
    else:

        def __call__(self, *args, **kwargs):
            if not torch.compiler.is_compiling() and torch_private.fx_tracing():
                return tracing.recorded_as_leaf(self, args, kwargs, "weight")
            return super().__call__(*args, **kwargs)

    def extra_repr(self) -> str:
        defaults = {"activation": None, "dropout": 0, "precision": "auto"}
        chosen = [name for name, default in defaults.items() if getattr(self, name) != default]
        return ", ".join([super().extra_repr(), *(f"{n}={getattr(self, n)!r}" for n in chosen)])


FusedLinear.__module__ = "sase_fast"  # pickles then name a path that stays
