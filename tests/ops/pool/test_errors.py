"""Bad input gets an error that names the argument, what came and what was expected."""

import subprocess
import sys

import pytest
import torch
from torch import ones

from sase_fast import StructuredSelfAttention, attention_pool

GOOD = {"h": ones(2, 5, 4), "w1": ones(3, 4), "w2": ones(6, 3)}
FLAT = {"h": ones(5, 4)}


@pytest.mark.parametrize("name", ["cpp", "reference"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"h": [[1.0]]}, TypeError, "h is a list, expected a tensor"),
        ({"w1": None}, TypeError, "w1 is a NoneType"),
        ({"h": ones(4)}, ValueError, r"h has shape \[4\], expected \[B, n, d\]"),
        ({"h": ones(2, 5, 4).long()}, TypeError, "h is torch.int64, expected float32"),
        ({"h": ones(5, 4).to_sparse()}, TypeError, "h is a sparse"),
        ({"w1": ones(4, 3)}, ValueError, r"w1 has shape \[4, 3\], expected \[da, d\]"),
        ({"w2": ones(3)}, ValueError, r"w2 has shape \[3\], expected \[r, da\]"),
        ({"w2": ones(0, 3)}, ValueError, "any above 0"),
        ({"w1": ones(3, 4).half()}, TypeError, "w1 is torch.float16, expected.*float32"),
        ({"w2": ones(6, 3, device="meta")}, ValueError, "w2 is on meta, expected.*cpu"),
        ({"b1": ones(6)}, ValueError, r"b1 has shape \[6\], expected \[da\] = \[3\]"),
        ({"b2": ones(3)}, ValueError, r"b2 has shape \[3\], expected \[r\] = \[6\]"),
        ({"gate_weight": ones(2, 4)}, ValueError, "gate_weight has shape"),
        ({"gate_bias": ones(3)}, ValueError, "expected gate_weight"),
        ({"values": ones(2, 4, 7)}, ValueError, r"values has shape \[2, 4, 7\]"),
        ({"mask": ones(2, 5)}, TypeError, "mask != 0.*additive"),
        ({"mask": ones(2, 5, 1).bool()}, ValueError, r"mask has shape.*expected \[2, 5\]"),
        ({"mask": ones(2, 5).bool(), "lengths": [1, 2]}, ValueError, "got mask and lengths"),
        ({"lengths": [1, 6]}, ValueError, "lengths holds 6, expected 0 to n = 5"),
        ({"lengths": torch.tensor([-1, 2])}, ValueError, "lengths holds -1"),
        ({"lengths": [1]}, ValueError, r"lengths has shape \[1\], expected \[B\] = \[2\]"),
        ({"lengths": [1.5, 2]}, TypeError, "lengths is torch.float32, expected integers"),
        ({"lengths": "ab"}, TypeError, "lengths is 'ab'"),
        ({"cu_seqlens": [0, 5]}, ValueError, r"expected \[total, d\] with cu_seqlens"),
        (FLAT | {"cu_seqlens": [0, 4]}, ValueError, "from 0 to 4, expected 0 to 5"),
        (FLAT | {"cu_seqlens": [1, 5]}, ValueError, "from 1 to 5"),
        (FLAT | {"cu_seqlens": [0, 9, 5]}, ValueError, "falls from 9 to 5"),
        (FLAT | {"cu_seqlens": []}, ValueError, r"expected \[B \+ 1\]"),
        ({"activation": "elu"}, ValueError, "activation is 'elu', expected 'tanh', 'relu' or"),
        ({"activation": ["tanh"]}, ValueError, r"activation is \['tanh'\]"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
        ({"dropout_p": None}, TypeError, "dropout_p is a NoneType"),
        ({"backend": "cuda"}, ValueError, "backend is 'cuda'"),
    ],
)
def test_arguments(name, change, error, message):
    with pytest.raises(error, match=message):
        attention_pool(**GOOD | {"backend": name} | change)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hops": 0}, ValueError, "hops is 0"),
        ({"attention_dim": 3.5}, TypeError, "attention_dim is 3.5"),
        ({"input_dropout": -1}, ValueError, "input_dropout is -1"),
        ({"backend": "fast"}, ValueError, "backend is 'fast'"),
    ],
)
def test_constructor(options, error, message):
    with pytest.raises(error, match=message):
        StructuredSelfAttention(4, **options)


def test_a_named_backend_never_falls_back():
    double = {name: t.double() for name, t in GOOD.items()}
    assert attention_pool(**double).dtype == torch.float64
    with pytest.raises(TypeError, match="float64"):
        attention_pool(**double, backend="cpp")


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("SASE_FAST_ISA", "sse9")
    with pytest.raises(ValueError, match=r"SASE_FAST_ISA is 'sse9'.*generic"):
        attention_pool(**GOOD)


def test_without_the_extension_or_triton(tmp_path):
    code = """
import sys, warnings, pytest, torch
sys.modules["sase_fast._C"] = sys.modules["triton"] = None
import sase_fast
pool = sase_fast.StructuredSelfAttention(4, 3, 2)
with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    pool(torch.ones(5, 4)), pool(torch.ones(5, 4))
assert len(seen) == 1 and "'cpp' cannot run" in str(seen[0].message), seen
for pool.backend, reason in [("cpp", "install"), ("triton", "Triton cannot be imported")]:
    with pytest.raises(RuntimeError, match=reason):
        pool(torch.ones(5, 4))
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


def test_importing_and_training_load_nothing_heavy(tmp_path):
    code = """
import sys, torch
before = set(sys.modules)
import sase_fast
sase_fast.StructuredSelfAttention(4, 3, 2)(torch.ones(5, 4)).sum().backward()
new = set(sys.modules) - before
assert not new & {"triton", "torch._dynamo", "sase_fast.text"}, new
assert not new & {"filelock", "platformdirs", "psutil", "rich", "typer"}, new
assert not any(name.startswith("sase_fast._fuser") for name in new)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((ones(2, 5, 4), torch.tensor([5, 3])), ValueError, "pass it as `lengths=`"),
        ((ones(2, 5, 4), [5, 3]), TypeError, "pass it as `lengths=`"),
        ((ones(2, 5, 4), ones(2, 1, 5).bool()), ValueError, r"mask\.squeeze\(1\)"),
        ((ones(2, 5, 4), ones(2, 5, 1).bool()), ValueError, r"mask\.squeeze\(2\)"),
        ((ones(2, 5, 4), ones(2, 1, 1, 5).bool()), ValueError, r"mask\[:, 0, 0\]"),
        ((ones(5, 2, 4), ones(2, 5).bool()), ValueError, r"time-major, pass `h\.transpose\(0, 1"),
        ((ones(2, 4, 5),), ValueError, r"^h has shape.*input_dim = 4.*channels-first.*transpose"),
        ((ones(2, 5, 3),), ValueError, r"^h has shape.*input_dim = 4 on its last axis$"),
        ((ones(2, 5, 4).half(),), TypeError, r"ws1\.weight is torch.float32.*\.to\(.*autocast"),
    ],
)
def test_the_module_speaks_in_its_own_names_and_gives_the_fix(arguments, error, message):
    with pytest.raises(error, match=message):
        StructuredSelfAttention(4, 3, 6)(*arguments)


def test_the_function_and_from_linears_give_the_fix_too():
    with pytest.raises(ValueError, match=r"^h has shape.*channels-first"):
        attention_pool(**GOOD | {"h": ones(2, 4, 5)})
    with pytest.raises(ValueError, match=r"pass `w1\.t\(\)`"):
        attention_pool(**GOOD | {"w1": ones(4, 3)})
    with pytest.raises(TypeError, match=r"ws1 is a Conv1d.*weight\[:, :, 0\]"):
        StructuredSelfAttention.from_linears(torch.nn.Conv1d(4, 3, 1), torch.nn.Conv1d(3, 6, 1))
