"""Small models for `optimize` and `compare`, each with one habit of a public model."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


def scorer(activation=nn.Tanh):
    return nn.Sequential(nn.Linear(8, 5), activation(), nn.Linear(5, 1))


class Bag(nn.Module):
    """An input layer and a pooling."""

    def __init__(self, dropout=0.0, activation=nn.ReLU):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(6, 8), activation(), nn.Dropout(dropout))
        self.score, self.head = scorer(), nn.Linear(8, 3)

    def forward(self, x):
        h = self.first(x)
        return self.head((self.score(h).softmax(1) * h).sum(1))

    def example(self, n=7):
        return (torch.randn(4, n, 6),)


class ReadsInALoop(Bag):
    """Dynamo abandons its forward."""

    def forward(self, x):
        h = self.first(x)
        a, extra = self.score(h).softmax(1), 0
        for i in range(2):
            if a[i].argmax().item() >= 0:
                extra = extra + a[i].amax()
        return self.head((a * h).sum(1)) + extra


class ByIndex(Bag):
    def __init__(self):
        super().__init__()
        self.score = scorer(nn.GELU)

    def forward(self, x):
        h, index = self.first(x.flatten(0, 1)), torch.arange(len(x)).repeat_interleave(x.shape[1])
        e = self.score(h).exp()
        a = e / e.new_zeros(len(x), 1).index_add_(0, index, e)[index]
        return self.head(h.new_zeros(len(x), 8).index_add_(0, index, a * h))


class Packed(Bag):
    def __init__(self, cell=nn.LSTM):
        super().__init__()
        self.first = cell(6, 4, batch_first=True, bidirectional=True)

    def forward(self, x):
        self.first.flatten_parameters()
        lengths = torch.arange(len(x)) + x.shape[1] - len(x) + 1
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        h = pad_packed_sequence(self.first(packed)[0], batch_first=True)[0]
        s = self.score(h).masked_fill(
            torch.arange(h.shape[1])[:, None] >= lengths[:, None, None], -1e9
        )
        return self.head((s.softmax(1) * h).sum(1))


@torch.compiler.disable
def _fails_if(compiled):
    if compiled:
        raise IndexError("tuple index out of range")


class FailsWhenCompiled(Bag):
    """As Dynamo's own code does on some models: halfway through, and after side effects."""

    def __init__(self, from_batch=0):
        super().__init__()
        self.norm, self.calls, self.from_batch = nn.BatchNorm1d(7), 0, from_batch

    def forward(self, x):
        self.calls += 1
        x = self.norm(x + torch.rand(()))
        _fails_if(torch.compiler.is_compiling() and len(x) >= self.from_batch)
        return super().forward(x)


class PerChannel(Bag):
    def __init__(self):
        super().__init__()
        self.score = nn.Sequential(
            nn.Conv1d(6, 5, 1), nn.ReLU(), nn.BatchNorm1d(5), nn.Tanh(), nn.Conv1d(5, 6, 1)
        )

    def forward(self, x):
        return (x.mT * self.score(x.mT).softmax(2)).sum(2)
