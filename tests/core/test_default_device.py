"""torch.set_default_device and `with torch.device(...)` neither slow a call nor misplace it."""

import sys
from contextlib import contextmanager

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from sase_fast import StreamingPool, StructuredSelfAttention

ALL = {"return_attention": True, "return_penalty": True, "return_scores": True}


@contextmanager
def as_default(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


def python_calls(call):
    call()
    events = []
    sys.setprofile(lambda _, event, __: events.append(event))
    try:
        call()
    finally:
        sys.setprofile(None)
    return events.count("call")


@pytest.mark.parametrize("setting", [as_default, torch.device])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("flags", [{}, ALL], ids=["M", "all"])
def test_a_call_does_no_more_work(setting, training, flags):
    pool, h = StructuredSelfAttention(6, 5, 3).requires_grad_(training), torch.randn(7, 6)
    usual = python_calls(lambda: pool(h, **flags))
    with setting("cpu"):
        assert python_calls(lambda: pool(h, **flags)) <= usual + 10  # to set the default aside


def test_a_streams_update_does_no_more_work():
    pool, h = StructuredSelfAttention(6, 5, 3), torch.randn(7, 6)
    usual = python_calls(lambda: StreamingPool(pool).update(h))
    with torch.device("cpu"):
        assert python_calls(lambda: StreamingPool(pool).update(h)) <= usual + 10


def through_every_allocation(pool, h, packed):
    torch.manual_seed(0)
    stream = StreamingPool(pool, return_penalty=True)
    results = [*stream.result()]
    stream.update(h[:, :3]), stream.update(h[:, 3:], lengths=[4, 0])
    results += stream.result()
    results += pool(h, lengths=[7, 2], **ALL)
    results += pool(h.flatten(0, 1), cu_seqlens=[0, 5, 14], **ALL)
    results += pool(packed, **ALL)
    loss = sum(t.nan_to_num(neginf=0).sin().sum() for t in results)
    (dh,) = torch.autograd.grad(loss, h, create_graph=True)
    return *results, dh, *torch.autograd.grad(loss + dh.square().sum(), pool.ws1.weight)


def test_results_follow_the_inputs_and_not_the_default(backend):
    pool = backend.module(6, 5, 3, gated=True, input_dropout=0.25, hidden_dropout=0.25)
    h = backend.randn(2, 7, 6, requires_grad=True)
    packed = pack_padded_sequence(h.detach(), [7, 2], batch_first=True)
    # A GPU's backward thread numbers its nodes apart, so second derivatives would sum in any order.
    with torch.autograd.set_multithreading_enabled(False):
        with torch.device("meta"):
            got = through_every_allocation(pool, h, packed)
        assert_close(got, through_every_allocation(pool, h, packed), rtol=0, atol=0)


def test_the_users_own_code_keeps_the_default():
    pool, h, seen = StructuredSelfAttention(6, 5, 3), torch.randn(2, 7, 6), []
    pool.ws1.register_forward_hook(lambda *_: seen.append(torch.empty(0).device.type))
    with torch.device("meta"):
        assert pool(h).is_cpu
        with pytest.raises(ValueError, match="lengths holds 8"):
            pool(h, lengths=[8, 1])
        pool.ws1.register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            pool(h)
        assert torch.empty(0).is_meta
    assert seen == ["meta", "meta"]
    assert torch.empty(0).is_cpu


def test_another_function_mode_still_sees_the_op():
    pool, h, seen = StructuredSelfAttention(6, 5, 3), torch.randn(2, 7, 6), []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    with torch.device("cpu"), Watching():
        pool(h)
    with Watching():
        pool(h)
    assert seen.count("sase_fast.pool_v2.default") == 2


def test_it_compiles_whole_under_a_default_device():
    torch.compiler.reset()
    pool, h = StructuredSelfAttention(6, 5, 3), torch.randn(2, 7, 6)
    with torch.device("cpu"):
        got = torch.compile(pool, backend="eager", fullgraph=True)(h)
    assert_close(got, pool(h))
