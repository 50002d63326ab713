"""The table of docs/text.md. Usage: text_study.py FOLDER

FOLDER holds a folder for each name in DATA, with train, dev and test files. Each run takes one
thread, so its result does not depend on the number of cores.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch

from sase_fast.text import PRESETS, _datasets, train
from sase_fast.text._metrics import Metrics
from sase_fast.text._rows import Table

TEXTS = {"text": ["text"], "label": ["label"]}
DATA = {
    "sst2": TEXTS,
    "sst5": TEXTS,
    "blogs": TEXTS,
    "imdb": {"text": ["text"], "label": ["sentiment"]},
    "sick": {"text": ["sentence_A"], "pair": ["sentence_B"], "label": ["entailment_judgment"]},
}


class Row(NamedTuple):
    data: str
    preset: str
    changes: dict
    seeds: int = 3


class Result(NamedTuple):
    accuracy: float
    overlap: float | None


ROWS = [
    Row("sst2", "small", {}),
    Row("sst2", "small", {"penalty": 0.01}),
    Row("sst2", "small", {"penalty": 0.0}),
    Row("sst2", "small", {"penalty": 1.0}),
    Row("sst2", "small", {"hops": 1, "penalty": 0.0}),
    Row("sst2", "small", {"head": "pruned"}),
    Row("sst2", "small", {"pooling": "max"}),
    Row("sst5", "small", {}),
    Row("sst5", "small", {"penalty": 0.01}),
    Row("sick", "pairs", {}),
    Row("sick", "pairs", {"penalty": 0.01}),
    Row("sick", "snli", {}, seeds=1),
    Row("imdb", "small", {}, seeds=1),
    Row("imdb", "small", {"penalty": 0.5, "epochs": 8}, seeds=1),
    Row("imdb", "yelp", {}, seeds=1),
    Row("blogs", "small", {}, seeds=1),
    Row("blogs", "age", {}, seeds=1),
]


def read(path, columns=TEXTS):
    return _datasets.read(Table(Path(path)), columns)


def train_and_test(folder, row, seed):
    """The result on test, of the epoch that is best on dev."""
    torch.set_num_threads(1)
    data, dev, (texts, labels) = (
        read(next(Path(folder, row.data).glob(f"{part}.*")), DATA[row.data])
        for part in ("train", "dev", "test")
    )
    model = train(*data, replace(PRESETS[row.preset], **row.changes), dev=dev, seed=seed)
    metrics = Metrics(model)
    metrics.add(model._encode(texts), [model.labels.index(label) for label in labels])
    return Result(metrics.accuracy, metrics.overlap)


def line(row, results):
    percents = [100 * result.accuracy for result in results]
    flags = " ".join(f"--{name} {value}" for name, value in row.changes.items())
    cells = (
        row.data,
        f"`{row.preset}`" + (f" `{flags}`" if flags else ""),
        f"{mean(percents):.1f}",
        f"{min(percents):.1f}–{max(percents):.1f}" if len(results) > 1 else "",
        "" if results[0].overlap is None else f"{mean(result.overlap for result in results):.2f}",
    )
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    (folder,) = sys.argv[1:]
    print("| Data | Preset | Accuracy | Range | Overlap |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(torch.get_num_threads(), get_context("spawn")) as workers:
        runs = [
            [workers.submit(train_and_test, folder, row, seed) for seed in range(row.seeds)]
            for row in ROWS
        ]
        for row, seeds in zip(ROWS, runs, strict=True):
            print(line(row, [run.result() for run in seeds]), flush=True)
