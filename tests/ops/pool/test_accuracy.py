"""The accuracy rule, for every output and gradient on every backend."""

from dataclasses import replace

import oracle
import pytest
import torch
from drawing import for_draws
from oracle import DTYPES, EVERYTHING, Case, drawn_case


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("peak", [0.1, 4, 60])
def test_flat_and_peaked_scores(backend, dtype, peak):
    oracle.check(Case(n=150, dtype=dtype, peak=peak, padding="mask", bias=True), backend)


@pytest.mark.parametrize(
    "change",
    [
        {"dv": 41},
        {"gated": True},
        {"relu": True, "bias": True},
        {"gelu": True, "bias": True},
        {"gelu": True, "gated": True, "hidden_dropout": 0.3, "recompute": True},
        {"gelu": True, "dtype": torch.bfloat16, "outputs": "M"},
        {"hidden_dropout": 0.3},
        {"input_dropout": 0.3},
        {"hidden_dropout": 1.0, "input_dropout": 1.0},
        {"recompute": True, "outputs": "MP"},
        {"padding": "packed", "batch": 5},
        {"padding": "lengths", "outputs": "M"},
    ],
    ids=lambda change: "-".join(change),
)
@pytest.mark.smoke
def test_each_option(backend, change):
    oracle.check(Case(**change), backend)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.smoke
def test_all_options_at_once(backend, dtype, recompute):
    oracle.check(replace(EVERYTHING, dtype=dtype, recompute=recompute), backend)


@pytest.mark.parametrize("layout", oracle.LAYOUTS)
def test_strides(backend, layout):
    oracle.check(Case(layout=layout, dv=9, gated=True, outputs="M"), backend)


@pytest.mark.parametrize(
    "case",
    [
        Case(batch=2, n=100, d=600, da=350, r=30, padding="lengths"),
        Case(batch=1, n=70, d=1100, da=33, r=1, peak=30, frozen=("h",)),
        Case(batch=2, n=40, d=9, da=700, r=2, gated=True),
        Case(batch=2, n=70, d=20, da=18, r=345, padding="mask", bias=True),
        Case(batch=3, n=50, d=20, da=18, r=150, padding="packed", outputs="M", recompute=True),
        Case(batch=24, n=5, padding="lengths"),
        Case(batch=1, n=1500, d=8, da=8, r=3, padding="mask"),
    ],
    ids=["paper", "wide", "tall", "hops", "packed-hops", "short", "long"],
)
def test_sizes_that_span_blocks(backend, case):
    oracle.check(case, backend)


@pytest.mark.parametrize("name", oracle.FLOATS)
def test_one_gradient_alone(backend, name):
    frozen = tuple(other for other in oracle.FLOATS if other != name)
    oracle.check(replace(EVERYTHING, n=20, frozen=frozen, outputs="M"), backend)


@pytest.mark.parametrize("output", "MAPS")
def test_one_output_alone_in_the_loss(backend, output):
    """In bfloat16, a fault in one output's share could hide in the rounding of the others'."""
    oracle.check(Case(dtype=torch.bfloat16, loss=output), backend)


@pytest.mark.parametrize("size", [{"batch": 0}, {"n": 0}], ids=["batch", "n"])
@pytest.mark.parametrize("padding", ["none", "mask", "lengths", "packed"])
@pytest.mark.smoke
def test_nothing_to_pool(backend, size, padding):
    oracle.check(Case(**size, padding=padding, bias=True), backend)
    oracle.check(Case(**size, padding=padding, dtype=torch.bfloat16, outputs="MA"), backend)


def test_drawn_combinations(backend):
    # The interpreter is slow, and on a GPU every new size is a compilation.
    count = {"cpp": 100, "reference": 40, "triton": 6}[backend.name]
    for_draws(count, drawn_case, lambda case: oracle.check(case, backend))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("outputs", "padding"), [("MA", "mask"), ("MP", "lengths"), ("MAP", "packed")]
)
def test_inference_gives_the_bits_of_training(backend, dtype, outputs, padding):
    case = Case(dtype=dtype, outputs=outputs, padding=padding)
    trained, inferred = oracle.check(case, backend), oracle.inferred(case, backend)
    assert list(inferred) == list(outputs)
    assert all(torch.equal(inferred[name], trained[name]) for name in outputs)


def test_repeats_are_bit_equal(backend):
    torch.set_num_threads(3)
    case = replace(EVERYTHING, batch=2, n=200, d=70, da=50)
    first, second = oracle.run(case, backend), oracle.run(case, backend)
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_rule_rejects_zeros_and_small_errors(dtype):
    truth, allowed = oracle.limits(Case(batch=2, n=4096, dtype=dtype, peak=1))
    assert not oracle.violations(truth, truth, allowed)
    zeros = {name: torch.zeros_like(t) for name, t in truth.items()}
    assert oracle.violations(zeros, truth, allowed).keys() == truth.keys()

    # A gradient's floor goes by its terms, which cancel, so it is the wider of the two.
    eps = torch.finfo(dtype).eps
    on_outputs, on_gradients = (0.002, 0.002) if dtype == torch.float32 else (8 * eps, 24 * eps)
    for sign in (1, -1):
        off = {
            name: t * (1 + sign * (on_gradients if name.startswith("d") else on_outputs))
            for name, t in truth.items()
        }
        assert oracle.violations(off, truth, allowed).keys() == truth.keys()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("output", "MAPS")
def test_the_rule_rejects_half_of_one_outputs_gradient(dtype, output):
    truth, allowed = oracle.limits(Case(dtype=dtype, loss=output))
    halved = {name: truth[name] / 2 for name in ("dh", "dw1", "dw2")}
    assert oracle.violations(halved, truth, allowed).keys() == halved.keys()
