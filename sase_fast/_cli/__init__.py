"""The `sase-fast` command."""

import typer

from . import text
from .common import plain_errors
from .info import info
from .profile import profile
from .tune import tune

app = typer.Typer(
    help="Structured self-attention pooling, fused.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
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
