"""The ablation table of docs/text.md. Usage: text_study.py TRAIN DEV TEST

The files have text and label columns. Accuracy and overlap are means of three seeds.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import torch

from sase_fast._profiler.timing import Contest
from sase_fast.text import Settings, _batches, _datasets, _training, train

VARIANTS = {
    "Fused, 4 hops, penalty 0.01, dense head": {},
    "Reference backend": {"backend": "reference"},
    "No penalty": {"penalty": 0.0},
    "Penalty 0.1": {"penalty": 0.1},
    "Penalty 1, as in the paper": {"penalty": 1.0},
    "One hop, no penalty": {"hops": 1, "penalty": 0.0},
    "Pruned head": {"head": "pruned"},
    "Max pooling": {"pooling": "max"},
}
SEEDS = range(3)
BASE = Settings(epochs=3)  # on sentences, dev accuracy has peaked by then


def read(path):
    return _datasets.read(Path(path), {"text": ["text"], "label": ["label"]}, quotes=True)


def trial(job):
    """Test accuracy, and the mean cosine between two different hops' attention."""
    changes, seed, data, dev, (texts, labels) = job
    torch.set_num_threads(1)
    backend = changes.pop("backend", "auto")
    model = train(
        *data, replace(BASE, **changes), dev=dev, seed=seed, backend=backend, progress=False
    )
    accuracy = sum(a == b for a, b in zip(model.predict(texts), labels, strict=True)) / len(labels)
    encoder = model.network.encoder
    if encoder.rows == 1:
        return accuracy, float("nan")

    def overlap(*batch):
        a = torch.nn.functional.normalize(encoder(*batch, return_attention=True)[1], dim=2)
        return (a @ a.mT)[:, ~torch.eye(encoder.rows, dtype=torch.bool)].mean(1)

    return accuracy, torch.cat(
        [x for _, x in model._run(model._encode(texts), overlap)]
    ).mean().item()


def step_times(texts, labels):
    """Seconds for a whole training step on 32 texts of median length."""
    contest, cpu = Contest(torch.device("cpu")), torch.device("cpu")
    for name, changes in VARIANTS.items():
        s = replace(BASE, **{k: v for k, v in changes.items() if k != "backend"})
        model = _training._untrained(texts, sorted(set(labels)), s, False, None)
        if "backend" in changes:
            model.network.encoder.pool.backend = changes["backend"]
        examples = model._encode(sorted(texts, key=len)[len(texts) // 2 :][:32])
        optimiser = _training.make_optimiser(model.network, s)

        def step(network=model.network, optimiser=optimiser, examples=examples, s=s):
            batch = list(_batches.collate(examples, list(range(len(examples))), cpu))
            _training.step(network, optimiser, batch, torch.arange(len(examples)) % 2, s)

        contest.enter(name, step)
    for name in [*VARIANTS] * 9:
        contest.sample(name)
    return {name: sorted(samples)[4] for name, samples in contest.samples.items()}


if __name__ == "__main__":
    files = [read(path) for path in sys.argv[1:]]
    seconds = step_times(*files[0])
    print("| | Accuracy | Range | Hop overlap | Step |\n|---|---|---|---|---|", flush=True)
    with ProcessPoolExecutor(torch.get_num_threads(), get_context("spawn")) as workers:
        results = workers.map(
            trial, [(v, seed, *files) for v in VARIANTS.values() for seed in SEEDS]
        )
        for name in VARIANTS:
            accuracy, overlap = torch.tensor([next(results) for _ in SEEDS]).t()
            spread = f"{100 * accuracy.min():.1f}–{100 * accuracy.max():.1f}"
            shown = "" if overlap.isnan().any() else f"{overlap.mean():.2f}"
            cells = (
                name,
                f"{100 * accuracy.mean():.1f}",
                spread,
                shown,
                f"{seconds[name] * 1e3:.1f} ms",
            )
            print("|", " | ".join(cells), "|", flush=True)
