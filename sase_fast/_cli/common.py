"""What the commands share."""

import functools
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import typer

from .._console import Console

out, err = Console(), Console(stderr=True)

_OPTIONAL = ("h5py", "jinja2", "numpy", "safetensors", "matplotlib", "regex")


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        err.print(f"warning: {record.getMessage()}", style="yellow")


def _with_home(value: Any) -> Any:
    """Windows' shells leave a leading ~ to the program."""
    at_home = isinstance(value, Path) and value.parts[:1] == ("~",)
    return value.expanduser() if at_home and sys.platform == "win32" else value


def plain_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Bad input ends in one line and exit status 1, not in a traceback."""

    @functools.wraps(command)
    def guarded(*args: Any, **options: Any) -> None:
        logger, handler = logging.getLogger("sase_fast"), _Warnings(logging.WARNING)
        logger.addHandler(handler)
        try:
            return command(*args, **{name: _with_home(v) for name, v in options.items()})
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] not in _OPTIONAL:
                raise
            extra = "text" if command.__module__.endswith(".text") else "profile"
            message = f"{error.name} is missing; install sase-fast with its [{extra}] extra"
        except BrokenPipeError:
            raise
        except (ValueError, TypeError, OSError, torch.OutOfMemoryError) as error:
            message = str(error)
        except (MemoryError, RuntimeError) as error:
            # On a CPU, torch has no type for this.
            if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):
                raise
            message = "there is not enough memory for these sizes"
        finally:
            logger.removeHandler(handler)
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
