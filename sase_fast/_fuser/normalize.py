"""Edits that change no result, and let the trace see a step as a node with a value."""

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx

MAX_MASK_FILL = -1e4  # a fill at or below this counts as a mask


def _example(x: Any) -> Any:
    return x.meta.get("example_value") if isinstance(x, fx.Node) else x


def _masks_by_assignment(node: fx.Node) -> bool:
    """s[mask] = fill, with `:` or `...` before or after the mask."""
    if node.target is not operator.setitem:
        return False
    scores, index, fill = map(_example, node.args)
    indices = index if isinstance(index, tuple) else (index,)
    masks = [_example(i) for i in indices if i not in (slice(None), ...)]
    return (
        isinstance(scores, Tensor)
        and scores.is_floating_point()
        and isinstance(fill, int | float)
        and (fill == -math.inf or torch.finfo(scores.dtype).min <= fill <= MAX_MASK_FILL)
        and len(masks) == 1
        and isinstance(masks[0], Tensor)
        and (masks[0].dtype, masks[0].device) == (torch.bool, scores.device)
        and 0 < masks[0].dim() <= scores.dim()
    )


def _as_masked_fill(graph: fx.Graph, node: fx.Node) -> None:
    scores: Any
    scores, index, fill = node.args
    indices = index if isinstance(index, tuple) else (index,)
    place, mask = next((i, x) for i, x in enumerate(indices) if isinstance(x, fx.Node))
    later_axes = _example(scores).dim() - place - _example(mask).dim()
    if ... in indices[:place]:
        later_axes = len(indices) - place - 1
    with graph.inserting_before(node):
        if later_axes:
            widened: Any = ..., *[None] * later_axes
            mask = graph.call_function(operator.getitem, (mask, widened))
        filled = graph.call_method("masked_fill_", (scores, mask, _example(fill)))
    filled.meta = node.meta | {"example_value": _example(scores)}
    graph.erase_node(node)
    scores.replace_all_uses_with(filled, lambda user: user > filled)


def normalize(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        unpacks = node.target is operator.getitem and isinstance(_example(node.args[0]), tuple)
        if unpacks and not node.users:  # as the indices of a maximum
            graph.erase_node(node)
        elif _masks_by_assignment(node) and not node.users:
            _as_masked_fill(graph, node)
