"""Reading Triton's IR for a fault of its pipeliner on Blackwell, and the loop that causes it."""

import re
from typing import NamedTuple

CHAINED, UNAWAITED = "dots chained in a loop", "accumulator read before its wait"

_VALUE = r"%[\w.$-]+"


class Operation(NamedTuple):
    name: str
    result: str | None
    operands: list[str]  # every value that follows the name
    body: list["Operation"]  # of all its regions


def _parse(ir):
    """MLIR prints an operation on each line, and indents those of a region."""
    top = []
    open_bodies = [(-1, top)]
    for line in ir.splitlines():
        if parts := re.match(rf'( *)(?:({_VALUE})[^=]*= )?"?(\w+\.[\w.]+)(.*)', line):
            indent, result, name, rest = parts.groups()
            while open_bodies[-1][0] >= len(indent):
                open_bodies.pop()
            operation = Operation(name, result, re.findall(_VALUE, rest), [])
            open_bodies[-1][1].append(operation)
            open_bodies.append((len(indent), operation.body))
    return top


def _in_order(operations, laps=1):
    """With two laps, the end of a loop's body is followed by its start."""
    for operation in operations:
        yield operation
        for _ in range(laps if operation.name in ("scf.for", "scf.while") else 1):
            yield from _in_order(operation.body, laps)


def _chained_dots(ttir):
    """In one step of a `for` loop, a dot accumulates onto something made from another's result."""
    for loop in _in_order(_parse(ttir)):
        if loop.name != "scf.for":
            continue
        from_a_dot = set()
        for operation in _in_order(loop.body):
            if operation.name == "tt.dot" and operation.operands[2] in from_a_dot:
                yield f"{CHAINED}: {operation.result} adds to {operation.operands[2]}"
            if operation.name == "tt.dot" or from_a_dot.intersection(operation.operands):
                from_a_dot.add(operation.result)


def _unawaited_reads(ttgir):
    """Tensor memory is loaded after an asynchronous MMA into it, with no wait at all between."""
    running = set()
    for operation in _in_order(_parse(ttgir), laps=2):
        if operation.name == "ttng.tc_gen5_mma":
            running.add(operation.operands[2])
        elif operation.name == "ttng.wait_barrier":
            running.clear()
        elif operation.name == "ttng.tmem_load" and operation.operands[0] in running:
            yield f"{UNAWAITED}: {operation.result} from {operation.operands[0]}"


def faults(ttir, ttgir):
    """The first of each kind. The first kind shows for any card, and the second for sm_100 on."""
    found = next(_chained_dots(ttir), None), next(_unawaited_reads(ttgir), None)
    return [fault for fault in found if fault]
