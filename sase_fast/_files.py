"""Writing a file whole or not at all."""

import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_DESCRIPTORS = {Path("/dev/stdout"): 1, Path("/dev/stderr"): 2}  # the shell may point at a file


def is_stream(path: Path) -> bool:
    """A pipe or a device, which is written to and never replaced."""
    return path in _DESCRIPTORS or path.is_fifo() or path.is_char_device()


def _obstacle(path: Path) -> str | None:
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        if not path.parent.is_dir():
            return f"there is no folder {path.parent}"
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
        return None
    if not stat.S_ISREG(mode) and not is_stream(path):
        return "it is a folder" if stat.S_ISDIR(mode) else "it is not a file"
    # Root may write anything, so the mode is read too.
    return None if mode & 0o222 and os.access(path, os.W_OK) else "it is read-only"


def require_writable(path: Path) -> None:
    try:
        cause = _obstacle(path)
    except OSError as error:
        cause = error.strerror
    if cause:
        raise ValueError(f"cannot write {path}: {cause}")


def _take_permissions(file: BinaryIO, earlier: os.stat_result) -> None:
    with suppress(OSError):  # only root may give a file away, and some disks have no owners
        os.fchown(file.fileno(), earlier.st_uid if os.geteuid() == 0 else -1, earlier.st_gid)
    with suppress(PermissionError):
        os.fchmod(file.fileno(), stat.S_IMODE(earlier.st_mode))


@contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[BinaryIO]:
    """The new file has the permissions of the one that it replaces, or of `like`."""
    require_writable(path)
    target, like = path.resolve(), like or path
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        if is_stream(path):
            with open(_DESCRIPTORS.get(path, path), "wb", closefd=path not in _DESCRIPTORS) as file:
                yield file
            return
        if not os.access(target.parent, os.W_OK):  # no draft can stand beside it
            with tempfile.TemporaryFile() as whole:
                yield whole
                whole.seek(0)
                with path.open("wb") as file:
                    shutil.copyfileobj(whole, file)
            return
        with draft.open("wb") as file:
            if like.exists():
                _take_permissions(file, like.stat())
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(draft)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink()
