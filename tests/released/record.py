"""Stores what a release writes, for later releases to open: `record.py FOLDER`.

Run it with that release installed, on the oldest torch that it supports: torch opens programs that
an older torch exported, but not the other way round.
"""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import surface
import torch
import uses

import sase_fast
from sase_fast import StreamingPool, StructuredSelfAttention, text

BENCH = Path(__file__).resolve().parents[2] / "bench"
SIZES = {"embedding_dim": 3, "lstm_units": 2, "attention_dim": 3, "hops": 2, "hidden_units": 3}
SMALL = text.Settings(**SIZES, epochs=2)
PRUNED = text.Settings(**SIZES, head="pruned", row_units=2, column_units=1)


def pooler(**options):
    pool = StructuredSelfAttention(6, 5, 4, bias=True, gated=True, **options)
    torch.nn.init.normal_(pool.ws2.weight)
    return pool


def half_filled(dtype, chunks):
    stream = StreamingPool(pooler(dtype=dtype), return_penalty=True)
    with torch.no_grad():
        for chunk in uses.tokens(3, chunks).to(dtype).split(1, dim=1):
            stream.update(chunk, lengths=[1, 0, 1])
    return stream


class Padded(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.pool, self.kind = pooler(), kind

    def forward(self, h, given):
        return self.pool(h, **{self.kind: given}, **uses.EVERY_OUTPUT)


def export(kind, path):
    example = uses.padded(kind, 7, 3, 4)
    axes = [example[0].dim() - 1, example[1].dim()]
    shapes = [dict.fromkeys(range(count), torch.export.Dim.DYNAMIC) for count in axes]
    with torch.set_grad_enabled(kind != "lengths"):  # one that saves nothing for backward
        program = torch.export.export(Padded(kind), example, dynamic_shapes=shapes)
    for node in program.graph.nodes:  # these name files on the recording machine
        node.meta.pop("stack_trace", None)
    torch.export.save(program, path)


def traced(model):
    graph = torch.fx.symbolic_trace(model)
    for node in graph.graph.nodes:
        node.meta.clear()
    return graph


class WithFunction(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2 = (torch.nn.Parameter(torch.randn(size)) for size in ((5, 6), (4, 5)))

    def forward(self, h, mask):
        return sase_fast.attention_pool(h, self.w1, self.w2, mask=mask, **uses.EVERY_OUTPUT)


def tuning_file(folder):
    """As `sase-fast tune --save` writes it. No GPU is needed for the format."""
    from sase_fast.kernels import tiles
    from sase_fast.kernels.launch import tuning

    rows = {kind: row._replace(stages=2) for kind, row in tiles.table_for(90).items()}
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
        path = tuning.save(uses.CARD, tuning.Tuning(rows, tiles.Thresholds(123, 45)))
        shutil.copytree(cache, folder / "cache")
        assert path.is_relative_to(cache)


def found_pooler():
    weight = torch.ones(6, 6)
    (found,) = sase_fast.find_poolers(
        lambda h: ((h @ weight).tanh() @ weight).softmax(1).mT @ h, uses.tokens()
    )
    return type(found)(**vars(found) | {"file": "model.py"})


def run(*arguments, folder):
    subprocess.run([sys.executable, "-m", *arguments], check=True, cwd=folder)


def benchmark_baseline(folder):
    options = "--shrink", "--rounds=1", "-k", "ragged or gated", "--benchmark-json=baseline.json"
    run("pytest", BENCH, "-p", "no:cacheprovider", *options, folder=folder)
    baseline = json.loads((folder / "baseline.json").read_bytes())
    baseline["machine_info"] = {"sase_fast": baseline["machine_info"]["sase_fast"]}
    del baseline["commit_info"]
    for benchmark in baseline["benchmarks"]:
        del benchmark["stats"]["data"]  # thousands of timings that nothing reads
    (folder / "baseline.json").write_text(json.dumps(baseline, indent=1) + "\n")


def main(folder):
    folder.mkdir()
    torch.manual_seed(0)
    model = text.train(["a warm film", "dull film"] * 4, ["good", "bad"] * 4, settings=SMALL)
    objects = {
        "module": pooler(activation="relu", hidden_dropout=0.25, recompute=True),
        "stream": half_filled(torch.float32, 35),  # some merged, and some waiting
        "stream-16": half_filled(torch.bfloat16, 2),
        "encoder": text.Encoder(5, SMALL),
        "classifier": text.Classifier(5, 3, PRUNED),
        "pair-classifier": text.PairClassifier(5, 3, SMALL),
        "text-model": model,
        "settings": PRUNED,
        "heatmap": model.heatmap(uses.TEXTS[:1]),
        "pooler": found_pooler(),
        "fx-module": traced(Padded("mask")),
        "fx-function": traced(WithFunction()),
    }
    for name, value in objects.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))
    torch.save(objects["module"].state_dict(), folder / "state_dict.pt")
    model.save(folder / "text-model")

    answers = {name: use(objects[name]) for name, use in uses.PICKLES.items()}
    for kind in ("mask", "lengths", "cu_seqlens"):
        export(kind, folder / f"{kind}.pt2")
        answers[kind] = uses.program(torch.export.load(folder / f"{kind}.pt2").module(), kind)
    torch.save(answers, folder / "answers.pt")

    sizes = "--batch=2", "--length=9", "--input-dim=8", "--attention-dim=8", "--hops=2"
    options = "--train", "--rounds=2", "--json=profile.json"
    run("sase_fast", "profile", *sizes, *options, folder=folder)
    benchmark_baseline(folder)
    tuning_file(folder)
    (folder / "surface.json").write_text(json.dumps(surface.describe(), indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
