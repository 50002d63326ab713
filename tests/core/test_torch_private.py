"""A torch that lacks a private name makes the package slower, and never stops it or misleads it."""

from pathlib import Path

import pytest

from sase_fast._core import torch_private

SCRIPT = Path(__file__).with_name("without_private_names.py")


def test_this_torch_has_every_name():
    assert torch_private.missing == {}


@pytest.mark.slow
def test_without_any_of_them(python):
    done = python(SCRIPT, "all")
    assert (done.returncode, done.stdout.split()[:1]) == (0, ["plain"]), done.stderr


@pytest.mark.slow
def test_without_each_in_turn(python):
    done = python(SCRIPT, "each")
    assert done.returncode == 0, done.stderr
    routes = [line.split()[0] for line in done.stdout.splitlines()]
    assert routes.count("fused") > routes.count("plain") > 0
