"""The public layers."""

from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..._core import checks, torch_private, tracing
from ..._core.padding import Bounds
from .call import call_recurrent

Pair = tuple[Tensor, Tensor]


class _Fused(nn.RNNBase):
    """What the two layers share."""

    precision = "auto"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and torch_private.fx_tracing():
            return tracing.recorded_as_leaf(self, args, kwargs, "weight_ih_l0")
        return super().__call__(*args, **kwargs)

    def __prepare_scriptable__(self) -> Any:
        """torch.jit.script compiles torch's own classes alone, and keeps what this returns in the
        caller's model. So the layer is of that class until it is next called."""
        if type(self) in (LSTM, GRU):
            torch_private.flat_weights(self)
            torch_private.as_class_until_next_call(self, nn.LSTM if type(self) is LSTM else nn.GRU)
        return self

    def extra_repr(self) -> str:
        chosen = "" if self.precision == "auto" else f", precision={self.precision!r}"
        return super().extra_repr() + chosen


setattr(_Fused, torch_private.TRACEABLE, True)


class LSTM(_Fused, nn.LSTM):
    """``torch.nn.LSTM``, fused on CPUs. It has the same arguments, parameters and results.

    Args:
        precision: ``"tf32"`` allows faster products on a CPU, as accurate as TF32.
    """

    def __init__(self, *args: Any, precision: str = "auto", **kwargs: Any) -> None:
        checks.known_precision(precision)
        super().__init__(*args, **kwargs)
        self.precision = precision

    @overload
    def forward(
        self, input: Tensor, hx: Pair | None = None, *, lengths: Bounds | None = None
    ) -> tuple[Tensor, Pair]: ...
    @overload
    def forward(
        self, input: PackedSequence, hx: Pair | None = None
    ) -> tuple[PackedSequence, Pair]: ...
    def forward(self, input: Any, hx: Any = None, lengths: Bounds | None = None) -> Any:
        """``lengths [B]`` gives what packing gives, with zeros on the output's padding."""
        # With no `*`, as the TorchScript exporter to ONNX passes every default by position.
        return call_recurrent(self, input, hx, lengths)

    if TYPE_CHECKING:  # nn.Module's own returns Any
        __call__ = forward


class GRU(_Fused, nn.GRU):
    """``torch.nn.GRU``, fused on CPUs. It has the same arguments, parameters and results.

    Args:
        precision: ``"tf32"`` allows faster products on a CPU, as accurate as TF32.
    """

    def __init__(self, *args: Any, precision: str = "auto", **kwargs: Any) -> None:
        checks.known_precision(precision)
        super().__init__(*args, **kwargs)
        self.precision = precision

    @overload
    def forward(
        self, input: Tensor, hx: Tensor | None = None, *, lengths: Bounds | None = None
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def forward(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]: ...
    def forward(self, input: Any, hx: Any = None, lengths: Bounds | None = None) -> Any:
        """``lengths [B]`` gives what packing gives, with zeros on the output's padding."""
        # With no `*`, as the TorchScript exporter to ONNX passes every default by position.
        return call_recurrent(self, input, hx, lengths)

    if TYPE_CHECKING:
        __call__ = forward


LSTM.__module__ = GRU.__module__ = "sase_fast"  # pickles then name paths that stay
