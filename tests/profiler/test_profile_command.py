"""`sase-fast info` and `profile`, and the peers that they compare against."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from commands import fails, succeeds

import sase_fast
from sase_fast._ops.pool import kernel
from sase_fast._ops.pool.launchers import cpp
from sase_fast._profiler import peers, runtimes
from sase_fast._profiler.workloads import WORKLOADS, make_problem

QUICK = "profile", "--rounds", 1, "--attention-dim", 8, "--hops", 2


def runs():
    return json.loads(Path("out.json").read_bytes())["runs"]


def test_the_version():
    assert succeeds("--version") == f"sase-fast {sase_fast.__version__}\n"


def test_info_names_the_backends_and_the_instruction_set(monkeypatch):
    monkeypatch.setenv("SASE_FAST_ISA", "generic")
    lines = " ".join(succeeds("info").split())
    assert "backend cpp available" in lines
    assert "instruction set generic" in lines


def test_ragged_workloads_have_their_stated_share():
    for name, share in (("ragged", 0.39), ("recsys", 0.37)):
        w = WORKLOADS[name]
        assert w.lengths().sum() / (w.batch * w.n) == pytest.approx(share, abs=0.005)


@pytest.mark.parametrize("name", [name for name in peers.PEERS if name != "compile"])
def test_every_peer_computes_the_same_thing(name):
    w = replace(WORKLOADS["gated"], batch=3, n=20, d=8, da=6, r=2, ragged=True, input_grad=True)
    w = replace(w, activation="relu", channels_first=True)
    exported = name in ("onnx", "openvino")
    p = make_problem(w, torch.device("cpu"), torch.float32, train=not exported)
    if reason := runtimes.obstacle(name, p.h, p.train):
        pytest.skip(reason)
    p.mask[0, 3] = False
    got, expected = peers.PEERS[name](p)(), peers.fused(p)()
    if exported:
        torch.testing.assert_close(torch.from_numpy(got), expected)
    else:  # M and dh
        torch.testing.assert_close((got[0], got[-1]), (expected[0], expected[-1]))


def test_openvino_computes_the_same_thing_in_bfloat16():
    w = replace(WORKLOADS["paper"], batch=3, n=20, d=8, da=6, r=2, ragged=True)
    p = make_problem(w, torch.device("cpu"), torch.bfloat16, train=False)
    if reason := runtimes.obstacle("openvino", p.h, p.train):
        pytest.skip(reason)
    got = torch.from_numpy(peers.PEERS["openvino"](p)()).view(torch.bfloat16)
    torch.testing.assert_close(got, peers.fused(p)(), rtol=0, atol=0.05)


def test_a_sweep_with_its_files():
    sizes = "--batch", 2, "--input-dim", 8, "--padding", 0.5, "--sweep", "20,40"
    shown = succeeds(*QUICK, *sizes, "--train", "--json", "out.json", "--plot", "out.png")
    assert "backend: cpp" in shown
    assert [run["tokens"] for run in runs()] == [20, 40]
    assert all(list(run["timings"]) == ["sase-fast", "eager"] for run in runs())
    assert set(runs()[0]["errors"]) == {"M", "dw1", "dw2", "dh"}
    assert 0 < max(runs()[0]["errors"].values()) < 1e-5
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("flag", ["--json", "--plot", "--trace"])
def test_an_output_is_checked_first_and_keeps_its_mode(flag):
    sizes = "--batch", 1, "--input-dim", 8, *(["--sweep", "8,9"] if flag == "--plot" else [])
    path = Path("out.png" if flag == "--plot" else "out.json")
    path.touch(0o400)
    assert f"cannot write {path}: it is read-only" in fails(*QUICK, *sizes, flag, path)
    path.chmod(0o600)
    succeeds(*QUICK, *sizes, flag, path)
    assert path.stat().st_size
    assert path.stat().st_mode & 0o777 == 0o600 or os.name == "nt"  # which has no such bits


@pytest.mark.slow
def test_a_closed_pipe_loses_no_file():
    reader, writer = os.pipe()
    os.close(reader)
    args = *QUICK, "--batch", 1, "--input-dim", 8, "--sweep", "8,9", "--json", "out.json"
    subprocess.run([sys.executable, "-m", "sase_fast", *map(str, args)], stdout=writer, check=True)
    os.close(writer)
    assert [run["tokens"] for run in runs()] == [8, 9]


@pytest.mark.parametrize(
    ("forced", "length", "precision"),
    [("", 2000, "auto"), ("", 2000, "tf32"), ("", 20, "tf32"), ("generic", 2000, "tf32")],
)
def test_the_product_that_ran_is_shown(forced, length, precision, monkeypatch):
    monkeypatch.setenv("SASE_FAST_ISA", forced)
    # Wide enough for integers to gain without VNNI too.
    sizes = "--batch", 1, "--length", length, "--input-dim", 600, "--attention-dim", 400
    shown = succeeds(*QUICK, *sizes, "--precision", precision, "--json", "out.json")
    (run,) = runs()
    assert f"large products: {run['products']}" in " ".join(shown.split())
    assert run["precision"] == precision
    assert run["products"].startswith("int16") == (run["errors"]["M"] > 1e-5)
    gains = cpp.extension.tf32_arithmetic() != "float32"
    assert run["products"].startswith("int16") == (gains and (length, precision) == (2000, "tf32"))


@pytest.mark.parametrize("route", [None, "fused", "split", "plain"])
def test_the_route_that_ran_is_shown_and_can_be_forced(route, monkeypatch):
    ran, forward = set(), kernel.forward

    def recorded(prepared, x, *rest, **options):
        ran.add("split" if x.w1 is None else "fused")
        return forward(prepared, x, *rest, **options)

    monkeypatch.setattr(kernel, "forward", recorded)
    flags = ["--route", route] if route else []
    shown = succeeds(*QUICK, "--batch", 2, "--length", 9, "--train", "--json", "out.json", *flags)
    assert f"route: {route or 'fused'}, as " in shown
    assert ran == {route or "fused"} - {"plain"}
    assert runs()[0]["route"]["name"] == (route or "fused")
    assert max(runs()[0]["errors"].values()) < 1e-5


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--length", 10**10], "GiB of memory"),
        (["--workload", "huge"], "'huge', expected one of: paper"),
        (["--sweep", "1k"], "expected lengths"),
        (["--plot", "x.png"], "--sweep"),
        (["--json", "nowhere/x.json"], "no folder nowhere"),
        (["--route", "fast"], "'fast', expected one of: fused, split, plain"),
        (["--route", "plain", "--backend", "cpp"], "cannot be taken: the backend is 'cpp'"),
        (["--route", "split", "--backend", "reference"], "the backend is 'reference'"),
        (["--device", "tpu"], "expected one of: cpu"),
        (["--tensors", "missing.pt"], "cannot read missing.pt"),
    ],
)
def test_refusals(args, message):
    assert message in fails("profile", *args)
