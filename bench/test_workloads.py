"""pytest-benchmark times the fused call. Its peers run between the rounds, for ratios."""

import itertools
import statistics
from dataclasses import replace

import pytest
import torch

from sase_fast._profiler import measure, peers, recurrent
from sase_fast._profiler.operations import operation_of
from sase_fast._profiler.peers import OURS
from sase_fast._profiler.timing import InterleavedTimer
from sase_fast._profiler.workloads import CPU_WORKLOADS, WORKLOADS, make_problem

RECURRENT = [name for name in recurrent.WORKLOADS if "lstm" in name or name == "gru-paper"]


def timed(benchmark, request, p, ours, backend, sizes):
    """Returns what the step returned."""
    option, timer = request.config.getoption, InterleavedTimer(p.h.device)
    rounds, operation, asked = option("--rounds"), operation_of(p.workload), option("--peers")
    timer.add(OURS, ours)
    names = operation.applicable(p) if asked == "all" else asked.split(",")
    skipped = measure.add_peers(timer, p, names)
    others = [peer for peer in names if peer not in skipped]
    burst, calls = timer.repeats[OURS], itertools.count()

    def between_bursts():
        if next(calls) % burst == 0:
            for peer in others:
                timer.sample(peer)
            timer.prepare(OURS)

    def step():
        result = ours()
        timer.wait()
        return result

    benchmark.group = "train" if p.train else "forward"
    result = benchmark.pedantic(step, setup=between_bursts, rounds=rounds * burst)
    if benchmark.disabled:
        return result

    times = benchmark.stats.stats.data
    timer.samples[OURS] = [statistics.mean(times[i * burst :][:burst]) for i in range(rounds)]
    ratios = {peer: timer.ratio(peer, OURS) for peer in others}
    request.node.user_properties += ratios.items()
    setting = {
        "backend": backend if p.h.is_cuda else f"{backend} ({measure.instruction_set()})",
        "threads": torch.get_num_threads(),
        "sizes": sizes,
    }
    benchmark.extra_info |= {"format": 1, "ratios": ratios, "setting": setting}
    if "eager" in others:
        benchmark.extra_info["eager_rounds"] = timer.ratios("eager", OURS)
    return result


@pytest.mark.parametrize("mode", ["forward", "train"])
@pytest.mark.parametrize("name", CPU_WORKLOADS)
def test_pool(benchmark, request, name, mode):
    option, w = request.config.getoption, WORKLOADS[name]
    if option("--shrink"):
        w = replace(w, batch=min(w.batch, 2), n=20, d=16, da=16, r=min(w.r, 70))
    device = torch.device(option("--device"))
    cuda = device.type == "cuda"
    p = make_problem(w, device, torch.bfloat16 if cuda else torch.float32, mode == "train")
    backend, sizes = "triton" if cuda else "cpp", [w.batch, w.n, w.d, w.da, w.r]
    result = timed(benchmark, request, p, peers.fused(p, backend), backend, sizes)
    m = result[0] if p.train else result
    expected = peers.eager(p.h.detach(), p.mask, {k: t.detach() for k, t in p.weights.items()})
    assert (m - expected).abs().max() <= (0.1 if cuda else 1e-4) * expected.abs().max()


@pytest.mark.parametrize("mode", ["forward", "train"])
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent(benchmark, request, name, mode):
    option, w = request.config.getoption, recurrent.WORKLOADS[name]
    if option("--device") != "cpu":
        pytest.skip("there it is torch's own layer")
    if option("--shrink"):
        w = replace(w, batch=min(w.batch, 2), n=20, d=16, units=16)
    p = recurrent.make_problem(w, torch.device("cpu"), torch.float32, mode == "train")
    result = timed(benchmark, request, p, recurrent.fused(p), "cpp", [w.batch, w.n, w.d, w.units])
    assert all(error <= 1e-4 for error in recurrent.errors(p, lambda: result).values())
