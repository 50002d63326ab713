"""One problem measured: time beside its peers, memory, and error against the reference."""

import gzip
import math
import os
import platform
import re
import statistics
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from .._core import torch_private
from .._files import replacing
from .._ops.pool import routes
from .._ops.pool.launchers import cpp
from . import memory, runtimes
from .operations import AnyProblem, operation_of
from .peers import OURS
from .timing import InterleavedTimer, Step, peak_step

FORMAT = 1
Record = dict[str, Any]


def machine(device: torch.device) -> Record:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    facts = {"sase-fast": __version__, "python": platform.python_version()}
    for package in ("torch", "triton", "onnxruntime", "openvino"):
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    facts["cpu"] = names[0] if names else torch.cpu.get_capabilities()["cpu_name"]
    if device.type == "cuda":
        facts["gpu"] = torch.cuda.get_device_name(device)
    return facts


def instruction_set() -> str:
    return cpp.extension.instruction_set()


def matmul_arithmetic(p: AnyProblem, step: Step, route: routes.Route, precision: str) -> str:
    """How a step multiplies the projection, and backward's two products of its size."""
    dtype = str(p.h.dtype).removeprefix("torch.")
    if route.name != routes.FUSED:
        return "PyTorch's, under its own settings"
    if route.backend == "triton":
        rounds = p.h.dtype == torch.float32 and (precision == "tf32" or torch_private.allows_tf32())
        return "TF32" if rounds else dtype
    cpp.extension.take_int16_counts()
    step()
    quantized, in_float32 = cpp.extension.take_int16_counts()
    fastest = cpp.extension.tf32_arithmetic()
    if in_float32:
        share = in_float32 / (quantized + in_float32)
        return f"{fastest}, but float32 for the {share:.1%} whose numbers were too uneven or large"
    if quantized:
        return fastest
    if dtype == "bfloat16" and (native := cpp.extension.bfloat16_arithmetic()) != "float32":
        return native
    if precision != "tf32":
        return "float32"
    where = "on this CPU" if fastest == "float32" else "at this size"
    return f"float32, as integers would not be faster {where}"


def add_peers(timer: InterleavedTimer, p: AnyProblem, names: Sequence[str]) -> dict[str, str]:
    """Returns those that cannot run, with the reason. One such peer does not stop the others."""
    skipped = {}
    for name in names:
        if reason := runtimes.obstacle(name, p.h, p.train):
            skipped[name] = reason
            continue
        try:
            timer.add(name, operation_of(p.workload).peers[name](p))
        except Exception as error:
            skipped[name] = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return skipped


def setting(p: AnyProblem, recompute: bool, precision: str) -> Record:
    """The part of a record that says what was asked for."""
    return {
        "workload": asdict(p.workload),
        "tokens": p.tokens,
        "mode": "train" if p.train else "forward",
        "recompute": recompute,
        "device": str(p.h.device),
        "dtype": str(p.h.dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "precision": precision,
    }


def measure(
    p: AnyProblem,
    names: Sequence[str],
    rounds: int,
    backend: str = "auto",
    recompute: bool = False,
    precision: str = "auto",
    log: Callable[[str], None] = lambda _: None,
) -> Record:
    device, operation = p.h.device, operation_of(p.workload)
    ours = operation.fused(p, backend, recompute=recompute, precision=precision)
    timer = InterleavedTimer(device, min_warm_ups=1)
    log("checking against the reference")
    error = operation.errors(p, ours)
    if not all(map(math.isfinite, error.values())):
        raise ValueError("the result is not finite: do the real tokens or weights hold NaN or inf?")

    log("warming up")
    timer.add(OURS, ours)
    peak_flops = None
    if device.type == "cuda" or not cpp.obstacle(device):
        peak, peak_flops = peak_step(device, p.h.dtype)
        timer.add("peak", peak)
    skipped = add_peers(timer, p, names)
    for i in range(rounds):
        for name in timer.steps:
            log(f"round {i + 1} of {rounds}, {name}")
            timer.sample(name)

    log("measuring memory")
    route = operation.route_of(p, backend, precision)
    flops, timings = p.workload.flops(p.tokens, p.train), {}
    for name, samples in timer.samples.items():
        if name == "peak":
            continue
        # The other peers keep arenas of their own, which hide their use from this measure.
        measured = name in (OURS, "eager", "padded")
        timings[name] = {
            "seconds": statistics.median(samples),
            "samples": samples,
            "ratio": timer.ratio(name, OURS),
            "extra_bytes": memory.extra_bytes(timer.steps[name], device) if measured else None,
        }
    return {
        **setting(p, recompute, precision),
        "backend": route.backend,
        "route": {"name": route.name, "reason": route.reason},
        "products": matmul_arithmetic(p, ours, route, precision),
        "instruction_set": instruction_set() if route.backend == "cpp" else None,
        "flops": flops,
        "share_of_peak": peak_flops and flops / peak_flops * timer.ratio("peak", OURS),
        "errors": error,
        "timings": timings,
        "skipped": skipped,
    }


def write_trace(p: AnyProblem, ours: Step, path: Path) -> None:
    steps = {OURS: ours, "eager": operation_of(p.workload).peers["eager"](p)}
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profiler:
        for name, step in steps.items():
            with torch.profiler.record_function(name):
                step()
    # torch would replace whatever is at the path, and say nothing if it could not. On Windows it
    # takes only an ASCII path, which not even the temporary folder's need be.
    with tempfile.TemporaryDirectory() as scratch:
        before = os.getcwd()
        os.chdir(scratch)
        try:
            profiler.export_chrome_trace("trace.json")
            trace = Path("trace.json").read_bytes()
        finally:
            os.chdir(before)
    with replacing(path) as file:
        file.write(gzip.compress(trace) if path.suffix == ".gz" else trace)
