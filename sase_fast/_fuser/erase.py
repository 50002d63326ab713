"""Taking the replaced nodes out of the graph. Without a compiler, any that stayed would run."""

from collections.abc import Sequence

from torch import fx

from . import masks
from .aten_trace import AtenTrace
from .axes import view_source
from .region import asks_for_size, reads
from .rewrite import Rewrite
from .views import ViewBuilder


def _has_no_effect(trace: AtenTrace, node: fx.Node) -> bool:
    """Of those that only helped a replaced node: sizes, views, fills and masks."""
    if not node.op.startswith("call") or node in trace.writers:
        return False
    if (value := trace.result.get(node)) is None:
        return asks_for_size(node)
    return value.op in masks.SIMPLE_STEPS or view_source(value) is not None


def erase_replaced(graph: fx.Graph, trace: AtenTrace, rewrites: Sequence[Rewrite]) -> None:
    old = {node for rewrite in rewrites for node in rewrite.nodes}
    shared = {node for rewrite in rewrites for node in rewrite.region.shared}
    freed: set[fx.Node] = set()
    for node in reversed(trace.nodes):
        if node in old and node.users and not any(reads(trace, user, node) for user in node.users):
            with graph.inserting_before(node):  # its shape or dtype is still asked for
                empty = ViewBuilder(graph, trace.sizes).empty_like(trace.result[node])
            node.replace_all_uses_with(empty.node)
        spare = node in old or node in shared or (node in freed and _has_no_effect(trace, node))
        if spare and not node.users:
            freed.update(node.all_input_nodes)
            graph.erase_node(node)
