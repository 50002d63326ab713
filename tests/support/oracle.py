"""The accuracy rule, on formulas written apart from the package's own reference.

max|got − truth| ≤ 2 max|plain PyTorch in the same dtype − truth| + floor · scale

With precision="tf32", plain PyTorch rounds the operands of every product to TF32.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch
from torch.nn.functional import linear, pad

from sase_fast._core import dropout
from sase_fast._core.layers import Wrapped
from sase_fast._ops.pool.call import call_pool
from sase_fast._ops.pool.types import NO_LAYERS, Inputs, Layers, Request

FLOATS = ("h", "w1", "w2", "b1", "b2", "wg", "bg", "values")
LAYERS = {"ws1": ("w1", "b1"), "ws2": ("w2", "b2"), "gate": ("wg", "bg")}


@dataclass(frozen=True)
class Case:
    batch: int = 3
    n: int = 37
    d: int = 24
    da: int = 20
    r: int = 5
    dv: int = 0  # 0 pools h itself
    dtype: torch.dtype = torch.float32
    padding: str = "none"  # or mask, lengths, packed
    layout: str = "contiguous"
    peak: float = 4.0  # about the spread of the scores
    bias: bool = False
    gated: bool = False
    relu: bool = False
    gelu: bool = False  # unless `relu`
    input_dropout: float = 0.0
    hidden_dropout: float = 0.0
    recompute: bool = False
    precision: str = "auto"
    change: Callable | None = None  # edits the drawn tensors, given by name
    outputs: str = "MAPS"
    loss: str = "MAPS"  # those of the outputs on which a gradient arrives
    frozen: tuple = ()
    called: tuple = ()  # layers that the product has to call, and cannot read
    seed: int = 0


DTYPES = [torch.float32, torch.bfloat16, torch.float16]
EVERYTHING = Case(
    n=70, dv=19, padding="mask", bias=True, gated=True, input_dropout=0.5, hidden_dropout=0.25
)
LAYOUTS = {
    "contiguous": lambda t: t,
    "time-major": lambda t: t.transpose(0, -2).contiguous().transpose(0, -2),
    "channels-first": lambda t: t.mT.contiguous().mT,
    "sliced": lambda t: torch.stack([t, t * torch.nan], -1)[..., 0],
    "offset": lambda t: torch.cat([t[..., :1] * torch.nan, t], -1)[..., 1:],
}


def drawn_case(pick):
    relu = pick([False, True])
    return Case(
        batch=pick(range(1, 5)),
        n=pick(pick([range(1, 21), range(90, 211)])),
        d=pick(range(1, 71)),
        da=pick(range(1, 41)),
        r=pick(range(1, 20)),
        dv=pick(pick([[0], range(1, 71)])),
        dtype=pick(DTYPES),
        padding=pick(["none", "mask", "lengths", "packed"]),
        layout=pick(list(LAYOUTS)),
        peak=pick([0.1, 4, 30]),
        bias=pick([False, True]),
        gated=pick([False, True]),
        relu=relu,
        input_dropout=pick([0, 0.5 if relu else 0.2]),
        hidden_dropout=pick([0, 0.25]),
        recompute=pick([False, True]),
        outputs=pick(["M", "MA", "MP", "MS", "MAPS"]),
        frozen=tuple(name for name in ("h", "w1", "b1", "wg", "values") if pick([0, 0, 1])),
        seed=pick(range(1000)),
        gelu=pick([False, True]),
    )


def activation_of(case):
    return "relu" if case.relu else "gelu" if case.gelu else "tanh"


def gelu(z):
    return z * (1 + torch.erf(z / 2**0.5)) / 2


ACTIVATIONS = {"relu": torch.relu, "gelu": gelu, "tanh": torch.tanh}


def draw(case):
    """Float64 tensors that the case's dtype holds exactly, the mask, and arriving gradients."""
    c, generator = case, torch.Generator().manual_seed(case.seed)

    def normal(*shape, scale=1.0, mean=0.0, grid=None):
        t = torch.randn(*shape, generator=generator) * scale + mean
        if (
            grid and c.relu and not c.change
        ):  # products are then exact, so no side of the kink is in doubt
            t = (t * grid).round() / grid
        return t.to(c.dtype).double()

    x = {"h": normal(c.batch, c.n, c.d, mean=0.5, grid=4)}
    x["w1"] = normal(c.da, c.d, scale=c.d**-0.5, grid=32)
    x["w2"] = normal(c.r, c.da, scale=c.peak * c.da**-0.5)
    if c.bias:
        x |= {"b1": normal(c.da, grid=32), "b2": normal(c.r)}
    if c.gated:
        x["wg"] = normal(c.da, c.d, scale=c.d**-0.5)
    if c.gated and c.bias:
        x["bg"] = normal(c.da)
    if c.dv:
        x["values"] = normal(c.batch, c.n, c.dv, mean=-1.0)
    if c.change:
        c.change(x)
        x = {name: t.to(c.dtype).double() for name, t in x.items()}

    mask = torch.arange(c.n) < torch.randint(c.n + 1, (c.batch, 1), generator=generator)
    mask[:1] = True
    if c.padding == "none":
        mask[:] = True
    elif c.padding == "mask":  # holes, and left padding in every other row
        mask &= torch.rand(c.batch, c.n, generator=generator) < 0.7
        mask[1::2] = mask[1::2].flip(1)
    shapes = {"M": (c.r, c.dv or c.d), "A": (c.r, c.n), "P": (), "S": (c.r, c.n)}
    grad_outputs = {name: normal((c.batch, *shapes[name])) for name in c.outputs}
    if (
        "S" in grad_outputs
    ):  # about as large as the gradient through the softmax, so it hides nothing
        grad_outputs["S"] = grad_outputs["S"] / 2 ** max(c.n, 1).bit_length()
    return x, mask, {name: g * (name in c.loss) for name, g in grad_outputs.items()}


def _dropout_factors(case, mask, device):
    torch.manual_seed(case.seed)
    seeds = dropout.draw_seeds(device).cpu()
    counted = mask if case.padding == "packed" else torch.ones_like(mask)
    streams = [(case.d, case.input_dropout)] + [(case.da, case.hidden_dropout)] * 2
    factors = []
    for (width, p), seed in zip(streams, seeds, strict=True):
        factors.append(torch.ones(*mask.shape, width if p else 1).double())
        if p:
            factors[-1][counted] = dropout.dropout(
                factors[-1][counted][None], round(p * 2**24), seed
            )[0]
    return factors


def as_tf32(t):
    return ((t.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


class Tf32Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(as_tf32(a), as_tf32(b))
        return as_tf32(a) @ as_tf32(b)

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return as_tf32(grad) @ b.mT, a.mT @ as_tf32(grad)


def plain(case, dtype, device):
    """Outputs and gradients by name, and the values between them."""
    rounded = case.precision == "tf32" and dtype == torch.float32
    matmul = Tf32Product.apply if rounded else torch.matmul

    def layer(t, weight, bias):
        if not rounded:
            return linear(t, weight, bias)
        return matmul(t, weight.t()) + (0 if bias is None else bias)

    x, mask, grad_outputs = draw(case)
    x = {name: t.to(device, dtype).requires_grad_() for name, t in x.items()}
    drops = [t.to(device, dtype) for t in _dropout_factors(case, mask, device)]
    real = mask.to(device)[:, None, :]
    keys = x["h"] * drops[0]
    u = ACTIVATIONS[activation_of(case)](layer(keys, x["w1"], x.get("b1")))
    gate = torch.sigmoid(layer(keys, x["wg"], x.get("bg"))) if case.gated else None
    t = u * drops[1] * (gate * drops[2] if case.gated else 1)
    s = layer(t, x["w2"], x.get("b2")).mT
    a = s.masked_fill(~real & real.any(-1, keepdim=True), -torch.inf).softmax(-1) * real
    centred = matmul(a, a.mT) - torch.eye(case.r, dtype=dtype, device=device)
    out = {
        "M": matmul(a, x.get("values", x["h"])),
        "A": a,
        "P": centred.square().sum((1, 2)),
        "S": s * real,
    }
    out = {name: out[name] for name in case.outputs}
    grad_outputs = {name: g.to(device, dtype) for name, g in grad_outputs.items()}
    grads = torch.autograd.grad(list(out.values()), list(x.values()), list(grad_outputs.values()))
    out |= {f"d{name}": g for name, g in zip(x, grads, strict=True) if name not in case.frozen}
    return out, (x, real, grad_outputs, drops, keys, u, gate, t, a, centred)


def _gradient_sizes(case, x, real, grad_outputs, drops, keys, u, gate, t, a, centred):
    """The backward formula on absolute values, without δ."""
    x, g = ({name: v.abs() for name, v in group.items()} for group in (x, grad_outputs))
    da = g["M"] @ x.get("values", x["h"]).mT + g.get("A", 0)
    if "P" in g:
        da = da + 4 * g["P"][:, None, None] * centred.abs() @ a
    ds = a * da + g.get("S", 0) * real
    dt = ds.mT @ x["w2"] * drops[1] * (gate * drops[2] if case.gated else 1)
    branches = {"1": dt * (u > 0 if case.relu else 1 if case.gelu else 1 - u * u)}
    if case.gated:
        branches["g"] = dt * u.abs() * (1 - gate)
    sizes = {"dw2": (ds @ t.abs()).sum(0), "db2": ds.sum((0, 2)), "dvalues": a.mT @ g["M"]}
    sizes["dh"] = 0 if case.dv else sizes["dvalues"]
    for name, dz in branches.items():
        sizes |= {f"dw{name}": (dz.mT @ keys.abs()).sum(0), f"db{name}": dz.sum((0, 1))}
        sizes["dh"] = sizes["dh"] + dz @ x[f"w{name}"] * drops[0]
    return sizes


def largest(t):
    return t.detach().abs().max().item() if t.numel() else 0.0


def limits(case, device="cpu"):
    """The truth, and the largest error that the rule allows, by name."""
    settings = torch.get_num_threads(), torch.backends.cuda.matmul.fp32_precision
    with torch.random.fork_rng([] if device == "cpu" else [device]):
        return _limits(case, device, settings)


@lru_cache(maxsize=128)  # every backend is judged on the same cases
def _limits(case, device, _settings):
    truth, between = plain(case, torch.float64, device)
    scales = {name: largest(t) for name, t in (truth | _gradient_sizes(case, *between)).items()}
    scales["P"] = case.r
    single = case.dtype == torch.float32
    errors = dict.fromkeys(truth, 0.0)
    for extra in range(1 if single and case.precision == "auto" else 3):
        other = replace(case, seed=case.seed + extra)
        exact = plain(other, torch.float64, device)[0] if extra else truth
        for name, t in plain(other, case.dtype, device)[0].items():
            errors[name] = max(errors[name], largest(t - exact[name]))
    floor = 1e-5 if single else torch.finfo(case.dtype).eps
    allowed = {name: 2 * errors[name] + floor * scales[name] for name in truth}
    return {name: t.detach() for name, t in truth.items()}, allowed


def violations(got, truth, allowed):
    errors = {name: largest(t.to(truth[name]) - truth[name]) for name, t in got.items()}
    return {name: (e, allowed[name]) for name, e in errors.items() if not e <= allowed[name]}


def product(case, x, mask, backend):
    """Below the public function, which has no input dropout, and the module, which owns weights."""
    x, called = dict(x), {}
    for name in case.called:
        weight, bias = (x.pop(key, None) for key in LAYERS[name])
        called[name] = Wrapped(partial(linear, weight=weight, bias=bias), f"{name} is a test's")
    lengths = mask.sum(1)
    inputs = Inputs(
        gate_weight=x.pop("wg", None),
        gate_bias=x.pop("bg", None),
        mask=mask if case.padding == "mask" else None,
        lengths=lengths if case.padding == "lengths" else None,
        cu_seqlens=pad(lengths.cumsum(0), (1, 0)) if case.padding == "packed" else None,
        **x,
    )
    request = Request(
        backend=backend.name,
        activation=activation_of(case),
        input_dropout=case.input_dropout,
        hidden_dropout=case.hidden_dropout,
        recompute=case.recompute,
        precision=case.precision,
        attention="A" in case.outputs,
        penalty="P" in case.outputs,
        scores="S" in case.outputs,
    )
    return call_pool(inputs, request, Layers(**called) if called else NO_LAYERS)


def inferred(case, backend):
    """The outputs alone, with gradients off: the kernels then keep less, and lend the rest."""
    with torch.no_grad():
        return run(replace(case, frozen=FLOATS), backend)


def run(case, backend):
    """The product's outputs and gradients, laid out as the truth is. Padding holds NaN."""
    x, mask, grad_outputs = draw(case)
    device, packed = backend.device, case.padding == "packed"
    mask = mask.to(device)
    for name, t in x.items():
        t = t.to(device, case.dtype)
        if t.dim() == 3:
            t = t[mask] if packed else t.masked_fill(~mask[:, :, None], torch.nan)
        t = LAYOUTS[case.layout](t) if t.dim() > 1 else t
        x[name] = t.requires_grad_(name not in case.frozen)
    torch.manual_seed(case.seed)
    results = product(case, x, mask, backend)
    out = dict(zip(case.outputs, results if len(case.outputs) > 1 else [results], strict=True))
    for name, t in out.items():
        assert t.is_contiguous()
        assert t.dtype == (torch.float32 if name == "P" else case.dtype)
        g = grad_outputs[name].to(t)
        grad_outputs[name] = g.mT[mask].t() if packed and name in "AS" else g

    free = {name: t for name, t in x.items() if t.requires_grad}
    if free:
        grads = torch.autograd.grad([*out.values()], [*free.values()], [*grad_outputs.values()])
        out |= {f"d{name}": g for name, g in zip(free, grads, strict=True)}
    for name in out.keys() & {"A", "S", "dh", "dvalues"}:
        by_token = out[name].detach().mT if name in "AS" else out[name]
        if not packed:
            assert (by_token[~mask] == (-torch.inf if name == "S" else 0)).all(), name
        padded = by_token.new_zeros(*mask.shape, by_token.shape[-1])
        padded[mask] = by_token if packed else by_token[mask]
        out[name] = padded.mT if name in "AS" else padded
    return out


def check(case, backend):
    got = run(case, backend)
    truth, allowed = limits(case, backend.device)
    assert {name: t.shape for name, t in got.items()} == {
        name: t.shape for name, t in truth.items()
    }
    assert not violations(got, truth, allowed)
    return got
