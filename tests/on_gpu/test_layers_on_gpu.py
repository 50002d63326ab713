"""The public layers with their default settings, against the same layers in float64 on the CPU."""

import copy
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import sase_fast
from sase_fast._ops.pool.call import look_up

LENGTHS = [70, 0, 1, 33]


def results(layer, call, x):
    x = x.detach().requires_grad_()
    out = call(layer, x)
    arriving = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    grads = torch.autograd.grad(out, [x, *layer.parameters()], arriving)
    return [t.detach().double().cpu() for t in (out, *grads)]


def check(layer, call, device, calls=1):
    x = torch.randn(4, 70, 48)
    expected = results(
        copy.deepcopy(layer).double(), lambda m, x: m(x, lengths=LENGTHS), x.double()
    )
    layer.to(device)
    for _ in range(calls):
        for got, truth in zip(results(layer, call, x.to(device)), expected, strict=True):
            assert_close(got, truth, rtol=0, atol=1e-4 * truth.abs().max().item())


@pytest.mark.parametrize("kind", [sase_fast.LSTM, sase_fast.GRU])
@pytest.mark.parametrize("lengths_on", ["cpu", "cuda"])
def test_a_recurrent_layer_with_lengths(cuda, kind, lengths_on):
    class Output(kind):
        def forward(self, x, lengths):
            return super().forward(x, lengths=lengths)[0]

    lengths = torch.tensor(LENGTHS, device=cuda if lengths_on == "cuda" else "cpu")
    layer = Output(48, 20, 2, batch_first=True, bidirectional=True)
    check(layer, lambda m, x: m(x, lengths), cuda)


def test_a_linear_layer_with_lengths(cuda):
    layer = sase_fast.FusedLinear(48, 20, activation="gelu")
    check(layer, lambda m, x: m(x, lengths=LENGTHS), cuda)


@pytest.mark.parametrize("mode", [None, "default", "reduce-overhead"])
def test_the_pooling_eagerly_compiled_and_in_cuda_graphs(cuda, mode):
    pool = sase_fast.StructuredSelfAttention(48, 40, 6, gated=True)
    lengths = torch.tensor(LENGTHS, device=cuda)
    run = pool if mode is None else torch.compile(pool, mode=mode, fullgraph=True)
    check(pool, lambda _, x: run(x, lengths=lengths), cuda, calls=4)
    assert sase_fast.get_route(pool, torch.randn(4, 70, 48, device=cuda)).backend == "triton"


def test_the_float32_route_follows_torchs_tf32_setting_between_calls(cuda, monkeypatch, request):
    from sase_fast.kernels.launch.card import card_of

    pool, h = sase_fast.StructuredSelfAttention(48, 40, 6, device=cuda), torch.randn(4, 70, 48)
    h = h.to(cuda)
    monkeypatch.setattr(card_of(h.device), "fast_tf32", True)
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    for setting, route in [("ieee", "fused"), ("tf32", "split"), ("ieee", "fused")]:
        matmul.fp32_precision = setting
        assert look_up(pool._inputs(h)[0], pool._request())[1].route.name == route
