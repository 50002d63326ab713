"""What the public API compiles and starts for real GPUs. Run it as `make test-stand-in`."""

from dataclasses import replace

import oracle
import pytest
import scan
import stand_in
import torch
from oracle import Case
from sase_fast.kernels.launch import forward, matmul
from torch.testing import assert_close

from sase_fast import StructuredSelfAttention
from sase_fast._ops.pool import launchers, routes
from sase_fast._ops.pool.launchers import self_check
from sase_fast._profiler.workloads import WORKLOADS

FEW_SPILLS = 64  # bytes, for tiles that an H100 ran faster than the spill-free ones it tried
PRODUCTS = {"pool", "hidden", "score", "product"}
PRODUCTS |= {"score_gradient", "hidden_gradient", "input_gradient"}


def with_products(binaries):
    return [b for b in binaries if b["kernel"].removesuffix("_kernel") in PRODUCTS]


@pytest.mark.parametrize(
    ("capability", "name"),
    [(90, name) for name in ("paper", "long", "ragged", "slide", "recsys", "speech")]
    + [(80, "ragged"), (86, "slide"), (100, "ragged"), (120, "slide")],
)
def test_headline_workloads_compile_cleanly(capability, name):
    stand_in.install(capability)
    binaries = scan.new_binaries(scan.of_workload(WORKLOADS[name]))
    allowed = FEW_SPILLS if name == "paper" else 0
    assert [b for b in binaries if b["spilled"] > allowed or b["atomic"] or b["faults"]] == []
    assert all(b["wide"] and b["matrix"] for b in with_products(binaries))
    assert binaries[0]["matrix"] == {90: "wgmma", 100: "tcgen05"}.get(capability, "mma")


@pytest.mark.parametrize(
    ("outputs", "name", "dtype"),
    [
        ("MA", "ragged", torch.bfloat16),
        ("MS", "long", torch.float32),
        ("MAPS", "slide", torch.half),
    ],
)
def test_a_backward_that_stops_at_a_or_s_compiles_cleanly(outputs, name, dtype):
    case = scan.of_workload(WORKLOADS[name], dtype, outputs=outputs)
    binaries = scan.new_binaries(case)
    assert [b for b in binaries if b["faults"]] == []
    assert {b["kernel"] for b in binaries if b["spilled"]} <= {"pool_kernel"}  # which is forward's
    stops = len({*outputs} & {*"AS"})
    assert sum(b["kernel"] == "score_gradient_kernel" for b in binaries) == 1 + stops


def test_one_long_bag_fills_the_chip_and_so_does_its_merge():
    case = replace(scan.of_workload(WORKLOADS["slide"]), n=200_000, d=256)
    pool, merge, *_ = scan.new_binaries(case)
    assert 132 <= pool["programs"] <= 4 * 132  # with a bounded workspace
    assert merge["programs"] == 256 // 32


@pytest.mark.parametrize("capability", [86, 90])
@pytest.mark.parametrize(("dtype", "r"), [(torch.float16, 64), (torch.bfloat16, 300)])
def test_the_largest_configurations_fit(capability, dtype, r):
    stand_in.install(capability)
    case = Case(1, scan.LONG, 600, 350, r, 334, dtype, "packed", bias=True, gated=True)
    assert [b for b in scan.new_binaries(case) if b["faults"]] == []


@pytest.mark.parametrize(
    ("name", "tf32", "matrix"),
    [("long", False, True), ("long", True, True), ("slide", True, False)],
)
@pytest.mark.parametrize("capability", [80, 90])
def test_float32_is_split_and_tf32_is_rounded(capability, name, tf32, matrix):
    stand_in.install(capability)
    binaries = scan.new_binaries(scan.of_workload(WORKLOADS[name], torch.float32), tf32=tf32)
    assert [b for b in binaries if b["spilled"] > FEW_SPILLS or b["faults"]] == []
    assert {b["matrix"] is not None for b in with_products(binaries)} == {matrix}
    # Without TF32, and on Hopper, backward splits its operands into bfloat16.
    rounded = with_products(binaries) if tf32 and capability == 80 else binaries[:1]
    assert {b["rounds_tf32"] for b in rounded} == {matrix}


@pytest.mark.parametrize("capability", [86, 90])
@pytest.mark.parametrize(("n", "r"), [(70, 32), (scan.LONG, 32), (scan.LONG, 300)])
def test_the_largest_fused_float32_configurations_fit(capability, n, r):
    stand_in.install(capability)
    case = Case(1, n, 600, 350, r, 334, padding="packed", bias=True, gated=True, outputs="MP")
    assert [b for b in scan.new_binaries(case, routes.FUSED) if b["faults"]] == []


@pytest.mark.parametrize("capability", [86, 90])
@pytest.mark.parametrize("name", ["long", "gated", "labels"])
def test_precision_gives_the_kernel_the_projection_in_tf32(name, capability):
    stand_in.install(capability)
    case = replace(scan.of_workload(WORKLOADS[name], torch.float32), precision="tf32")
    binaries = scan.new_binaries(case)
    assert [b for b in binaries if b["faults"]] == []
    assert any(b["matrix"] and b["rounds_tf32"] for b in binaries)


def test_new_sizes_and_odd_addresses_compile_nothing():
    pool = StructuredSelfAttention(24, 16, 2, backend="triton").bfloat16()
    memory = torch.zeros(100_000).bfloat16()

    def step(batch, n, offset):
        h = memory[offset : offset + batch * n * 24].view(batch, n, 24).requires_grad_()
        before = stand_in.launches()
        pool(h, lengths=[n] * batch).sum().backward()
        assert stand_in.launches() - before == 10
        return [len(s._binaries) for s in (forward.POOL, forward.MERGE, matmul.PRODUCT)]

    assert step(2, 130, 0) == step(1, 256, 1) == step(7, 333, 8) == [1, 1, 2]


@pytest.mark.parametrize("sizes", [(64, 48, 5), (64, 64, 1), (48, 32, 4), (50, 32, 4)], ids=str)
def test_narrow_values_have_no_known_fault(sizes):
    case = Case(1, 70, *sizes, dtype=torch.bfloat16, outputs="M", frozen=oracle.FLOATS)
    assert [b for b in scan.new_binaries(case) if b["faults"]] == []


@pytest.mark.parametrize(("seed", "capability"), list(enumerate([90] * 10 + [100] * 3 + [120])))
def test_drawn_sizes_and_options_have_no_known_fault(seed, capability):
    stand_in.install(capability)
    assert [b for b in scan.new_binaries(*scan.drawn(seed)) if b["faults"]] == []


def test_a_card_that_computes_nothing_is_caught_at_first_use(monkeypatch):
    monkeypatch.setitem(launchers.KERNEL_OF_DEVICE, "cpu", "triton")
    monkeypatch.setattr(self_check, "failures", {})
    pool, h = StructuredSelfAttention(8, 8, 2), torch.randn(2, 9, 8)
    with pytest.warns(RuntimeWarning, match="m differs from the reference"):
        m = pool(h)
    pool.backend = "reference"
    assert_close(m, pool(h))


def test_an_old_gpu_gets_one_warning_and_the_reference(monkeypatch):
    stand_in.install(75)
    monkeypatch.setitem(launchers.KERNEL_OF_DEVICE, "cpu", "triton")
    pool, h = StructuredSelfAttention(8, 8, 2), torch.randn(2, 9, 8)
    with pytest.warns(RuntimeWarning, match="sm_75") as seen:
        pool(h), pool(h[0])
    assert len(seen) == 1
    pool.backend = "triton"
    with pytest.raises(RuntimeError, match="sm_80 or later"):
        pool(h)
