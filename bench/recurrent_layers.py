"""The LSTM and the GRU beyond their workloads: the floor, random sizes, length and memory."""

import argparse
import json
import math
import random
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import sase_fast
from sase_fast._profiler import memory, recurrent, timing
from sase_fast._profiler.measure import instruction_set, machine
from sase_fast._profiler.recurrent import PEERS, WORKLOADS, RecurrentWorkload, fused

CPU = torch.device("cpu")
RANGES = {"batch": (1, 512), "n": (1, 4000), "d": (8, 1024), "units": (8, 1024)}
MAX_WORK = 1e10  # multiply-adds in forward, padding included
MAX_FLOATS = 2e7  # in the input and the output
MAX_PACKED_STEPS = 200  # beyond it, packing's quadratic backward is never the faster peer
MODES = {"forward": False, "train": True}
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.03}  # of the check before each timing


def problem(w, train=False, dtype=torch.float32):
    return recurrent.make_problem(w, CPU, dtype, train)


def race(rounds, **steps):
    timer = timing.InterleavedTimer(CPU)
    for name, step in steps.items():
        timer.add(name, step)
    for name in [*steps] * rounds:
        timer.sample(name)
    return timer


def floors(rounds):
    """Our time over that of the real tokens' multiply-adds at the rate of a large torch.mm."""
    square, product = torch.randn(2048, 2048), torch.empty(2048, 2048)
    for name, w in WORKLOADS.items():
        p = problem(w)
        timer = race(rounds, ours=fused(p), mm=lambda: torch.mm(square, square, out=product))
        yield name, timer.ratio("ours", "mm") * 2 * len(square) ** 3 / w.flops(p.tokens, False)


def lengths(rounds):
    """The time at 4,000 steps over that at 400."""
    for cell in ("lstm", "gru"):
        for mode, train in MODES.items():
            short, long = (replace(WORKLOADS[f"{cell}-notes"], n=n) for n in (400, 4000))
            timer = race(
                rounds, short=fused(problem(short, train)), long=fused(problem(long, train))
            )
            yield f"{cell}, {mode}", timer.ratio("long", "short")


def memories(_):
    """MiB beyond inputs, outputs and gradients, at 400 and 4,000 steps: ours, then padded."""
    for cell in ("lstm", "gru"):
        for mode, train in MODES.items():
            base, found = replace(WORKLOADS[f"{cell}-notes"], ragged=False), []
            for make in (fused, PEERS["padded"]):
                for n in (400, 4000):
                    step = make(problem(replace(base, n=n), train))
                    step()
                    found.append(memory.extra_bytes(step, CPU) / 2**20)
            yield f"{cell}, {mode}", found


class Encoder(nn.Module):
    """The paper's, as the README has it, or with `fast=False` as its ports write it."""

    def __init__(self, fast):
        super().__init__()
        torch.manual_seed(0)
        self.fast, self.words = fast, nn.Embedding(20_000, 100)
        self.lstm = (sase_fast if fast else nn).LSTM(100, 300, batch_first=True, bidirectional=True)
        self.pool = sase_fast.StructuredSelfAttention(600, 350, 30)

    def forward(self, tokens, lengths, packs):
        x = self.words(tokens)
        if self.fast:
            h = self.lstm(x, lengths=lengths)[0]
            return self.pool(h, lengths=lengths, return_penalty=True)
        h = self.lstm(pack_padded_sequence(x, lengths, True) if packs else x)[0]
        h = pad_packed_sequence(h, batch_first=True)[0] if packs else h
        padding = torch.arange(h.shape[1]) >= lengths[:, None]
        s = self.pool.ws2(self.pool.ws1(h).tanh()).mT
        a = s.masked_fill(padding[:, None], -torch.inf).softmax(2)
        return a @ h, (a @ a.mT - torch.eye(30)).square().sum((1, 2))


def encoders(rounds):
    """Plain PyTorch's time over ours: with packing, and without, which reads the padding."""
    tokens, real = torch.randint(20_000, (32, 100)), torch.linspace(100, 10, 32).long()
    ours, plain = Encoder(fast=True), Encoder(fast=False)
    torch.testing.assert_close(ours(tokens, real, None), plain(tokens, real, True))

    def step(model, packs, train):
        with torch.set_grad_enabled(train):
            m, penalty = model(tokens, real, packs)
        if train:
            torch.autograd.grad(m.square().sum() + penalty.sum(), [*model.parameters()])

    ways = {"ours": (ours, None), "packed": (plain, True), "padded": (plain, False)}
    for mode, train in MODES.items():
        timer = race(rounds, **{name: partial(step, *way, train) for name, way in ways.items()})
        yield mode, [timer.ratio(peer, "ours") for peer in ("packed", "padded")]


def draw(seed):
    """Sizes are even on a log scale. Half the cases are ragged, and half bidirectional."""
    generator = random.Random(seed)
    while True:
        sizes = [
            round(math.exp(generator.uniform(*map(math.log, ends)))) for ends in RANGES.values()
        ]
        cell, ragged = generator.choice(["LSTM", "GRU"]), generator.random() < 0.5
        w = RecurrentWorkload("", cell, *sizes, ragged, directions=generator.choice([1, 2]))
        tokens = w.batch * w.n
        if tokens * w.weights <= MAX_WORK and tokens * (w.d + w.directions * w.units) <= MAX_FLOATS:
            return w


def tf32(rounds):
    """The time in float32 over that with precision="tf32", forward and in training."""
    for name, w in WORKLOADS.items():
        problems = [problem(w, train) for train in MODES.values()]
        timers = [race(rounds, auto=fused(p), tf32=fused(p, precision="tf32")) for p in problems]
        yield name, [timer.ratio("auto", "tf32") for timer in timers]


def drawn(rounds, dtype=torch.float32, seeds=range(100)):
    """The time of torch's layer over ours, packed or padded, whichever is faster."""
    timing.BURST = 0.02
    for w in map(draw, seeds):
        ratios, ragged = [], w.lengths() is not None
        for train in MODES.values():
            p = problem(w, train, dtype)
            assert max(recurrent.errors(p, fused(p)).values()) < TOLERANCES[dtype], w
            packs = ragged and not (train and w.n > MAX_PACKED_STEPS)
            peers = {name: PEERS[name](p) for name in ["padded", "eager"][: 1 + packs]}
            timer = race(min(rounds, 3), ours=fused(p), **peers)
            ratios.append(min(timer.ratio(name, "ours") for name in peers))
        kind = f"{'ragged ' * ragged}{'bidirectional ' * (w.directions == 2)}{w.cell}"
        yield f"{w.batch}, {w.n}, {w.d}, {w.units}, {kind}", ratios


PARTS = {part.__name__: part for part in (floors, tf32, lengths, memories, encoders, drawn)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="float32", help="of `drawn`"
    )
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    result = {"format": 1, "machine": machine(CPU)}
    result["setting"] = {
        "dtype": args.dtype,
        "threads": torch.get_num_threads(),
        "isa": instruction_set(),
    }
    parts = PARTS | {"drawn": partial(drawn, dtype=getattr(torch, args.dtype))}
    for part in args.parts:
        for name, figures in parts[part](args.rounds):
            rounded = torch.tensor(figures, dtype=torch.float64).round(decimals=2).tolist()
            result.setdefault(part, {})[name] = rounded
            print(f"{part:9}{name:50}{rounded}", flush=True)
    if args.json:
        args.json.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
