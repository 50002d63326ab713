"""A short check of an installed wheel, which any system's Python can run. See tools/wheels.py."""

import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from typer.testing import CliRunner

import sase_fast
from sase_fast import _C
from sase_fast._cli import app


@pytest.fixture(params=_C.instruction_sets())
def _each_instruction_set(request, monkeypatch):
    monkeypatch.setenv("SASE_FAST_ISA", request.param)
    assert _C.instruction_set() == request.param
    torch.manual_seed(0)
    torch.set_num_threads(2)


def assert_same(layer, ours, theirs, x, kernel, monkeypatch):
    ran, backward = [], getattr(_C, kernel)
    monkeypatch.setattr(_C, kernel, lambda *args: ran.append(backward(*args)))
    leaves = [x.requires_grad_(), *layer.parameters()]
    got, expected = ours(x), theirs(x)
    assert_close(got, expected, rtol=1e-4, atol=1e-5)
    dy = torch.randn_like(got)
    assert_close(
        *(torch.autograd.grad(y, leaves, dy) for y in (got, expected)), rtol=1e-4, atol=1e-4
    )
    assert ran


def test_it_is_the_installed_package():
    assert Path(sase_fast.__file__).resolve().is_relative_to(Path(sys.prefix).resolve())


def test_the_kernel_runs_on_torchs_threads():
    assert _C.shares_torch_threads()


def test_the_instruction_sets_are_those_that_torch_finds():
    found = torch.cpu.get_capabilities()
    wide = [name for name, flag in (("avx2", "avx2"), ("avx512", "avx512_vl")) if found.get(flag)]
    assert _C.instruction_sets() == ["generic", *wide]


def test_a_cpp_exception_reaches_python(monkeypatch):
    monkeypatch.setenv("SASE_FAST_ISA", "none")
    with pytest.raises(ValueError, match="SASE_FAST_ISA is 'none'"):
        _C.instruction_set()


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="it has a GIL")
def test_the_gil_stays_off():
    assert not sys._is_gil_enabled()


@pytest.mark.usefixtures("_each_instruction_set")
def test_the_pooling(monkeypatch):
    pool = sase_fast.StructuredSelfAttention(70, 50, 9)

    def theirs(h):
        return pool.ws2(pool.ws1(h).tanh()).softmax(1).mT @ h

    assert_same(pool, pool, theirs, torch.randn(3, 130, 70), "pool_backward", monkeypatch)


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_the_recurrent_layers(name, monkeypatch):
    layer = getattr(sase_fast, name)(20, 50, bidirectional=True)
    steps = lambda x: layer(x)[0], lambda x: getattr(nn, name).forward(layer, x)[0]
    assert_same(layer, *steps, torch.randn(12, 9, 20), "recurrent_backward", monkeypatch)


@pytest.mark.usefixtures("_each_instruction_set")
def test_the_linear_layer(monkeypatch):
    layer = sase_fast.FusedLinear(130, 110, activation="tanh")
    steps = layer, lambda x: nn.Linear.forward(layer, x).tanh()
    assert_same(layer, *steps, torch.randn(400, 130), "linear_backward", monkeypatch)


def test_the_command():
    assert "available on cpu" in CliRunner().invoke(app, ["info"]).output
