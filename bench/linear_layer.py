"""FusedLinear against torch's Linear, activation and Dropout, on random sizes."""

import argparse
import json
import math
import random
from pathlib import Path
from typing import NamedTuple

import torch
from recurrent_layers import CPU, MODES, TOLERANCES, race
from torch import nn

import sase_fast
from sase_fast._profiler import timing
from sase_fast._profiler.measure import instruction_set, machine

RANGES = (1, 50_000), (8, 2048), (8, 2048)
MAX_WORK = 1e10  # multiply-adds in forward
ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh}


class Size(NamedTuple):
    tokens: int
    in_features: int
    out_features: int
    activation: str
    dropout: float
    first_layer: bool  # x needs no gradient

    def __str__(self):
        return ", ".join(map(str, self[:4])) + ", dropout" * bool(self.dropout)


def draw(seed):
    generator = random.Random(seed)
    while True:
        sizes = [round(math.exp(generator.uniform(*map(math.log, ends)))) for ends in RANGES]
        if math.prod(sizes) <= MAX_WORK:
            return Size(*sizes, *map(generator.choice, ([*ACTIVATIONS], [0, 0.25], [False, True])))


def steps(size, train, dtype):
    """With no padding, which only ours would skip."""
    ours = sase_fast.FusedLinear(*size[1:3], activation=size.activation, dropout=size.dropout)
    layers = [nn.Linear(*size[1:3]), ACTIVATIONS[size.activation]()]
    theirs = nn.Sequential(*layers, *[nn.Dropout(size.dropout)] * bool(size.dropout))
    layers[0].load_state_dict(ours.state_dict())
    x = torch.randn(size.tokens, size.in_features, dtype=dtype)
    x.requires_grad_(train and not size.first_layer)
    got, expected = (layer.to(dtype).eval()(x) for layer in (ours, theirs))
    torch.testing.assert_close(got, expected, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])
    dy = torch.randn(size.tokens, size.out_features, dtype=dtype)

    def step(layer):
        free = [t for t in (x, *layer.train(train).parameters()) if t.requires_grad]
        return (lambda: torch.autograd.grad(layer(x), free, dy)) if train else lambda: layer(x)

    return {"ours": step(ours), "theirs": step(theirs)}


def gain(size, train, dtype, rounds):
    both = steps(size, train, dtype)
    with torch.set_grad_enabled(train):
        return round(race(rounds, **both).ratio("theirs", "ours"), 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    timing.BURST = 0.01
    result = {"format": 1, "machine": machine(CPU), "drawn": {}}
    result["setting"] = {
        "dtype": args.dtype,
        "threads": torch.get_num_threads(),
        "isa": instruction_set(),
    }
    for size in map(draw, range(args.count)):
        gains = [
            gain(size, train, getattr(torch, args.dtype), args.rounds) for train in MODES.values()
        ]
        result["drawn"][str(size)] = gains
        print(f"{size!s:40}{gains}", flush=True)
    if args.json:
        args.json.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
