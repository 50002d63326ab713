"""Inputs that break simpler ways of rounding to integers, each as the `change` of a Case."""

import torch


def _draw(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(1)).double()


def _first_layers(x):
    return [x[name] for name in ("w1", "wg") if name in x]


def in_units(units_of):
    """The same layer, for features that are measured in other units."""

    def change(x):
        units = units_of(x["h"].shape[-1])
        x["h"] *= units
        for w in _first_layers(x):
            w /= units

    return change


def scaled(name, factor):
    return lambda x: x[name].mul_(factor)


def huge_feature(size, tokens=slice(5, 6), density=1.0):
    def change(x):
        x["h"][0, tokens, 7] = size
        for w in _first_layers(x):
            w *= (_draw(*w.shape) < density) / density**0.5

    return change


def zeros(x):
    x["h"][:, ::5] = x["h"][:, :, ::7] = x["w2"][:, ::4] = 0
    for w in _first_layers(x):
        w[::3] = w[:, ::11] = 0


def sparse_tokens(x):
    x["h"] *= 3 * (_draw(*x["h"].shape) < 0.1)


def two_sources(size):
    """Half of the units read only features that are large, and the others only the rest."""

    def change(x):
        da, d = x["w1"].shape
        x["h"][:, :, : d // 2] *= size
        for w in _first_layers(x):
            w[: da // 2, d // 2 :] = w[da // 2 :, : d // 2] = 0

    return change


def quiet_units_decide(x):
    """Two sources, with a second layer that makes up for the size of each."""
    two_sources(1000)(x)
    x["w1"] /= 1000
    x["w2"][:, x["w2"].shape[1] // 2 :] *= 1000


def cancelled_mean(x):
    """Tokens share a large mean, to which the first layer is blind."""
    x["h"] += 30
    x["w1"] -= x["w1"].mean(1, keepdim=True)


def large_rows(count, size):
    return lambda x: x["w1"][:count].mul_(size)


def all_alike(x):
    """Every product has the same sign and size, so that the sums are as large as can be."""
    x["h"][:] = 1 + 0.05 * _draw(*x["h"].shape)
    for w in _first_layers(x):
        w[:] = (1 + 0.05 * _draw(*w.shape)) / w.shape[1]
    x["h"][:, ::2] *= -1


def off_the_kink(x):
    """For ReLU, whose gradient jumps wherever any rounding changes the sign of its input."""
    x["b1"][::2], x["b1"][1::2] = 7, -7
    x["w2"] /= 4


def silent_huge_feature(x):
    """It reaches one unit, and switches that off."""
    off_the_kink(x)
    x["h"][:, :, 7], x["w1"][:, 7] = 60, 0
    x["w1"][1, 7] = -1


def many_huge_features(x):
    """More than are kept apart, and in sizes that hide one another."""
    x["h"][:, :, :80] *= torch.logspace(2, 12, 80)


# These must still be multiplied as integers, nearly throughout.
FOR_INT16 = {
    "normal": None,
    "units-1e8": in_units(lambda d: torch.logspace(-4, 4, d)),
    "two-units-1e8": in_units(lambda d: torch.where(torch.arange(d) % 2 == 0, 1e4, 1e-4)),
    "values-1e22": in_units(lambda d: 1e22),
    "values-1e-22": in_units(lambda d: 1e-22),
    "tokens-1e-22": scaled("h", 1e-22),
    "weights-1e-22": scaled("w1", 1e-22),
    "peaked": scaled("w2", 4),
    "zeros": zeros,
    "sparse-tokens": sparse_tokens,
    "sparse-weights": huge_feature(1, density=0.05),
    "all-alike": all_alike,
    **{f"one-huge-{size:g}": huge_feature(size) for size in (30, 1e3, 1e8)},
    **{f"one-huge-sparse-{size:g}": huge_feature(size, density=0.05) for size in (30, 1e8)},
    **{f"all-huge-{size:g}": huge_feature(size, slice(None)) for size in (20, 100)},
    **{f"all-huge-sparse-{size:g}": huge_feature(size, slice(None), 0.05) for size in (20, 1e4)},
}
# These may be left in float32.
OTHERS = {
    "units-1e8-unmatched": lambda x: x["h"].mul_(torch.logspace(-4, 4, x["h"].shape[-1])),
    "one-unit-1e-8": in_units(lambda d: torch.where(torch.arange(d) == 3, 1e-8, 1.0)),
    "tokens-1e22": scaled("h", 1e22),
    "very-peaked": scaled("w2", 10),
    "many-huge": many_huge_features,
    "quiet-units-decide": quiet_units_decide,
    "cancelled-mean": cancelled_mean,
    **{f"two-sources-{size:g}": two_sources(size) for size in (5, 10, 30)},
    **{f"{count}-rows-{size:g}": large_rows(count, size) for count in (1, 20) for size in (8, 1e4)},
}
