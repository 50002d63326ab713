"""A backward through plain operations, for when a kernel's would have to be differentiated."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import torch_private

Tensors = dict[str, Tensor]


def vjp(function: Callable[[dict[str, Any]], Tensors], wrt: Tensors, given: Tensors) -> Tensors:
    """The gradients of `wrt`. `given` has those of the function's results, by the same names."""
    # A tensor from a finished torch.func transform no longer tracks gradients by itself.
    if any(map(torch_private.is_transformed, wrt.values())) or torch_private.transforming():
        return torch.func.vjp(function, wrt)[1](given)[0]  # type: ignore[no-any-return]

    # torch.func refuses to run under checkpointing's hooks, so the rest goes without it.
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        wrt = {name: t.view_as(t) for name, t in wrt.items()}  # a tensor may be passed twice
        reached = {name: t for name, t in function(wrt).items() if t.requires_grad}
        found = torch.autograd.grad(
            list(reached.values()),
            list(wrt.values()),
            [given[name] for name in reached],
            create_graph=again,
            materialize_grads=True,
        )
    return dict(zip(wrt, found, strict=True))
