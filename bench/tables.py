"""Writes the docs' tables of speed from the results in bench/results."""

import json
import re
from pathlib import Path
from statistics import geometric_mean

from sase_fast._profiler.peers import OURS
from sase_fast._profiler.workloads import HEADLINE

RESULTS = Path(__file__).parent / "results"
PAGES = [
    Path(__file__).parents[1] / f"docs/{name}.md"
    for name in ("performance", "precision", "compile-backend")
]


def table(rows):
    header, *body = ("| " + " | ".join(row) + " |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def timings(runs):
    names = [*dict.fromkeys(name for run in runs for name in run["timings"] if name != OURS)]
    rows = [["Workload", "Mode", "ms", "Of peak", *names, "Fastest peer"]]
    for mode in ("forward", "train"):
        headline = []
        for run in (run for run in runs if run["mode"] == mode):
            ratios = {name: t["ratio"] for name, t in run["timings"].items() if name != OURS}
            name = run["workload"]["name"]
            if len(ratios) > 1:  # a run against eager alone does not know the fastest
                ratios["fastest"] = min(ratios.values())
            headline += [ratios] * (name in HEADLINE)
            cells = [cell([ratios], peer) for peer in (*names, "fastest")]
            seconds = run["timings"][OURS]["seconds"]
            time = f"{seconds * 1e3:,.{0 if seconds > 0.01 else 2}f}"
            rows.append([name, mode, time, f"{run['share_of_peak']:.0%}", *cells])
        if len(headline) < len(HEADLINE):
            continue
        rows.append(
            [
                "*headline mean*",
                mode,
                "",
                "",
                *(cell(headline, peer) for peer in (*names, "fastest")),
            ]
        )
    return table(rows)


def cell(runs, peer):
    if not runs or not all(peer in ratios for ratios in runs):
        return ""
    ratio = geometric_mean(ratios[peer] for ratios in runs)
    return f"{ratio:.2f}×" if ratio >= 1 else f"**{ratio:.2f}×**"


def drawn(*results):
    rows = [
        ["dtype", "CPU", "Mode", "Cases", "Geometric mean", "Losses", "Worst", "Its B, n, d, da, r"]
    ]
    for result in results:
        for mode in ("forward", "train"):
            runs = [run for run in result["runs"] if run["mode"] == mode]
            worst = min(runs, key=lambda run: run["ratio"])
            losses = sum(run["ratio"] < 1 for run in runs)
            counts = [str(len(runs)), cell(runs, "ratio"), str(losses)]
            where = result["setting"]["dtype"], result["machine"]["cpu"]
            rows.append([*where, mode, *counts, cell([worst], "ratio"), worst["case"]])
    return table(rows)


def short_calls(result):
    header = ["Call", "Function", "Module", "Function, training", "Module, training"]
    marked = {
        name: [f"**{x}**" if float(x) > 1 else x for x in row]
        for name, row in result["rows"].items()
    }
    return table([header, *([name, *row] for name, row in marked.items())])


def rounded(*results):
    names = [row["workload"] for row in results[0]["runs"][0]["workloads"]]
    about_drawn = "Drawn sizes", "Their mean", "Worst"
    rows = [["CPU", "Products", "Mode", *names, "Mean", "Error", *about_drawn]]
    for result in results:
        for run in result["runs"]:
            title = result["machine"]["cpu"], f"{run['isa']}, {run['products']}", run["mode"]
            fixed, sizes = run["workloads"], run["drawn"]
            gains = [*(cell([row], "ratio") for row in fixed), cell(fixed, "ratio")]
            error = f"{max(row['error'] for row in fixed):.0e}"
            count = f"{len(sizes)} of {result['setting']['draws']}"
            worst = min(sizes, key=lambda row: row["ratio"])
            rows.append(
                [*title, *gains, error, count, cell(sizes, "ratio"), cell([worst], "ratio")]
            )
    return table(rows)


def whole_models(result):
    rows = [["Model", "Mode", "Eager, ms", "Pooling's share", "Most gain", "Gain", "Error"]]
    for run in result["runs"]:
        before = f"{run['eager_seconds'] * 1e3:,.0f}", f"{run['share']:.0%}"
        gains = cell([run], "most_gain"), cell([run], "speedup")
        rows.append([run["model"], run["mode"], *before, *gains, f"{run['error']:.0e}"])
    machine = result["machine"]
    where = f"torch {machine['torch']} on {machine['cpu']}, {result['threads']} threads"
    return f"{table(rows)}\n\nMeasured in float32 with {where}."


def read(name):
    return json.loads((RESULTS / f"{name}.json").read_bytes())


def setting(result):
    run = result["runs"][0]
    facts = ", ".join(f"{name} {value}" for name, value in result["machine"].items())
    cpu = f", {run['instruction_set']}, {run['threads']} threads" if run["device"] == "cpu" else ""
    return f"Measured in {run['dtype']} with {facts}{cpu}."


def may_be_published(gpu):
    """Not if a test went wrong on that card."""
    tests = {job["status"] for job in gpu.get("jobs", []) if "::" in job["job"]}
    return gpu["runs"] and not gpu["rehearsal"] and not tests & {"failed", "crashed", "timed out"}


def pages():
    """Each page's text, with its tables brought up to date."""
    forward = read("cpu-forward")
    blocks = {
        "cpu": f"{setting(forward)}\n\n{timings(forward['runs'] + read('cpu-train')['runs'])}",
        "drawn": drawn(read("cpu-drawn"), read("cpu-drawn-bfloat16"), read("cpu-drawn-amx")),
        "tf32": rounded(read("cpu-tf32"), read("cpu-tf32-avx-vnni")),
        "models": whole_models(read("cpu-models")),
        "short": short_calls(read("cpu-short")),
        "scaling": table([["", "Measured"], *read("cpu-scaling")["rows"].items()]),
    }
    if (RESULTS / "gpu.json").exists() and may_be_published(gpu := read("gpu")):
        parts = []
        for dtype in dict.fromkeys(run["dtype"] for run in gpu["runs"]):
            runs = [run for run in gpu["runs"] if run["dtype"] == dtype]
            parts += setting(gpu | {"runs": runs}), timings(runs)
        blocks["gpu"] = "\n\n".join(parts)
    texts = {page: page.read_text(encoding="utf-8") for page in PAGES}
    for page in PAGES:
        for name, block in blocks.items():
            marked = rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)"
            texts[page] = re.sub(marked, rf"\g<1>{block}\n\2", texts[page], count=1)
    return texts


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
