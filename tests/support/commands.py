from typer.testing import CliRunner

from sase_fast._cli import app


def _run(args, exit_code, stdin):
    result = CliRunner().invoke(app, list(map(str, args)), stdin, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def succeeds(*args, stdin=None):
    return _run(args, 0, stdin).stdout


def says(*args, stdin=None):
    """What a command that succeeds prints beside its result."""
    return _run(args, 0, stdin).stderr


def fails(*args, stdin=None):
    """The message of a clean refusal."""
    return _run(args, 1, stdin).stderr
