"""`sase-fast profile`."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from rich.text import Text
from typer import Exit, Option

from .. import _memory
from .._core.checks import PRECISIONS
from .._files import is_stream, replacing
from .._ops.pool import launchers, routes
from .._ops.pool.types import NO_LAYERS, Inputs
from .._profiler import baseline, measure, report
from .._profiler.operations import POOLING, AnyWorkload, operation_of
from .._profiler.peers import PEERS
from .._profiler.tensor_files import ENDINGS
from .._profiler.workloads import Workload
from . import cases
from .common import choices, err, out, parse_device
from .outputs import require_outputs

_DTYPES = ("float32", "bfloat16", "float16")


def _input(text: str, *names: str, **options: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="Input", **options)


def _run(text: str, *names: str, **options: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="Run", **options)


def _output(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Output")


def _require_memory(
    w: AnyWorkload, device: torch.device, itemsize: int, train: bool, peers: bool
) -> None:
    alone = operation_of(w).estimated_bytes(w, itemsize, train, False) <= _memory.available(device)
    advice = "it fits with --peers none" if alone else "lower --batch or --length"
    need = operation_of(w).estimated_bytes(w, itemsize, train, peers)
    _memory.require_memory(f"B={w.batch}, n={w.n}", need, device, advice)


def _write_json(path: Path, records: list[measure.Record], device: torch.device) -> None:
    result = {"format": measure.FORMAT, "machine": measure.machine(device), "runs": records}
    with replacing(path) as file:
        file.write(json.dumps(result, indent=1).encode() + b"\n")


def _require_route(route: str, backend: str, h: torch.Tensor) -> None:
    choices("--route", route, list(routes.NAMES), several=False)
    with routes.force(route):
        taken = routes.choose(backend, Inputs(h=h), NO_LAYERS)
    if taken.name != route:
        cause = taken.reason if taken.name == routes.PLAIN else f"the backend is {taken.backend!r}"
        raise ValueError(f"--route {route} cannot be taken: {cause}")


def _refuse(flags: dict[str, Any], peers: list[str], w: AnyWorkload) -> None:
    """The flags that were given, and the peers that the workload does not have."""
    foreign = [f"--peers {name}" for name in peers if name not in operation_of(w).peers]
    if refused := [flag for flag, given in flags.items() if given] + foreign:
        raise ValueError(f"{refused[0]} does not apply to the workload {w.name.partition(',')[0]}")


def profile(
    workload: Annotated[
        str | None, _input(f"{', '.join([*cases.NAMED, *cases.GROUPS])}, or a list. Default: long.")
    ] = None,
    batch: Annotated[int | None, _input("B, in place of the workload's.", min=1)] = None,
    length: Annotated[int | None, _input("n, likewise.", min=1)] = None,
    input_dim: Annotated[int | None, _input("d, likewise.", min=1)] = None,
    attention_dim: Annotated[int | None, _input("da, likewise.", min=1)] = None,
    hops: Annotated[int | None, _input("r, likewise.", min=1)] = None,
    units: Annotated[int | None, _input("An LSTM's or GRU's, likewise.", min=1)] = None,
    padding: Annotated[
        float | None, _input("The share of each sequence that is padding.", min=0, max=1)
    ] = None,
    gated: Annotated[bool, _input("Add the sigmoid gate.", "--gated")] = False,
    activation: Annotated[str, _input("tanh, relu or gelu.")] = "tanh",
    channels_first: Annotated[
        bool, _input("The tokens are stored as B, d, n.", "--channels-first")
    ] = False,
    file: Annotated[Path | None, _input(f"Your tensors: {ENDINGS}.", "--tensors")] = None,
    key: Annotated[str | None, _input("The file's name for the tokens, if not h.")] = None,
    prefix: Annotated[
        str | None, _input("What stands before ws1.weight, if the file has several poolers.")
    ] = None,
    sweep: Annotated[str | None, _input("Lengths to run in turn, as 512,2048,8192.")] = None,
    train: Annotated[bool, _run("Forward plus backward.", "--train")] = False,
    recompute: Annotated[bool, _run("Train without saving T.", "--recompute")] = False,
    device: Annotated[str, _run("cpu, cuda or cuda:N.")] = "cpu",
    dtype: Annotated[
        str | None, _run("float32 (the default on cpu), bfloat16 (on cuda) or float16.")
    ] = None,
    threads: Annotated[int | None, _run("CPU threads, for every peer too.", min=1)] = None,
    backend: Annotated[str, _run("auto, cpp, triton or reference.")] = "auto",
    precision: Annotated[str, _run("auto, or tf32 to allow faster, rounded products.")] = "auto",
    route: Annotated[
        str | None, _run("fused, split or plain, in place of the one that would be chosen.")
    ] = None,
    peers: Annotated[str, _run(f"all, none, or a list of {', '.join(PEERS)}.")] = "eager",
    rounds: Annotated[int, _run("Samples of each contender.", min=1)] = 7,
    json_path: Annotated[Path | None, _output("Write the measurements.", "--json")] = None,
    plot: Annotated[Path | None, _output("Plot a sweep's time and memory.")] = None,
    trace: Annotated[Path | None, _output("Write a torch.profiler trace.")] = None,
    baseline_path: Annotated[
        Path | None,
        _output("Exit 1 if a ratio to eager has fallen since this --json file.", "--baseline"),
    ] = None,
) -> None:
    """Time the fused kernel beside its peers, and check it against the reference."""
    place, train = parse_device(device), train or recompute
    dtype = dtype or ("float32" if place.type == "cpu" else "bfloat16")
    kind = getattr(torch, choices("--dtype", dtype, list(_DTYPES), several=False)[0])
    choices("--backend", backend, list(launchers.NAMES), several=False)
    choices("--precision", precision, list(PRECISIONS), several=False)
    choices("--activation", activation, ["tanh", "relu", "gelu"], several=False)
    if backend in launchers.KERNELS and (obstacle := launchers.KERNELS[backend].obstacle(place)):
        raise ValueError(f"backend {backend!r} cannot run: {obstacle.reason}")
    if route is not None:
        _require_route(route, backend, torch.empty(0, 1, device=place, dtype=kind))
    names = [] if peers in ("all", "none") else choices("--peers", peers, list(PEERS))
    require_outputs(json_path, plot, trace, reading=[file, baseline_path])
    before = baseline.Baseline(baseline_path) if baseline_path else None
    if before and "eager" not in names:
        names.append("eager")

    sizes = {"batch": batch, "n": length, "d": input_dim, "da": attention_dim, "r": hops}
    sizes["units"] = units
    changes: dict[str, Any] = {name: size for name, size in sizes.items() if size}
    changes |= {"gated": True} if gated else {}
    changes |= {} if padding is None else {"padding": padding, "ragged": False}
    changes |= {} if activation == "tanh" else {"activation": activation}
    changes |= {"channels_first": True} if channels_first else {}
    workloads = cases.named(workload or "long", changes)
    if ((sweep or file or trace) and len(workloads) > 1) or (sweep and trace):
        raise ValueError("--sweep, --tensors and --trace take one workload, and --trace one length")
    if (key or prefix) and not file:
        raise ValueError("--key and --prefix name tensors in the file given by --tensors")
    if file and sweep:
        raise ValueError("--tensors sets the length, and so has no --sweep")
    of_pooling = {"--tensors": file, "--recompute": recompute, "--route": route}
    for w in workloads:
        if operation_of(w) is not POOLING:
            _refuse(of_pooling | {"--backend": backend != "auto"}, names, w)
    given = None
    if file and isinstance(workloads[0], Workload):
        workloads[0], given = cases.from_file(file, key, prefix, workloads[0], changes)
    if sweep:
        workloads = cases.with_lengths(workloads[0], sweep)
    if plot:
        from matplotlib.backend_bases import FigureCanvasBase

        if not sweep:
            raise ValueError("--plot draws a sweep; add lengths, as in --sweep 512,2048,8192")
        choices(
            "--plot's ending",
            plot.suffix[1:].lower(),
            [*FigureCanvasBase.get_supported_filetypes()],
        )
    for w in workloads:
        _require_memory(w, place, kind.itemsize, train, peers != "none" or bool(trace))
    if threads:
        torch.set_num_threads(threads)
    if precision == "tf32" and place.type == "cuda":  # the peers have it there too
        torch.backends.cuda.matmul.fp32_precision = "tf32"

    records, fell = [], False
    for i, w in enumerate(workloads):
        title = f"[{i + 1}/{len(workloads)}] {w.name}, n={w.n}"
        if not err.is_terminal:
            err.print(title)
        with err.status(Text(title)) as status, routes.force(route):

            def log(stage: str, title: str = title) -> None:
                status.update(Text(f"{title}: {stage}"))

            operation = operation_of(w)
            p = operation.make_problem(w, place, kind, train, given)
            others = operation.applicable(p) if peers == "all" else names
            threshold = before and before.threshold(measure.setting(p, recompute, precision))
            run = partial(measure.measure, p, others, rounds, backend, recompute, precision, log)
            attempts = iter(run, None)
            records.append(threshold.best_of(attempts, baseline.speedup_of) if threshold else run())
            if trace:
                measure.write_trace(
                    p, operation.fused(p, backend, recompute=recompute, precision=precision), trace
                )
            del p, run, attempts
        report.show(out, records[-1])
        if threshold:
            speedup = baseline.speedup_of(records[-1])
            fell |= not threshold.passes(speedup)
            out.print(threshold.verdict(speedup), end="\n\n")
        # After each, so that an interrupted run keeps what it measured. A pipe takes only one.
        if json_path and (len(records) == len(workloads) or not is_stream(json_path)):
            _write_json(json_path, records, place)
        if out.quiet and not (json_path or plot or before):  # nobody is left to measure for
            break
    if plot:
        report.plot(records, plot)
    if before and (other := before.other_hardware(measure.machine(place))):
        err.print(f"{before.path} was recorded on {other}, where the ratios may differ")
    if fell:
        raise Exit(1)
