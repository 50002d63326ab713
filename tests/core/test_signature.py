"""The extension and Python tell the same tensors apart, and refuse the same ones."""

import itertools
from typing import NamedTuple

import pytest
import torch
from torch import nn

from sase_fast._core import signature as module
from sase_fast._core.signature import signature


class Pair(NamedTuple):
    first: object
    second: object = None


class Subclass(torch.Tensor):
    pass


@pytest.fixture(autouse=True, params=["extension", "python"])
def _reader(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(module, "dense_signature", lambda _: None)
    else:
        assert module.dense_signature((torch.ones(2, 3), nn.Parameter(torch.ones(())), None))


def test_all_that_a_plan_may_depend_on_is_told_apart():
    dtypes = "float16 bfloat16 float64 int16 int32 int64 uint8 int8 bool complex64 float8_e5m2"
    tensors = [
        *(torch.zeros(shape) for shape in [(), (1,), (6,), (2, 3), (3, 2), (1, 2, 3), (0, 3)]),
        *(torch.zeros(2, 3, dtype=getattr(torch, name)) for name in dtypes.split()),
        torch.zeros(3, 2).T,
        torch.zeros(2, 4)[:, :3],
        torch.zeros(3).expand(2, 3),
        torch.zeros(6).as_strided((1, 2, 3), (7, 3, 1)),
        torch.zeros(2, 3, requires_grad=True),
        torch.zeros(2, 3, device="meta"),
        None,
    ]
    found = {signature(Pair(*pair)) for pair in itertools.product(tensors, repeat=2)}
    assert None not in found
    assert len(found) == len(tensors) ** 2


def test_values_addresses_and_being_a_parameter_are_not():
    first = Pair(torch.zeros(2, 3), torch.zeros(4, requires_grad=True))
    second = Pair(torch.ones(5, 3)[3:], nn.Parameter(torch.ones(4)))
    assert signature(first) == signature(second)


UNREADABLE = {
    "list": lambda: [1.0],
    "subclass": lambda: torch.ones(3).as_subclass(Subclass),
    "sparse": lambda: torch.eye(3).to_sparse(),
    "negated": lambda: torch.ones(3, dtype=torch.complex64).conj().imag,
    "left by functionalize": lambda: torch._to_functional_tensor(torch.ones(3)),
    "lazy zeros": lambda: torch._efficientzerotensor((2, 3)),
    "a row of lazy zeros": lambda: torch._efficientzerotensor((2, 3))[1],
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_what_a_kernel_cannot_read_has_none(kind):
    assert signature(Pair(torch.ones(3), UNREADABLE[kind]())) is None


def test_a_tensor_inside_a_transform_has_none():
    found = []

    def record(t):
        found.append(signature(Pair(t)))
        return t.sum()

    for transform in torch.vmap, torch.func.grad:
        transform(record)(torch.ones(2, 3))
    assert found == [None, None]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
@pytest.mark.parametrize("index", [..., (slice(1, 3), slice(0, 5, 2)), (2, 1)])
def test_the_storage_must_reach_the_last_byte(dtype, index):
    t = torch.zeros(4, 6, dtype=dtype)[index]
    needed = (int(torch.arange(24).view(4, 6)[index].max()) + 1) * t.itemsize
    before = signature(Pair(t))
    t.untyped_storage().resize_(needed)
    assert signature(Pair(t)) == before
    for held in needed - 1, 0:
        t.untyped_storage().resize_(held)
        with pytest.raises(RuntimeError, match=f"first .* holds {held} bytes, expected {needed}"):
            signature(Pair(t))
