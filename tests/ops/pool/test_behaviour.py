"""Cases worked by hand, and behaviour that every backend shares."""

import math

import pytest
import torch
from torch import inf, nan

from sase_fast._ops.pool.call import call_pool


def close(got, expected):
    expected = torch.as_tensor(expected).to(got).expand_as(got)
    torch.testing.assert_close(got, expected, rtol=1e-6, atol=1e-6)


def case_u(backend, last=(5, 6), dtype=torch.float32, repeats=1):
    data = [[[1, 2], [3, 4], last]] * repeats, [[1, 0], [0, 1]], [[0, 0], [0, 0]]
    return [backend.tensor(t, dtype=dtype, requires_grad=True) for t in data]


@pytest.mark.smoke
def test_softmax_axis_and_squared_penalty(backend):
    h = backend.tensor([[1.0, 0], [0, 1]])
    w2 = backend.tensor([[2 * math.log(3), 0], [0, 0]], requires_grad=True)
    m, a, p = backend.pool(h, math.atanh(0.5) * h, w2, return_attention=True, return_penalty=True)
    assert (m.shape, a.shape, p.shape) == ((2, 2), (2, 2), ())
    close(m, [[0.75, 0.25], [0.5, 0.5]])
    close(a, m)
    close(p, 0.890625)
    p.backward()
    close(w2.grad, [[-0.0703125, 0.0703125], [0.125, -0.125]])


@pytest.mark.parametrize("last", [(5, 6), (nan, inf)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.smoke
def test_padding_gets_no_weight(backend, last, dtype):
    h, w1, w2 = case_u(backend, last, dtype)
    mask = backend.tensor([[1, 1, 0]])
    m, a, p = backend.pool(h, w1, w2, mask=mask, return_attention=True, return_penalty=True)
    close(m, [2, 3])
    close(a, [0.5, 0.5, 0])
    close(p, 1)
    m.sum().backward()  # a stride-0 gradient
    close(h.grad, [[1, 1], [1, 1], [0, 0]])
    close(w1.grad, 0)
    expected = [math.tanh(3) - math.tanh(1), math.tanh(4) - math.tanh(2)]
    assert w2.grad.tolist() == [pytest.approx(expected, abs=4 * torch.finfo(dtype).eps)] * 2


def test_an_empty_row_leaves_the_others_alone(backend):
    gradients = []
    for masks in ([[1, 1, 0]], [[1, 1, 0], [0, 0, 0]]):
        h, w1, w2 = case_u(backend, repeats=len(masks))
        m, p = backend.pool(h, w1, w2, mask=backend.tensor(masks), return_penalty=True)
        (m.sum() + p.sum()).backward()
        gradients.append(torch.cat([w1.grad, w2.grad]))
    close(m[1], 0)
    close(p, [1, 2])
    close(h.grad[1], 0)
    close(*gradients)


def test_only_the_last_token_is_real(backend):
    h = backend.randn(1, 1025, 2)
    h[0, -1] = backend.tensor([3, 4])
    mask = backend.tensor([[0] * 1024 + [1]])
    close(backend.pool(h, *case_u(backend)[1:], mask=mask), [3, 4])


def test_no_axis_is_squeezed(backend):
    one = backend.tensor([[1.0]])
    m, p = backend.pool(7 * one[None], one, one, return_penalty=True)
    assert (m.tolist(), p.tolist()) == ([[[7]]], [0])


def test_long_sums_are_wide(backend):
    n = 4500 if backend.interpreted else 200_000  # float16 stops counting at 2,048
    h = torch.ones(1, n, 2, dtype=torch.float16, device=backend.device)
    close(backend.pool(h, *case_u(backend, dtype=torch.float16)[1:]), 1)


def test_more_sequences_than_a_grid_axis(backend):
    h, w1, w2 = case_u(backend, repeats=33 if backend.interpreted else 65_537)
    m = backend.pool(h, w1, w2)
    close(m, [3, 4])
    m.sum().backward()
    close(h.grad, 2 / 3)


@pytest.mark.parametrize("activation", ["tanh", "relu", "gelu"])
def test_a_real_nan_reaches_its_own_sequence_only(backend, activation):
    pool, h = backend.module(6, 5, 3, activation=activation), backend.randn(3, 9, 6)
    values = backend.randn(3, 9, 4)
    h[1, 2, 3] = nan
    h.requires_grad_()
    m, a = pool(h, lengths=[9, 5, 9], values=values, return_attention=True)
    assert m[1].isnan().all()
    assert m[::2].isfinite().all()
    assert (a[1, :, 5:] == 0).all()
    m.sum().backward()
    assert h.grad[::2].isfinite().all()
    assert (h.grad[1, 5:] == 0).all()


def test_gradients_that_arrive_on_padding_are_dropped(backend):
    pool, h = backend.module(6, 5, 3), backend.randn(2, 9, 6, requires_grad=True)
    _, a, s = pool(h, lengths=[9, 4], return_attention=True, return_scores=True)
    torch.autograd.backward([a, s], [a.detach().log(), s.detach()])  # −inf on padding
    assert all(t.grad.isfinite().all() for t in (h, *pool.parameters()))


@pytest.mark.parametrize("create_graph", [False, True])
def test_so_are_those_where_attention_underflows(backend, create_graph):
    h, one = backend.tensor([[0.0], [1.0], [1.0]], requires_grad=True), backend.tensor([[1.0]])
    _, a = backend.pool(h, one, 500 * one, return_attention=True)
    assert a[0, 0] == 0
    assert (
        torch.autograd.grad(a, h, a.detach().log(), create_graph=create_graph)[0].isfinite().all()
    )


def test_large_scores_keep_their_digits(backend):
    h = backend.tensor([[0.0], [1.0]])
    one, b2 = backend.tensor([[1.0]]), backend.tensor([30_000.0])
    _, a = backend.pool(h, one, one, None, b2, activation="relu", return_attention=True)
    close(a, [1 / (1 + math.e), math.e / (1 + math.e)])


def test_outputs_may_be_changed_in_place(backend):
    pool, h = backend.module(6, 5, 3), backend.randn(2, 9, 6, requires_grad=True)
    grads = []
    for relu in (torch.relu, torch.relu_):
        outputs = pool(h, return_attention=True, return_scores=True)
        grads += torch.autograd.grad(sum(relu(t).square().sum() for t in outputs), h)
    assert torch.equal(*grads)


def test_a_changed_weight_counts_on_the_next_call(backend):
    pool, h = backend.module(6, 5, 3), backend.randn(2, 9, 6)
    state = {name: t.clone() for name, t in pool.state_dict().items()}
    before = pool(h)
    pool.ws1.weight.data.zero_()
    close(pool(h), h.mean(1, keepdim=True))
    pool.load_state_dict(state)
    assert torch.equal(pool(h), before)


def test_a_broadcast_input(backend):
    pool, token = backend.module(6, 5, 3), backend.randn(6)
    close(pool(token.expand(2, 9, 6)), token)


def test_dropout_follows_the_seed_and_the_mode(backend):
    pool = backend.module(6, 40, 3, gated=True, input_dropout=0.2, hidden_dropout=0.2)
    h, results = backend.randn(2, 9, 6), []
    for _ in range(2):
        torch.manual_seed(5)
        results.append(pool(h))
    assert torch.equal(*results)
    assert not torch.equal(pool(h), results[0])
    assert torch.equal(pool.eval()(h), pool(h))


@pytest.mark.parametrize(("gated", "kept"), [(False, 0.7), (True, 0.49)])
def test_dropout_is_independent_at_its_rate(backend, gated, kept):
    eye = torch.eye(32, device=backend.device)
    h = torch.ones(600, 32, device=backend.device)
    gate = 50 * eye if gated else None
    options = {"gate_weight": gate, "activation": "relu", "dropout_p": 0.3, "return_scores": True}
    t = backend.pool(h, eye, eye, **options)[1]  # the scores are T itself
    close(t[t != 0], 1 / kept)
    on = (t != 0).float()
    assert on.mean().item() == pytest.approx(kept, abs=0.015)
    for neighbours in (on[1:] * on[:-1], on[:, 1:] * on[:, :-1]):
        assert neighbours.mean().item() == pytest.approx(kept**2, abs=0.02)


def test_real_scores_of_minus_infinity_get_no_weight(backend):
    h, one = backend.tensor([[3e38]] * 300 + [[0.0]]), backend.tensor([[1.0]])
    values = torch.arange(301.0, device=backend.device)[:, None].requires_grad_()
    m = backend.pool(h, one, -10 * one, values=values, activation="relu")
    close(m, 300)
    close(torch.autograd.grad(m, values)[0][:, 0], [0] * 300 + [1])


def test_a_shift_is_the_same_on_every_backend(backend):
    pool, h = backend.module(6, 5, 3, recompute=True), backend.randn(2, 4, 6, requires_grad=True)
    shift = backend.tensor([[0, -1, 2, 0], [-1e9] * 4])
    got = call_pool(pool._inputs(h)[0]._replace(shift=shift), pool._request())
    expected = (pool.ws2(pool.ws1(h).tanh()).mT + shift[:, None]).softmax(2) @ h
    torch.testing.assert_close(
        *((m, *torch.autograd.grad(m.square().sum(), h)) for m in (got, expected))
    )
