"""Naming the compile backends to torch where there are no entry points, as in a frozen app.

Importing Dynamo takes seconds, so this waits until something else does.
"""

import sys
from importlib.metadata import EntryPoint

from ._core import torch_private

_TARGETS = {"sase_fast": "compile_graph", "sase_fast_eager": "run_graph"}


class _AfterDynamo:
    """On sys.meta_path, where it finds nothing. Dynamo imports more after its table of backends."""

    done = False

    def find_spec(self, *_: object) -> None:
        if not self.done and (known := torch_private.compile_backends()) is not None:
            self.done = True
            for name, function in _TARGETS.items():
                entry = EntryPoint(name, f"sase_fast._fuser:{function}", "torch_dynamo_backends")
                known.setdefault(name, entry)


def register() -> None:
    waiting = _AfterDynamo()
    waiting.find_spec()
    if not waiting.done:
        sys.meta_path.insert(0, waiting)
