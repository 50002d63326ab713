"""Printing for people."""

import errno
import io
import os
import sys
from typing import Any

import rich.console


class Console(rich.console.Console):
    """Prints file names and users' text as they are, never as markup."""

    def __init__(self, *, stderr: bool = False, quiet: bool = False) -> None:
        super().__init__(
            stderr=stderr, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True
        )

    def on_broken_pipe(self) -> None:
        """A reader that leaves, as `head` does, ends the printing and not the work."""
        self.quiet = True
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())


class _WindowsOutput(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno != errno.EINVAL:  # which is what a closed pipe gives there
                raise
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None


def prepare_standard_streams() -> None:
    """For the command: no text is unprintable, and Windows' pipes and files get UTF-8."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if not isinstance(stream, io.TextIOWrapper):
            continue
        if sys.platform == "win32" and not stream.isatty():
            output = io.BufferedWriter(_WindowsOutput(stream.fileno(), "w", closefd=False))
            encoding = stream.encoding if os.environ.get("PYTHONIOENCODING") else "utf-8"
            stream = io.TextIOWrapper(output, encoding, line_buffering=name == "stderr")
            setattr(sys, name, stream)
        stream.reconfigure(errors="backslashreplace")
