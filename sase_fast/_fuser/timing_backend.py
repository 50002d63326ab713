"""A backend that fuses nothing, and times the steps that the others would replace."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from . import torch_private
from .aten_trace import AtenTrace
from .backend import rewrites_of
from .eager_layers import with_eager_layers


class PoolingTimer:
    """`seconds` adds up, forward and backward. `wait` returns once the device is idle."""

    def __init__(self, wait: Callable[[], None]) -> None:
        self.seconds = 0.0
        self.dtypes: set[torch.dtype] = set()  # that the poolings compute in
        self._wait, self._started = wait, 0.0

    def _start(self, *_: Any) -> None:
        self._wait()
        self._started = time.perf_counter()

    def _stop(self, *_: Any) -> None:
        self._wait()
        self.seconds += time.perf_counter() - self._started

    def backend(self) -> Callable[..., Any]:
        def before() -> int:
            self._start()
            return torch_private.next_sequence_number()

        def after(first: int, result: Any) -> None:
            self._stop()
            tensors = [t for t in torch_private.tree_leaves(result) if isinstance(t, Tensor)]
            for step in torch_private.autograd_nodes(tensors, since=first):
                step.register_prehook(self._start)
                step.register_hook(self._stop)

        @with_eager_layers
        def with_timers(module: fx.GraphModule, _: list[Any]) -> Any:
            for trace in AtenTrace(module).with_subgraphs():
                graph, rewrites = trace.module.graph, rewrites_of(trace)
                self.dtypes |= {rewrite.match.dtype for rewrite in rewrites}
                for node in {
                    node for r in rewrites for node in (*r.region.nodes, *r.region.shared)
                }:
                    with graph.inserting_before(node):
                        first = graph.call_function(before)
                    with graph.inserting_after(node):
                        graph.call_function(after, (first, node))
            return torch_private.as_eager(module)

        return with_timers
