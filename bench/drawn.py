"""Times the pooling against eager PyTorch on seeded random shapes, and lists every loss."""

import argparse
import json
import math
import random
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean

import torch
from torch.nn.functional import linear

from sase_fast import attention_pool
from sase_fast._profiler import timing
from sase_fast._profiler.measure import instruction_set, machine

CPU = torch.device("cpu")
RANGES = {"batch": (1, 1024), "n": (8, 50_000), "d": (16, 4096), "da": (16, 768), "r": (1, 9000)}
MAX_WORK = 5e9  # multiply-adds in forward
MAX_FLOATS = 5e7  # in any one tensor


@dataclass(frozen=True)
class Case:
    batch: int
    n: int
    d: int
    da: int
    r: int
    masked: bool
    gated: bool
    bias: bool
    attention: bool
    penalty: bool
    channels_first: bool

    def fits(self):
        tokens, gram = self.batch * self.n, self.r * self.penalty
        work = tokens * (self.d * self.da * (1 + self.gated) + self.r * (self.da + self.d + gram))
        floats = max(tokens * max(self.d, self.da, self.r), self.batch * self.r * max(self.d, gram))
        return work <= MAX_WORK and floats <= MAX_FLOATS

    def __str__(self):
        sizes = ", ".join(str(getattr(self, name)) for name in RANGES)
        return " ".join([sizes, *(name for name, on in asdict(self).items() if on is True)])


def draw(seed):
    """Sizes are even on a log scale, and each option is on in a third of the cases."""
    generator = random.Random(seed)
    while True:
        sizes = [
            round(math.exp(generator.uniform(math.log(low), math.log(high))))
            for low, high in RANGES.values()
        ]
        case = Case(*sizes, *(generator.random() < 1 / 3 for _ in range(6)))
        if case.fits():
            return case


def tensors(c, dtype):
    h = torch.randn(c.batch, c.d, c.n).mT if c.channels_first else torch.randn(c.batch, c.n, c.d)
    given = {
        "h": h,
        "w1": torch.randn(c.da, c.d) / c.d**0.5,
        "w2": torch.randn(c.r, c.da) / c.da**0.5,
    }
    if c.gated:
        given["gate_weight"] = torch.randn(c.da, c.d) / c.d**0.5
    if c.bias:
        given |= {"b1": torch.randn(c.da), "b2": torch.randn(c.r)}
    if c.gated and c.bias:
        given["gate_bias"] = torch.randn(c.da)
    lengths = torch.randint(c.n // 2, c.n + 1, (c.batch, 1))
    mask = torch.arange(c.n) < lengths if c.masked else None
    return {name: t.to(dtype) for name, t in given.items()}, mask


def implementations(c, given, mask, precision="auto"):
    identity = torch.eye(c.r if c.penalty else 0, dtype=given["h"].dtype)

    def ours():
        out = attention_pool(
            **given,
            mask=mask,
            return_attention=c.attention,
            return_penalty=c.penalty,
            precision=precision,
        )
        return out if c.attention or c.penalty else (out,)

    def eager():
        t = linear(given["h"], given["w1"], given.get("b1")).tanh()
        if c.gated:
            t = t * linear(given["h"], given["gate_weight"], given.get("gate_bias")).sigmoid()
        s = linear(t, given["w2"], given.get("b2")).mT
        a = (s if mask is None else s.masked_fill(~mask[:, None], -torch.inf)).softmax(-1)
        out = (a @ given["h"], a) if c.attention else (a @ given["h"],)
        return (*out, (a @ a.mT - identity).square().sum((1, 2))) if c.penalty else out

    return {"ours": ours, "eager": eager}


def with_backward(forward, leaves):
    grad_outputs = [torch.randn_like(t) for t in forward()]
    return lambda: torch.autograd.grad(forward(), leaves, grad_outputs)


def time_ratio(c, train, dtype, rounds):
    """Eager's time divided by ours."""
    torch.manual_seed(0)
    given, mask = tensors(c, dtype)
    steps = implementations(c, given, mask)
    tolerance = 1e-4 if dtype == torch.float32 else 0.1
    for got, expected in zip(steps["ours"](), steps["eager"](), strict=True):
        assert (got - expected).abs().max() <= tolerance * max(expected.abs().max(), 1), c
    if train:
        leaves = [t.requires_grad_() for t in given.values()]
        steps = {name: with_backward(step, leaves) for name, step in steps.items()}
    timer = timing.InterleavedTimer(CPU)
    for name, step in steps.items():
        timer.add(name, step)
    for name in [*steps] * rounds:
        timer.sample(name)
    return timer.ratio("eager", "ours")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="that of the first case")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    timing.BURST = 0.02

    runs = []
    for seed in range(args.seed, args.seed + args.count):
        case, dtype = draw(seed), getattr(torch, args.dtype)
        for mode in ("forward", "train"):
            ratio = time_ratio(case, mode == "train", dtype, args.rounds)
            runs.append({"seed": seed, "case": str(case), "mode": mode, "ratio": round(ratio, 3)})
            print(f"{seed:4} {mode:8}{ratio:6.2f}x  {case}", flush=True)

    ratios = [run["ratio"] for run in runs]
    print(f"\ngeometric mean {geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")
    for run in sorted((run for run in runs if run["ratio"] < 1), key=lambda run: run["ratio"]):
        print(f"LOSS {run['seed']:4} {run['mode']:8}{run['ratio']:6.2f}x  {run['case']}")
    if args.json:
        setting = {
            "dtype": args.dtype,
            "threads": torch.get_num_threads(),
            "isa": instruction_set(),
        }
        result = {"format": 1, "machine": machine(CPU), "setting": setting, "runs": runs}
        args.json.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
