"""What the profiler needs to know of each operation."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .._ops.pool.routes import Route
from . import peers, pooling, recurrent, workloads
from .timing import Step

AnyWorkload = workloads.Workload | recurrent.RecurrentWorkload
AnyProblem = workloads.Problem | recurrent.RecurrentProblem


class Operation(NamedTuple):
    make_problem: Callable[..., Any]  # of a workload, device, dtype, train and any given tensors
    fused: Callable[..., Step]  # of a problem, backend, and recompute= and precision=
    peers: Mapping[str, Callable[[Any], Step]]
    applicable: Callable[[Any], list[str]]  # the peers that someone might really use
    route_of: Callable[[Any, str, str], Route]  # of a problem, backend and precision
    errors: Callable[[Any, Step], dict[str, float]]
    estimated_bytes: Callable[[Any, int, bool, bool], int]  # of a workload, itemsize, train, peers


POOLING = Operation(
    make_problem=workloads.make_problem,
    fused=peers.fused,
    peers=peers.PEERS,
    applicable=peers.applicable,
    route_of=pooling.route_of,
    errors=pooling.errors,
    estimated_bytes=pooling.estimated_bytes,
)
RECURRENT = Operation(
    make_problem=recurrent.make_problem,
    fused=recurrent.fused,
    peers=recurrent.PEERS,
    applicable=recurrent.applicable,
    route_of=recurrent.route_of,
    errors=recurrent.errors,
    estimated_bytes=recurrent.estimated_bytes,
)


def operation_of(w: AnyWorkload) -> Operation:
    return RECURRENT if isinstance(w, recurrent.RecurrentWorkload) else POOLING
