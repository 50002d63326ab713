"""Weights as autograd should save them."""

from collections.abc import Sequence
from typing import Any

from . import torch_private
from .padding import COPY


def with_views(record: Any, places: Sequence[int], copy: bool = False) -> Any:
    """A named tuple, with a view in place of each of those tensors.

    Weight noise and weight averaging assign to a parameter's `.data`, maybe between forward and
    backward. A saved parameter then has the new values. A view keeps forward's, as the transposed
    weight does that torch's linear layer saves. A compiler may drop a view, but not a `copy`.
    """
    if torch_private.exporting() or torch_private.transforming():
        return record
    tensors = list(record)
    for place in places:
        if (t := tensors[place]) is not None and t.is_leaf:
            tensors[place] = COPY.overload(t) if copy else t[...]
    return record._make(tensors)
