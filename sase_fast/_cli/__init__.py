"""The `sase-fast` command."""

from typing import Annotated

import typer

from .. import __version__
from .._console import prepare_standard_streams
from . import text
from .common import out, plain_errors
from .info import info
from .profile import profile
from .tune import tune

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        out.print(f"sase-fast {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Structured self-attention pooling, fused."""


for _command in (
    info,
    profile,
    tune,
    text.train,
    text.evaluate,
    text.predict,
    text.embed,
    text.heatmap,
):
    app.command()(plain_errors(_command))


def main() -> None:
    prepare_standard_streams()
    # On Windows, typer would take a label such as ? for a pattern of file names.
    app(prog_name="sase-fast", windows_expand_args=False)
