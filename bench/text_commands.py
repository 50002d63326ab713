"""The text commands against another release. Usage: text_commands.py FOLDER OTHER [--json FILE]

FOLDER holds sst2/ and imdb/, as for text_study.py. OTHER is a folder into which the other release
was installed, with `pip install --no-deps --target OTHER`. Each command is a process of its own,
with default settings, and the two releases take turns.
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from text_study import DATA, read

import sase_fast

SENTENCES = 50_000


def start(release, scratch, *arguments, **pipes):
    environment = os.environ | ({"PYTHONPATH": str(release)} if release else {})
    command = sys.executable, "-m", "sase_fast", *map(str, arguments)
    return subprocess.Popen(command, cwd=scratch, env=environment, text=True, **pipes)


def train(release, scratch, folder, seed):
    """Seconds for an epoch, with its dev set and its saves, and for the whole command."""
    files = [next(folder.glob(f"{part}.*")) for part in ("train", "dev", "test")]
    label, began = ("--label-column", *DATA[folder.name]["label"]), time.perf_counter()
    arguments = files[0], "--dev", files[1], *label, "--seed", seed, "--out", folder.name
    with start(release, scratch, "train", *arguments, stderr=subprocess.PIPE) as run:
        ends = [time.perf_counter() for line in run.stderr if line.startswith("epoch")]
    whole = time.perf_counter() - began
    assert run.returncode == 0
    arguments = folder.name, files[2], "--json"
    with start(release, scratch, "evaluate", *arguments, stdout=subprocess.PIPE) as run:
        accuracy = json.load(run.stdout)["accuracy"]
    return {"epoch": (ends[-1] - ends[0]) / (len(ends) - 1), "train": whole, "accuracy": accuracy}


def predict(release, scratch, file):
    began = time.perf_counter()
    with start(release, scratch, "predict", "sst2", file, stdout=subprocess.DEVNULL) as run:
        pass
    assert run.returncode == 0
    return time.perf_counter() - began


def measure(data, other, seeds, scratch):
    sentences = scratch / "sentences.txt"
    texts, _ = read(next(data.glob("sst2/train.*")))
    sentences.write_text("\n".join(islice(cycle(texts), SENTENCES)), "utf-8")
    runs = []
    for seed in range(seeds):
        for name in ("sst2", "imdb"):
            for side, release in (("other", other), ("ours", None))[:: -1 if seed % 2 else 1]:
                (own := scratch / f"{side}-{seed}").mkdir(exist_ok=True)
                run = {"data": name, "seed": seed, "release": side}
                run |= train(release, own, data / name, seed)
                if name == "sst2":
                    run["predict"] = predict(release, own, sentences)
                print(run, file=sys.stderr)
                runs.append(run)
    return runs


def rows(runs):
    """A table. A gain is the median over seeds of the ratio between neighbouring runs."""
    yield ["Time", "0.1.0", "Now", "Gain", "Accuracy, 0.1.0", "Accuracy, now"]
    for title, name, field in (
        ("An epoch on SST-2", "sst2", "epoch"),
        ("An epoch on IMDb", "imdb", "epoch"),
        ("`train` on SST-2, whole", "sst2", "train"),
        ("`train` on IMDb, whole", "imdb", "train"),
        (f"`predict` on {SENTENCES:,} sentences, whole", "sst2", "predict"),
    ):
        sides = [
            [run for run in runs if (run["data"], run["release"]) == (name, side)]
            for side in ("other", "ours")
        ]
        times = [f"{median(run[field] for run in side):.2f} s" for side in sides]
        gain = median(old[field] / new[field] for old, new in zip(*sides, strict=True))
        percents = [[100 * run["accuracy"] for run in side] for side in sides]
        ranges = [f"{min(p):.1f}–{max(p):.1f}" if field == "epoch" else "" for p in percents]
        yield [title, *times, f"{gain:.2f}×", *ranges]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("other", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--json", type=Path)
    given = parser.parse_args()
    compileall.compile_dir(sase_fast.__path__[0], quiet=1)  # as pip has done for the other
    with tempfile.TemporaryDirectory() as scratch:
        runs = measure(given.folder.resolve(), given.other.resolve(), given.seeds, Path(scratch))
    print("\n".join(" | ".join(row) for row in rows(runs)))
    if given.json:
        result = {"cores": os.cpu_count(), "runs": runs}
        given.json.write_text(json.dumps(result, indent=1) + "\n")
