"""A model's folder: model.json, and the safetensors file that it names."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
from torch import Tensor

from .._files import replacing, require_writable, retry_while_open, try_a_file_in

KIND, FORMAT = "sase-fast text model", 2  # 1 differs only in the keys that _stored.py renames
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")


def _name(weights: bytes) -> str:
    return f"weights-{hashlib.sha256(weights).hexdigest()[:16]}.safetensors"


def _description(folder: Path) -> dict[str, Any]:
    path = folder / "model.json"
    try:
        found = json.loads(retry_while_open(path.read_bytes))
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(f"{folder} is not a saved model: it has no model.json") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict) or found.get("kind") != KIND:
        raise ValueError(f"{path} was not written by sase-fast")
    if found.get("format") not in (1, FORMAT):
        raise ValueError(
            f"{path} has format {found.get('format')}; this sase-fast reads up to {FORMAT}"
        )
    return found


def weights_in(folder: Path) -> str | None:
    """The name of the live weights, which tells one model from another. None if there is none."""
    return str(_description(folder).get("weights")) if (folder / "model.json").exists() else None


def require_saveable(folder: Path) -> None:
    """Saving may replace an earlier model, and nothing else."""
    existing = next((path for path in (folder, *folder.parents) if os.path.lexists(path)), None)
    if existing is None:
        raise ValueError(f"cannot save to {folder}: there is no {folder.anchor}")
    try:
        try_a_file_in(existing, "-".join((*folder.relative_to(existing).parts, _name(b""))))
        with suppress(FileNotFoundError):
            folder.stat()  # fails for a name that no folder can have
    except OSError as error:
        raise ValueError(f"cannot save to {folder}: {error.strerror}") from None
    # Windows marks folders with an icon of their own, such as Documents, as read-only.
    if sys.platform != "win32" and not existing.stat().st_mode & 0o222:
        raise ValueError(f"cannot save to {folder}: {existing} is read-only")
    if weights_in(folder):
        require_writable(folder / "model.json")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other writers waiting. The lock ends with its process.

    No lock file is left among the model's: it is on the folder itself, or on a file that then goes.
    """
    require_saveable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":  # which cannot lock a folder
        with filelock.FileLock(folder / ".lock"):
            yield
        return
    handle = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network disks have no locks, and must still take a model
            filelock.lock_descriptor(handle)
        yield
    finally:
        os.close(handle)


def write(folder: Path, description: dict[str, Any], state: dict[str, Tensor]) -> None:
    """Into a locked folder. The weights get a new name, so one rename switches everything."""
    earlier, index = weights_in(folder), folder / "model.json"
    # Copies, since cuDNN keeps an LSTM's weights as views of one buffer.
    weights = safetensors.torch.save({name: t.cpu().clone() for name, t in state.items()})
    name = _name(weights)
    text = json.dumps({"kind": KIND, "format": FORMAT, "weights": name} | description)
    try:
        if not (folder / name).exists() or (folder / name).read_bytes() != weights:
            with replacing(folder / name, like=folder / earlier if earlier else None) as file:
                file.write(weights)
        with replacing(index, keep_beside=False) as file:
            file.write(text.encode())
    finally:
        _remove_weights(folder, {earlier, name} - {weights_in(folder)})


def _remove_weights(folder: Path, names: set[str | None]) -> None:
    for name in names:
        if name and _WEIGHTS.fullmatch(name):
            with suppress(FileNotFoundError, PermissionError):  # the save itself has succeeded
                retry_while_open((folder / name).unlink)


def remove(folder: Path) -> None:
    """The model, and its folder unless something else has been put there."""
    name = weights_in(folder)
    retry_while_open(lambda: (folder / "model.json").unlink(missing_ok=True))
    _remove_weights(folder, {name})
    with suppress(OSError):
        folder.rmdir()


def load(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    while True:
        description = _description(folder)
        name = str(description.get("weights"))
        if not _WEIGHTS.fullmatch(name):
            raise ValueError(f"{folder / 'model.json'} is damaged: it names no weights file")
        try:
            weights = retry_while_open((folder / name).read_bytes)
            break
        except FileNotFoundError:  # a save may have come between the two reads
            if weights_in(folder) == name and not (folder / name).exists():
                raise
    if _name(weights) != name:
        raise ValueError(f"{folder / name} is damaged: its contents do not match its checksum")
    return description, safetensors.torch.load(weights)
