from typer.testing import CliRunner

from sase_fast._cli import app


def _run(args, exit_code):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def succeeds(*args):
    return _run(args, 0).stdout


def says(*args):
    """What a command that succeeds prints beside its result."""
    return _run(args, 0).stderr


def fails(*args):
    """The message of a clean refusal."""
    return _run(args, 1).stderr
