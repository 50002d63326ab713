"""Printing for people."""

import os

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
