"""The systems that we build wheels for, and how to run each one's Python on a Linux machine.

Each Python comes from conda-forge, through micromamba. It is kept outside the checkout.
"""

import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import platformdirs

ROOT = Path(__file__).resolve().parents[1]
CACHE = platformdirs.user_cache_path("sase-fast-systems")
UV = sys.executable, "-m", "uv"
ZIG = sys.executable, "-m", "ziglang"
# These come with Python. With Wine's own, numpy does not load and torch's profiler crashes.
MSVC_RUNTIME = "ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_atomic_wait"
MACOS = "14.0"  # the oldest that torch runs on
NEOVERSE_N1 = """processor : {}
Features : fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc asimddp
CPU implementer : 0x41
CPU architecture : 8
CPU variant : 0x4
CPU part : 0xd0c
CPU revision : 1
"""


class System(NamedTuple):
    """One system's name in each tool."""

    wheel: str
    zig: str
    conda: str
    uv: str
    extension: str  # the end of an extension module's name


SYSTEMS = {
    "linux-x86_64": System(
        "manylinux_2_17_x86_64",
        "x86_64-linux-gnu.2.17",
        "linux-64",
        "x86_64-manylinux_2_28",
        ".cpython-{}-x86_64-linux-gnu.so",
    ),
    "linux-aarch64": System(
        "manylinux_2_17_aarch64",
        "aarch64-linux-gnu.2.17",
        "linux-aarch64",
        "aarch64-manylinux_2_28",
        ".cpython-{}-aarch64-linux-gnu.so",
    ),
    "windows": System(
        "win_amd64", "x86_64-windows-gnu", "win-64", "x86_64-pc-windows-msvc", ".cp{}-win_amd64.pyd"
    ),
    "macos": System(
        f"macosx_{MACOS.replace('.', '_')}_arm64",
        f"aarch64-macos.{MACOS}",
        "osx-arm64",
        "aarch64-apple-darwin",
        ".cpython-{}-darwin.so",
    ),
}
NATIVE = f"linux-{platform.machine()}"
OWN_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}{'t' * ('t' in sys.abiflags)}"


def run(*command: object, cwd: Path = ROOT, **variables: str) -> None:
    if subprocess.run([*map(str, command)], cwd=cwd, env=os.environ | variables).returncode:
        sys.exit(f"failed: {' '.join(map(str, command))}")


def _qemu() -> list[str]:
    root = CACHE / "qemu-root"  # whose files stand in for this machine's
    (root / "proc").mkdir(parents=True, exist_ok=True)
    if not (root / "lib").is_symlink():
        (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    cores = (NEOVERSE_N1.format(i) for i in range(os.cpu_count()))
    (root / "proc/cpuinfo").write_text("\n".join(cores))  # torch crashes on an x86's
    return ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", str(root)]


def _wine(python: Path) -> list[str]:
    wine = [
        "env",
        f"WINEPREFIX={CACHE / 'wine'}",
        "WINEDEBUG=-all",
        f"WINEPATH=Z:{python}/Library/bin;Z:{python}/Scripts",
        f"WINEDLLOVERRIDES={MSVC_RUNTIME}=n,b;mscoree,mshtml,winedbg.exe=",  # and no dialogs
        "KMP_AFFINITY=disabled",  # Intel's OpenMP cannot set it under Wine
        "wine",
    ]
    if not (CACHE / "wine").exists():
        run(*wine, "winecfg", "-v", "win10")
    if not (library := CACHE / "wine/drive_c/windows/system32/bcryptprimitives.dll").exists():
        flags = "-target", SYSTEMS["windows"].zig, "-O3", "-g0", "-s", "-shared", "-ladvapi32"
        run(*ZIG, "cc", ROOT / "tools/bcryptprimitives.c", *flags, "-o", library)
    return wine


class Python:
    """One version, such as 3.12 or the free-threaded 3.14t, on one system."""

    def __init__(self, name: str, version: str) -> None:
        self.name, self.system, self.version = name, SYSTEMS[name], version
        self.abi = version.replace(".", "")
        self.folder = folder = CACHE / f"{name}-{version}"
        if name == "windows":
            self.program, self.include = folder / "python.exe", folder / "include"
            self.packages = folder / "Lib/site-packages"
        else:
            self.program, self.include = folder / "bin/python", folder / f"include/python{version}"
            self.packages = folder / f"lib/python{version}/site-packages"

    def download(self) -> "Python":
        if not self.program.exists():
            number = self.version.removesuffix("t")
            packages = f"python={number}", f"python_abi={number}=*_cp{self.abi}"
            place = "--prefix", self.folder, "--platform", self.system.conda
            create = "micromamba", "create", "-qy", "-c", "conda-forge"
            run(*create, *place, *packages, CONDA_OVERRIDE_OSX=MACOS, CONDA_OVERRIDE_GLIBC="2.28")
        return self

    def wheels(self) -> list[Path]:
        return list(ROOT.glob(f"dist/*-cp{self.abi}-{self.system.wheel}.whl"))

    @property
    def wheel(self) -> Path:
        if not (found := self.wheels()):
            sys.exit(
                f"dist/ has no wheel for {self.name} and Python {self.version}; build it first"
            )
        return found[0]

    def install(self, *requirements: object) -> None:
        """With this machine's uv, which is many times faster than an emulated pip."""
        install = *UV, "pip", "install", "-q", "--python", build_python(self.version)
        target = "--python-platform", self.system.uv, "--target", self.packages
        pins = "-c", ROOT / "constraints.txt"
        run(*install, *target, *pins, *requirements, MACOSX_DEPLOYMENT_TARGET=MACOS)

    def command(self) -> list[str]:
        """Starts this Python: natively, under qemu or under Wine."""
        if self.name == NATIVE:
            return [str(self.program)]
        if self.name == "linux-x86_64":
            sys.exit("the x86-64 wheel can be tested only on an x86-64 machine")
        return [*(_wine(self.folder) if self.name == "windows" else _qemu()), str(self.program)]

    def run(self, *arguments: object, cwd: Path) -> None:
        """Python does not start under Wine unless all three standard streams are pipes."""
        piped = "bash", "-o", "pipefail", "-c", ': | "$@" 2>&1 | cat', "-"
        run(*piped, *self.command(), *arguments, cwd=cwd)


def build_python(version: str) -> Path:
    """That version on this machine."""
    return (
        Path(sys.executable)
        if version == OWN_VERSION
        else Python(NATIVE, version).download().program
    )
