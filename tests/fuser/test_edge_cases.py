"""The compile backends assume nothing of a model's numbers, or of what runs around them."""

import math

import pytest
import torch
from against_eager import fused, results
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

BACKENDS = "sase_fast_eager", "sase_fast"
REAL = torch.arange(9)[:, None] < torch.tensor([9, 5, 3, 1])[:, None, None]


class Pool(nn.Module):
    """`attend` takes the scores [B, n, r] to the attention."""

    def __init__(self, attend, activation=nn.Tanh, scale=1.0, offset=0.0):
        super().__init__()
        self.score = nn.Sequential(nn.Linear(12, 7), activation(), nn.Linear(7, 3))
        self.attend = attend
        with torch.no_grad():
            self.score[2].weight *= scale
            self.score[2].bias += offset

    def forward(self, h):
        a = self.attend(self.score(h))
        return a.mT @ h, a * 2


def tokens(scale=1.0):
    return (scale * torch.randn(4, 9, 12)).requires_grad_()


def assert_same(model, h, backend="sase_fast_eager", tolerance=1e-4):
    torch.compiler.reset()
    got, expected = (results(f, h) for f in (torch.compile(model, backend=backend), model))
    for ours, theirs in zip(got, expected, strict=True):
        size = theirs.nan_to_num(0, 0, 0).abs().max().item()
        assert_close(ours, theirs, rtol=0, atol=tolerance * max(size, 1), equal_nan=True)


def filled(s):
    return s.masked_fill(~REAL, -1e4).softmax(1)


def added(s):
    return (s + ~REAL * -1e4).softmax(1)


@pytest.mark.parametrize(
    ("offset", "backend"),
    [(offset, BACKENDS[0]) for offset in (-2e4, -1e4, -9990, 1e4)] + [(-1e4, BACKENDS[1])],
)
def test_scores_near_the_fill_or_below_it(calls, offset, backend):
    model = Pool(filled, offset=torch.tensor([offset, 0, offset]))
    assert_same(model, tokens(), backend, tolerance=5e-3)  # float32 keeps 1e4 to 1e-3
    assert torch.equal(calls[0].mask, REAL[:, :, 0])


@pytest.mark.parametrize(
    ("activation", "weights", "inputs", "backend"),
    [
        (nn.Tanh, 1e5, 1, BACKENDS[0]),
        (nn.ReLU, 1, 5e4, BACKENDS[0]),
        (nn.ReLU, 300, 300, BACKENDS[0]),
        (nn.ReLU, 1, 5e4, BACKENDS[1]),
    ],
)
def test_scores_that_outweigh_an_added_mask(calls, activation, weights, inputs, backend):
    model, h = Pool(added, activation, weights), tokens(inputs)
    assert model(h)[1].masked_select(~REAL).max() > 1
    with torch.no_grad():
        assert_close(torch.compile(model, backend=backend)(h), model(h))
    assert calls


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.GELU])
@pytest.mark.parametrize("attend", [filled, added])
def test_ordinary_scores_keep_the_padding_skipped(calls, attend, activation):
    assert_same(Pool(attend, activation, scale=10), tokens(3))
    (call,) = calls
    assert torch.equal(call.mask, REAL[:, :, 0])


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("place", ["prior", "bias"])
def test_a_score_that_is_not_finite(calls, place, number):
    prior = torch.ones(4, 9, 1)
    prior[0, 0] = math.exp(number) if place == "prior" else 1
    model = Pool(lambda s: (s + prior.log()).softmax(1) if place == "prior" else s.softmax(1))
    if place == "bias":
        model.score[2].bias.data[1] = number
    h = tokens()
    with torch.no_grad():
        assert_close(fused(model)(h), model(h), equal_nan=True)
    assert calls


@pytest.mark.parametrize(
    ("dtype", "temperature"),
    [(torch.float16, 1e-6), (torch.float16, 1e6), (torch.float32, 1e-39), (torch.bfloat16, 1e-39)],
)
@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_temperature_takes_no_weight_out_of_range(calls, dtype, temperature, kind):
    by = kind(temperature)
    w1, w2 = torch.randn(12, 7).to(dtype), torch.randn(7, 3).to(dtype) * 3
    h = (torch.randn(4, 9, 12) * (1e-4 if temperature < 1 else 1e2)).to(dtype)

    def pool(h):
        return ((h @ w1).relu() @ w2 / by).softmax(1).mT @ h

    expected = pool(h)
    assert expected.isfinite().all()
    assert_close(fused(pool)(h), expected, rtol=0, atol=0.02 * expected.abs().max().item())
    assert calls


def _normalised(e, floor=0):
    return e / (e.sum(1, keepdim=True) + floor)


HAND_WRITTEN = {
    "bare": lambda s: _normalised(s.exp()),
    "masked": lambda s: _normalised(s.exp() * REAL, 1e-8),
    "less the batch's maximum": lambda s: _normalised((s - s.max()).exp()),
    "less its own": lambda s: _normalised((s - s.amax(1, keepdim=True)).exp()),
}


@pytest.mark.parametrize("offset", [100, 87.5, -120])
@pytest.mark.parametrize("form", HAND_WRITTEN)
def test_a_hand_written_softmax_overflows_and_underflows_as_it_did(calls, form, offset):
    model, h = Pool(HAND_WRITTEN[form], scale=0.1, offset=torch.tensor([offset, 0, 0])), tokens()
    with torch.no_grad():
        got, expected = ((m, a.masked_select(REAL)) for m, a in (fused(model)(h), model(h)))
    assert_close(got, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
    assert calls


def test_a_fill_that_overflows_still_raises():
    model = Pool(lambda s: s.masked_fill(~REAL, -1e9).softmax(1)).half()
    with pytest.raises(RuntimeError, match="overflow"):
        fused(model)(tokens().half())


def _caught(layer):
    try:
        return layer.absent
    except AttributeError:
        return 2


@pytest.mark.parametrize(
    "read",
    [
        _caught,
        lambda layer: getattr(layer, "absent", 2),
        lambda layer: 2 + hasattr(layer, "absent"),
    ],
)
def test_a_missing_attribute_of_a_recurrent_layer(read):
    layer, x = nn.GRU(4, 4), torch.ones(2)
    compiled = fused(lambda x: x * read(layer))
    assert_close(compiled(x), 2 * x)
    layer.absent = 3
    assert_close(compiled(x), 3 * x)
    with pytest.raises(AttributeError, match="other"):
        fused(lambda x: (layer.other, x + 1)[1])(x)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_transformer_encoder_zeroes_its_padding_in_inference(calls, backend):
    layer = nn.TransformerEncoderLayer(12, 2, 8, dropout=0, batch_first=True)
    encoder, pool, h = nn.TransformerEncoder(layer, 2), Pool(lambda s: s.softmax(1)), tokens()

    def model(h):
        return pool(encoder(h, src_key_padding_mask=~REAL[:, :, 0]))

    compiled = torch.compile(model, backend=backend)
    with torch.no_grad():
        for training in (True, False, True):
            encoder.train(training)
            assert_close(compiled(h), model(h))
    assert len(calls) == 3


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("block", [Pool(filled), nn.Sequential(nn.Linear(12, 3), nn.Tanh())])
def test_checkpointing_around_the_call_that_compiles(block, backend):
    def whole(block):
        return lambda h: checkpoint(block, h, use_reentrant=False)

    h = tokens()
    assert_close(results(whole(torch.compile(block, backend=backend)), h), results(whole(block), h))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_name_for_the_compiled_region(backend):
    from sase_fast import _fuser

    function = {"sase_fast": _fuser.compile_graph, "sase_fast_eager": _fuser.run_graph}[backend]
    named = torch.compile(torch.sin, backend=lambda *args: function(*args, name="block"))
    assert_close(named(torch.ones(2)), torch.ones(2).sin())


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "import torch._dynamo; torch.compiler.list_backends()"])
def test_the_backends_resolve_without_entry_points(python, first):
    code = f"""
import importlib.metadata as metadata, sys, torch
metadata.entry_points = lambda **_: metadata.EntryPoints()
{first}
import sase_fast
assert {bool(first)} or "torch._dynamo" not in sys.modules
assert "sase_fast" in torch.compiler.list_backends()
assert torch.compile(lambda x: x + 1, backend="sase_fast_eager")(torch.ones(())) == 2
"""
    done = python("-c", code)
    assert done.returncode == 0, done.stderr
