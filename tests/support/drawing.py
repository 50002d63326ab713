"""Seeded property tests: with Hypothesis, or with plain draws on a GPU machine that lacks it."""

import importlib.util
import random

import pytest


def quick_and_slow(quick, *slow):
    """Values for `parametrize`: the first is for `make test`, and the others for `test-slow`."""
    return [quick, *(pytest.param(value, marks=pytest.mark.slow) for value in slow)]


def for_draws(count, build, check):
    """Checks `count` values of build(pick), where pick(options) chooses one option."""
    if not importlib.util.find_spec("hypothesis"):
        for seed in range(count):
            check(build(random.Random(seed).choice))
        return

    from hypothesis import HealthCheck, given, settings, strategies

    @strategies.composite
    def values(draw):
        return build(lambda options: draw(strategies.sampled_from(options)))

    seeded = {"derandomize": True, "database": None, "deadline": None}

    @settings(
        max_examples=count, suppress_health_check=list(HealthCheck), phases=["generate"], **seeded
    )
    @given(values())
    def test(value):
        check(value)

    test()
