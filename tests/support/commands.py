from typer.testing import CliRunner

from sase_fast._cli import app


def succeeds(*args):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def fails(*args):
    """The message of a clean refusal."""
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 1
    return result.stderr
