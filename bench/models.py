"""Whole models in plain PyTorch, with the sizes and habits of public ones.

Each returns its loss first. `example(scale)` gives a batch with the usual number of tokens times
`scale`.
"""

import math

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


def _padded(batch, n, shortest):
    """A mask [batch, n] of lengths that fall evenly from n to that share of it."""
    lengths = (torch.linspace(1, shortest, batch) * n).ceil()
    return torch.arange(n) < lengths[:, None]


def _words(real, vocabulary=20_000):
    return torch.randint(1, vocabulary, real.shape) * real


def _over_real_tokens(rnn, x, lengths, hx=None):
    rnn.flatten_parameters()
    packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(rnn(packed, hx)[0], batch_first=True, total_length=x.size(1))[0]


def _penalty(a):
    return (a @ a.mT - torch.eye(a.size(1), device=a.device)).square().sum((1, 2)).mean()


class SentenceClassifier(nn.Module):
    """Lin et al. 2017, at the paper's sizes: a packed BiLSTM, 30 hops and the penalty."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20_000, 100)
        self.lstm = nn.LSTM(100, 300, batch_first=True, bidirectional=True)
        self.ws1, self.ws2 = nn.Linear(600, 350, bias=False), nn.Linear(350, 30, bias=False)
        self.head = nn.Sequential(
            nn.Dropout(), nn.Linear(30 * 600, 300), nn.ReLU(), nn.Linear(300, 5)
        )

    def forward(self, words, lengths, labels):
        h = _over_real_tokens(self.lstm, self.words(words), lengths)
        scores = self.ws2(torch.tanh(self.ws1(h))).transpose(1, 2)
        a = scores.masked_fill((words == 0)[:, None], -1e9).softmax(2)
        logits = self.head(torch.bmm(a, h).flatten(1))
        return functional.cross_entropy(logits, labels) + _penalty(a), logits

    def example(self, scale):
        real = _padded(32, int(200 * scale), shortest=0.1)[torch.randperm(32)]
        return _words(real), real.sum(1), torch.randint(5, (32,))


class _CodeAttention(nn.Module):
    def __init__(self, d, da, codes):
        super().__init__()
        self.hidden, self.codes = nn.Linear(d, da, bias=False), nn.Linear(da, codes, bias=False)
        self.out = nn.Linear(d, codes)

    def forward(self, h):
        a = functional.softmax(self.codes(torch.tanh(self.hidden(h))), 1).transpose(1, 2)
        return self.out.weight.mul(a @ h).sum(2).add(self.out.bias), a


class NoteCoder(nn.Module):
    """Long medical notes under a packed BiLSTM, with a hop for each of 8,921 codes.

    Its attention covers the padding too, and is handed back to the caller, who ignores it.
    """

    def __init__(self):
        super().__init__()
        self.words, self.dropout = nn.Embedding(20_000, 100), nn.Dropout(0.3)
        self.lstm = nn.LSTM(100, 256, bidirectional=True)
        self.attention = _CodeAttention(512, 256, 8921)

    def forward(self, words, lengths, targets):
        start = (torch.zeros(2, len(words), 256, device=words.device),) * 2
        h = _over_real_tokens(self.lstm, self.dropout(self.words(words)), lengths, start)
        logits, _ = self.attention(h)
        return functional.binary_cross_entropy_with_logits(logits, targets), logits

    def example(self, scale):
        real = _padded(4, int(2000 * scale), shortest=0.5)
        return _words(real), real.sum(1), (torch.rand(4, 8921) < 0.002).float()


class _AttentiveGru(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.gru = nn.GRU(features, 50, batch_first=True, bidirectional=True)
        self.hidden, self.context = nn.Linear(100, 100), nn.Linear(100, 1, bias=False)

    def forward(self, x, lengths):
        h = _over_real_tokens(self.gru, x, lengths)
        scores = self.context(torch.tanh(self.hidden(h))).squeeze(2)
        real = torch.arange(h.size(1), device=h.device) < lengths[:, None]
        a = scores.masked_fill(~real, float("-inf")).softmax(1)
        return (h * a.unsqueeze(2)).sum(1)


class DocumentClassifier(nn.Module):
    """Yang et al. 2016, at the paper's sizes: it pools words, and then sentences."""

    def __init__(self):
        super().__init__()
        self.words, self.dropout = nn.Embedding(20_000, 200), nn.Dropout(0.3)
        self.sentence, self.document = _AttentiveGru(200), _AttentiveGru(100)
        self.head = nn.Linear(100, 10)

    def forward(self, words, labels):
        lengths = (words != 0).sum(2)
        real = lengths > 0
        found = self.sentence(self.dropout(self.words(words[real])), lengths[real])
        sentences = found.new_zeros(*real.shape, 100).index_put((real,), found)
        logits = self.head(self.dropout(self.document(sentences, real.sum(1))))
        return functional.cross_entropy(logits, labels), logits

    def example(self, scale):
        sentences, n = _padded(64, 15, shortest=0.2), max(int(40 * scale), 2)
        lengths = torch.randint(n // 8 + 1, n + 1, (64, 15, 1)) * sentences[:, :, None]
        return _words(torch.arange(n) < lengths), torch.randint(10, (64,))


class StackedLstm(nn.Module):
    """Lin et al. again: two time-major layers that read the padding, and an added mask."""

    def __init__(self):
        super().__init__()
        self.words, self.dropout = nn.Embedding(20_000, 200), nn.Dropout(0.5)
        self.lstm = nn.LSTM(200, 300, 2, dropout=0.5, bidirectional=True)
        self.ws1, self.ws2 = nn.Linear(600, 350, bias=False), nn.Linear(350, 4, bias=False)
        self.hidden, self.head = nn.Linear(4 * 600, 300), nn.Linear(300, 5)

    def forward(self, words, labels):
        n, batch = words.shape
        start = (torch.zeros(4, batch, 300, device=words.device),) * 2
        h = self.lstm(self.dropout(self.words(words)), start)[0].transpose(0, 1).contiguous()
        scores = self.ws2(torch.tanh(self.ws1(self.dropout(h.view(-1, 600))))).view(batch, n, 4)
        scores = scores.transpose(1, 2).contiguous() + -10000 * (words.t() == 0)[:, None].float()
        a = functional.softmax(scores.view(-1, n), 1).view(batch, 4, n)
        m = torch.bmm(a, h).view(batch, -1)
        logits = self.head(self.dropout(torch.tanh(self.hidden(self.dropout(m)))))
        return functional.cross_entropy(logits, labels) + _penalty(a), logits

    def example(self, scale):
        real = _padded(32, int(100 * scale), shortest=0.2)
        return _words(real).t().contiguous(), torch.randint(5, (32,))


class _GatedScorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.content = nn.Sequential(nn.Linear(512, 256), nn.Tanh(), nn.Dropout(0.25))
        self.gate = nn.Sequential(nn.Linear(512, 256), nn.Sigmoid(), nn.Dropout(0.25))
        self.score = nn.Linear(256, 1)

    def forward(self, h):
        return self.score(self.content(h).mul(self.gate(h))), h


class GatedBag(nn.Module):
    """A slide as one bag of patches. Training also classifies the most and least attended ones,
    in a loop over the classes that reads the label."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1024, 512), nn.ReLU(), nn.Dropout(0.25), _GatedScorer())
        self.slide = nn.Linear(512, 2)
        self.instance = nn.ModuleList([nn.Linear(512, 2), nn.Linear(512, 2)])

    def _instance_loss(self, a, h, classifier):
        extremes = torch.cat([a[0].topk(8).indices, (-a[0]).topk(8).indices])
        targets = (torch.arange(16, device=h.device) < 8).long()
        return functional.cross_entropy(classifier(h.index_select(0, extremes)), targets)

    def forward(self, features, label):
        raw, h = self.net(features)
        raw = raw.transpose(1, 0)
        a, instance_loss = functional.softmax(raw, dim=1), 0.0
        if self.training:
            is_class = functional.one_hot(label, 2).squeeze()
            for i, classifier in enumerate(self.instance):
                if is_class[i].item() == 1:
                    instance_loss = instance_loss + self._instance_loss(a, h, classifier)
        logits = self.slide(torch.mm(a, h))
        return 0.7 * functional.cross_entropy(logits, label) + 0.3 * instance_loss, logits, raw

    def example(self, scale):
        return torch.randn(int(10_000 * scale), 1024), torch.ones(1, dtype=torch.long)


class DecayedBag(GatedBag):
    """The same after long weight decay, which leaves a fifth of its input weights denormal."""

    def __init__(self):
        super().__init__()
        weight = self.net[0].weight.data
        weight[torch.rand_like(weight) < 0.2] *= 1e-38


def _by_index(x, index, size, reduce):
    index, out = index[:, None].expand_as(x), x.new_zeros(size, x.size(1))
    if reduce == "sum":
        return out.scatter_add_(0, index, x)
    return out.scatter_reduce_(0, index, x, reduce, include_self=False)


class GraphPooler(nn.Module):
    """The nodes of 256 graphs in one tensor, pooled by a sorted index with scatter operations."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))
        self.head = nn.Linear(256, 2)

    def forward(self, x, index, labels):
        size = int(index.max()) + 1
        scores = self.gate(x)
        e = (scores - _by_index(scores.detach(), index, size, "amax").index_select(0, index)).exp()
        a = e / (_by_index(e, index, size, "sum") + 1e-16).index_select(0, index)
        logits = self.head(_by_index(a * x, index, size, "sum"))
        return functional.cross_entropy(logits, labels), logits

    def example(self, scale):
        nodes = torch.randint(1, int(200 * scale) + 2, (256,))
        x = torch.randn(int(nodes.sum()), 256, requires_grad=True)  # it comes from earlier layers
        return x, torch.arange(256).repeat_interleave(nodes), torch.randint(2, (256,))


class _Additive(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.hidden, self.query = nn.Linear(d, 200), nn.Linear(200, 1)

    def forward(self, h, real):
        e = torch.exp(self.query(torch.tanh(self.hidden(h)))) * real.unsqueeze(2)
        a = e / (e.sum(1, keepdim=True) + 1e-8)
        return torch.bmm(h.permute(0, 2, 1), a).squeeze(2)


class NewsRecommender(nn.Module):
    """Words are pooled into titles, and clicked titles into a user, who ranks five candidates."""

    def __init__(self):
        super().__init__()
        self.words, self.encoder = nn.Embedding(20_000, 300), nn.Conv1d(300, 400, 3, padding=1)
        self.title, self.user, self.dropout = _Additive(400), _Additive(400), nn.Dropout(0.2)

    def forward(self, words, real_words, real_clicks):
        h = self.encoder(self.dropout(self.words(words.flatten(0, 1))).mT).relu().mT
        titles = self.title(h, real_words.flatten(0, 1)).unflatten(0, words.shape[:2])
        candidates, clicked = titles[:, :5], titles[:, 5:]
        logits = (candidates @ self.user(clicked, real_clicks).unsqueeze(2)).squeeze(2)
        return -logits.log_softmax(1)[:, 0].mean(), logits

    def example(self, scale):
        clicks = math.ceil(50 * scale)
        shape = 16, 5 + clicks, 20
        real_words = torch.arange(20) < torch.randint(5, 21, (*shape[:2], 1))
        return torch.randint(20_000, shape), real_words.float(), _padded(16, clicks, 0.1).float()


class SpeechPooler(nn.Module):
    """Frames of a spectrogram under two convolutions, pooled into a rating of their quality."""

    def __init__(self):
        super().__init__()
        self.frames = nn.Sequential(
            nn.Conv1d(48, 128, 5, padding=2), nn.ReLU(), nn.Conv1d(128, 256, 1), nn.ReLU()
        )
        self.score = nn.Sequential(
            nn.Linear(256, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 1)
        )
        self.rating = nn.Linear(256, 1)

    def forward(self, spectrogram, lengths, ratings):
        h = self.frames(spectrogram).transpose(1, 2)
        scores = self.score(h).transpose(1, 2)
        real = torch.arange(h.size(1), device=h.device) < lengths[:, None]
        scores[~real.unsqueeze(1)] = float("-inf")
        predicted = self.rating(torch.bmm(scores.softmax(2), h).squeeze(1)).squeeze(1)
        return functional.mse_loss(predicted, ratings), predicted

    def example(self, scale):
        real = _padded(32, int(600 * scale), shortest=0.3)
        return torch.randn(32, 48, real.size(1)), real.sum(1), 1 + 4 * torch.rand(32)


class TransformerPooler(nn.Module):
    """Two transformer layers, which take nearly all of the time, and a pooling of their output."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
        self.words, self.encoder = nn.Embedding(20_000, 256), nn.TransformerEncoder(layer, 2)
        self.hidden, self.query = nn.Linear(256, 64), nn.Linear(64, 1)
        self.head = nn.Linear(256, 5)

    def forward(self, words, labels):
        h = self.encoder(self.words(words), src_key_padding_mask=words == 0)
        scores = self.query(functional.gelu(self.hidden(h)))
        a = scores.masked_fill((words == 0)[:, :, None], -1e9).softmax(1)
        logits = self.head((a * h).sum(1))
        return functional.cross_entropy(logits, labels), logits

    def example(self, scale):
        return _words(_padded(16, int(128 * scale), shortest=0.3)), torch.randint(5, (16,))


class TinyPooler(nn.Module):
    """One short sequence of 32 features, whose time is all PyTorch's overhead."""

    def __init__(self):
        super().__init__()
        self.score = nn.Sequential(nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 1))
        self.head = nn.Linear(32, 2)

    def forward(self, h, labels):
        logits = self.head((self.score(h).softmax(1) * h).sum(1))
        return functional.cross_entropy(logits, labels), logits

    def example(self, scale):
        return torch.randn(1, math.ceil(20 * scale) + 1, 32), torch.ones(1, dtype=torch.long)


MODELS = {
    "Sentence classifier, packed BiLSTM": SentenceClassifier,
    "Label attention, packed BiLSTM": NoteCoder,
    "Hierarchical BiGRU": DocumentClassifier,
    "Two LSTM layers, unpacked": StackedLstm,
    "Gated bag": GatedBag,
    "Gated bag, denormal weights": DecayedBag,
    "Graph pooling": GraphPooler,
    "News recommender": NewsRecommender,
    "Speech pooler": SpeechPooler,
    "Transformer": TransformerPooler,
    "Tiny model": TinyPooler,
}
