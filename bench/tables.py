"""Writes the docs' tables, headline figures and chart from the results in bench/results.

Each goes between `<!-- NAME -->` and `<!-- end -->` on a page.
"""

import argparse
import re
from pathlib import Path
from statistics import geometric_mean

import chart
import text_commands
from recorded import load, name_new_results, read

from sase_fast._profiler.peers import OURS

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *(ROOT / f"docs/{name}.md" for name in ("performance", "precision", "text")),
]
MODES = {"forward": "inference", "train": "training"}
FASTEST = "fastest peer"
MANY_HOPS = 100


def table(rows):
    header, *body = ("| " + " | ".join(row) + " |" for row in rows)
    return "\n".join(["", header, "|---" * len(rows[0]) + "|", *body, ""])


def gain(ratio):
    """A loss is in bold."""
    return f"{ratio:.2f}×" if ratio >= 1 else f"**{ratio:.2f}×**"


def mean_against(peer, runs):
    each = [ratios(run).get(peer) for run in runs]
    return "" if None in each else gain(geometric_mean(each))


def ratios(run):
    found = {name: timing["ratio"] for name, timing in run["timings"].items() if name != OURS}
    # A pooling that ran against eager alone does not know the fastest. A dense LSTM or GRU has no
    # other peer in training.
    if len(found) > 1 or "cell" in run["workload"]:
        found[FASTEST] = min(found.values())
    return found


def real_share(run):
    return run["tokens"] / (run["workload"]["batch"] * run["workload"]["n"])


def dense(runs):
    return [run for run in runs if real_share(run) == 1]


def padded(runs):
    return [run for run in runs if real_share(run) < 1]


def timings(runs, with_mean=False):
    peers = [*dict.fromkeys(name for run in runs for name in run["timings"] if name != OURS)]
    peers.append(FASTEST)
    rows = [["Workload", "Mode", "ms", "Of peak", *peers]]
    for mode, title in MODES.items():
        these = [run for run in runs if run["mode"] == mode]
        for run in these:
            seconds = run["timings"][OURS]["seconds"]
            time = f"{seconds * 1e3:,.{0 if seconds > 0.01 else 2 if seconds > 1e-4 else 3}f}"
            gains = [mean_against(peer, [run]) for peer in peers]
            rows.append(
                [run["workload"]["name"], title, time, f"{run['share_of_peak']:.0%}", *gains]
            )
        if with_mean:
            rows.append(["*mean*", title, "", "", *(mean_against(peer, these) for peer in peers)])
    return table(rows)


def headline(forward, train):
    """Padded workloads get a row each, as one of them would decide any mean."""
    columns = [(runs, peer) for runs in (forward, train) for peer in ("eager", FASTEST)]
    rows = [
        ["Batch"]
        + [f"{MODES[runs[0]['mode']].capitalize()}, against {peer}" for runs, peer in columns],
        [f"Dense, mean of {len(dense(forward))} workloads"]
        + [mean_against(peer, dense(runs)) for runs, peer in columns],
        ["Dense, worst of them"]
        + [gain(min(ratios(run)[peer] for run in dense(runs))) for runs, peer in columns],
    ]
    for run in padded(forward):
        sizes = run["workload"]
        title = f"Padded to {sizes['n']:,} tokens, {real_share(run):.0%} of them real"
        cells = [
            mean_against(peer, [other for other in runs if other["workload"] == sizes])
            for runs, peer in columns
        ]
        rows.append([title, *cells])
    return table(rows)


def builds(result):
    header = [result["cpu"], "Mode", "Instruction set", "Linux wheel", "Windows wheel"]
    rows = [[*header, "Gain from 2 threads: Linux, Windows"]]
    for run in result["runs"]:
        times = [f"{run['time'][build]:.2f}" for build in ("wheel", "windows")]
        gains = [gain(run["gain"][build]) for build in ("local", "windows") if "gain" in run]
        rows.append([run["workload"], MODES[run["mode"]], run["isa"], *times, ", ".join(gains)])
    return table(rows)


def losses(runs):
    return sum(run["ratio"] < 1 for run in runs)


def by_mode(results):
    for result in results:
        for mode, title in MODES.items():
            yield result, title, [run for run in result["runs"] if run["mode"] == mode]


def hops(run):
    return int(re.findall(r"\d+", run["case"])[-1])


def random_shapes(results):
    header = "dtype", "CPU", "Mode", "Mean", "Losses", f"Losses at r ≥ {MANY_HOPS}", "Worst"
    rows = [[*header, "Worst shape: B, n, d, da, r"]]
    for result, mode, runs in by_mode(results):
        worst = min(runs, key=lambda run: run["ratio"])
        wide = [run for run in runs if hops(run) >= MANY_HOPS]
        mean = gain(geometric_mean(run["ratio"] for run in runs))
        counts = [f"{losses(some)} of {len(some)}" for some in (runs, wide)]
        where = result["setting"]["dtype"], result["cpu"], mode
        rows.append([*where, mean, *counts, gain(worst["ratio"]), worst["case"]])
    return table(rows)


def short_calls(result):
    """The result has our time over eager's, and every table has the inverse."""
    header = ["Call", "Function", "Module", "Function, training", "Module, training"]
    rows = [[name, *(gain(1 / float(x)) for x in row)] for name, row in result["rows"].items()]
    return table([header, *rows])


def tf32_workloads(results):
    names = [row["workload"] for row in results[0]["runs"][0]["workloads"]]
    rows = [["CPU", "Instructions", "Mode", *names, "Mean", "Error"]]
    for title, run in tf32_runs(results):
        gains = [row["ratio"] for row in run["workloads"]]
        error = f"{max(row['error'] for row in run['workloads']):.0e}"
        rows.append([*title, *map(gain, gains), gain(geometric_mean(gains)), error])
    return table(rows)


def tf32_shapes(results):
    rows = [["CPU", "Instructions", "Mode", "Shapes that use int16", "Mean", "Worst"]]
    for result in results:
        for title, run in tf32_runs([result]):
            gains = [row["ratio"] for row in run["drawn"]]
            count = f"{len(gains)} of {result['setting']['draws']}"
            rows.append([*title, count, gain(geometric_mean(gains)), gain(min(gains))])
    return table(rows)


def tf32_runs(results):
    for result in results:
        for run in result["runs"]:
            yield (result["cpu"], f"{run['isa']}, {run['products']}", MODES[run["mode"]]), run


def tf32_headline(result):
    best = [run for run in result["runs"] if run["isa"] == result["runs"][0]["isa"]]
    means = [
        f"{geometric_mean(row['ratio'] for row in run['workloads']):.1f}× in {MODES[run['mode']]}"
        for run in best
    ]
    error = max(row["error"] for run in best for row in run["workloads"])
    return f"{' and '.join(means)} on {result['cpu']}, with relative errors up to {error:.0e}"


def bfloat16_headline(results):
    means = [
        f"{mean_against(FASTEST, dense(runs))} in {mode}"
        for _, mode, runs in by_mode(results)
        if runs
    ]
    return f"{' and '.join(means)} on {results[0]['cpu']}"


def drawn_sizes(name, sizes):
    rows = [["dtype", "CPU", "Mode", "Mean", "Losses", "Worst", f"Worst size: {sizes}"]]
    for result in read(name), read(f"{name}-bfloat16"):
        for i, mode in enumerate(MODES.values()):
            gains = {case: both[i] for case, both in result["drawn"].items()}
            worst, lost = min(gains, key=gains.get), sum(ratio < 1 for ratio in gains.values())
            mean = gain(geometric_mean(gains.values()))
            where = result["setting"]["dtype"], result["cpu"], mode
            rows.append([*where, mean, f"{lost} of {len(gains)}", gain(gains[worst]), worst])
    return table(rows)


def recurrent_blocks():
    forward, train = read("cpu-recurrent-forward"), read("cpu-recurrent-train")
    runs, rest = forward["runs"] + train["runs"], read("cpu-recurrent")
    encoder = [[MODES[mode], *map(gain, gains)] for mode, gains in rest["encoders"].items()]
    floors = [
        [name, f"{floor:.2f}", *map(gain, rest["tf32"][name])]
        for name, floor in rest["floors"].items()
    ]
    lengths = [["Layer", "Mode", "Time", "Our MiB", "torch's MiB, padded"]]
    for name, ratio in rest["lengths"].items():
        (cell, mode), sizes = name.split(", "), rest["memories"][name]
        memories = [f"{short:,.0f} to {long:,.0f}" for short, long in (sizes[:2], sizes[2:])]
        lengths.append([cell.upper(), MODES[mode], f"{ratio:.1f}×", *memories])
    by_cell = {
        cell.lower(): timings([run for run in runs if run["workload"]["cell"] == cell], True)
        for cell in ("LSTM", "GRU")
    }
    packed = " and ".join(f"{row[1]} in {row[0]}" for row in encoder)
    return by_cell | {
        "recurrent-setting": setting(forward),
        "recurrent-floors": table(
            [["Workload", "Inference ÷ floor", "tf32, inference", "tf32, training"], *floors]
        ),
        "recurrent-lengths": table(lengths),
        "recurrent-random": drawn_sizes("cpu-recurrent", "B, n, features, units"),
        "encoder": table([[rest["cpu"], "Against packed", "Against padded"], *encoder]),
        "encoder-headline": f"{packed}, on {rest['cpu']} with {rest['setting']['threads']} threads",
    }


def whole_models(result):
    rows = [["Model", "Mode", "Eager, ms", "Share", "Speed-up", "Error"]]
    for run in result["runs"]:
        seconds = run["eager_seconds"]
        before = f"{seconds * 1e3:,.{0 if seconds > 0.01 else 2}f}", f"{run['share']:.0%}"
        rows.append(
            [run["model"], run["mode"], *before, gain(run["speedup"]), f"{run['error']:.0e}"]
        )
    return table(rows)


def memory_headline(result):
    run = max(result["runs"], key=lambda run: run["tokens"])
    ours, eager = (run["timings"][name]["extra_bytes"] / 2**20 for name in (OURS, "eager"))
    return (
        f"{ours:,.0f} MiB for {run['tokens']:,} tokens, where eager PyTorch needs {eager:,.0f} MiB"
    )


def versions(result):
    named = [name for name in result["machine"] if name not in ("cpu", "gpu")]
    return ", ".join(f"{name} {result['machine'][name]}" for name in named)


def setting(result):
    run = result["runs"][0]
    hardware = f"{result['cpu']} ({run['instruction_set']}, {run['threads']} threads)"
    return f"{run['dtype']} on {hardware}"


def may_be_published(gpu):
    """Not unless the tests passed on that card."""
    tests = {job["status"] for job in gpu.get("jobs", []) if "::" in job["job"]}
    return gpu["runs"] and not gpu["rehearsal"] and tests - {"skipped"} == {"passed"}


def gpu_blocks():
    if not may_be_published(gpu := load("gpu")):
        raise SystemExit("bench/results/gpu.json has tests that did not pass, or no timings")
    card, found = gpu["machine"]["gpu"], {}
    for dtype in dict.fromkeys(run["dtype"] for run in gpu["runs"]):
        runs = [run for run in gpu["runs"] if run["dtype"] == dtype]
        found[f"gpu-{dtype}"] = timings(runs, with_mean=True)
        means = (mean_against("eager", [r for r in runs if r["mode"] == mode]) for mode in MODES)
        found[f"gpu-{dtype}-headline"] = "{} in inference and {} in training".format(*means)
    return found | {"gpu-setting": f"{card}, with {versions(gpu)}"}


def blocks():
    forward, train, models = read("cpu-forward"), read("cpu-train"), read("cpu-models")
    short, scaling, runs = read("cpu-short"), read("cpu-scaling"), forward["runs"] + train["runs"]
    bfloat16 = read("cpu-drawn-bfloat16"), read("cpu-drawn-amx")
    tf32 = read("cpu-tf32"), read("cpu-tf32-no-vnni"), read("cpu-tf32-avx-vnni")
    native = read("cpu-bfloat16-forward"), read("cpu-bfloat16-train")
    text = read("cpu-text")
    return (
        recurrent_blocks()
        | gpu_blocks()
        | {
            "models": whole_models(models),
            "linear-random": drawn_sizes("cpu-linear", "tokens, in, out"),
            "models-setting": f"{models['cpu']} with {models['threads']} threads",
            "setting": setting(forward),
            "versions": versions(forward),
            "headline": headline(forward["runs"], train["runs"]),
            "dense": timings(dense(runs), with_mean=True),
            "padded": timings(padded(runs)),
            "random": random_shapes([read("cpu-drawn"), *bfloat16]),
            "bfloat16": timings(dense(native[0]["runs"] + native[1]["runs"]), with_mean=True),
            "bfloat16-setting": setting(native[0]),
            "bfloat16-headline": bfloat16_headline(native),
            "short": short_calls(short),
            "short-cpu": short["cpu"],
            "scaling": table([["", scaling["cpu"]], *scaling["rows"].items()]),
            "tf32": tf32_workloads(tf32),
            "tf32-random": tf32_shapes(tf32),
            "tf32-headline": tf32_headline(tf32[0]),
            "memory-headline": memory_headline(read("cpu-length")),
            "builds": builds(read("cpu-builds")),
            "text-speed": table(list(text_commands.rows(text["runs"]))),
            "text-speed-setting": f"{text['cpu']} with {text['cores']} cores",
        }
    )


def pages():
    """Each page's text, with its figures brought up to date."""
    current, marked = blocks(), re.compile(r"(?s)(<!-- ([\w-]+) -->).*?(<!-- end -->)")
    return {
        page: marked.sub(lambda m: m[1] + current[m[2]] + m[3], page.read_text(encoding="utf-8"))
        for page in PAGES
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", help="the generation of the CPU behind new results, as 'Zen 4'")
    if cpu := parser.parse_args().cpu:
        name_new_results(cpu)
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
    chart.draw(read("cpu-models"))
