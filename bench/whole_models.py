"""Each model of models.py, eagerly and after sase_fast.optimize. Usage: OUT.json"""

import json
import sys
from pathlib import Path

import torch
from models import MODELS, GatedBag

import sase_fast
from sase_fast._profiler import comparison
from sase_fast._profiler.measure import machine


def cases():
    for name, make in MODELS.items():
        yield name, make, "auto"
        if make is GatedBag:
            yield f"{name}, tf32", make, "tf32"


def runs():
    for name, make, precision in cases():
        for mode in ("inference", "training"):
            torch.manual_seed(0)
            model, options = make(), {"train": mode == "training", "precision": precision}
            found = sase_fast.compare(model, *model.example(1), **options)
            print(name, found, sep="\n", flush=True)
            if not found.agrees:
                sys.exit(f"{name} differs from eager")
            run = {"model": name, "mode": mode, "error": max(found.errors.values())}
            yield run | {key: getattr(found, key) for key in ("eager_seconds", "speedup", "share")}


if __name__ == "__main__":
    comparison.ROUNDS = 21
    result = {"format": 1, "machine": machine(torch.device("cpu"))}
    result |= {"threads": torch.get_num_threads(), "runs": [*runs()]}
    Path(sys.argv[1]).write_text(json.dumps(result, indent=1) + "\n")
