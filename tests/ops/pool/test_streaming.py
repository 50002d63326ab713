"""Chunks in any size and order give what one call would."""

import pickle
import weakref
from itertools import pairwise

import oracle
import pytest
import torch
from oracle import Case
from torch.testing import assert_close

from sase_fast import StreamingPool, StructuredSelfAttention


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("peak", [1, 40])
def test_the_rule_holds_for_shuffled_and_merged_chunks(backend, dtype, peak):
    case = Case(
        n=90, dv=7, padding="mask", bias=True, gated=True, outputs="MP", dtype=dtype, peak=peak
    )
    x, mask, arriving = oracle.draw(case)
    pool = backend.module(case.d, case.da, case.r, bias=True, gated=True, dtype=dtype)
    names = "w1", "b1", "w2", "b2", "wg", "bg"
    pool.load_state_dict(dict(zip(pool.state_dict(), map(x.get, names), strict=True)))
    h, values = (x[name].to(backend.device, dtype).requires_grad_() for name in ("h", "values"))
    mask = mask.to(backend.device)

    streams = [StreamingPool(pool, return_penalty=True) for _ in range(3)]
    for i, (start, end) in enumerate([(40, 40), (41, 90), (0, 17), (40, 41), (17, 40)]):
        streams[i % 2].update(h[:, start:end], mask[:, start:end], values=values[:, start:end])
        streams[i % 2].result()[0].detach().zero_()  # a result is the caller's own
    streams[0].merge(streams[2])
    streams[2].merge(streams[1])
    streams[2].merge(streams[0])
    got = dict(zip("MP", streams[2].result(), strict=True))
    assert [t.dtype for t in got.values()] == [dtype, torch.float32]
    grads = torch.autograd.grad(
        list(got.values()),
        [h, values, *pool.parameters()],
        [arriving[k].to(t) for k, t in got.items()],
    )
    got |= {f"d{name}": g for name, g in zip(("h", "values", *names), grads, strict=True)}
    assert not oracle.violations(got, *oracle.limits(case, backend.device))


def test_thousands_of_chunks_do_not_drift_or_keep_their_tokens():
    pool, h = StructuredSelfAttention(3, 4, 2), torch.rand(60_000, 3) + 100
    stream = StreamingPool(pool)
    with torch.no_grad():
        for start, end in pairwise(range(0, len(h) + 1, 20)):
            stream.update(chunk := h[start:end].clone())
        alive = weakref.ref(chunk)
        del chunk
        assert alive() is None
        assert_close(stream.result(), pool.double()(h.double()).float(), rtol=2e-7, atol=0)


def test_every_way_of_giving_lengths():
    pool, h = StructuredSelfAttention(3, 4, 2), torch.randn(2, 9, 3)
    stream = StreamingPool(pool)
    stream.update(h[:, :3], lengths=[3, 3])
    stream.update(torch.cat([h[0, 3:7], h[1, 3:4]]), cu_seqlens=[0, 4, 5])
    stream.update(torch.nn.utils.rnn.pack_sequence([h[0, 7:], h[1, 4:5]]))
    assert_close(stream.result(), pool(h, lengths=[9, 5]))


def test_before_any_token():
    stream = StreamingPool(StructuredSelfAttention(3, 4, 2), return_penalty=True)
    assert_close(stream.result(), (torch.zeros(2, 3), torch.tensor(2.0)))
    for _ in range(2):
        stream.update(torch.empty(5, 0, 3))
    assert_close(stream.result(), (torch.zeros(5, 2, 3), torch.full((5,), 2.0)))


def test_a_refused_chunk_loses_nothing():
    pool, h = StructuredSelfAttention(3, 4, 2).requires_grad_(False), torch.randn(2, 9, 3)
    stream = StreamingPool(pool)
    stream.update(h)
    with pytest.raises(ValueError, match=r"pools to torch.float32 \[1, 2, 3\].*\[2, 2, 3\]"):
        stream.update(h[:1])
    with pytest.raises(ValueError, match="return_penalty"):
        stream.merge(StreamingPool(pool, return_penalty=True))
    with pytest.raises(TypeError, match="expected a StructuredSelfAttention"):
        StreamingPool(torch.nn.Linear(3, 3))
    stored = pickle.dumps(stream)
    assert b"sase_fast._" not in stored
    assert torch.equal(pickle.loads(stored).result(), pool(h))


@pytest.mark.parametrize("name", ["cpp", "reference"])
def test_16_bit_weight_gradients_over_many_chunks(name):
    pool = StructuredSelfAttention(4, 3, 2, dtype=torch.bfloat16, backend=name)
    h, stream = torch.randn(16_000, 4).bfloat16(), StreamingPool(pool)
    for chunk in h.split(32):
        stream.update(chunk)
    got, expected = (
        torch.autograd.grad(m.sum(), list(pool.parameters())) for m in (stream.result(), pool(h))
    )
    assert_close(got, expected, rtol=2**-7, atol=1e-5)


def test_so_are_those_of_a_layer_that_is_called():
    pool = StructuredSelfAttention(32, 16, 2, dtype=torch.bfloat16)
    pool.ws1.register_forward_hook(lambda *_: None)
    h, stream = torch.randn(2048, 32).bfloat16(), StreamingPool(pool)
    for chunk in h.split(2):
        stream.update(chunk)
    got, expected = (
        torch.autograd.grad(m.sum(), pool.ws1.weight)[0] for m in (stream.result(), pool(h))
    )
    assert (got - expected).abs().max() < 0.02 * expected.abs().max()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("off", [0, 1])
def test_a_chunk_without_gradients_leaves_the_others_theirs(mode, off, monkeypatch):
    monkeypatch.setattr("sase_fast._ops.pool.streaming._MOST_WAITING", 1)
    pool, h = StructuredSelfAttention(4, 3, 2), torch.randn(3, 5, 4, requires_grad=True)
    stream = StreamingPool(pool)
    for i in range(3):
        with mode() if i == off else torch.enable_grad():
            stream.update(h[i])
    got, expected = (
        torch.autograd.grad(m.sum(), h)[0] for m in (stream.result(), pool(h.flatten(0, 1)))
    )
    expected[off] = 0
    assert_close(got, expected)


class Tripling(StructuredSelfAttention):
    def forward(self, h, mask=None):
        return super().forward(3 * h, mask)


def _nothing(*_):
    return None


CHANGES = {
    "with a forward of its own": lambda pool: setattr(pool, "__class__", Tripling),
    "has a replaced forward": lambda pool: setattr(pool, "forward", _nothing),
    "has a hook": lambda pool: pool.register_forward_pre_hook(_nothing),
    "has a hook,": lambda pool: pool.register_forward_hook(_nothing),
    "has a hook, which": lambda pool: pool.register_full_backward_hook(_nothing),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_what_would_change_the_modules_call_is_refused(cause):
    pool, h = StructuredSelfAttention(6, 5, 3), torch.randn(2, 9, 6)
    stream, expected = StreamingPool(pool), pool(h)
    stream.update(h)
    CHANGES[cause](pool)
    for call in (lambda: StreamingPool(pool), lambda: stream.update(h), stream.result):
        with pytest.raises(TypeError, match=f"{cause}.*from_linears"):
            call()

    stream = StreamingPool(StructuredSelfAttention.from_linears(pool.ws1, pool.ws2, pool.gate))
    stream.update(h)
    assert_close(stream.result(), expected)


def _in_place(_, inputs):
    inputs[0].mul_(3)


@pytest.mark.parametrize(
    ("kind", "hook"),
    [
        ("forward_pre", lambda _, inputs: (3 * inputs[0],)),
        ("forward_pre", _in_place),
        ("full_backward_pre", lambda _, dm: (3 * dm[0],)),
        ("full_backward", lambda _, dh, dm: (3 * dh[0],)),
    ],
)
@pytest.mark.filterwarnings("ignore:sase-fast is using plain")
def test_so_is_a_global_hook_that_changes_it(kind, hook):
    pool, h = StructuredSelfAttention(6, 5, 3), torch.randn(2, 9, 6, requires_grad=True)
    register = getattr(torch.nn.modules.module, f"register_module_{kind}_hook")

    def step():
        stream = StreamingPool(pool)
        stream.update(h)
        stream.result().sum().backward()

    with (
        register(lambda module, *args: hook(module, *args) if module is pool else None),
        pytest.raises(TypeError, match="changed by a global"),
    ):
        step()
    with register(_nothing):
        step()


@pytest.mark.filterwarnings("ignore:sase-fast is using plain")
@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("shape", [(2, 9, 6), (9, 6)])
@pytest.mark.parametrize("trains_h", [True, False])
def test_a_global_backward_hook_gets_the_gradient_of_each_chunk(shape, trains_h):
    pool, h, seen = StructuredSelfAttention(6, 5, 3), torch.randn(shape), []
    (expected,) = torch.autograd.grad(pool(h.requires_grad_()).square().sum(), h)
    chunks = h.requires_grad_(trains_h).split([4, 5], -2)

    def hook(module, dh, dm):
        if module is pool:
            seen.append(dh[0])
            assert dm[0].shape[-2:] == (3, 6)

    with torch.nn.modules.module.register_module_full_backward_hook(hook):
        stream = StreamingPool(pool)
        for chunk in chunks:
            stream.update(chunk)
        (stream.result().square().sum() + chunks[0].sum()).backward()  # another use of a chunk
    if trains_h:
        assert_close(torch.cat(sorted(seen, key=torch.numel), -2), expected)
    else:
        assert seen == [None, None]


@pytest.mark.filterwarnings("ignore:sase-fast is using plain")
def test_a_global_forward_hook_gets_the_whole_result():
    pool, h, seen = StructuredSelfAttention(6, 5, 3), torch.randn(2, 9, 6), []

    def hook(module, _, m):
        return (seen.append(m), 3 * m)[1] if module is pool else None

    with torch.nn.modules.module.register_module_forward_hook(hook):
        stream = StreamingPool(pool)
        stream.update(h[:, :4]), stream.update(h[:, 4:])
        assert_close(stream.result(), pool(h))
    assert_close(*seen)
    assert seen[0].requires_grad
