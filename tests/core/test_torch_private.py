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


@pytest.mark.slow
def test_the_compile_backends_then_run_the_model_unfused(python):
    program = """if True:
        import pytest, torch, torch._dynamo, torch.utils._sympy.reference as reference
        name = vars(reference).pop("PythonReferenceAnalysis")
        from sase_fast import *
        reference.PythonReferenceAnalysis = name  # torch itself needs it

        x = torch.randn(3)
        with pytest.warns(RuntimeWarning, match="PythonReferenceAnalysis"):
            for backend in ("sase_fast", "sase_fast_eager"):
                torch.compiler.reset()
                assert torch.compile(lambda t: t.sin(), backend=backend)(x).equal(x.sin())
        for function in (compare, find_poolers):
            with pytest.raises(RuntimeError, match="do not support this torch"):
                function(torch.sin, x)
    """
    done = python("-c", program)
    assert done.returncode == 0, done.stderr
