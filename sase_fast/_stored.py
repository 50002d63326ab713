"""The names that only stored files use. Each part says which commit wrote such files."""

import sys
from types import ModuleType
from typing import Any

from torch import Tensor

from ._core import torch_private
from ._core.registration import LIBRARY, Op
from ._ops.pool.function import attention_pool
from ._ops.pool.module import StructuredSelfAttention, call_with_layers
from ._ops.pool.ops import POOL
from ._ops.pool.types import Outputs

# The modules that a030d87 pickled have no such attribute.
StructuredSelfAttention.precision = "auto"

# Programs exported by a030d87 call this op. Today's op does its work, and has its derivative.
_POOL = Op(
    "pool",
    "Tensor h, Tensor w1, Tensor w2, Tensor? b1, Tensor? b2, Tensor? wg, Tensor? bg, "
    "Tensor? values, Tensor? mask, Tensor? offsets, Tensor? seeds, Tensor? shift, "
    "bool relu, int input_drop, int hidden_drop, str backend, bool gram, bool scores, bool hidden",
    "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
_RENAMED = {"wg": "gate_weight", "bg": "gate_bias", "offsets": "cu_seqlens"}
_ADDED = {"gate": None, "lengths": None, "auto": False, "attention": False, "penalty": False}


def _pool(*args: Any) -> tuple[Tensor | None, ...]:
    named = {_RENAMED.get(name, name): value for name, value in _POOL.named(args).items()}
    out = Outputs(*POOL.overload(**named, **_ADDED))
    return out.m, out.max, out.sum, out.gram, out.scores, out.hidden


LIBRARY.impl(_POOL.name, _pool, "CompositeImplicitAutograd")
torch_private.vmap_through(LIBRARY, _POOL.name, _pool)


def _add_module(path: str, **contents: Any) -> None:
    parent, _, name = path.rpartition(".")
    module = sys.modules[path] = ModuleType(path)
    vars(module).update(contents)
    setattr(sys.modules[parent], name, module)


# The fx graphs that b2c665b pickled name these paths. Later ones name `call_with_layers` here.
_add_module("sase_fast._api")
_add_module("sase_fast._api.function", attention_pool=attention_pool)
_add_module("sase_fast._api.module", call_with_layers=call_with_layers)
