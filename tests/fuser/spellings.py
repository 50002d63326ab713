"""One pooling model in many spellings, and models that only look like it."""

from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn import functional


def _assigned(s, real):
    s[~real.squeeze(-1)] = -torch.inf
    return s


def _assigned_to_each(s, real):
    s[real.expand_as(s) == 0] = -1e9
    return s


def _by_hand(e, dim=-2):
    return e / e.sum(dim, keepdim=True)


PROJECTIONS = {
    "module": lambda x, layer: layer(x),
    "linear": lambda x, layer: functional.linear(x, layer.weight, layer.bias),
    "matmul": lambda x, layer: _biased(x @ layer.weight.t(), layer),
    "einsum": lambda x, layer: _biased(torch.einsum("...i,oi->...o", x, layer.weight), layer),
    "flat": lambda x, layer: layer(x.reshape(-1, x.size(-1))).view(*x.shape[:-1], -1),
    "left": lambda x, layer: _biased(torch.matmul(layer.weight, x.mT).mT, layer),
    "conv": lambda x, layer: functional.conv1d(x.mT, layer.weight[..., None], layer.bias).mT,
}
MASKINGS = {
    "none": lambda s, real: s,
    "-inf": lambda s, real: s.masked_fill(~real, float("-inf")),
    "-1e9": lambda s, real: s.masked_fill(real.expand_as(s) == 0, -1e9),
    "in place": lambda s, real: s.masked_fill_(~real, -1e4),
    "assigned": _assigned,
    "assigned to each": _assigned_to_each,
    "minimum": lambda s, real: torch.where(real, s, torch.finfo(s.dtype).min),
    "full": lambda s, real: torch.where(~real, torch.full_like(s, -1e9), s),
    "ones": lambda s, real: torch.where(real, s, torch.ones_like(s) * (-(2**32) + 1)),
    "added": lambda s, real: s + (1 - real.to(s.dtype)) * -1e4,
    "subtracted": lambda s, real: s - 1e9 * (~real).to(s.dtype),
}
SOFTMAXES = {  # [B, n, r] to [B, r, n]
    "tokens": lambda s: functional.softmax(s, dim=-2).mT,
    "last": lambda s: s.transpose(-1, -2).softmax(-1),
    "flat": lambda s: s.mT.contiguous().view(-1, s.size(-2)).softmax(1).view(s.mT.shape),
    "by hand": lambda s: _by_hand((s - s.amax(-2, keepdim=True)).exp()).mT,
    "by hand, last": lambda s: _by_hand((s.mT - s.mT.max(-1, keepdim=True)[0]).exp(), -1),
}
POOLINGS = {
    "@": lambda a, v: a @ v,
    "transposed": lambda a, v: (v.mT @ a.mT).mT,
    "einsum": lambda a, v: torch.einsum("...rn,...nd->...rd", a, v),
    "sum": lambda a, v: (a.unsqueeze(-1) * v.unsqueeze(-3)).sum(-2),
}
INPUTS = {  # what the caller does to [B, n, d], and how the model undoes it
    "batch-first": (lambda h: h, lambda h: h),
    "time-major": (lambda h: h.transpose(0, 1).contiguous(), lambda h: h.permute(1, 0, 2)),
    "channels-first": (lambda h: h.mT.contiguous(), lambda h: h.transpose(1, 2)),
    "unbatched": (lambda h: h[0], lambda h: h),
}
LOOK_ALIKES = {
    "over hops": {"softmax": lambda s: s.softmax(-1).mT},
    "reshaped scores": {"softmax": lambda s: s.reshape(s.mT.shape).softmax(-1)},
    "reshaped attention": {"softmax": lambda s: s.softmax(-2).reshape(s.mT.shape)},
    "per channel": {"pooling": lambda a, v: (a.mT * v).sum(-2)},
    "zero fill": {"masking": lambda s, real: s.masked_fill(~real, 0.0)},
    "weak fill": {"masking": lambda s, real: torch.where(real, s, -20.0)},
    "positive fill": {"masking": lambda s, real: s.masked_fill(~real, 1e9)},
    "weak addition": {"masking": lambda s, real: s + (1 - real.float()) * -5},
    "multiplied": {"masking": lambda s, real: s * real},
    "mask by hop": {"masking": lambda s, real: s.masked_fill(torch.ones_like(s).triu(1) > 0, -1e9)},
    "by hand over hops": {"softmax": lambda s: _by_hand(s.exp(), -1).mT},
    "sum of other terms": {"softmax": lambda s: (s.exp() / (s * 2).exp().sum(-2, True)).mT},
    "maximum over hops": {"softmax": lambda s: _by_hand((s - s.amax(-1, True)).exp()).mT},
    "approximate gelu": {"activation": lambda z: functional.gelu(z, approximate="tanh")},
    "squared": {"pooling": lambda a, v: (a * a) @ v},
}
# Numbers that the graph makes, and divides the scores by.
TEMPERATURES = {
    "tensor": lambda: torch.tensor(1.5),
    "full": lambda: torch.full((), 0.7),
    "one element": lambda: torch.ones(1) * 2.5,
    "view": lambda: torch.tensor([[0.6]]).view(()),
    "truncated": lambda: torch.full((), 3.9, dtype=torch.int32),
    "cast": lambda: torch.tensor(-2.9).long(),
    "true": lambda: torch.full((), 3.9, dtype=torch.bool),
    "rounded": lambda: torch.full((), 0.3, dtype=torch.bfloat16),
    "rounded and widened": lambda: torch.tensor(0.3).bfloat16().float(),
    "wrapped round": lambda: -torch.full((), 253, dtype=torch.uint8),
    "learned": lambda: torch.full((), 0.7, requires_grad=True),
}
# Changes to a tensor that keep it away from zero.
EDITS = {
    "in place": lambda t: t.mul_(t.new_full((), 3)),
    "through a view": lambda t: t[None].add_(t.new_ones(())),
    "through data": lambda t: t.data.fill_(2),
    "assigned": lambda t: t.__setitem__(..., 2),
}
EDITED = "temperature", "h", "w1", "scores", "attention"
PLACES = "start", "hidden", "scores", "attention", "end"


def _biased(x, layer):
    return x if layer.bias is None else x + layer.bias


@dataclass(frozen=True)
class Spelling:
    sizes: tuple = (3, 7, 6, 5, 4)  # B, n, d, da, r
    first: str = "module"
    second: str = "module"
    masking: str = "none"
    softmax: str = "tokens"
    pooling: str = "@"
    input: str = "batch-first"
    bias: bool = False
    gated: bool = False
    activation: str = "tanh"
    values: bool = False
    scale: bool = False
    extra: str = ""  # what else it returns: a, unscaled, raw, masked or t
    look_alike: str = ""
    temperature: str = ""
    edits: tuple = ()  # of (place, what, how)


def drawn(pick, look_alike=False):
    fault = pick(list(LOOK_ALIKES)) if look_alike else ""
    sizes = pick(
        [(3, 7, 6, 5, 4), (4, 4, 4, 4, 4), (2, 8, 4, 8, 2), (3, 2, 5, 3, 4)]
        + [(3, 7, 6, 5, 1), (1, 5, 5, 3, 2)] * (not fault)
    )
    return Spelling(
        (*sizes[:4], sizes[2]) if fault == "per channel" else sizes,
        *(
            pick(list(options))
            for options in (PROJECTIONS, PROJECTIONS, MASKINGS, SOFTMAXES, POOLINGS, INPUTS)
        ),
        *(pick([False, True]) for _ in range(2)),
        pick(["tanh", "relu", "gelu"]),
        *(pick([False, True]) for _ in range(2)),
        pick(["", "a", "unscaled", "raw", "masked", "t"]),
        fault,
    )


def with_edits(pick):
    """Any spelling or look-alike, with a temperature and up to two writes in place."""
    spelling, temperature = drawn(pick, pick([False] * 4 + [True])), pick(list(TEMPERATURES))
    targets = ("temperature",) * 4 + EDITED
    edits = [(pick(PLACES), pick(targets), pick(list(EDITS))) for _ in range(pick(range(3)))]
    return replace(spelling, temperature=temperature, edits=tuple(edits))


class Model(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        k, (_, _, d, da, r) = spelling, spelling.sizes
        self.k, self.before = k, nn.Linear(d, d)
        self.ws1, self.ws2, self.gate = (
            nn.Linear(*io, k.bias) for io in ((d, da), (da, r), (d, da))
        )
        nn.init.normal_(self.ws2.weight)
        self.steps = {
            "activation": getattr(functional, k.activation),
            "masking": MASKINGS[k.masking],
            "softmax": SOFTMAXES[k.softmax],
            "pooling": POOLINGS[k.pooling],
        } | LOOK_ALIKES.get(k.look_alike, {})

    def forward(self, given, real):
        k, steps = self.k, self.steps
        h = INPUTS[k.input][1](given)
        live = {"h": h, "w1": self.ws1.weight}
        if k.temperature:
            live["temperature"] = TEMPERATURES[k.temperature]()
        self.edit("start", live)
        t = steps["activation"](PROJECTIONS[k.first](h, self.ws1))
        if k.gated:
            t = torch.sigmoid(PROJECTIONS[k.second](h, self.gate)) * t
        self.edit("hidden", live)
        raw = unscaled = PROJECTIONS[k.second](t, self.ws2)
        raw = raw / 1.5 if k.scale else raw
        raw = live["scores"] = raw / live["temperature"] if k.temperature else raw
        self.edit("scores", live)
        masked = steps["masking"](raw, real.unsqueeze(-1))
        a = live["attention"] = steps["softmax"](masked)
        self.edit("attention", live)
        m = steps["pooling"](a, self.before(h) if k.values else h)
        self.edit("end", live)
        extra = {"a": a, "unscaled": unscaled, "raw": raw, "masked": masked, "t": t}.get(k.extra)
        return (m,) if extra is None else (m, extra.clamp(min=-50))

    def edit(self, here, live):
        for place, what, how in self.k.edits:
            if place == here and what in live:
                EDITS[how](live[what])

    def example(self, batch=None, n=None):
        batch, n = batch or self.k.sizes[0], n or self.k.sizes[1]
        real = torch.rand(batch, n) < 0.6
        real[:, -1] = True
        if self.k.masking not in (
            "-inf",
            "assigned",
            "added",
        ):  # under "added", rounding decides; see its test
            real[1:2] = False
        h = INPUTS[self.k.input][0](torch.randn(batch, n, self.k.sizes[2]) + 0.5)
        return h.requires_grad_(), real[0] if self.k.input == "unbatched" else real


class Tagger(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.lstm, self.norm = nn.LSTM(6, 3, bidirectional=True), nn.BatchNorm1d(6)
        self.score = nn.Sequential(
            nn.Linear(6, 50), nn.ReLU(True), nn.Dropout(dropout), nn.Linear(50, 1)
        )

    def forward(self, x):
        self.lstm.flatten_parameters()
        start = x.new_zeros(
            self.lstm.num_layers * (2 if self.lstm.bidirectional else 1),
            x.size(1),
            self.lstm.hidden_size,
        )
        h = self.lstm(x, (start, start))[0].transpose(0, 1)
        a = self.score(h).squeeze(-1).softmax(1)
        return self.norm((a.unsqueeze(2) * h).sum(1))
