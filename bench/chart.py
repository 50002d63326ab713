"""The README's chart of what whole models gain. tables.py draws it along with the tables."""

from pathlib import Path

from matplotlib.figure import Figure
from recorded import checksum

PATH = Path(__file__).parents[1] / "docs/whole-models.png"
COLOURS = {"inference": "#1f77b4", "training": "#ff9f40"}
BAR = 0.42


def draw(result):
    models = [*dict.fromkeys(run["model"] for run in result["runs"])]
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for offset, (mode, colour) in zip((-BAR / 2, BAR / 2), COLOURS.items(), strict=True):
        runs = [run for run in result["runs"] if run["mode"] == mode]
        places = [models.index(run["model"]) + offset for run in runs]
        bars = axes.barh(places, [run["speedup"] for run in runs], BAR, color=colour, label=mode)
        axes.bar_label(bars, fmt="{:.2f}×", padding=2, fontsize=8)
    axes.axvline(1, color="black", linestyle="--", linewidth=1, label="eager PyTorch")
    axes.set_yticks(range(len(models)), models)
    most = max(run["speedup"] for run in result["runs"])
    axes.set(xlabel="speed-up", xlim=(0, 1.1 * most), ylim=(len(models) - 0.5, -0.5))
    axes.set_title(
        f"Unedited models in float32, on {result['cpu']} with {result['threads']} threads"
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(PATH, dpi=110, metadata={"Source": checksum(result)})  # which a test checks
