"""Every output and gradient of the kernel, on every instruction set."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from drawing import for_draws, quick_and_slow
from oracle import DTYPES, LAYOUTS
from recurrent_oracle import Case, check, run

import sase_fast
from sase_fast._ops.recurrent import kernel, routes

MANY = tuple(1 + i * 7 % 5 for i in range(210))  # more sequences than one product has rows
SIZES = {
    "one token": Case(lengths=(1,), features=1, units=1),
    "weights in place": Case(lengths=(2, 4, 3, 1, 1, 0, 1), features=37, units=35),
    "stacked": Case(layers=3),
    "one direction, no bias": Case(bidirectional=False, bias=False, layers=2, initial=False),
    "empty sequences": Case(lengths=(0, 6, 0, 8), n=11, batch_first=False),
    "all empty": Case(lengths=(0, 0), n=3),
    "no padding": Case(lengths=(6, 6, 6), padding="none", units=32),
    "packed": Case(padding="packed", layers=2),
    "packed and sorted": Case(lengths=(9, 4, 4, 1), padding="packed", initial=False),
    "wide": Case(lengths=(9, 7, 3), features=530, units=290),
    "several windows": Case(lengths=(150, 97, 140), units=130),
    "many sequences": Case(lengths=MANY, units=9),
}


@pytest.mark.parametrize("name", SIZES)
def test_sizes(isa, cell, name):
    check(replace(SIZES[name], cell=cell))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("name", ["weights in place", "stacked", "packed"])
@pytest.mark.parametrize("rounded", [False, True])
def test_16_bits(isa, cell, dtype, name, rounded, override):
    override(always_bfloat16=rounded)
    check(replace(SIZES[name], cell=cell, dtype=dtype))


@pytest.mark.parametrize("name", ["stacked", "wide"])
def test_tf32(isa, cell, name, override):
    override(always_int16=True)
    case = replace(SIZES[name], cell=cell, precision="tf32")
    assert not torch.equal(check(case)["h"], run(replace(case, precision="auto"))["h"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(isa, cell, layout):
    check(Case(cell, layout=layout))


@pytest.mark.parametrize("loss", [("output",), ("h",), ("c",)], ids=str)
@pytest.mark.parametrize("frozen", ["x", "weight", "weight_ih", "weight_hh", "bias", "h0", "c0"])
def test_some_gradients_alone(isa, cell, loss, frozen):
    check(Case(cell, loss=loss, frozen=(frozen,)))


@pytest.mark.parametrize("parts", [(1, 1), (3, 1), (1, 3), (2, 2), (7, 9)], ids=str)
@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_threads_and_any_shares_of_the_work(isa, cell, parts, threads, override):
    torch.set_num_threads(threads)
    override(batch_parts=parts[0], unit_parts=parts[1])
    for lengths in [(2, 0, 3), (40, 3, 17, 40, 0, 29)]:
        check(Case(cell, lengths, units=50))
    check(Case(cell, features=90, units=18))  # the weights' gradients are shared by columns


@pytest.mark.parametrize("threads", [1, 3])
def test_both_directions_reach_tokens_at_the_edges_of_windows(isa, cell, threads):
    torch.set_num_threads(threads)
    check(Case(cell, lengths=(400, 330, 260, 190, 120, 50), units=130))


def saturate(given):
    given["x"] *= 200
    for name in given:
        if name.startswith("bias_ih"):
            given[name] *= 500


def remember(given):
    """An LSTM's forget gate and a GRU's update gate stay nearly open."""
    for name, t in given.items():
        if name.startswith("bias_hh"):
            units = given["h0"].shape[2]
            t[units : 2 * units] += 7


def test_saturated_gates(isa, cell):
    assert all(t.isfinite().all() for t in check(Case(cell, (30, 21), change=saturate)).values())


@pytest.mark.slow
@pytest.mark.parametrize("change", [None, remember, saturate])
@pytest.mark.parametrize("loss", [("output", "h", "c"), ("h",)], ids=len)
def test_4000_steps(isa, cell, change, loss):
    check(Case(cell, (4000, 2777), change=change, loss=loss))


@pytest.mark.parametrize("count", quick_and_slow(12, 120))
def test_drawn_cases(isa, count, override):
    def build(pick):
        padding, longest = pick(["lengths", "packed", "none"]), pick([1, 2, 5, 13, 40])
        shortest = {"lengths": 0, "packed": 1, "none": longest}[padding]
        lengths = [pick(range(shortest, longest + 1)) for _ in range(pick([1, 2, 3, 7, 14]))]
        flags = "bidirectional", "bias", "batch_first", "initial"
        case = Case(
            pick(["LSTM", "GRU"]),
            tuple(lengths),
            n=longest,
            features=pick([1, 3, 16, 33, 100]),
            units=pick([1, 5, 15, 16, 17, 48, 70]),
            layers=pick([1, 1, 2]),
            padding=padding,
            layout=pick(list(LAYOUTS)),
            frozen=pick([(), (), ("x",), ("weight", "bias")]),
            seed=pick(range(1000)),
            **{name: pick([True, False]) for name in flags},
        )
        return case, pick([1, 2, 5]), pick([(0, 0), (0, 0), (2, 1), (1, 2), (3, 4)])

    def test(drawn):
        case, threads, parts = drawn
        torch.set_num_threads(threads)
        override(batch_parts=parts[0], unit_parts=parts[1])
        check(case)

    for_draws(count, build, test)


def test_nan_stays_in_its_own_sequence(isa, cell):
    layer, x = getattr(sase_fast, cell)(5, 20, bidirectional=True), torch.randn(9, 4, 5)
    clean = layer(x)[0]
    x[3, 1, 2] = torch.nan
    got = layer(x)[0]
    assert torch.equal(got[:, [0, 2, 3]], clean[:, [0, 2, 3]])
    assert got[3:, 1, :20].isnan().all()
    assert got[:4, 1, 20:].isnan().all()
    assert got.isnan().sum() == 10 * 20


def test_calls_from_several_threads_give_the_same_bits(isa, cell, override):
    override(batch_parts=2, unit_parts=2)
    layer, x = getattr(sase_fast, cell)(5, 40, bidirectional=True), torch.randn(60, 5, 5)

    def step(_):
        output = layer(x, lengths=[60, 3, 41, 0, 9])[0]
        return output, *torch.autograd.grad(output, [*layer.parameters()], output.detach())

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(step, range(9))
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize("name", ["stacked", "empty sequences", "all empty", "packed"])
@pytest.mark.parametrize("route", ["reference", "torch's layer"])
def test_without_the_kernel(cell, name, route, monkeypatch):
    monkeypatch.setattr(kernel, "forward", None)
    layer = routes.reference.layer if route == "reference" else None
    monkeypatch.setattr(routes, "choose", lambda *_, **__: layer)
    check(replace(SIZES[name], cell=cell))
