"""Structured self-attention pooling (Lin et al. 2017), fused for CPUs and GPUs."""

import importlib as _importlib
import os as _os
import pkgutil as _pkgutil
import typing as _typing

# Python started in a clone finds this folder before the installed one. Only that one has the
# extension and kernels/, so look there for what is not here.
if not _os.path.isdir(_os.path.join(__path__[0], "kernels")):
    __path__ = _pkgutil.extend_path(__path__, __name__)

from . import _compile_backends
from . import _stored as _stored  # registers what stored files name
from ._ops.pool.function import attention_pool
from ._ops.pool.module import StructuredSelfAttention, get_route
from ._ops.pool.routes import Route
from ._ops.pool.streaming import StreamingPool

if _typing.TYPE_CHECKING:
    from ._fuser import find_poolers
    from ._profiler.comparison import compare

__version__ = "0.2.0"
__all__ = [
    "Route",
    "StreamingPool",
    "StructuredSelfAttention",
    "attention_pool",
    "compare",
    "find_poolers",
    "get_route",
]

_compile_backends.register()


def __getattr__(name: str) -> _typing.Any:
    """What the core does not need is imported on first use."""
    if name == "find_poolers":
        return _importlib.import_module("._fuser", __name__).find_poolers
    if name == "compare":
        return _importlib.import_module("._profiler.comparison", __name__).compare
    if name == "distributed":
        return _importlib.import_module(".distributed", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
