"""One problem measured: time beside its peers, memory, and error against the reference."""

import math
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
from torch import Tensor

from .. import __version__
from .._core import torch_private
from .._files import replacing
from .._ops.pool import routes
from .._ops.pool.function import attention_pool
from .._ops.pool.launchers import cpp
from .._ops.pool.types import NO_LAYERS, Inputs
from . import memory, peers
from .peers import OURS
from .timing import InterleavedTimer, peak_step
from .workloads import Problem

FORMAT = 1
Record = dict[str, Any]


def machine(device: torch.device) -> Record:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    facts = {"sase-fast": __version__, "python": platform.python_version()}
    for package in ("torch", "triton", "onnxruntime", "openvino"):
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    facts["cpu"] = names[0] if names else platform.machine()
    if device.type == "cuda":
        facts["gpu"] = torch.cuda.get_device_name(device)
    return facts


def instruction_set() -> str:
    return cpp.extension.instruction_set()


def matmul_arithmetic(p: Problem, step: peers.Step, route: routes.Route, precision: str) -> str:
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


def errors(p: Problem, step: peers.Step) -> dict[str, float]:
    """max|got − truth| / max|truth|, against the float64 reference, a few sequences at a time."""
    result = step()
    got = {"M": result[0] if p.train else result}
    if p.train:
        got |= dict(zip([*(f"d{name}" for name in p.weights), "dh"], result[1:], strict=False))
    weights: dict[str, Any] = {
        name: t.detach().double().requires_grad_(p.train) for name, t in p.weights.items()
    }
    gaps: dict[str, list[Tensor]] = {name: [] for name in got}

    def compare(name: str, mine: Tensor, truth: Tensor) -> None:
        gaps[name].append(torch.stack([(mine - truth).abs().max(), truth.abs().max()]))

    size = max(1, 4096 // p.workload.n)
    for rows in (slice(i, i + size) for i in range(0, len(p.h), size)):
        h = p.h[rows].detach().double().requires_grad_("dh" in got)
        mask = None if p.mask is None else p.mask[rows]
        m = attention_pool(
            h, mask=mask, backend="reference", activation=p.workload.activation, **weights
        )
        compare("M", got["M"][rows], m.detach())
        if p.train:
            m.backward(p.dm[rows].double())
        if h.grad is not None:
            compare("dh", got["dh"][rows], h.grad)
    for name in weights.keys() - {"b2"} if p.train else ():  # b2's true gradient is zero
        compare(f"d{name}", got[f"d{name}"], weights[name].grad)
    worst = {name: torch.stack(found).amax(0) for name, found in gaps.items() if found}
    return {name: float(gap / scale.clamp(min=1e-30)) for name, (gap, scale) in worst.items()}


def add_peers(timer: InterleavedTimer, p: Problem, names: Sequence[str]) -> dict[str, str]:
    """Returns those that cannot run, with the reason. One such peer does not stop the others."""
    skipped = {}
    for name in names:
        if reason := peers.obstacle(name, p):
            skipped[name] = reason
            continue
        try:
            timer.add(name, peers.PEERS[name](p))
        except Exception as error:
            skipped[name] = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return skipped


def setting(p: Problem, recompute: bool, precision: str) -> Record:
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
    p: Problem,
    names: Sequence[str],
    rounds: int,
    backend: str = "auto",
    recompute: bool = False,
    precision: str = "auto",
    log: Callable[[str], None] = lambda _: None,
) -> Record:
    device = p.h.device
    ours = peers.fused(p, backend, recompute=recompute, precision=precision)
    timer = InterleavedTimer(device)
    log("checking against the reference")
    error = errors(p, ours)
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
    given = Inputs(h=p.h, mask=p.mask, **p.weights)
    route = routes.choose(backend, given, NO_LAYERS, tf32=precision == "tf32")
    flops, timings = p.workload.flops(p.tokens, p.train), {}
    for name, samples in timer.samples.items():
        if name == "peak":
            continue
        # The other peers keep arenas of their own, which hide their use from this measure.
        measured = name in (OURS, "eager")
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


def write_trace(p: Problem, ours: peers.Step, path: Path) -> None:
    steps = {OURS: ours, "eager": peers.PEERS["eager"](p)}
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profiler:
        for name, step in steps.items():
            with torch.profiler.record_function(name):
                step()
    # torch would replace whatever is at the path, and say nothing if it could not.
    with tempfile.TemporaryDirectory() as scratch, replacing(path) as file:
        written = Path(scratch, path.name)
        profiler.export_chrome_trace(str(written))
        file.write(written.read_bytes())
