"""A model's folder: model.json, and the safetensors file that it names."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import safetensors.torch
from torch import Tensor

from .._files import LOCKED_DRAFTS, replacing, require_writable, retry_while_open, try_a_file_in

KIND, FORMAT = "sase-fast text model", 2  # 1 differs only in the keys that _stored.py renames
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")


class Packed(NamedTuple):
    """A model as it is written."""

    description: dict[str, Any]
    weights: bytes


def pack(description: dict[str, Any], state: dict[str, Tensor]) -> Packed:
    # Copies, since cuDNN keeps an LSTM's weights as views of one buffer.
    weights = safetensors.torch.save({name: t.cpu().clone() for name, t in state.items()})
    return Packed(
        {"kind": KIND, "format": FORMAT, "weights": _name(weights)} | description, weights
    )


def _name(weights: bytes) -> str:
    return f"weights-{hashlib.sha256(weights).hexdigest()[:16]}.safetensors"


def _description(folder: Path) -> dict[str, Any]:
    path = folder / "model.json"
    try:
        found = json.loads(retry_while_open(path.read_bytes))
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(f"{folder} is not a saved model: it has no model.json") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict) or found.get("kind") != KIND:
        raise ValueError(f"{path} was not written by sase-fast")
    if found.get("format") not in (1, FORMAT):
        raise ValueError(
            f"{path} has format {found.get('format')}; this sase-fast reads up to {FORMAT}"
        )
    return found


def run_in(folder: Path) -> str | None:
    """The unfinished run whose best model is there. Empty for any other model, None for none."""
    return str(_description(folder).get("run", "")) if (folder / "model.json").exists() else None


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


class Busy(Exception):
    """Another process has the folder's lock."""


def _lock(folder: Path, wait: bool, held: ExitStack) -> bool:
    """False on a network disk that has no locks, and must still take a model.

    No lock file is left among the model's: it is on the folder itself, or on a file that then goes.
    """
    if sys.platform == "win32":  # which cannot lock a folder
        try:
            held.enter_context(filelock.FileLock(folder / ".lock", blocking=wait))
        except filelock.Timeout:
            raise Busy from None
        return True
    handle = os.open(folder, os.O_RDONLY)
    held.callback(os.close, handle)
    try:
        if not filelock.lock_descriptor(handle, blocking=wait):
            raise Busy
    except OSError:
        return False
    return True


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Makes the folder, keeps other writers out, and clears away what killed saves have left.

    Gives whether it has a lock, which ends with its process.
    """
    require_saveable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        if alone := _lock(folder, wait, held):  # or those files could be of a save in progress
            for draft in folder.glob(LOCKED_DRAFTS):
                with suppress(OSError):
                    draft.unlink()
            _remove_weights(folder, {p.name for p in folder.iterdir()} - {weights_in(folder)})
        yield alone


def write(folder: Path, model: Packed, run: str = "") -> None:
    """Into a locked folder. The weights get a new name, so one rename switches everything."""
    earlier, name = weights_in(folder), model.description["weights"]
    text = json.dumps(model.description | ({"run": run} if run else {}))
    try:
        if not (folder / name).exists() or (folder / name).read_bytes() != model.weights:
            like = folder / earlier if earlier else None
            with replacing(folder / name, like, locked=True) as file:
                file.write(model.weights)
        with replacing(folder / "model.json", locked=True) as file:
            file.write(text.encode())
    finally:
        _remove_weights(folder, {earlier, name} - {weights_in(folder)})


def _remove_weights(folder: Path, names: Iterable[str | None]) -> None:
    for name in names:
        if name and _WEIGHTS.fullmatch(name):
            with suppress(FileNotFoundError, PermissionError):  # the save itself has succeeded
                retry_while_open((folder / name).unlink)


def remove(folder: Path) -> None:
    """The model's files."""
    name = weights_in(folder)
    retry_while_open(lambda: (folder / "model.json").unlink(missing_ok=True))
    _remove_weights(folder, {name})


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
