"""The first use of a GPU's binaries under backend="auto". The interpreter plays the GPU."""

import warnings
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import oracle
import pytest
import torch
from oracle import Case
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import sase_fast
from sase_fast._core.plan_cache import PLANS
from sase_fast._ops.pool import launchers
from sase_fast._ops.pool.launchers import probe, self_check

triton = pytest.importorskip("triton")

fused = pytest.mark.parametrize("kernel", ["triton"], indirect=True)
SMALL = Case(batch=2, n=9, d=6, da=5, r=3, dtype=torch.bfloat16, padding="mask", outputs="MP")


@pytest.fixture
def auto(kernel, monkeypatch):
    """A backend like `kernel`, that names no kernel and has had no first use."""
    monkeypatch.setitem(launchers.KERNEL_OF_DEVICE, "cpu", "triton")
    monkeypatch.setattr(self_check, "_passed", set())
    monkeypatch.setattr(self_check, "failures", {})
    monkeypatch.setattr("sase_fast._core.warnings._warned", set())
    PLANS.clear()
    yield replace(kernel, name="auto")
    PLANS.clear()


@pytest.fixture
def probes(monkeypatch):
    made, make = [], probe.fault_of
    monkeypatch.setattr(probe, "fault_of", lambda *args: made.append(1) or make(*args))
    return made


def spoil(monkeypatch, name, fault):
    from sase_fast.kernels.launch.cached_kernel import CachedKernel

    start = CachedKernel.__call__

    def spoiled(self, programs, arguments):
        start(self, programs, arguments)
        if self.kernel.__name__ == name:
            fault(arguments)

    monkeypatch.setattr(CachedKernel, "__call__", spoiled)


def raising(error):
    def fault(_):
        raise error

    return fault


EVERYTHING = replace(
    SMALL, dv=4, bias=True, gated=True, relu=True, input_dropout=1.0, hidden_dropout=0.1
)


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        ("triton", replace(EVERYTHING, outputs="MAPS", padding="packed")),
        ("triton-split", replace(SMALL, dtype=torch.float32, bias=True, padding="lengths")),
    ],
    indirect=["kernel"],
)
def test_sound_binaries_pass_once_and_in_silence(kernel, auto, probes, case):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "sase-fast")
        first, state = oracle.run(case, auto), torch.get_rng_state()
        oracle.run(replace(case, n=11), auto)
    assert len(probes) == 2 + len({*case.outputs} & {*"AS"})  # forward, and each backward
    assert_close(first, oracle.run(case, kernel), rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())


FAULTS = {
    "m differs": ("pool_kernel", lambda a: a["part_m"][..., -1].neg_()),
    "gram differs": ("merge_kernel", lambda a: a["gram"].mul_(1.5)),
    "gradient of h differs": ("input_gradient_kernel", lambda a: a["dx"][:, 64:96].zero_()),
    "gradient of w. differs": ("sum_kernel", lambda a: a["product"][0].zero_()),
    "OutOfResources": ("pool_kernel", raising(triton.OutOfResources(2, 1, "shared memory"))),
    "C compiler": ("delta_kernel", raising(RuntimeError("Failed to find C compiler."))),
}


@fused
@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_warns_once_and_the_results_are_right(kernel, auto, cause, monkeypatch):
    spoil(monkeypatch, *FAULTS[cause])
    with pytest.warns(RuntimeWarning, match=f"plain PyTorch.*{cause}") as seen:
        oracle.check(SMALL, auto), oracle.check(replace(SMALL, n=12), auto)
    assert sum("sase-fast" in str(warning.message) for warning in seen) == 1


@fused
@pytest.mark.parametrize("cause", ["m differs", "C compiler"])
def test_so_it_is_inside_a_compiled_graph(kernel, auto, cause, monkeypatch):
    spoil(monkeypatch, *FAULTS[cause])
    torch.compiler.reset()
    pool, h = auto.module(6, 5, 3), auto.randn(2, 9, 6, requires_grad=True)

    def step(function):
        m = function(h)
        return m, *torch.autograd.grad(m.square().sum(), [h, *pool.parameters()])

    with pytest.warns(RuntimeWarning, match=cause):
        got = step(torch.compile(pool, backend="aot_eager", fullgraph=True))
    pool.backend = "reference"
    assert_close(got, step(pool))


@fused
@pytest.mark.parametrize("result", ["product", "sums"])
def test_a_small_gradient_cannot_hide(kernel, auto, result, monkeypatch):
    spoil(monkeypatch, "sum_kernel", lambda a: a["ROWS"] > 1 and a[result].zero_())
    pool = auto.module(16, 256, 1, bias=True).bfloat16()
    with pytest.warns(RuntimeWarning, match="gradient of [wb]1 differs"):
        pool(auto.randn(3, 16).bfloat16()).sum().backward()


@fused
def test_short_sequences_hide_no_row_of_a_gemms_tile(kernel, auto, monkeypatch):
    monkeypatch.setattr("sase_fast.kernels.schedule.gemm_pays", lambda *_: True)
    spoil(monkeypatch, "hidden_kernel", lambda a: a["t"].flatten(0, 1)[64:128].zero_())
    with pytest.warns(RuntimeWarning, match="m differs"), torch.no_grad():
        auto.module(8, 8, 2).half()(auto.randn(7, 20, 8).half())


@fused
def test_the_hidden_layer_is_checked_where_m_is_rounded_in_training(kernel, auto, monkeypatch):
    def fault(a):
        if a["part_m"].dtype == torch.half:
            a["hidden"].neg_()

    monkeypatch.setattr("sase_fast._ops.pool.skip_m.pays", lambda *_: True)
    spoil(monkeypatch, "pool_kernel", fault)
    with pytest.warns(RuntimeWarning, match="gradient of .* differs"):
        auto.module(8, 8, 2).half()(auto.randn(3, 20, 8).half()).sum().backward()


@fused
@pytest.mark.parametrize(("n", "name", "m"), [(20, "pool", "part_m"), (150, "merge", "m")])
def test_one_wrong_column_cannot_hide(kernel, auto, n, name, m, monkeypatch):
    """It is 4% of M's norm, which is within that bound."""
    spoil(monkeypatch, f"{name}_kernel", lambda a: a[m][..., 500].zero_())
    case = replace(SMALL, n=n, d=768, da=16, r=4, outputs="M")
    with pytest.warns(RuntimeWarning, match="m differs"):
        m = oracle.inferred(case, auto)
    assert not oracle.violations(m, *oracle.limits(case, auto.device))


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_each_element_has_a_bound_that_rounding_meets(dtype):
    truth = torch.randn(2, 4, 768, dtype=torch.float64)
    rounded, tolerance = truth.to(dtype).double(), probe.TOLERANCE[dtype]
    assert max(probe.excess(rounded, truth, tolerance)) < 0.1
    for column in range(768):
        wrong = rounded.index_fill(2, torch.tensor(column), 0)
        assert probe.excess(wrong, truth, tolerance)[1] > 1
    for value in (torch.nan, torch.inf, -torch.inf, truth[1, 2, 3] + 10 * tolerance):
        rounded[1, 2, 3] = value
        assert not probe.excess(rounded, truth, tolerance)[1] <= 1


@fused
def test_playing_back_is_checked_too(kernel, auto, monkeypatch):
    from sase_fast.kernels.launch.replay import Recording

    monkeypatch.setattr(Recording, "replay", lambda *_: True)
    with pytest.warns(RuntimeWarning, match="m differs"):
        oracle.inferred(SMALL, auto)


@fused
def test_a_recorded_backward_does_not_follow_a_forward_that_failed(kernel, auto, monkeypatch):
    pool, h = auto.module(6, 5, 3), auto.randn(2, 9, 6, requires_grad=True)
    for _ in range(3):
        (expected,) = torch.autograd.grad(pool(h).square().sum(), h)
    spoil(monkeypatch, "attention_kernel", lambda a: a["attention"].zero_())
    with pytest.warns(RuntimeWarning, match="attention differs"):
        m, _ = pool(h, return_attention=True)
    assert_close(torch.autograd.grad(m.square().sum(), h)[0], expected)


@fused
def test_a_first_backward_under_vmap_is_no_alarm(kernel, auto):
    h = auto.randn(3, 6, requires_grad=True)
    m = auto.module(6, 5, 1).requires_grad_(False)(h)
    torch.autograd.grad(m, h, auto.randn(2, 1, 6), is_grads_batched=True)
    assert not self_check.failures


@fused
@pytest.mark.smoke
def test_later_calls_take_the_plain_route(kernel, auto, monkeypatch):
    from sase_fast._ops.pool import routes

    spoil(monkeypatch, *FAULTS["OutOfResources"])
    pool, h = auto.module(6, 5, 3).half(), auto.randn(2, 9, 6).half()
    with routes.force(None):
        with pytest.warns(RuntimeWarning):
            pool(h)
        route = sase_fast.get_route(pool, h)
    assert route.name == "plain"
    assert "failed its first use" in route.reason


@fused
def test_no_check_when_named_or_switched_off(kernel, auto, probes, monkeypatch):
    oracle.inferred(SMALL, kernel)
    with monkeypatch.context() as patched:
        patched.setenv(self_check.SWITCH, "0")
        oracle.inferred(SMALL, auto)
    assert not probes
    with torch.inference_mode():
        oracle.inferred(SMALL, auto)
    assert len(probes) == 1
    assert not self_check.failures


@pytest.fixture
def capturing(monkeypatch):
    """Set `.on` to play a graph capture. `.kernels` has the names of those that were started."""
    from sase_fast.kernels.launch.cached_kernel import CachedKernel

    state, start = SimpleNamespace(on=True, kernels=[]), CachedKernel.__call__

    def noted(self, *args):
        state.kernels.append(self.kernel.__name__)
        start(self, *args)

    monkeypatch.setattr(CachedKernel, "__call__", noted)
    monkeypatch.setattr(self_check, "is_being_captured", lambda _: state.on)
    return state


class _NoHostReads(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}
        return func(*args, **kwargs or {})


@fused
def test_a_graph_holds_no_unchecked_kernel(kernel, auto, capturing, monkeypatch):
    def stands_in(*args, real=self_check._stands_in):
        with _NoHostReads() if capturing.on else nullcontext():
            return real(*args)

    monkeypatch.setattr(self_check, "_stands_in", stands_in)
    case = replace(EVERYTHING, input_dropout=0.5, outputs="MAPS")
    with pytest.warns(RuntimeWarning, match="before capturing"):
        oracle.check(case, auto), oracle.check(case, auto), oracle.check(case, auto)
    assert capturing.kernels == []

    capturing.on = False
    oracle.inferred(SMALL, auto)
    capturing.on, capturing.kernels = True, []
    oracle.inferred(replace(SMALL, n=10), auto)
    assert "pool_kernel" in capturing.kernels


@fused
def test_an_unchecked_packed_batch_is_refused_in_a_capture(kernel, auto, capturing):
    packed = replace(SMALL, padding="packed")
    with pytest.raises(RuntimeError, match="once before capturing"):
        oracle.inferred(packed, auto)
    oracle.inferred(packed, kernel)  # a named backend is not checked


@pytest.mark.parametrize("kernel", ["triton", "triton-split"], indirect=True)
@pytest.mark.parametrize(
    "case", [SMALL, replace(EVERYTHING, input_dropout=0.5)], ids=["few", "all"]
)
def test_the_kernels_backward_can_follow_pytorchs_forward(kernel, auto, case, monkeypatch):
    def forward_only(launch, x, *records):
        if len(records) == 1:
            self_check._forward_in_pytorch(launch, x, *records)
        return len(records) == 1

    monkeypatch.setattr(self_check, "_stands_in", forward_only)
    oracle.check(replace(case, dtype=torch.float32), auto)
