"""Whose fault it is when a compiled model fails and the eager one does not."""

import traceback
from pathlib import Path

OURS = "its own compile backend fails, which is a bug in sase-fast"
TORCHS = "torch.compile itself fails on this model, whatever its backend"

_PACKAGE = Path(__file__).parents[1]
# What does the fusing and runs in the graph, as against what only starts the compiled model.
_FOLDERS = _PACKAGE / "_ops", _PACKAGE / "kernels", _PACKAGE / "_fuser"
_STARTERS = {"report.py", "restore.py", "torch_private.py"}


class Refused(Exception):
    """A backend's reason not to take a graph, which is nobody's fault."""


def is_ours(error: BaseException) -> bool:
    error = getattr(error, "inner_exception", error)  # a backend's, as Dynamo wraps it
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    return any(f.name not in _STARTERS and any(map(f.is_relative_to, _FOLDERS)) for f in files)


def describe(error: BaseException) -> str:
    inner = getattr(error, "inner_exception", error)
    if isinstance(inner, Refused):
        return str(inner)
    cause = f"{type(inner).__name__}: {[*str(inner).strip().splitlines(), ''][0]}"
    if is_ours(error):
        return f"{OURS} ({cause})"
    return f"{TORCHS} ({cause})"
