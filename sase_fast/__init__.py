"""The encoder of Lin et al. 2017, fused: an LSTM or GRU, and structured self-attention pooling."""

import functools as _functools
import importlib as _importlib
import os as _os
import pkgutil as _pkgutil
import typing as _typing

# Python started in a clone finds this folder before the installed one. Only that one has the
# extension and kernels/, so look there for what is not here.
if not _os.path.isdir(_os.path.join(__path__[0], "kernels")):
    __path__ = _pkgutil.extend_path(__path__, __name__)

from . import _dynamo_setup
from . import _stored as _stored  # registers what stored files name
from ._ops.linear.module import FusedLinear
from ._ops.pool.function import attention_pool
from ._ops.pool.module import StructuredSelfAttention, get_route
from ._ops.pool.routes import Route
from ._ops.pool.streaming import StreamingPool
from ._ops.recurrent.module import GRU, LSTM
from ._optimize import optimize

if _typing.TYPE_CHECKING:
    from . import distributed as distributed
    from ._fuser import Pooler as Pooler
    from ._fuser import find_poolers
    from ._profiler.comparison import Comparison as Comparison
    from ._profiler.comparison import compare

__version__ = "0.2.0"
__all__ = [
    "GRU",
    "LSTM",
    "FusedLinear",
    "Route",
    "StreamingPool",
    "StructuredSelfAttention",
    "attention_pool",
    "compare",
    "find_poolers",
    "get_route",
    "optimize",
]

_dynamo_setup.register()


# What the core does not need is imported on first use, from these modules.
_LAZY = {
    "find_poolers": "._fuser",
    "Pooler": "._fuser",
    "compare": "._profiler.comparison",
    "Comparison": "._profiler.comparison",
}


def _import_lazily(name: str) -> _typing.Any:
    if name == "distributed":
        return _importlib.import_module(".distributed", __name__)
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(_importlib.import_module(_LAZY[name], __name__), name)
    except ImportError as error:  # so that `from sase_fast import *` works on any torch
        unavailable = _importlib.import_module("._fuser.unavailable", __name__)
        return _functools.partial(unavailable.fail, error)


def __dir__() -> list[str]:
    return [*globals(), *_LAZY]


if not _typing.TYPE_CHECKING:  # a type checker would then accept any name
    __getattr__ = _import_lazily
