"""Swaps a hand-written pooling layer for the fused one, on the lines of a text file.

python examples/swap_bilstm.py README.md
"""

import statistics
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

from sase_fast import StructuredSelfAttention


class HandWritten(nn.Module):
    def __init__(self, d, da, r):
        super().__init__()
        self.ws1, self.ws2 = nn.Linear(d, da, bias=False), nn.Linear(da, r, bias=False)

    def forward(self, h, mask):
        scores = self.ws2(self.ws1(h).tanh()).masked_fill(~mask[:, :, None], -torch.inf)
        return scores.softmax(1).mT @ h


def hidden_states(lines):
    """Batches of 32 lines through an untrained BiLSTM of the paper's size."""
    vocabulary = {}
    rows = [[vocabulary.setdefault(word, len(vocabulary)) for word in line] for line in lines]
    embedding, lstm = nn.Embedding(len(vocabulary), 100), nn.LSTM(100, 300, bidirectional=True)
    for start in range(0, len(rows), 32):
        with torch.no_grad():
            words = [embedding(torch.tensor(row)) for row in rows[start : start + 32]]
            packed = lstm(pack_sequence(words, enforce_sorted=False))[0]
            h, lengths = pad_packed_sequence(packed, batch_first=True)
        yield h.contiguous().requires_grad_(), torch.arange(h.shape[1]) < lengths[:, None]


def step(pool, h, mask):
    start = time.perf_counter()
    m = pool(h, mask)
    middle = time.perf_counter()
    grads = torch.autograd.grad(m.square().sum(), [h, *pool.parameters()])
    return (m.detach(), *grads), middle - start, time.perf_counter() - start


def main(path):
    text = Path(path).read_text(encoding="utf-8-sig")
    lines = [words for line in text.lower().splitlines() if (words := line.split())]
    if not lines:
        sys.exit(f"{path} has no text")
    torch.manual_seed(0)
    before = HandWritten(600, 350, 30)
    nn.init.normal_(before.ws2.weight)  # so that attention is peaked, as after training
    after = StructuredSelfAttention.from_linears(before.ws1, before.ws2)  # the swap

    gaps, forward, both = [], [], []
    for h, mask in hidden_states(lines):
        (old, *slow), (new, *fast) = step(before, h, mask), step(after, h, mask)
        pairs = zip(old, new, strict=True)
        gaps.append([(a - b).abs().max() / a.abs().max().clamp(min=1e-6) for a, b in pairs])
        forward.append(slow[0] / fast[0])
        both.append(slow[1] / fast[1])
    print(f"{len(lines)} lines, {sum(map(len, lines))} words")
    for name, gap in zip(["M", "dh", "dws1", "dws2"], torch.tensor(gaps).amax(0), strict=True):
        print(f"largest relative difference in {name}: {gap:.1e}")
    print(f"speed-up of the pooling, forward: {statistics.median(forward):.1f}x")
    print(f"speed-up of the pooling, forward and backward: {statistics.median(both):.1f}x")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
