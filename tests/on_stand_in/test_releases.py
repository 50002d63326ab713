"""What depends on Triton's release. `make test-tritons` runs this file on each supported one."""

import os
import subprocess
from dataclasses import replace
from unittest.mock import patch

import machine_code
import oracle
import pytest
import scan
import stand_in
import torch
import triton
import triton.language as tl
import triton_ir
from oracle import Case
from sase_fast.kernels import tiles
from sase_fast.kernels.launch import assembler, backward, forward
from sase_fast.kernels.launch.card import card_of
from sase_fast.kernels.launch.replay import Recording

from sase_fast import StructuredSelfAttention


@pytest.mark.parametrize("capability", [90, 100, 120])
def test_gated_training_has_no_known_fault(capability):
    stand_in.install(capability)
    case = Case(1, 70, 256, 128, 8, dtype=torch.bfloat16, gated=True, outputs="M")
    binaries = scan.new_binaries(replace(case, input_dropout=0.1, frozen=("w2",)))
    assert "input_gradient_kernel" in [b["kernel"] for b in binaries]
    assert [b for b in binaries if b["faults"]] == []


@triton.jit
def _two_products(a, b, result, CHAINED: tl.constexpr):
    """a[0] b[0] + a[1] b[1], of shapes [128, 256] and [256, 128]."""
    outer, inner = tl.arange(0, 128), tl.arange(0, 32)
    a += outer[:, None] * 256 + inner[None, :]
    b += inner[:, None] * 128 + outer[None, :]
    total = tl.zeros((128, 128), tl.float32)
    for k in range(0, 256, 32):
        total = tl.dot(tl.load(a + k), tl.load(b + k * 128), total)
        if CHAINED:
            total = tl.dot(tl.load(a + 32768 + k), tl.load(b + 32768 + k * 128), total)
    if not CHAINED:
        for k in range(0, 256, 32):
            total = tl.dot(tl.load(a + 32768 + k), tl.load(b + 32768 + k * 128), total)
    tl.store(result + outer[:, None] * 128 + outer[None, :], total)


def test_the_scan_finds_two_dots_chained_in_a_loop():
    def faults(chained):
        operand, result = torch.zeros(2, 128, 256).bfloat16(), torch.zeros(128, 128)
        options = {"num_warps": 8, "num_stages": 3, "enable_fp_fusion": True}
        binary = _two_products[(1,)](operand, operand, result, chained, **options)
        return [text.partition(":")[0] for text in machine_code.describe(binary)["faults"]]

    stand_in.install(100)
    miscompiled = [triton_ir.UNAWAITED] if scan.RELEASE <= (3, 8) else []
    assert faults(chained=True) == [triton_ir.CHAINED, *miscompiled]
    assert faults(chained=False) == []


def test_the_scan_finds_the_fault_that_fewer_stages_avoid(monkeypatch):
    def faults():
        tiles.kernel_options.cache_clear()
        case = Case(1, 70, 256, 64, 5, dtype=torch.bfloat16, input_dropout=0.1, outputs="M")
        found = scan.new_binaries(replace(case, frozen=oracle.FLOATS))
        return [text.partition(":")[0] for binary in found for text in binary["faults"]]

    assert faults() == []
    if scan.RELEASE <= (3, 8):
        monkeypatch.setattr(tiles, "COMPUTED_STAGES", 3)
        assert machine_code.OVERWRITTEN in faults()


@pytest.mark.parametrize(
    ("case", "kernel", "fault"),
    [
        (Case(1, 70, 605, 64, 32, frozen=oracle.FLOATS), forward.POOL, machine_code.NEVER_WRITTEN),
        # With ptxas 12.8, this one ended in an illegal address on an H100.
        (Case(1, 70, 639, 21, 26, input_dropout=0.1), backward.INPUT_GRADIENT, machine_code.STALE),
    ],
    ids=["unwritten", "stale"],
)
def test_hoppers_descriptors_are_kept_from_ptxas_12_8(case, kernel, fault, tmp_path):
    card_of(torch.device("cpu")).tiles["backward"] = tiles.Tiles(128, 64, 64, 128, 4, 3)
    own, environment = triton.knobs.nvidia.ptxas, dict(os.environ)
    found = scan.new_binaries(replace(case, dtype=torch.bfloat16, outputs="M"))
    assert [binary for binary in found if binary["faults"]] == []
    assert triton.knobs.nvidia.ptxas == own
    assert dict(os.environ) == environment
    if scan.RELEASE == (3, 6):
        (binary,) = kernel._binaries.values()
        (tmp_path / "k.ptx").write_text(binary.asm["ptx"])
        subprocess.run([own.path, "-arch=sm_90a", "k.ptx", "-o", "k"], cwd=tmp_path, check=True)
        faults = machine_code.faults((tmp_path / "k").read_bytes())
        assert fault in [text.partition(":")[0] for text in faults]


@pytest.mark.skipif(scan.RELEASE > (3, 7), reason="its own ptxas is later than 12.8")
def test_a_binary_that_ptxas_12_8_left_in_the_cache_is_not_used(monkeypatch, tmp_path):
    def compiled():
        forward.POOL._binaries.clear()
        forward.POOL.kernel.device_caches.clear()
        scan.call(Case(1, 9, 16, 16, 2, dtype=torch.bfloat16, outputs="M", frozen=oracle.FLOATS))
        (binary,) = forward.POOL._binaries.values()
        return binary.asm["cubin"]

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with patch.object(assembler, "FIRST_FIXED", (12, 8)):
        old = compiled()
    assert compiled() != old


def test_a_played_call_starts_the_same_programs_on_the_current_stream(monkeypatch):
    pool, h = StructuredSelfAttention(24, 16, 2, backend="triton"), torch.zeros(2, 130, 24)
    programs = []
    for stream in (0, 32, 48, 0):  # worked out, recorded, and played twice
        driver = triton.runtime.driver.active
        monkeypatch.setattr(driver, "get_current_stream", lambda _, stream=stream: stream)
        before = stand_in.counter("programs")
        with torch.no_grad():
            pool(h)
        programs.append(stand_in.counter("programs") - before)
        assert stand_in.counter("last_stream") == stream
    assert programs == [programs[0]] * 4


@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
@pytest.mark.parametrize("form", ["function", "chain", "none"])
def test_a_launch_hook_hears_every_launch(name, form, monkeypatch):
    pool, h = StructuredSelfAttention(24, 16, 2, backend="triton"), torch.zeros(2, 130, 24)
    heard, played, play = [], [], Recording.replay
    chain = triton.knobs.HookChain()
    chain.add(heard.append)
    with torch.no_grad():
        pool(h), pool(h)  # so there is a recording
        hook = {"function": heard.append, "chain": chain, "none": None}[form]
        monkeypatch.setattr(triton.knobs.runtime, name, hook)
        monkeypatch.setattr(Recording, "replay", lambda *args: played.append(1) or play(*args))
        before = stand_in.launches()
        pool(h), pool(h)
    assert stand_in.launches() - before == 4
    assert (len(heard), len(played)) == ((0, 2) if hook is None else (4, 0))


def test_debug_mode_lets_the_dropout_hash_wrap(monkeypatch):
    """The hash alone multiplies unsigned numbers, so only its assertions would have their bound."""
    monkeypatch.setattr(triton.knobs.runtime, "debug", True)
    case = Case(1, 9, 16, 16, 2, dtype=torch.bfloat16, input_dropout=0.1, outputs="M")
    scan.call(replace(case, frozen=oracle.FLOATS))
    (binary,) = forward.POOL._binaries.values()
    assert "overflow detected" in binary.asm["ttir"]
    assert str(2**32 - 1) not in binary.asm["ttir"]
