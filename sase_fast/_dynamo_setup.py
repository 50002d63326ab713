"""What Dynamo has to be told. Importing it takes seconds, so this waits until something else does.

It learns the names of the compile backends where there are no entry points, as in a frozen app,
and that it may trace our LSTM and GRU.
"""

import sys
from importlib.metadata import EntryPoint

from ._core import torch_private

_TARGETS = {"sase_fast": "compile_graph", "sase_fast_eager": "run_graph"}


def _name_backends() -> bool:
    if (known := torch_private.compile_backends()) is None:
        return False
    for name, function in _TARGETS.items():
        entry = EntryPoint(name, f"sase_fast._fuser:{function}", "torch_dynamo_backends")
        known.setdefault(name, entry)
    return True


class _AfterDynamo:
    """On sys.meta_path, where it finds nothing. Dynamo imports more after the parts we need."""

    def __init__(self) -> None:
        self.steps = [_name_backends, torch_private.let_dynamo_trace_our_layers]  # true once done

    def find_spec(self, *_: object) -> None:
        self.steps = [step for step in self.steps if not step()]


def register() -> None:
    waiting = _AfterDynamo()
    waiting.find_spec()
    if waiting.steps:
        sys.meta_path.insert(0, waiting)
