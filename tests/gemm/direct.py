"""Calls the C++ GEMM by itself, on tensors."""

from collections import namedtuple

import torch

from sase_fast import _C

Args = namedtuple("Args", _C.GEMM_FIELDS, defaults=[None] * len(_C.GEMM_FIELDS))
WIDEST = 16  # floats in a vector


def amid_nan(t, step=1):
    """The same matrix as a view, with NaN all around it: a whole vector after each row."""
    rows, columns = t.shape
    memory = torch.full((rows + 2, columns * step + WIDEST + 1), torch.nan, dtype=t.dtype)
    return memory[1:-1, 1 : 1 + columns * step : step].copy_(t)


def gemm(arithmetic, c, a, b, **options):
    (m, k), n = a.shape, b.shape[1]
    b = b.T if options.get("b_by_columns") else b
    args = Args(_C.ARITHMETICS.index(arithmetic), m, n, k, a=a, b=b, c=c, **options)
    strides = {"a_row_stride": a.stride(0), "a_column_stride": a.stride(1)}
    _C.gemm(args._replace(**strides, b_stride=b.stride(0), c_stride=c.stride(0)))
    return c
