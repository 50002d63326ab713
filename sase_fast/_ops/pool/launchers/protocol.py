"""What a kernel's backend offers to the op."""

from typing import Protocol

import torch

from ...._core.extension import Obstacle
from ..types import Gradients, GradOutputs, Inputs, Options, Outputs


class Launch(Protocol):
    """A kernel, ready for inputs of one signature. It holds no tensor."""

    rounds_gradients: bool  # whether it can write a weight's gradient in 16 bits
    rounds_m: bool  # and M
    narrow_hidden: bool  # whether it saves the hidden layer in a bfloat16 layout of its own

    def forward(self, x: Inputs, out: Outputs) -> None:
        """Fills every output that is present."""

    def backward(
        self, x: Inputs, saved: Outputs, grad_outputs: GradOutputs, grads: Gradients
    ) -> None:
        """Fills every gradient that is present, and rebuilds absent scores and hidden.

        `saved` and `grad_outputs` have one signature in all calls too.
        """


class Kernel(Protocol):
    """The modules cpp and triton. Both can be imported whether or not their kernel can."""

    def obstacle(self, device: torch.device) -> Obstacle | None: ...
    def why_split(self, x: Inputs, tf32: bool) -> str | None:
        """Why the split route is the faster one for any B and n, if it is."""

    def why_plain(self, x: Inputs) -> str | None:
        """Likewise for the plain route, which only a caller who named no kernel gets."""

    def hidden_layout(self, x: Inputs, narrow: bool) -> tuple[tuple[int, ...], torch.dtype]: ...
    def launch_for(self, x: Inputs, options: Options, direct: bool) -> Launch:
        """In a `direct` call only backward sees the hidden layer, so parts may stay unwritten."""
