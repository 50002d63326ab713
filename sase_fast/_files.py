"""Writing a file whole or not at all."""

import errno
import os
import platform
import shutil
import stat
import sys
import tempfile
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

_DESCRIPTORS = {Path("/dev/stdout"): 1, Path("/dev/stderr"): 2}  # the shell may point at a file
_IN_USE = "another program has it open, or you may not replace it"
_PATIENCE = 3.0  # seconds
LOCKED_DRAFTS = f".{'[0-9a-f]' * 32}.tmp"  # a pattern of names; see replacing

Result = TypeVar("Result")


def retry_while_open(action: Callable[[], Result]) -> Result:
    """Windows refuses to rename or delete an open file. Readers and virus scanners soon let go."""
    end = time.monotonic() + _PATIENCE
    while sys.platform == "win32" and time.monotonic() < end:
        with suppress(PermissionError):
            return action()
        time.sleep(0.02)
    return action()


def _tag(target: Path) -> str:
    return f"{zlib.crc32(os.fsencode(f'{platform.node()}/{target.name}')):08x}"


def _draft_of(target: Path) -> Path:
    """Its name tells the machine, the target and the process that writes it."""
    return target.parent / f".{uuid.uuid4().hex[:8]}-{_tag(target)}-{os.getpid()}.tmp"


def _remove_dead_drafts(target: Path) -> None:
    """Those that killed processes have left."""
    with suppress(OSError, ValueError, ImportError):  # `make gpu-check` runs without psutil
        import psutil

        for draft in target.parent.glob(f".????????-{_tag(target)}-*.tmp"):
            if not psutil.pid_exists(int(draft.stem.rpartition("-")[2])):
                draft.unlink()


def try_a_file_in(folder: Path, name: str = "") -> None:
    """Raises what making one would. On Windows, tempfile would retry a refusal for ever."""
    if sys.platform == "win32" and ":" in name:  # it would name a hidden stream of another file
        raise OSError(errno.EINVAL, "Windows allows no colon in a name")
    draft = _draft_of(folder / "probe")
    draft.touch(exist_ok=False)
    try:
        if sys.platform == "win32":  # which reports too long a path as a missing file
            draft = retry_while_open(lambda: draft.rename(folder / f"{draft.name[:7]}{name}"))
    except FileNotFoundError:
        raise OSError(errno.ENAMETOOLONG, "the path is too long") from None
    finally:
        retry_while_open(draft.unlink)


def is_stream(path: Path) -> bool:
    """A pipe or a device, which is written to and never replaced."""
    return path in _DESCRIPTORS or path.is_fifo() or path.is_char_device()


def _obstacle(path: Path) -> str | None:
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        if not path.parent.is_dir():
            return f"there is no folder {path.parent}"
        try_a_file_in(path.resolve().parent, path.name)
        return None
    if not stat.S_ISREG(mode) and not is_stream(path):
        return "it is a folder" if stat.S_ISDIR(mode) else "it is not a file"
    if sys.platform == "win32" and is_stream(path):  # which has no permissions
        usable = path.is_fifo() or path.name.upper() in ("NUL", "CON")
        return None if usable else "Windows keeps that name for a device"
    if not (mode & 0o222 and os.access(path, os.W_OK)):  # root has access to anything
        return "it is read-only"
    if sys.platform == "win32":
        try_a_file_in(path.resolve().parent)
        try:
            retry_while_open(lambda: path.rename(path))  # which is refused as replacing it would be
        except PermissionError:
            return _IN_USE
    return None


def require_writable(path: Path) -> None:
    try:
        cause = _obstacle(path)
    except OSError as error:
        cause = error.strerror
    if cause:
        raise ValueError(f"cannot write {path}: {cause}")


def _take_permissions(file: BinaryIO, earlier: os.stat_result) -> None:
    if sys.platform == "win32":  # where a new file has its folder's
        return
    with suppress(OSError):  # only root may give a file away, and some disks have no owners
        os.fchown(file.fileno(), earlier.st_uid if os.geteuid() == 0 else -1, earlier.st_gid)
    with suppress(PermissionError):
        os.fchmod(file.fileno(), stat.S_IMODE(earlier.st_mode))


def _replace(draft: Path, target: Path, keep_beside: bool) -> None:
    try:
        retry_while_open(lambda: draft.replace(target))
    except PermissionError:
        if sys.platform != "win32":
            raise
        message = f"cannot write {target}: {_IN_USE}"
        if keep_beside:
            beside = draft.rename(target.with_stem(f"{target.stem}-{draft.name[1:9]}"))
            message += f". The result is in {beside}"
        raise PermissionError(message) from None


@contextmanager
def replacing(path: Path, like: Path | None = None, locked: bool = False) -> Iterator[BinaryIO]:
    """The new file has the permissions of the one that it replaces, or of `like`.

    If Windows refuses, as that one was opened meanwhile, the new one gets another name. Not so in
    a `locked` folder, whose next holder also removes any LOCKED_DRAFTS.
    """
    require_writable(path)
    target, like = path.resolve(), like or path
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp") if locked else _draft_of(target)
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
        _remove_dead_drafts(target)
        with draft.open("wb") as file:
            if like.exists():
                _take_permissions(file, like.stat())
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(draft, target, keep_beside=not locked)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(draft)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink()
