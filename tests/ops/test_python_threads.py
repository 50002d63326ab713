"""Many Python threads in one model. On a free-threaded Python, they really run at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import sase_fast
from sase_fast._core.plan_cache import PlanCache
from sase_fast._ops.linear import call

THREADS = 6


@pytest.mark.parametrize("torch_threads", [1, 2])
def test_threads_share_layers_while_plans_change(torch_threads, monkeypatch):
    monkeypatch.setattr(PlanCache, "MOST", 7)  # so that plans leave it all the time
    monkeypatch.setattr(call, "MIN_WORK", (0, 0))
    torch.set_num_threads(torch_threads)
    linear = sase_fast.FusedLinear(24, 40, activation="gelu")
    lstm = sase_fast.LSTM(40, 32, batch_first=True, bidirectional=True)
    pool = sase_fast.StructuredSelfAttention(64, 48, 5)
    weights = [p for layer in (linear, lstm, pool) for p in layer.parameters()]

    def step(x):
        lengths = [x.shape[1], 1, x.shape[1] // 2]
        m = pool(lstm(linear(x, lengths=lengths), lengths=lengths)[0], lengths=lengths)
        return m, *torch.autograd.grad(m.square().sum(), weights)

    inputs = [torch.randn(3, n, 24) for n in range(2, 100, 5)]
    expected, start = list(map(step, inputs)), threading.Barrier(THREADS)

    def work(thread):
        torch.set_num_threads(torch_threads)
        start.wait()
        for i in range(thread, thread + 2 * len(inputs)):
            assert_close(step(inputs[i % len(inputs)]), expected[i % len(inputs)], rtol=0, atol=0)

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(work, range(THREADS)))
