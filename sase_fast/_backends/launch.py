"""What a kernel's backend offers to the op."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from .._terms.inputs import Inputs, Options
from .._terms.outputs import Arriving, Gradients, Outputs


class Launch(Protocol):
    """A kernel, ready for inputs of one signature. It holds no tensor."""

    ROUNDS_GRADIENTS: bool  # whether it can write a weight's gradient in 16 bits

    def forward(self, x: Inputs, out: Outputs) -> None:
        """Fills every output that is present."""

    def backward(self, x: Inputs, saved: Outputs, arriving: Arriving, grads: Gradients) -> None:
        """Fills every gradient that is present, and rebuilds absent scores and hidden.

        `saved` and `arriving` have one signature in all calls too.
        """

    def copy_of(self, output: torch.Tensor, /) -> torch.Tensor: ...


class Obstacle(NamedTuple):
    """Why a kernel cannot run, with the mend if there is one."""

    reason: str
    wrong_device: bool = False  # the kernel is sound, and h is somewhere else


class Kernel(Protocol):
    """The modules cpp and triton. Both can be imported whether or not their kernel can."""

    def obstacle(self, device: torch.device) -> Obstacle | None: ...
    def why_split(self, x: Inputs, tf32: bool) -> str | None:
        """Why the split route is the faster one for any B and n, if it is."""

    def why_plain(self, x: Inputs) -> str | None:
        """Likewise for the plain route, which only a caller who named no kernel gets."""

    def hidden_layout(self, x: Inputs) -> tuple[tuple[int, ...], torch.dtype]: ...
    def launch_for(self, x: Inputs, options: Options, direct: bool) -> Launch:
        """In a `direct` call only backward sees the hidden layer, so parts may stay unwritten."""


def import_obstacle(error: ImportError) -> Obstacle:
    if find_spec("sase_fast.kernels") is None:  # any install puts that folder in its place
        return Obstacle(
            f"Python imported the unbuilt source folder {Path(__file__).parents[1]}; start it in "
            "another directory, or install with `pip install -e .`"
        )
    if error.name == "sase_fast._C" and isinstance(error, ModuleNotFoundError):
        return Obstacle(
            "it was not built, since no C++ compiler (c++, or what CXX names) was found when "
            "sase-fast was installed; install g++ or Clang, then install sase-fast again with "
            "pip's --force-reinstall --no-deps --no-cache-dir"
        )
    return Obstacle(f"it cannot be imported ({error}); reinstall sase-fast")
