"""What the launcher would compile for real GPUs, and behaviour particular to the Triton kernels."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

from sase_fast._op import routes
from sase_fast._op.autograd import through_op
from sase_fast._profiler.workloads import HEADLINE, Workload
from sase_fast._terms.inputs import NO_LAYERS, Inputs, Options
from sase_fast._terms.outputs import Wanted

pytest.importorskip("triton")

SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
only_triton = pytest.mark.parametrize("kernel", ["triton"], indirect=True)


def compiled(capability, cases, folder):
    """In a process of its own, since the interpreter cannot be switched off once it is on."""
    script = Path(__file__).with_name("compile_offline.py")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, script, str(capability), *cases]
    lines = subprocess.check_output(command, env=environment, cwd=folder, text=True).splitlines()
    kernels = [json.loads(line) for line in lines]
    assert {kernel["case"] for kernel in kernels} == set(cases)
    assert [k for k in kernels if k["shared"] > SHARED_BYTES[capability] or k["atomic"]] == []
    return kernels


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_headline_workloads_compile_cleanly(capability, tmp_path):
    cases = [*HEADLINE, "xlong", "ragged,float16,penalty"]
    kernels = compiled(capability, cases, tmp_path)
    assert [k for k in kernels if k["spilled"] or not k["wide"]] == []
    products = [k for k in kernels if k["kernel"] not in ("merge_kernel", "keys_kernel")]
    assert {k["matrix"] for k in products} == {"wgmma" if capability == 90 else "mma"}
    (slide, _) = (k for k in kernels if (k["case"], k["kernel"]) == ("slide", "pool_kernel"))
    assert 132 <= slide["programs"] <= 4 * 132  # fills the chip, with a bounded workspace


# sm_80 has the tiles of sm_86 and more shared memory.
@pytest.mark.parametrize("capability", [86, 90])
def test_the_largest_configurations_fit(capability, tmp_path):
    cases = ["xlong,float16,options,hops", "labels,bfloat16,penalty", "gated,float32,tf32,hops"]
    kernels = compiled(capability, [*cases, "speech,float32"], tmp_path)
    sweeps = {k["case"]: k["matrix"] for k in kernels if k["kernel"] == "pool_kernel"}
    assert sweeps["gated,float32,tf32,hops"] is not None
    assert sweeps["speech,float32"] is None  # TF32 only where torch allows it


def test_new_sizes_compile_nothing(tmp_path):
    cases = ["ragged", "ragged,bfloat16,resized"]
    kernels = compiled(90, cases, tmp_path)
    first, second = ({k["hash"] for k in kernels if k["case"] == case} for case in cases)
    assert first == second


def test_an_old_gpu_gets_one_warning_and_the_reference(monkeypatch):
    from sase_fast.kernels import launch

    monkeypatch.setattr(launch, "hardware", lambda _: (75, 40))
    with FakeTensorMode():
        x = Inputs(h=torch.empty(2, 3, device="cuda:99"))
    with pytest.warns(RuntimeWarning, match="sm_75") as seen:
        assert [routes.choose("auto", x, NO_LAYERS).name for _ in range(2)] == ["plain"] * 2
    assert len(seen) == 1
    with pytest.raises(RuntimeError, match="sm_80 or later"):
        routes.choose("triton", x, NO_LAYERS)


@only_triton
@pytest.mark.parametrize("offsets", [[-5, 3, 900], [7, 2, 9], [2**40, -(2**40), 4], [0, 4, 6]])
def test_unchecked_offsets_are_clamped(kernel, offsets):
    pool, fenced = kernel.module(6, 5, 3), kernel.randn(2009, 6) * torch.nan
    fenced[1000:1009] = 1
    h = fenced[1000:1009].requires_grad_()
    x, _ = pool._inputs(h[None], cu_seqlens=kernel.tensor(offsets))
    m = through_op(x, Options("triton"), Wanted(), Wanted(scores=True, hidden=True)).m
    assert m.isfinite().all()
    assert torch.autograd.grad(m.sum(), h)[0].isfinite().all()


@only_triton
def test_the_tests_poison_the_workspaces(kernel, monkeypatch):
    from sase_fast.kernels import launch

    start, fresh = launch._start, {}

    def look(function, programs, arguments):
        for name in arguments.keys() & {"part_m", "ds", "dz"}:
            fresh.setdefault(name, bool(arguments[name].isnan().all()))
        start(function, programs, arguments)

    monkeypatch.setattr(launch, "_start", look)
    kernel.module(6, 5, 3)(kernel.randn(1, 300, 6)).sum().backward()
    assert fresh == {"part_m": True, "ds": True, "dz": True}


@only_triton
def test_the_tuner_prints_a_table_and_changes_nothing(kernel, monkeypatch):
    from sase_fast.kernels import tiles

    from sase_fast._profiler import timing, tuner

    monkeypatch.setattr(tuner, "CHOICES", {"tokens": (32,)})
    monkeypatch.setattr(tuner, "WORTHWHILE", 0)
    monkeypatch.setattr(timing, "BURST", 1e-6)
    shipped = repr(tiles.TABLE)
    lines = tuner.table([Workload("tiny", 1, 20, 8, 8, 2)], torch.device(kernel.device), print)
    (rows,) = eval("{" + "\n".join(lines) + "}", {"Tiles": tiles.Tiles}).values()
    assert [kind for kind, row in rows.items() if row.tokens != 32] == ["long"]
    assert repr(tiles.TABLE) == shipped
