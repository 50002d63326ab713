"""The accuracy rule for FusedLinear's output and gradients, on every instruction set."""

from dataclasses import dataclass, replace

import oracle
import pytest
import torch
from drawing import for_draws
from oracle import ACTIVATIONS, DTYPES, LAYOUTS

from sase_fast import FusedLinear
from sase_fast._core import dropout, torch_private


@dataclass(frozen=True)
class Case:
    batch: int = 3
    n: int = 37
    features: int = 29
    units: int = 53
    activation: str | None = "gelu"
    p: float = 0.25
    bias: bool = True
    padding: str = "mask"  # or none, lengths
    dtype: torch.dtype = torch.float32
    precision: str = "auto"
    layout: str = "contiguous"
    frozen: tuple = ()
    seed: int = 0


def draw(c):
    generator = torch.Generator().manual_seed(c.seed)

    def normal(*shape, scale=1.0, mean=0.0):
        return (torch.randn(*shape, generator=generator) * scale + mean).to(c.dtype).double()

    t = {"x": normal(c.batch, c.n, c.features, mean=0.3)}
    t["weight"] = normal(c.units, c.features, scale=2 * c.features**-0.5)
    t |= {"bias": normal(c.units)} if c.bias else {}
    real = torch.arange(c.n) < torch.randint(c.n + 1, (c.batch, 1), generator=generator)
    real[:1] = True
    if c.padding == "mask":
        real &= torch.rand(c.batch, c.n, generator=generator) < 0.8
    real |= c.padding == "none"
    dy = normal(c.batch, c.n, c.units)
    if c.activation == "relu":  # no gradient arrives where rounding decides the side of the kink
        dy = dy * ((t["x"] @ t["weight"].t() + t.get("bias", 0)).abs() > 0.1)
    return t, real, dy


def plain(c, dtype):
    t, real, dy = draw(c)
    t = {name: value.to(dtype).requires_grad_() for name, value in t.items()}
    torch.manual_seed(c.seed)
    seed = dropout.draw_seeds("cpu")[0]
    factors = dropout.dropout(torch.ones_like(dy), round(c.p * 2**24), seed) * real[:, :, None]
    rounded = c.precision == "tf32" and dtype == torch.float32
    rows = t["x"].flatten(0, 1)
    z = (oracle.Tf32Product.apply if rounded else torch.mm)(rows, t["weight"].t())
    z = z.view(dy.shape) + t.get("bias", 0)
    y = ACTIVATIONS.get(c.activation, torch.clone)(z) * factors.to(dtype)
    grads = torch.autograd.grad(y, list(t.values()), dy.to(dtype))
    dz = (dy * factors).abs().flatten(0, 1)  # a gradient's floor goes by its terms, which cancel
    sizes = {"y": y, "x": dz @ t["weight"].double().abs(), "weight": dz.t() @ rows.double().abs()}
    return {"y": y, **dict(zip(t, grads, strict=True))}, sizes | {"bias": dz.sum(0)}


def run(c):
    """Padding holds NaN, in x and in the gradient that arrives."""
    t, real, dy = draw(c)
    options = {"activation": c.activation, "dropout": c.p, "precision": c.precision}
    layer = FusedLinear(c.features, c.units, c.bias, **options, dtype=c.dtype)
    layer.load_state_dict({name: value for name, value in t.items() if name != "x"})
    x, dy = (
        LAYOUTS[c.layout](value.masked_fill(~real[:, :, None], torch.nan).to(c.dtype))
        for value in (t["x"], dy)
    )
    free = {"x": x, **dict(layer.named_parameters())}
    for name, value in free.items():
        value.requires_grad_(name not in c.frozen)
    free = {name: value for name, value in free.items() if value.requires_grad}
    padding = {"mask": {"mask": real}, "lengths": {"lengths": real.sum(1)}, "none": {}}[c.padding]
    torch.manual_seed(c.seed)
    y = layer(x, **padding)
    grads = torch.autograd.grad(y, list(free.values()), dy) if free else ()
    got = {"y": y, **dict(zip(free, grads, strict=True))}
    assert {value.dtype for value in got.values()} == {c.dtype}
    assert all((got[name][~real] == 0).all() for name in got.keys() & {"x", "y"})
    return got


def check(c):
    got, (truth, sizes), (theirs, _) = run(c), plain(c, torch.float64), plain(c, c.dtype)
    floor = 1e-5 if c.dtype == torch.float32 else torch.finfo(c.dtype).eps
    allowed = {
        name: 2 * oracle.largest(theirs[name] - t) + floor * oracle.largest(sizes[name])
        for name, t in truth.items()
    }
    assert not oracle.violations(got, truth, allowed)
    return got


SIZES = {
    "one number": Case(1, 1, 1, 1, padding="none"),
    "weight in place": Case(1, 11, 70, 100),
    "several tiles": Case(2, 333, 40, 120, padding="lengths"),
    "deep": Case(1, 30, 1100, 20, padding="none"),
    "several blocks each way": Case(1, 20, 1090, 1100),
    "no tokens": Case(n=0),
    "rows taken as one": Case(2, 333, 17, 9, p=0, padding="none"),
}


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_sizes(isa, name, activation):
    check(replace(SIZES[name], activation=activation))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("name", ["weight in place", "several tiles", "deep", "rows taken as one"])
@pytest.mark.parametrize("rounded", [False, True])
def test_16_bits(isa, dtype, name, rounded, override):
    override(always_bfloat16=rounded)
    check(replace(SIZES[name], dtype=dtype))


@pytest.mark.parametrize(
    "name", ["several tiles", "deep", "several blocks each way", "rows taken as one"]
)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_tf32(isa, name, activation, override):
    override(always_int16=True)
    case = replace(SIZES[name], activation=activation, precision="tf32")
    got, exact = check(case), run(replace(case, precision="auto"))
    assert not any(torch.equal(got[key], exact[key]) for key in ("y", "x", "weight"))


@pytest.mark.parametrize("parts", [(1, 1), (3, 1), (2, 2)], ids=str)
@pytest.mark.parametrize("precision", ["auto", "tf32", "bfloat16"])
def test_a_nan_stays_in_its_token_where_rows_are_taken_as_one(isa, parts, precision, override):
    override(always_int16=True, always_bfloat16=True, token_parts=parts[0], column_parts=parts[1])
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    options = {"precision": precision.replace("bfloat16", "auto"), "dtype": dtype}
    layer, x = FusedLinear(20, 27, activation="gelu", **options), torch.randn(300, 20, dtype=dtype)
    x[7] = torch.nan
    y = layer(x.requires_grad_())
    for t in (y, *torch.autograd.grad(y, x, y.detach())):
        assert t.isnan().any(1).nonzero().flatten().tolist() == [7]


@pytest.mark.parametrize("parts", [(1, 3), (4, 1), (3, 2), (200, 9)], ids=str)
@pytest.mark.parametrize("frozen", [(), ("x",), ("weight",), ("x", "weight"), ("weight", "bias")])
def test_any_grid_of_tasks_and_any_gradients(isa, parts, frozen, override):
    override(token_parts=parts[0], column_parts=parts[1])
    torch.set_num_threads(3)
    case = Case(frozen=frozen, features=70)
    first, second = check(case), run(case)
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("parts", [(1, 3), (2, 2)], ids=str)
@pytest.mark.parametrize(("n", "frozen"), [(11, ()), (11, ("x",)), (400, ("x",))], ids=str)
@pytest.mark.parametrize("precision", ["auto", "tf32", "bfloat16"])
def test_tasks_that_take_rows_of_the_weights_gradient(isa, parts, n, frozen, precision, override):
    grid = {"token_parts": parts[0], "column_parts": parts[1]}
    override(always_int16=precision == "tf32", always_bfloat16=precision == "bfloat16", **grid)
    case = Case(3, n, 150, 205, frozen=frozen)
    changes = {"dtype": torch.bfloat16} if precision == "bfloat16" else {"precision": precision}
    check(replace(case, **changes))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_gelu_of_every_16_bit_number(isa, dtype):
    """Its series is shorter than float32's, and must still round like the exact one."""
    z = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    z = z[z != -torch.inf]  # which gives NaN, in torch too
    layer = FusedLinear(1, 1, bias=False, activation="gelu", dtype=dtype).requires_grad_(False)
    layer.weight.fill_(1)
    exact = z.double() * torch.special.ndtr(z.double())
    half_unit = torch.finfo(dtype).eps / 2
    floor = max(1e-11, torch.finfo(dtype).smallest_normal * half_unit)
    torch.testing.assert_close(
        layer(z[:, None])[:, 0].double(), exact, rtol=1.02 * half_unit, atol=floor, equal_nan=True
    )


@pytest.mark.parametrize("parts", [(1, 3), (2, 2)], ids=str)
@pytest.mark.parametrize("tokens", [33, 600])
@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.bfloat16, "auto"), (torch.float16, "tf32")], ids=str
)
def test_the_kernel_rounds_the_weights_gradient(
    isa, parts, tokens, dtype, precision, override, monkeypatch
):
    """Once, from sums in float32. So it is what the op's float32 gradient is cast to."""
    grid = {"token_parts": parts[0], "column_parts": parts[1]}
    override(always_int16=precision == "tf32", always_bfloat16=True, **grid)
    case = Case(1, tokens, 166, 101, padding="none", dtype=dtype, precision=precision)
    direct = check(case) if precision == "auto" else run(case)
    monkeypatch.setattr(torch_private, "needs_dispatcher", lambda: True)
    assert torch.equal(run(case)["weight"], direct["weight"])


@pytest.mark.parametrize("features", [40, 41])
@pytest.mark.parametrize("offset", [0, 1])
def test_bfloat16_tokens_are_read_where_they_lie(isa, features, offset, override):
    """Even if that is not at whole pairs, and with NaN on both sides."""
    override(always_bfloat16=True)
    layer = FusedLinear(features, 20, dtype=torch.bfloat16)
    memory = torch.full((32 * features,), torch.nan, dtype=torch.bfloat16)
    x = memory[2 + offset :][: 30 * features].view(30, features).normal_()
    exact = torch.nn.functional.linear(x.double(), layer.weight.double(), layer.bias.double())
    torch.testing.assert_close(layer(x), exact.bfloat16())


def test_drawn_combinations(isa):
    def drawn(pick):
        return Case(
            batch=pick(range(1, 4)),
            n=pick(pick([range(1, 15), range(80, 300)])),
            features=pick(range(1, 130)),
            units=pick(range(1, 130)),
            activation=pick([None, *ACTIVATIONS]),
            p=pick([0, 0.25, 1]),
            bias=pick([False, True]),
            padding=pick(["none", "mask", "lengths"]),
            dtype=pick(DTYPES),
            layout=pick(list(LAYOUTS)),
            frozen=tuple(name for name in ("x", "weight", "bias") if pick([0, 0, 1])),
            seed=pick(range(1000)),
        )

    for_draws(60, drawn, check)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_batch_of_padding_alone(isa, dtype):
    layer = FusedLinear(5, 7, activation="tanh", dtype=dtype)
    x = torch.full((2, 3, 5), torch.nan, dtype=dtype)
    y = layer(x.requires_grad_(), lengths=[0, 0])
    assert not any(t.any() for t in (y, *torch.autograd.grad(y.sum(), [x, *layer.parameters()])))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_over_its_whole_range(isa, activation):
    layer = FusedLinear(1, 1, bias=False, activation=activation)
    layer.weight.data.fill_(1)
    sizes = torch.cat([torch.linspace(0, 15, 3000), torch.logspace(-30, 30, 200)])
    z = torch.cat([sizes, -sizes])[:, None].requires_grad_()
    y, exact = layer(z), ACTIVATIONS[activation](z.double())
    assert ((y - exact).abs() <= 5e-7 * z.abs()).all()
    slopes = [torch.autograd.grad(t.sum(), z)[0] for t in (y, exact)]
    torch.testing.assert_close(*slopes, rtol=0, atol=1e-6)
    assert layer(torch.tensor([[torch.nan]])).isnan()


@pytest.mark.skipif(
    torch.cpu.get_capabilities()["architecture"] != "x86_64", reason="only x86 is slowed by them"
)
def test_denormal_weights_count_as_zero(isa):
    layer = FusedLinear(40, 9, bias=False)
    layer.weight.data.fill_(1e-39)
    x = torch.full((20, 40), 1e30, requires_grad=True)
    y = layer(x)
    assert not y.any()
    assert not torch.autograd.grad(y, x, torch.full_like(y, 1e30))[0].any()
    assert torch.nn.functional.linear(x, layer.weight).all()  # and torch's own mode is as it was
