"""What only a real GPU can show."""

import oracle
import pytest
import torch
from oracle import Case
from torch.testing import assert_close

from sase_fast._ops.pool.launchers import self_check
from sase_fast._profiler.workloads import WORKLOADS

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.parametrize("kernel", ["triton"], indirect=True),
]


def step(pool, h, **padding):
    m, p = pool(h, **padding, return_penalty=True)
    return m.detach(), *torch.autograd.grad(m.square().sum() + p.sum(), [h, *pool.parameters()])


@pytest.mark.parametrize("name", ["ragged", "slide", "recsys", "gated"])
def test_workload_sizes_hold_the_rule_and_repeat(kernel, name):
    w = WORKLOADS[name]
    sizes = w.batch, w.n, w.d, w.da, w.r
    case = Case(*sizes, dtype=torch.bfloat16, padding="mask", gated=w.gated, outputs="MP")
    first, second = oracle.check(case, kernel), oracle.run(case, kernel)
    assert all(torch.equal(first[key], second[key]) for key in first)


@pytest.mark.parametrize(("sizes", "p"), [((639, 21, 26), 0.1), ((605, 64, 32), 0)], ids=str)
def test_sizes_that_ptxas_12_8_gets_wrong(kernel, sizes, p):
    case = Case(2, 200, *sizes, dtype=torch.bfloat16, input_dropout=p, outputs="M")
    assert torch.equal(oracle.check(case, kernel)["M"], oracle.inferred(case, kernel)["M"])


@pytest.mark.parametrize("name", ["ragged", "slide", "recsys", "gated", "paper"])
def test_workload_sizes_hold_the_rule_in_float32(kernel, name):
    w = WORKLOADS[name]
    sizes = w.batch, w.n, w.d, w.da, w.r
    oracle.check(Case(*sizes, padding="mask", gated=w.gated, outputs="MP"), kernel)


@pytest.mark.parametrize(
    "case",
    [
        Case(1400, 20, 1200, 256, 60, dtype=torch.bfloat16, padding="lengths", outputs="MP"),
        Case(2000, 20, 512, 256, 1, dtype=torch.half, padding="packed", gated=True, outputs="M"),
        Case(1000, 20, 600, 350, 30, padding="mask", outputs="M"),
        Case(8, 2500, 600, 350, 30, bias=True, precision="tf32", outputs="M"),
        Case(8, 2500, 256, 128, 300, dtype=torch.bfloat16, padding="mask", bias=True, outputs="M"),
    ],
    ids=["large-m", "packed", "float32", "tf32", "many-hops"],
)
def test_plain_gemms_over_many_tokens_hold_the_rule_and_repeat(kernel, case):
    first, second = oracle.check(case, kernel), oracle.run(case, kernel)
    assert all(torch.equal(first[key], second[key]) for key in first)


@pytest.mark.parametrize("padding", ["lengths", "cu_seqlens"])
def test_nothing_waits_and_a_graph_captures_it(kernel, padding):
    pool = kernel.module(64, 48, 5, bias=True, dtype=torch.bfloat16)
    shape, bounds = ((2, 500), [500, 70]) if padding == "lengths" else ((1000,), [0, 70, 1000])
    h = kernel.randn(*shape, 64, dtype=torch.bfloat16, requires_grad=True)
    given = {padding: kernel.tensor(bounds)}
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(pool, h, **given)
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(pool, h, **given)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(pool, h, **given)
    h.detach().normal_()
    given[padding][1] = 333
    graph.replay()
    assert_close(captured, step(pool, h, **given))


def test_a_capture_before_the_first_use_check_holds_plain_pytorch(kernel, monkeypatch):
    pool, h = kernel.module(64, 48, 5, dtype=torch.half), kernel.randn(2, 300, 64).half()
    monkeypatch.setattr(self_check, "_passed", set())
    monkeypatch.setattr("sase_fast._core.warnings._warned", set())
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.no_grad():
        expected = pool(-h)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            h.float() @ h.float().mT  # cuBLAS cannot start during a capture
        pool.backend = "auto"
        with pytest.warns(RuntimeWarning, match="captured"), torch.cuda.graph(graph, stream=side):
            captured = pool(h)
    h.neg_()
    graph.replay()
    assert_close(captured, expected, rtol=0, atol=2e-3)


@pytest.mark.skipif(
    "torch.cuda.is_available() and torch.cuda.mem_get_info()[0] < 20 * 2**30",
    reason="needs 20 GiB of free GPU memory",
)
def test_more_than_2_to_the_31_elements(kernel):
    pool = kernel.module(1024, 32, 2, dtype=torch.bfloat16)
    h = kernel.randn(33, 65536, 1024, dtype=torch.bfloat16, requires_grad=True)
    mask = torch.ones(33, 65536, dtype=torch.bool, device="cuda")
    mask[-1, :-100] = False  # the real tokens all lie past 2^31
    whole = step(pool, h, mask=mask)
    alone = step(pool, h[-1:, -100:].detach().clone().requires_grad_())
    assert_close(whole[0][-1:], alone[0], rtol=0.02, atol=0.01)
    assert_close(whole[1][-1:, -100:], alone[1], rtol=0, atol=0.03 * alone[1].abs().max().item())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_gpu(kernel):
    pool, h = kernel.module(64, 48, 5), kernel.randn(2, 300, 64)
    expected = pool(h)
    assert_close(pool.to("cuda:1")(h.to("cuda:1")).cpu(), expected.cpu())
