"""`sase-fast tune`."""

from typing import Annotated

from typer import Option

from .. import _backends
from .._profiler.workloads import WORKLOADS
from .common import err, out, parse_device


def tune(
    device: Annotated[str, Option(help="cuda or cuda:N.")] = "cuda",
    workload: Annotated[
        str, Option(help="The workloads to tune for, as a list.")
    ] = "long,slide,recsys,paper",
) -> None:
    """Search for Triton tile sizes on this GPU, and print them as rows of the tile table."""
    place, names = parse_device(device), workload.split(",")
    if obstacle := _backends.triton.obstacle(place):
        raise ValueError(f"the Triton kernels cannot run: {obstacle.reason}")
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise ValueError(f"--workload has {unknown[0]!r}, expected one of: {', '.join(WORKLOADS)}")
    from .._profiler import tuner

    for line in tuner.table([WORKLOADS[name] for name in names], place, err.print):
        out.print(line)
