"""A program written against a release keeps working: nothing public goes, moves or changes."""

import json
from pathlib import Path

import pytest
import surface
import torch

RELEASES = sorted(Path(__file__).parent.glob("*/surface.json"))
POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"
# Defaults that have moved. Every call still works, and a stored model holds its own values.
RETUNED = {("sase_fast.text.Settings", "penalty"): "0.05", ("sase_fast.compare", "backend"): "None"}


@pytest.fixture(params=RELEASES, ids=lambda path: path.parent.name)
def released(request):
    described = json.loads(request.param.read_bytes())
    for name, parameters in described["signatures"].items():
        for parameter in parameters:
            parameter["default"] = RETUNED.get((name, parameter["name"]), parameter["default"])
    return described


def accepts_the_same_calls(old, new):
    positional = [p for p in old if p["kind"] in POSITIONAL]
    added = [p for p in new if p not in old]
    return (
        new[: len(positional)] == positional
        and all(p in new for p in old)
        and all(p["default"] is not None or p["kind"].startswith("VAR") for p in added)
    )


def accepts_the_same_lines(old, new):
    arguments = [p for p in old if p["argument"]]
    return (
        [p for p in new if p["argument"]][: len(arguments)] == arguments
        and all(p in new for p in old)
        and not any(p["required"] for p in new if p not in old)
    )


def reads_the_same_graphs(old, new):
    old, new = torch._C.parse_schema(old), torch._C.parse_schema(new)

    def described(arguments):
        return [(a.name, str(a.real_type), a.default_value, a.kwarg_only) for a in arguments]

    kept, added = new.arguments[: len(old.arguments)], new.arguments[len(old.arguments) :]
    return (
        described(kept) == described(old.arguments)
        and all(argument.has_default_value() for argument in added)
        and described(new.returns) == described(old.returns)
    )


@pytest.mark.parametrize(
    ("part", "compatible"),
    [
        ("signatures", accepts_the_same_calls),
        ("commands", accepts_the_same_lines),
        ("schemas", reads_the_same_graphs),
    ],
)
def test_the_released_surface_stands(released, part, compatible):
    today = surface.describe()[part]
    assert released[part]
    assert released[part].keys() - today.keys() == set()
    assert [name for name, old in released[part].items() if not compatible(old, today[name])] == []


@pytest.mark.parametrize(
    ("changed", "compatible"),
    [
        (lambda a, b=1, *, c=2, d=3: None, True),
        (lambda a, b=1, d=3, *, c=2: None, True),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, b=0, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(changed, compatible):
    old = surface._parameters(lambda a, b=1, *, c=2: None)
    assert accepts_the_same_calls(old, surface._parameters(changed)) == compatible


def test_the_comparison_of_schemas_does_too():
    old = "x::f(Tensor a) -> Tensor"
    assert reads_the_same_graphs(old, "x::f(Tensor a, int b=0) -> Tensor")
    for new in ("Tensor a, int b) -> Tensor", "Tensor? a) -> Tensor", "Tensor a) -> (Tensor, int)"):
        assert not reads_the_same_graphs(old, f"x::f({new}")
