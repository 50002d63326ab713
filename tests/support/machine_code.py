"""Reading a kernel's binary: its resources, and two known faults of ptxas around wgmma.

A clean scan is evidence and not proof, as it knows only these patterns and those of triton_ir.py.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton
import triton_ir

OVERWRITTEN, NEVER_WRITTEN = "overwritten operand", "register never written"
STALE = "descriptor from another register"
MATRIX_INSTRUCTIONS = {"tcgen05": "tcgen05.mma", "wgmma": "wgmma.mma", "mma": "mma.sync"}


class Instruction(NamedTuple):
    address: int
    predicate: str | None
    op: str
    operands: list[str]
    text: str


def _dump(cubin, option):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        # It looks for nvdisasm on the path.
        return subprocess.check_output(
            [tool, option, file.name], text=True, env={"PATH": str(tool.parent)}
        )


def _disassemble(cubin):
    code = []
    for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", _dump(cubin, "-sass")):
        predicate, op, rest = re.match(r"(@!?U?P\d+ )?(\S+)\s*(.*)", text).groups()
        operands = [operand.strip() for operand in rest.split(",")]
        code.append(Instruction(int(address, 16), predicate, op, operands, text))
    return code


def _is_predicate(operand):
    return re.fullmatch(r"U?P(T|\d)", operand)


def _result_registers(op):
    if op.startswith("HGMMA"):
        return int(re.search(r"64x(\d+)", op)[1]) // 2
    if re.search(r"\.128|^LDSM.*\.4|^HMMA", op):
        return 4
    return 2 if re.search(r"\.64|WIDE|LDSM.*\.2|^CS2R$", op) else 1


def _written(i):
    if re.match(r"ST|BRA|BAR|LDGSTS|WARP|EXIT|RED\.|R2P|CALL|RET", i.op):
        return set()
    for operand in i.operands[:2]:  # a predicate may come before the result
        if register := re.fullmatch(r"(U?R)(\d+)", operand):
            return {f"{register[1]}{int(register[2]) + k}" for k in range(_result_registers(i.op))}
        if not _is_predicate(operand) or "SETP" in i.op:
            break
    return set()


def _successors(code):
    """For each instruction, the places of those that can run next."""
    place = {i.address: k for k, i in enumerate(code)}
    for k, i in enumerate(code):
        if i.op.startswith("BRA"):
            conditional = i.predicate or len(i.operands) > 1
            yield [place[int(i.operands[-1], 16)], *([k + 1] if conditional else [])]
        elif (i.op == "EXIT" and not i.predicate) or i.op.startswith("RET") or k + 1 == len(code):
            yield []
        else:
            yield [k + 1]


def _overwritten_operands(code, after, writes):
    """A register that a running wgmma reads is written before the wait for it."""
    for k, i in enumerate(code):
        if not (i.op.startswith("HGMMA") and (first := re.fullmatch(r"R(\d+)", i.operands[1]))):
            continue
        operand = {f"R{int(first[1]) + n}" for n in range(4)}
        # A wait for "at most N groups" covers this one once more than N have been closed since.
        pending, seen = [(j, int("gsb0" in i.text)) for j in after[k]], set()
        while pending:
            j, groups = state = pending.pop()
            later = code[j]
            waited = later.op.startswith("WARPGROUP.DEPBAR") and groups > int(
                later.operands[-1], 16
            )
            if waited or state in seen:
                continue
            seen.add(state)
            if operand & writes[j]:
                yield f"{OVERWRITTEN}: {i.text} by {later.text}"
                break
            groups = min(4, groups + (later.op.startswith("HGMMA") and "gsb0" in later.text))
            pending += [(n, groups) for n in after[j]]


def _uniform_reads(i, writes):
    if "gdesc[URZ]" in i.text:  # an empty product, with which the assembler closes a group
        return set()
    if i.op.startswith("HGMMA"):  # two descriptors of two registers, or one beside a register A
        base = int(re.search(r"gdesc\[UR(\d+)", i.text)[1])
        first = 2 if re.fullmatch(r"R\d+", i.operands[1]) else 0
        return {f"UR{base + n}" for n in range(first, 4)}
    sources = i.operands[2 if _is_predicate(i.operands[0]) else 1 :] if writes else i.operands
    return set(re.findall(r"\bUR\d+", " ".join(sources)))


def _before_each(after, first, step, join):
    """A data-flow analysis: the set that holds before each instruction that can be reached."""
    before, pending = {0: first}, [0]
    while pending:
        k = pending.pop()
        known = step(k, before[k])
        for j in after[k]:
            if (joined := join(before.get(j, known), known)) != before.get(j):
                before[j] = joined
                pending.append(j)
    return before


def _unwritten_registers(code, after, writes):
    """A uniform register is read, though no path to that point writes it."""

    def step(k, known):
        return known | {register for register in writes[k] if register[0] == "U"}

    for k, known in _before_each(after, set(), step, set.union).items():
        if code[k].op != "UMOV" and (unset := _uniform_reads(code[k], writes[k]) - known):
            yield f"{NEVER_WRITTEN}: {sorted(unset)} in {code[k].text}"


def _zeros_after(i, written, zeros):
    """The registers and stack slots that hold zero."""
    sources = [operand.removesuffix(".reuse") for operand in i.operands]
    count, pairs = _result_registers(i.op), []

    def places(operand):
        if slot := re.fullmatch(r"\[R1(?:\+(0x\w+))?\]", operand):
            return [int(slot[1] or "0", 16) + 4 * k for k in range(count)]
        register = re.fullmatch(r"(U?R)(\d+)", operand)
        return [
            f"{register[1]}{int(register[2]) + k}" if register else operand for k in range(count)
        ]

    if re.match(r"U?MOV|IMAD\.MOV|IMAD\.U32|R2UR|CS2R|LDL|STL", i.op) and (
        not i.op.startswith("IMAD") or "RZ" in sources[1:3]
    ):
        pairs = [*zip(places(sources[0]), places(sources[-1]), strict=True)]
    elif i.op.startswith("HFMA2") and sources[1:] == ["-RZ", "RZ", "0", "0"]:
        pairs = [(sources[0], "RZ")]
    cleared = {target for target, source in pairs if source in zeros}
    return (zeros - written - {target for target, _ in pairs}) | (
        cleared & zeros if i.predicate else cleared
    )


def _stale_descriptors(code, after, writes):
    """A descriptor is a 32-bit address plus a 64-bit constant. ptxas may add it to other registers.

    That shows in the high word, where the constant has to be added to zero.
    """

    def step(k, zeros):
        return _zeros_after(code[k], writes[k], zeros)

    for k, known in _before_each(
        after, {"RZ", "URZ", "SRZ", "0x0"}, step, set.intersection
    ).items():
        i = code[k]
        if i.op.endswith("IADD3.X") and re.fullmatch(r"-?0x\w+", i.operands[2]):
            swizzle, stride = divmod(int(i.operands[2], 16) % 2**32, 2**30)
            if swizzle and stride < 2**14 and i.operands[1].removesuffix(".reuse") not in known:
                yield f"{STALE}: {i.text}"


def faults(cubin):
    """The first of each kind."""
    code = _disassemble(cubin)
    assert any(i.op.startswith("HGMMA") for i in code), "the listing's format has changed"
    flow = code, list(_successors(code)), [_written(i) for i in code]
    checks = _overwritten_operands, _unwritten_registers, _stale_descriptors
    return [fault for check in checks if (fault := next(check(*flow), None))]


def describe(binary):
    """Of one of Triton's compiled kernels."""
    ptx, usage = binary.asm["ptx"], _dump(binary.asm["cubin"], "-res-usage")
    matrix = next((name for name, text in MATRIX_INSTRUCTIONS.items() if text in ptx), None)
    found = triton_ir.faults(binary.asm["ttir"], binary.asm["ttgir"])
    return {
        "kernel": binary.name,
        "shared": binary.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "matrix": matrix,
        "rounds_tf32": "cvt.rna.tf32.f32" in ptx,
        "wide": bool(re.search(r"cp\.async\.c\w\.shared\.global.*0x10|ld\.global\S*\.v4", ptx)),
        "atomic": bool(re.search(r"\b(atom|red)\.", ptx)),
        "faults": found + (faults(binary.asm["cubin"]) if matrix == "wgmma" else []),
    }
