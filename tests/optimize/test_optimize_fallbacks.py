"""Where Dynamo fails or would change a result, an optimised model runs eagerly."""

import copy
from collections import OrderedDict, deque
from types import SimpleNamespace
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from eager_twin import BOTH, agree, results, twins
from small_models import Bag, FailsWhenCompiled
from torch.testing import assert_close

from sase_fast import optimize
from sase_fast._fuser import input_layer


def test_where_torch_compile_fails_the_rest_is_had_and_nothing_happens_twice(ran):
    eager, model = twins(FailsWhenCompiled())
    agree(eager, model, ran, ["linear", "scorer"], calls=3)
    assert model.calls == eager.calls
    assert_close(model.state_dict(), eager.state_dict())


def test_a_failure_at_a_later_size_counts_its_batch_once(ran):
    eager, model = twins(FailsWhenCompiled(from_batch=5))
    agree(eager, model, ran, BOTH)
    x = torch.randn(5, 7, 6)
    assert_close(results(model, x), results(eager, x), rtol=1e-4, atol=1e-5)
    assert model.calls == eager.calls
    assert_close(model.state_dict(), eager.state_dict())


def test_a_fault_of_our_own_is_named_and_stops_nothing(ran, monkeypatch):
    monkeypatch.setattr(input_layer, "replace", lambda graph, *_: graph.erase_node(None))
    with pytest.warns(RuntimeWarning, match="a bug in sase-fast"):
        agree(*twins(Bag()), ran, ["scorer"])


def test_the_callers_own_error_is_raised_and_costs_nothing(ran):
    eager, model = twins(Bag())
    for calls in (1, 2):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            model(torch.randn(4, 7, 9))
        agree(eager, model, ran, BOTH if calls == 2 else [], calls=1)


class Remembers(Bag):
    def __init__(self, memory, remember):
        super().__init__()
        self.kept, self.remember = SimpleNamespace(memory=memory), remember

    def forward(self, x):
        self.remember(self.kept.memory)
        return super().forward(x) * len(self.kept.memory) * next(iter(self.kept.memory))


@pytest.mark.parametrize(
    ("memory", "remember"),
    [
        (deque(maxlen=2), lambda memory: memory.append(2)),
        (OrderedDict.fromkeys([1, 2, 3]), lambda memory: memory.move_to_end(next(iter(memory)))),
        ([], lambda memory: memory.append(2)),
    ],
)
def test_a_forward_that_changes_a_container_keeps_its_results(ran, memory, remember):
    """Whether the whole pooling or its scorer is fused depends on the torch."""
    agree(*twins(Remembers(copy.copy(memory), remember)), ran, ["linear", ANY], calls=5)


def test_numpy_scalars_stay_scalars():
    class Model(Bag):
        def forward(self, x):
            return super().forward(x), np.sqrt(x.shape[1])

    model = optimize(Model())
    assert {type(model(torch.randn(4, 7, 6))[1]) for _ in range(3)} == {np.float64}


class Checks(Bag):
    def __init__(self, take):
        super().__init__()
        self.take = take

    def forward(self, batch):
        y = super().forward(x := self.take(batch))
        if x.amax() > 1:
            raise ValueError("out of range")
        return y


def _rescaled(batch):
    batch["x"] = batch["x"] / 4
    return batch["x"]


@pytest.mark.parametrize("good_calls", [1, 3])
@pytest.mark.parametrize(
    ("take", "batch_of"), [(next, lambda x: iter([x / 4, x * 0])), (_rescaled, lambda x: {"x": x})]
)
def test_a_call_that_has_used_up_its_input_is_not_run_again(take, batch_of, good_calls):
    model = optimize(Checks(take))
    for _ in range(good_calls):
        model(batch_of(torch.ones(4, 7, 6)))
    with pytest.raises(ValueError, match="out of range"):
        model(batch_of(torch.full((4, 7, 6), 8.0)))
