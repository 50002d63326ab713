"""Inputs and weights as autograd should save them."""

from collections.abc import Sequence
from typing import Any

from . import torch_private
from .autocast import autocast_dtype
from .copies import copy_of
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


def with_autocast_copies(record: Any, places: Sequence[int], keep_dtype: bool = False) -> Any:
    """A named tuple, with a copy in place of each of those tensors that autocast would cast.

    torch's layers save their casts. So a program may change the originals in place before
    backward, or may have made them in inference mode.
    """
    if (dtype := autocast_dtype(record[0])) is None:
        return record
    tensors = list(record)
    for place in places:
        if (t := tensors[place]) is not None and t.dtype != dtype:
            tensors[place] = copy_of(t, t.dtype if keep_dtype else dtype)
    return record._make(tensors)
