"""Five whole models, in plain PyTorch and with no word of sase-fast. Each returns its loss first.

`example(scale)` gives a batch whose number of tokens is the usual one times `scale`.
"""

import math

import torch
from torch import nn
from torch.nn import functional


def _padded(batch, n, shortest):
    """A mask [batch, n] of lengths that fall evenly from n to that share of it."""
    lengths = (torch.linspace(1, shortest, batch) * n).ceil()
    return torch.arange(n) < lengths[:, None]


class SentenceClassifier(nn.Module):
    """Lin et al. 2017, at the paper's sizes: a BiLSTM, 30 hops and the penalty."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20_000, 100)
        self.lstm = nn.LSTM(100, 300, batch_first=True, bidirectional=True)
        self.ws1, self.ws2 = nn.Linear(600, 350, bias=False), nn.Linear(350, 30, bias=False)
        self.head = nn.Sequential(
            nn.Dropout(), nn.Linear(30 * 600, 300), nn.ReLU(), nn.Linear(300, 5)
        )

    def forward(self, words, real, labels):
        h = self.lstm(self.words(words))[0]
        scores = self.ws2(torch.tanh(self.ws1(h))).transpose(1, 2)
        a = scores.masked_fill(~real[:, None], -1e9).softmax(2)
        logits = self.head(torch.bmm(a, h).flatten(1))
        penalty = (a @ a.mT - torch.eye(30, device=a.device)).square().sum((1, 2)).mean()
        return functional.cross_entropy(logits, labels) + penalty, logits

    def example(self, scale):
        real = _padded(32, int(100 * scale), shortest=0.2)
        return torch.randint(20_000, real.shape), real, torch.randint(5, (32,))


class GatedBag(nn.Module):
    """A slide as one bag of patches. The most and least attended ones are classified too."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Sequential(nn.Linear(1024, 512), nn.ReLU(), nn.Dropout(0.25))
        self.content = nn.Sequential(nn.Linear(512, 256), nn.Tanh(), nn.Dropout(0.25))
        self.gate = nn.Sequential(nn.Linear(512, 256), nn.Sigmoid(), nn.Dropout(0.25))
        self.score, self.slide, self.instance = (
            nn.Linear(*io) for io in ((256, 1), (512, 2), (512, 2))
        )

    def forward(self, features, label):
        h = self.patches(features)
        raw = self.score(self.content(h) * self.gate(h)).t()
        a = functional.softmax(raw, dim=1)
        extremes = torch.cat([a[0].topk(8).indices, (-a[0]).topk(8).indices])
        targets = (torch.arange(16, device=h.device) < 8).long()
        instance_loss = functional.cross_entropy(self.instance(h[extremes]), targets)
        logits = self.slide(torch.mm(a, h))
        return 0.7 * functional.cross_entropy(logits, label) + 0.3 * instance_loss, logits, raw

    def example(self, scale):
        return torch.randn(int(10_000 * scale), 1024), torch.ones(1, dtype=torch.long)


class LabelAttention(nn.Module):
    """A medical note under a convolution, with a hop and a classifier for each of 2,000 codes."""

    def __init__(self):
        super().__init__()
        self.words, self.encoder = nn.Embedding(20_000, 100), nn.Conv1d(100, 512, 5, padding=2)
        self.hidden, self.codes = nn.Linear(512, 256, bias=False), nn.Linear(256, 2000, bias=False)
        self.out = nn.Linear(512, 2000)

    def forward(self, words, targets):
        h = self.encoder(self.words(words).mT).relu().mT
        a = functional.softmax(self.codes(torch.tanh(self.hidden(h))), 1).transpose(1, 2)
        logits = (self.out.weight * (a @ h)).sum(2) + self.out.bias
        return functional.binary_cross_entropy_with_logits(logits, targets), logits

    def example(self, scale):
        return torch.randint(20_000, (4, int(2000 * scale))), (torch.rand(4, 2000) < 0.01).float()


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


MODELS = {
    "Sentence classifier": SentenceClassifier,
    "Gated bag, instance loss": GatedBag,
    "Label attention": LabelAttention,
    "News recommender": NewsRecommender,
    "Speech pooler": SpeechPooler,
}
