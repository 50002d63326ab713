"""`sase-fast tune`."""

from typing import Annotated

from typer import Option

from .._ops.pool import launchers
from .._profiler.workloads import WORKLOADS
from .common import err, out, parse_device


def tune(
    device: Annotated[str, Option(help="cuda or cuda:N.")] = "cuda",
    workload: Annotated[
        str, Option(help="The workloads to tune for, as a list.")
    ] = "long,slide,recsys,paper",
    save: Annotated[
        bool, Option("--save", help="Store them in your cache, for later runs on this card.")
    ] = False,
) -> None:
    """Search for Triton tile sizes and route thresholds on this GPU, and print them."""
    place, names = parse_device(device), workload.split(",")
    if obstacle := launchers.triton.obstacle(place):
        raise ValueError(f"the Triton kernels cannot run: {obstacle.reason}")
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise ValueError(f"--workload has {unknown[0]!r}, expected one of: {', '.join(WORKLOADS)}")
    from .._profiler import tuner
    from ..kernels.launch import card, tuning

    gpu = card.card_of(place).name
    if save:  # before the search, which takes minutes
        tuning.require_writable(gpu)
    found = tuner.search([WORKLOADS[name] for name in names], place, err.print)
    for kind, row in found.tiles.items():
        out.print(f'"{kind}": Tiles{tuple(row)},')
    out.print(repr(found.thresholds))
    if save:
        out.print(f"saved in {tuning.save(gpu, found)}")
