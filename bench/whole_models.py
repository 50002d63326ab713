"""Each model of models.py, eagerly and under sase_fast_eager. Usage: OUT.json"""

import json
import sys
from pathlib import Path

import torch
from models import MODELS

import sase_fast
from sase_fast._profiler import comparison
from sase_fast._profiler.measure import machine


def runs():
    for name, make in MODELS.items():
        for mode in ("inference", "training"):
            torch.manual_seed(0)
            model = make()
            found = sase_fast.compare(model, *model.example(1), train=mode == "training")
            print(name, found, sep="\n", flush=True)
            if not found.agrees or not all(pooler.fused for pooler in found.poolers):
                sys.exit(f"{name} differs from eager, or is not fused")
            figures = "eager_seconds", "speedup", "share", "most_gain"
            run = {"model": name, "mode": mode, "error": max(found.errors.values())}
            yield run | {figure: getattr(found, figure) for figure in figures}


if __name__ == "__main__":
    comparison.ROUNDS = 21
    result = {"format": 1, "machine": machine(torch.device("cpu"))}
    result |= {"threads": torch.get_num_threads(), "runs": [*runs()]}
    Path(sys.argv[1]).write_text(json.dumps(result, indent=1) + "\n")
