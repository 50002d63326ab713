"""Measurements as tables and plots."""

import statistics
from pathlib import Path

from rich.console import Console
from rich.table import Table

from .._files import replacing
from .measure import Record
from .peers import OURS
from .timing import format_seconds


def _spread(samples: list[float]) -> str:
    if len(samples) < 2:
        return ""
    low, middle, high = statistics.quantiles(samples, method="inclusive")
    return f"±{(high - low) / 2 / middle:.0%}"


def _sizes(w: Record, *shown: str) -> str:
    """With `shown` of the batch's two sizes."""
    names = *shown, *(("d", "units") if "cell" in w else ("d", "da", "r"))
    sizes = " ".join(f"{'B' if name == 'batch' else name}={w[name]}" for name in names)
    if "cell" in w:
        return f"{'bidirectional ' * (w['directions'] == 2)}{w['cell']}, {sizes}"
    sizes += {"relu": ", ReLU", "gelu": ", GELU"}.get(w["activation"], "")
    return sizes + (", channels-first" if w["channels_first"] else "")


def show(console: Console, record: Record) -> None:
    w, isa = record["workload"], record["instruction_set"]
    sizes = _sizes(w, "batch", "n")
    real = record["tokens"] / (w["batch"] * w["n"])
    console.print(f"{w['name']}: {sizes}, {real:.0%} real tokens, {record['mode']}", style="bold")
    backend = f"{record['backend']} ({isa})" if isa else record["backend"]
    threads = f", threads: {record['threads']}" if record["device"] == "cpu" else ""
    console.print(f"backend: {backend}, {record['dtype']} on {record['device']}{threads}")
    console.print(f"route: {record['route']['name']}, as {record['route']['reason']}")
    console.print(f"large products: {record['products']}")
    if record["precision"] == "tf32" and record["device"] == "cpu":
        console.print("precision: tf32, against peers and a peak that are not rounded")

    table = Table("", box=None, header_style="dim")
    for title in ("median", "spread", "tokens/s", "extra memory", f"÷ {OURS}"):
        table.add_column(title, justify="right")
    for name, timing in record["timings"].items():
        extra = timing["extra_bytes"]
        table.add_row(
            name,
            format_seconds(timing["seconds"]),
            _spread(timing["samples"]),
            f"{record['tokens'] / timing['seconds']:,.0f}",
            "" if extra is None else f"{extra / 2**20:,.1f} MiB",
            f"{timing['ratio']:.2f}×",
        )
    console.print(table)
    rate = f"{record['flops'] / record['timings'][OURS]['seconds'] / 1e9:,.1f} GFLOP/s"
    share = record["share_of_peak"]
    console.print(rate + (f", {share:.0%} of this machine's measured peak" if share else ""))
    errors = ", ".join(f"{name} {error:.1e}" for name, error in record["errors"].items())
    console.print(f"relative error against the float64 reference: {errors}")
    for name, reason in record["skipped"].items():
        console.print(f"{name} was not run: {reason}", style="yellow")
    console.print()


def plot(records: list[Record], path: Path) -> None:
    """Time and memory against length."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = ("seconds", 1e-3, "time (ms)"), ("extra_bytes", 2**20, "extra memory (MiB)")
    names = dict.fromkeys(name for record in records for name in record["timings"])
    for axes, (field, unit, label) in zip(figure.subplots(1, 2), panels, strict=True):
        for i, name in enumerate(names):
            points = sorted(
                (record["workload"]["n"], value / unit)
                for record in records
                if (value := record["timings"].get(name, {}).get(field))
            )
            if points:
                axes.loglog(*zip(*points, strict=True), "o-", color=f"C{i}", label=name)
        axes.set(xlabel="tokens per sequence", ylabel=label)
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    first, sizes = records[0], _sizes(records[0]["workload"], "batch")
    figure.suptitle(f"{sizes}: {first['mode']}, {first['dtype']} on {first['device']}")
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=110)
