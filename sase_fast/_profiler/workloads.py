"""Named sizes, and the tensors that stand for them."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    n: int
    d: int
    da: int
    r: int
    ragged: bool = False  # lengths fall from n to n / 64
    padding: float = 0.0  # or this share of every sequence is padding
    gated: bool = False
    bias: bool = False
    input_grad: bool = True
    activation: str = "tanh"
    channels_first: bool = False  # h is a view of [B, d, n]

    def lengths(self) -> Tensor | None:
        if self.ragged:
            shares = torch.linspace(1, 1 / 8, self.batch, dtype=torch.float64) ** 2
        elif self.padding:
            shares = torch.full((self.batch,), 1 - self.padding, dtype=torch.float64)
        else:
            return None
        return (self.n * shares).long().clamp(min=1)

    def flops(self, tokens: int, train: bool) -> int:
        """Useful work: that of the real tokens."""
        projection = self.d * self.da * (2 if self.gated else 1)
        scores, pooling = self.da * self.r, self.r * self.d
        if not train:
            return 2 * tokens * (projection + scores + pooling)
        return 2 * tokens * (3 * scores + (3 if self.input_grad else 2) * (projection + pooling))


WORKLOADS = {
    w.name: w
    for w in [
        Workload("paper", 32, 100, 600, 350, 30),
        Workload("long", 8, 4096, 600, 350, 30),
        Workload("ragged", 16, 4096, 600, 350, 30, ragged=True),
        Workload("slide", 1, 50000, 1024, 256, 1, input_grad=False),
        Workload("recsys", 1024, 50, 64, 256, 4, ragged=True),
        Workload("speech", 64, 400, 256, 128, 1),
        Workload("single", 1, 32, 600, 350, 30),
        Workload("gated", 1, 20000, 512, 256, 1, gated=True, bias=True, input_grad=False),
        Workload("labels", 2, 2500, 1024, 512, 8921),
        Workload("xlong", 64, 8192, 600, 350, 30),
    ]
}
HEADLINE = tuple(WORKLOADS)[:7]
CPU_WORKLOADS = tuple(name for name in WORKLOADS if name != "xlong")


@dataclass
class Problem:
    """One workload's tensors. The weights have the names of attention_pool's arguments."""

    workload: Workload
    h: Tensor
    mask: Tensor | None
    weights: dict[str, Tensor]
    train: bool
    dm: Tensor = field(init=False)  # the gradient that arrives on M

    def __post_init__(self) -> None:
        w = self.workload
        self.dm = torch.randn(w.batch, w.r, w.d, generator=torch.Generator().manual_seed(1))
        self.dm = self.dm.to(self.h)
        for t in self.leaves:
            t.requires_grad_(self.train)

    @property
    def leaves(self) -> list[Tensor]:
        return [*self.weights.values(), *([self.h] if self.workload.input_grad else [])]

    @property
    def tokens(self) -> int:
        return self.h.shape[0] * self.h.shape[1] if self.mask is None else int(self.mask.sum())


def make_problem(
    w: Workload,
    device: torch.device,
    dtype: torch.dtype,
    train: bool,
    given: dict[str, Tensor] | None = None,
) -> Problem:
    """Draws what is not given: features with a mean of ½, and scores that are not flat."""
    given, generator = given or {}, torch.Generator(device).manual_seed(0)
    wanted: dict[str, tuple[tuple[int, ...], float]] = {"h": ((w.batch, w.n, w.d), 1.0)}
    wanted |= {"w1": ((w.da, w.d), w.d**-0.5), "w2": ((w.r, w.da), 3 * w.da**-0.5)}
    if w.bias:
        wanted |= {"b1": ((w.da,), 0.1), "b2": ((w.r,), 0.1)}
    if w.gated:
        wanted["gate_weight"] = wanted["w1"]
    if w.gated and w.bias:
        wanted["gate_bias"] = wanted["b1"]

    tensors = {name: t.detach().to(device, dtype) for name, t in given.items() if name != "mask"}
    for name, (shape, spread) in wanted.items():
        if name not in tensors:
            t = torch.empty(shape, device=device, dtype=dtype)
            tensors[name] = t.normal_(0.5 if name == "h" else 0, spread, generator=generator)
    mask, lengths = given.get("mask"), w.lengths()
    if mask is None and lengths is not None:
        mask = torch.arange(w.n) < lengths[:, None]
    h = tensors.pop("h")
    h = h.mT.contiguous().mT if w.channels_first else h
    return Problem(w, h, None if mask is None else mask.to(device), tensors, train)
