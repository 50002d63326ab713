"""What the commands share."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import typer
from rich.console import Console

# File names and users' text are printed as they are, never as markup.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_OPTIONAL = ("h5py", "numpy", "safetensors", "matplotlib", "regex")


def plain_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Bad input ends in one line and exit status 1, not in a traceback."""

    @functools.wraps(command)
    def guarded(*args: Any, **options: Any) -> None:
        try:
            return command(*args, **options)
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] not in _OPTIONAL:
                raise
            extra = "text" if command.__module__.endswith(".text") else "profile"
            message = f"{error.name} is missing; install sase-fast with its [{extra}] extra"
        except BrokenPipeError:
            raise
        except (ValueError, TypeError, OSError, MemoryError, torch.OutOfMemoryError) as error:
            message = str(error)
        err.print(f"error: {message}", style="red")
        raise typer.Exit(1)

    return guarded


def choices(flag: str, text: str, known: list[str], several: bool = True) -> list[str]:
    names = [name.strip() for name in text.split(",")] if several else [text]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"{flag} has {unknown[0]!r}, expected one of: {', '.join(known)}")
    return names


def parse_device(name: str) -> torch.device:
    cards = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    name = "cuda:0" if name == "cuda" and cards else name
    if name not in ("cpu", *cards):
        raise ValueError(f"--device is {name!r}, expected one of: {', '.join(['cpu', *cards])}")
    return torch.device(name)


def require_writable(*paths: Path | None, reading: Sequence[Path | None] = ()) -> None:
    """Before the long work, not after it."""
    if len({path.resolve() for path in paths if path}) < sum(map(bool, paths)):
        raise ValueError("two outputs have the same path")
    for path in paths:
        if path is not None and path.resolve() in [other.resolve() for other in reading if other]:
            raise ValueError(f"cannot write {path}: it is an input of this command")
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
            raise ValueError(f"cannot write {path}: {cause}")
