"""The README's chart of what whole models gain. tables.py draws it along with the tables."""

from pathlib import Path

from matplotlib.figure import Figure
from recorded import checksum

PATH = Path(__file__).parents[1] / "docs/whole-models.png"
COLOURS = {"inference": "#1f77b4", "training": "#ff9f40"}
BAR = 0.38


def draw(result):
    models = [*dict.fromkeys(run["model"] for run in result["runs"])]
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    axes = figure.subplots()
    for offset, (mode, colour) in zip((-BAR / 2, BAR / 2), COLOURS.items(), strict=True):
        runs = [run for run in result["runs"] if run["mode"] == mode]
        places = [models.index(run["model"]) + offset for run in runs]
        bars = axes.bar(places, [run["speedup"] for run in runs], BAR, color=colour, label=mode)
        axes.bar_label(bars, fmt="{:.2f}×", padding=2, fontsize=9)
    axes.axhline(1, color="black", linestyle="--", linewidth=1, label="eager PyTorch")
    axes.set_xticks(range(len(models)), [name.replace(", ", ",\n") for name in models])
    axes.set(ylabel="speed-up", ylim=(0, 1.25 * max(run["speedup"] for run in result["runs"])))
    axes.set_title(f"Whole models in float32, on {result['cpu']} with {result['threads']} threads")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", ncols=3, frameon=False, borderaxespad=0)
    figure.savefig(PATH, dpi=110, metadata={"Source": checksum(result)})  # which a test checks
