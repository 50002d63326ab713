"""A plan is made once for each signature, and never serves a call that it does not fit."""

import gc
import sys
import weakref

import pytest
import torch
from torch.testing import assert_close

from sase_fast import StructuredSelfAttention, attention_pool
from sase_fast._core.plan_cache import PLANS, PlanCache
from sase_fast._ops.pool import shapes
from sase_fast._ops.pool.ops import POOL, POOL_BACKWARD
from sase_fast._ops.pool.types import DIFFERENTIABLE, GradOutputs, Inputs, Options, Outputs


@pytest.fixture(autouse=True)
def _no_plans_yet():
    PLANS.clear()


def test_a_size_that_comes_again_is_not_checked_again(monkeypatch):
    pool, checked, check = StructuredSelfAttention(6, 5, 3), [], shapes.check_weights
    monkeypatch.setattr(shapes, "check_weights", lambda *a, **k: checked.append(check(*a, **k)))

    def checks_of_three_sizes():
        checked.clear()
        for batch, n in [(1, 1), (2, 7), (0, 4)]:
            pool(torch.randn(batch, n, 6), torch.rand(batch, n) < 0.5).sum().backward()
        return len(checked)

    assert checks_of_three_sizes() == 1 + 3  # the weights once, and what each backward is given
    assert checks_of_three_sizes() == 0


def test_memory_does_not_grow_with_the_number_of_signatures():
    h, w, held = torch.ones(3, 2), torch.ones(2, 2), []
    for step in range(6000):  # as a dropout schedule would
        attention_pool(h, w, w, dropout_p=step / 10_000)
        if step % 100 == 0:
            held.append(sys.getallocatedblocks())
    assert max(held[30:]) - held[0] < 1.3 * (max(held[:30]) - held[0])


def test_ever_new_sizes_do_not_wake_the_garbage_collector(monkeypatch):
    """A full collection goes through all of torch's objects, and stops the program meanwhile."""
    monkeypatch.setattr(PlanCache, "MOST", 500)
    pool, h = StructuredSelfAttention(2, 2, 2), torch.ones(4000, 2)

    def collections_in(lengths):
        before = sum(generation["collections"] for generation in gc.get_stats())
        for n in lengths:
            pool(h[:n]).sum().backward()
        return sum(generation["collections"] for generation in gc.get_stats()) - before

    collections_in(range(1, 3000))  # which fills the cache, and Python's free lists
    assert collections_in(range(3000, 4000)) < 5
    assert len(PLANS) == 500


def test_a_plan_keeps_no_tensor_and_no_layer():
    pool, h, mask = StructuredSelfAttention(6, 5, 3), torch.randn(2, 7, 6), torch.ones(2, 7).bool()
    pool(h, mask).sum().backward()
    pool.ws1.register_forward_hook(lambda *_: None)
    pool(h, mask, return_penalty=(flag := torch.tensor(False))).sum().backward()
    alive = [weakref.ref(t) for t in (h, mask, flag, pool.ws1, *pool.parameters())]
    del pool, h, mask, flag
    gc.collect()
    assert [ref() for ref in alive] == [None] * len(alive)


def turned(t):
    return t.mT.contiguous().mT if t.dim() > 1 else torch.stack([t, -t], 1)[:, 0]


CHANGES = {
    "strides": turned,
    "alignment": lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
    "sign": lambda t: torch._neg_view(-t) if t.is_floating_point() else t,
    "gradient": lambda t: t.clone().requires_grad_(t.is_floating_point()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("padding", ["mask", "lengths"])
def test_what_is_easy_to_forget_is_noticed(kernel, padding, change):
    sizes = {"h": (2, 7, 6), "w1": (5, 6), "w2": (3, 5), "b1": (5,), "values": (2, 7, 4)}
    given = {name: kernel.randn(*shape) for name, shape in sizes.items()}
    given[padding] = kernel.randn(2, 7) < 0.5 if padding == "mask" else kernel.tensor([7, 3])
    expected = kernel.pool(**given)
    for name, t in given.items():
        other = CHANGES[change](t)
        m = kernel.pool(**given | {name: other})
        assert_close(m, expected)
        assert m.requires_grad == other.requires_grad


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"mask": torch.ones(2, 9).bool()}, "mask has shape"),
        ({"mask": torch.ones(2, 7)}, "mask is torch.float32"),
        ({"mask": torch.ones(2, 7, device="meta").bool()}, "mask is on meta"),
        ({"values": torch.ones(2, 6, 4)}, "values has shape"),
        ({"values": torch.ones(2, 7, 4).half()}, "values is torch.float16"),
        ({"h": torch.ones(2, 7, 5)}, "w1 has shape"),
        ({"h": torch.nested.nested_tensor([torch.ones(7, 6)] * 2)}, "h is a sparse or nested"),
        ({"h": None}, "h is a NoneType"),
    ],
)
def test_a_stored_plan_lets_no_bad_call_through(change, error):
    good = {"h": torch.ones(2, 7, 6), "w1": torch.ones(5, 6), "w2": torch.ones(3, 5)}
    good |= {"mask": torch.ones(2, 7).bool(), "values": torch.ones(2, 7, 4)}
    attention_pool(**good)
    with pytest.raises((TypeError, ValueError), match=error):
        attention_pool(**good | change)


def test_autocast_and_the_mode_count_on_every_call():
    pool, h = StructuredSelfAttention(6, 50, 3, hidden_dropout=0.5), torch.randn(2, 7, 6)
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            assert pool(h).dtype == torch.bfloat16
        assert not torch.equal(pool.train()(h), pool(h))
        assert torch.equal(pool.eval()(h), pool(h))
        assert pool(h).dtype == torch.float32


def test_a_short_call_runs_no_torch_operation_besides_allocating(monkeypatch):
    """The kernel finishes A and P, works out δ, and takes lengths as they are."""
    pool, h = StructuredSelfAttention(6, 5, 3), torch.randn(2, 7, 6, requires_grad=True)
    lengths, dm, dp = torch.tensor([7, 3]), torch.ones(2, 3, 6), torch.ones(2)
    # As if nobody watched.
    monkeypatch.setattr("sase_fast._core.torch_private._profiling", lambda: False)
    with torch.profiler.profile() as profile:
        m, _, p = pool(h, lengths=lengths, return_attention=True, return_penalty=True)
        torch.autograd.grad([m, p], [h, *pool.parameters()], [dm, dp])
    ran = {event.name for event in profile.events() if event.name.startswith("aten::")}
    memory = (
        "alias",
        "empty",
        "new_empty",
        "new_empty_strided",
        "empty_strided",
        "clone",
        "copy_",
        "detach",
        "resolve_conj",
        "resolve_neg",
    )
    assert ran <= {f"aten::{name}" for name in memory}


@pytest.mark.parametrize("attention", [False, True])
@pytest.mark.parametrize("hooked", [False, True])
def test_training_copies_lengths_once(monkeypatch, attention, hooked):
    pool, h, lengths = StructuredSelfAttention(6, 5, 3), torch.randn(2, 7, 6), torch.tensor([7, 3])
    if hooked:
        pool.ws1.register_forward_hook(lambda *_: None)
    monkeypatch.setattr("sase_fast._core.torch_private._profiling", lambda: False)
    with torch.profiler.profile(record_shapes=True) as profile:
        pool(h, lengths=lengths, return_attention=attention)
    clones = [event.input_shapes[0] for event in profile.events() if event.name == "aten::clone"]
    assert clones.count([2]) == 1


def test_the_ops_take_every_field_by_its_name():
    inputs = {*Inputs._fields, *Options._fields}
    assert set(POOL.names) > inputs - {"dm_to_values_only"}
    assert set(POOL_BACKWARD.names) > inputs | set(GradOutputs._fields)
    assert len(POOL.overload._schema.returns) == len(Outputs._fields)
    assert len(POOL_BACKWARD.overload._schema.returns) == len(DIFFERENTIABLE)
