"""The torch.compile backends. They read a graph as ATen operations, and edit Dynamo's nodes."""

from functools import partial
from typing import TYPE_CHECKING

from . import unavailable

try:
    from .backend import Pooler, compile_graph, run_graph
    from .report import find_poolers
except (ImportError, AttributeError) as error:  # torch has moved one of torch_private's names
    if not TYPE_CHECKING:
        compile_graph = run_graph = partial(unavailable.run_unfused, error)
        find_poolers = partial(unavailable.fail, error)

__all__ = ["Pooler", "compile_graph", "find_poolers", "run_graph"]
