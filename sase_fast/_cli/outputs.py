"""Checking where a command will write, before its long work."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from .._files import is_stream, require_writable
from .._memory import GIB


def _is_part_of_a_model(path: Path) -> bool:
    """Told by names, since the code that reads models needs an extra."""
    path = path.resolve()
    index, weights = path.with_name("model.json"), list(path.parent.glob("weights-*.safetensors"))
    return index.is_file() and bool(weights) and path in (index, *weights)


def require_outputs(*paths: Path | None, reading: Sequence[Path | None] = ()) -> None:
    outputs = [path for path in paths if path]
    inputs = [path for path in reading if path and path.is_file()]
    for path in outputs:
        require_writable(path)
        if path.is_file() and any(map(path.samefile, inputs)):
            raise ValueError(f"cannot write {path}: it is an input of this command")
        if path.is_file() and _is_part_of_a_model(path):
            raise ValueError(f"cannot write {path}: it is part of a saved model")
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise ValueError("two outputs have the same path")


def require_disk(target: Path, need: int) -> None:
    if is_stream(target):
        return
    # Some mounted stores report no size at all.
    disk = shutil.disk_usage(target.resolve().parent)
    if disk.total and need > disk.free:
        raise ValueError(
            f"cannot write {target}: it would take {need / GIB:,.1f} GiB, "
            f"and its disk has {disk.free / GIB:,.1f} GiB free"
        )
