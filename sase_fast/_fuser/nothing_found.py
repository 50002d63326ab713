"""Saying once that a compiled model has no pooling to fuse.

A backend sees one graph at a time, and a later one may have the pooling. When the model's first
function runs for the second time, one whole call is over.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import finalize

from . import torch_private


@dataclass
class _Model:
    first_function: Any
    calls: int = 0
    settled: bool = False  # something is fused, or the warning is given


_models: dict[int, _Model] = {}  # by the object that torch.compile made for it


def warning_if_nothing_fused(run: Callable[..., Any], fused: bool) -> Callable[..., Any]:
    """For a backend's result."""
    owner, function = torch_private.now_compiling()
    if owner is None:
        return run
    if (model := _models.get(id(owner))) is None:
        model = _models[id(owner)] = _Model(function)
        finalize(owner, _models.pop, id(owner))
    model.settled |= fused
    if model.settled or function is not model.first_function:
        return run

    def counted(*args: Any) -> Any:
        model.calls += 1
        if model.calls > 1 and not model.settled:
            model.settled = True
            warnings.warn(
                "sase-fast's compile backend found no pooling to fuse in this model. "
                "sase_fast.compare says why, and sase_fast.optimize speeds up more",
                RuntimeWarning,
                stacklevel=2,
            )
        return run(*args)

    return counted
