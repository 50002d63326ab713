"""The layer among PyTorch's other layers."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune, rnn
from torch.testing import assert_close

from sase_fast import StructuredSelfAttention


def by_hand(ws1, ws2, h):
    return ws2(ws1(h).tanh()).softmax(1).mT @ h


def test_keys_and_defaults():
    shapes = {k: tuple(t.shape) for k, t in StructuredSelfAttention(8).state_dict().items()}
    assert shapes == {"ws1.weight": (350, 8), "ws2.weight": (30, 350)}
    keys = StructuredSelfAttention(8, bias=True, gated=True).state_dict()
    assert list(keys) == [f"{a}.{b}" for a in ("ws1", "ws2", "gate") for b in ("weight", "bias")]


def test_it_learns_inside_sequential(kernel):
    model = nn.Sequential(kernel.module(4, 8, 1, bias=True), nn.Flatten())
    h = kernel.randn(4, 6, 4)
    h[:, 2, 0] = 5  # marks the token to pick
    optimiser = torch.optim.Adam(model.parameters(), 0.2)
    for _ in range(15):
        optimiser.zero_grad()
        loss = (model(h) - h[:, 2]).square().mean()
        loss.backward()
        optimiser.step()
    assert loss < 0.02
    assert model[0].ws2.bias.grad is not None


def test_from_linears_shares_the_layers():
    ws1, ws2 = nn.Linear(6, 5).eval(), nn.Linear(5, 3, bias=False)
    state = torch.get_rng_state()
    pool = StructuredSelfAttention.from_linears(ws1, ws2, hidden_dropout=0.5)
    assert torch.equal(state, torch.get_rng_state())
    assert (pool.ws1, pool.ws2, pool.gate) == (ws1, ws2, None)
    h = torch.randn(2, 7, 6)
    assert_close(pool(h), by_hand(ws1, ws2, h))
    with pytest.raises(ValueError, match="ws2 takes 6 features"):
        StructuredSelfAttention.from_linears(ws1, ws1)
    with pytest.raises(TypeError, match="got bias"):
        StructuredSelfAttention.from_linears(ws1, ws2, bias=True)


@pytest.mark.parametrize(
    "wrap",
    [parametrizations.weight_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)],
    ids=["weight_norm", "prune"],
)
def test_computed_weights_are_honoured(wrap):
    pool, h = StructuredSelfAttention(6, 5, 3), torch.randn(2, 7, 6)
    wrap(pool.ws1)
    optimiser = torch.optim.SGD(pool.parameters(), 0.1)
    for _ in range(2):
        pool(h).square().sum().backward()
        optimiser.step()
        assert_close(pool(h), by_hand(pool.ws1, pool.ws2, h))


class Masked(nn.Linear):
    def __getattr__(self, name):
        found = super().__getattr__(name)
        return found.tril() if name == "weight" else found


def test_a_weight_is_looked_up_as_the_layer_would():
    pool, h = StructuredSelfAttention(6, 5, 3), torch.randn(2, 7, 6)
    pool.ws1.__class__ = Masked  # a new one would initialise a copy of its weight
    vars(pool.ws2)["weight"] = torch.randn(3, 5)
    assert_close(pool(h), by_hand(pool.ws1, pool.ws2, h))


@pytest.mark.parametrize("lengths", [[7, 4, 4, 1], [2, 7, 1, 5]])
def test_a_packed_sequence(backend, lengths):
    pool, h = backend.module(6, 5, 3), backend.randn(4, 7, 6, requires_grad=True)
    in_order = lengths == sorted(lengths, reverse=True)
    packed, values = (rnn.pack_padded_sequence(t, lengths, True, in_order) for t in (h, h * h))
    flags = {"return_attention": True, "return_penalty": True, "return_scores": True}
    got = pool(packed, values=values, **flags)
    expected = pool(h, lengths=lengths, values=h * h, **flags)
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(out[0].square().sum(), h) for out in (got, expected)))
    with pytest.raises(ValueError, match="PackedSequence"):
        pool(packed, lengths=lengths)


def test_unbatched_input(backend):
    pool, h = backend.module(6, 5, 3), backend.randn(7, 6)
    flags = {"return_attention": True, "return_penalty": True, "return_scores": True}
    expected = tuple(t[0] for t in pool(h[None], lengths=[4], **flags))
    assert_close(pool(h, backend.tensor([2, 1, 1, 1, 0, 0, 0]), **flags), expected)
    assert_close(pool(h, lengths=[4], **flags), expected)


def test_copies_and_state_move_between_backends(kernel):
    pool, h = kernel.module(6, 5, 3, bias=True, gated=True), kernel.randn(2, 7, 6)
    expected = pool(h)
    assert torch.equal(copy.deepcopy(pool)(h), expected)
    stored = pickle.dumps(pool)
    assert b"sase_fast._" not in stored
    assert torch.equal(pickle.loads(stored)(h), expected)
    file = io.BytesIO()
    torch.save(pool.state_dict(), file)
    other = StructuredSelfAttention(6, 5, 3, bias=True, gated=True, backend="reference")
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_close(other(h.cpu()), expected.cpu())
