"""Builds the C++ extension with ninja. The metadata is in pyproject.toml."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path("csrc")
CROSS_PLATFORM = os.environ.get("SASE_FAST_PLATFORM")  # a wheel's tag; see tools/wheels.py
PLATFORM = CROSS_PLATFORM or sysconfig.get_platform()
# No -march=native, which would tie the wheel to this CPU, and no -ffast-math, which drops NaNs.
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-pthread", "-fvisibility=hidden", "-ffp-contract=fast"]
LINK_FLAGS = ["-shared", "-ldl", f"-Wl,--version-script={CSRC.resolve()}/python/exports.map"]
if PLATFORM.startswith("macosx"):
    LINK_FLAGS = ["-shared", "-undefined", "dynamic_lookup"]
if PLATFORM.startswith("win"):
    free_threaded = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    # Windows' pyconfig.h defines the first only for MSVC, and leaves the second to the build.
    FLAGS += ["-DMS_WIN64=", *(["-DPy_GIL_DISABLED=1"] if free_threaded else [])]
    LINK_FLAGS = ["-shared", f"-lpython3{sys.version_info.minor}{free_threaded}"]
    LINK_FLAGS += [f"-L{Path(sys.base_prefix, 'libs')}"] if os.name == "nt" else []


def words_of(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, "").replace(os.sep, "/"))


def default_compiler() -> list[str]:
    """On Windows, Zig's Clang: MSVC has no vector extensions, and GCC misaligns AVX spills."""
    if PLATFORM == "win-amd64" and (zig := importlib.util.find_spec("ziglang")):
        program = Path(zig.origin).with_name("zig.exe")
        return [str(program), "c++", "-target", "x86_64-windows-gnu", "-g0"]
    return ["c++"]


CXX = words_of("CXX") or default_compiler()


def has_compiler() -> bool:
    found = shutil.which(CXX[0])
    if sys.platform == "darwin" and found == "/usr/bin/c++":  # a stub until Xcode's tools come
        return subprocess.run(["/usr/bin/xcode-select", "-p"], capture_output=True).returncode == 0
    return found is not None


def instruction_sets(compiler: list[str], folder: Path) -> dict[Path, str]:
    """The sources that isa/list.h names for the compiler's target, with their flags."""
    program = folder / "instruction_sets.cpp"
    program.write_text("""
        #include "isa/list.h"
        #define SHOW(name, flags, ...) instruction_set name flags
        SASE_INSTRUCTION_SETS(SHOW)
    """)
    shown = subprocess.check_output([*compiler, "-E", program], encoding="latin-1")
    found = re.findall(r'instruction_set (\w+) "(.*?)"', shown)
    return {CSRC / "isa" / f"{name}.cpp": flags for name, flags in found}


def for_ninja(words: list[str]) -> str:
    return ninja.escape((subprocess.list2cmdline if os.name == "nt" else shlex.join)(words))


class BuildWithNinja(build_ext):
    """Gives each instruction set its own flags, and rebuilds only what changed."""

    def build_extension(self, ext: Extension) -> None:
        target, folder = Path(self.get_ext_fullpath(ext.name)), Path(self.build_temp)
        for needed in (target.parent, folder):
            needed.mkdir(parents=True, exist_ok=True)
        compiler = [*CXX, *FLAGS, f"-I{CSRC.resolve()}", *words_of("CXXFLAGS")]
        for include in (pybind11.get_include(), sysconfig.get_path("include")):
            compiler += ["-isystem", include]
        sources = {Path(source): "" for source in ext.sources} | instruction_sets(compiler, folder)

        command = for_ninja(compiler)
        linking = for_ninja([*words_of("LDFLAGS"), *LINK_FLAGS])
        with (folder / "build.ninja").open("w", encoding="utf-8") as file:
            writer = ninja.Writer(file)
            writer.rule("cxx", f"{command} $isa -MMD -MF $out.d -c $in -o $out", depfile="$out.d")
            writer.rule("link", f"{command} $in {linking} -o $out")
            objects = [source.relative_to(CSRC).with_suffix(".o").as_posix() for source in sources]
            for output, (source, flags) in zip(objects, sources.items(), strict=True):
                writer.build(output, "cxx", str(source.resolve()), variables={"isa": flags})
            writer.build(target.name, "link", objects)  # Windows' linker leaves files beside it
        subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", folder], check=True)
        target.unlink(missing_ok=True)  # a running Python may have it mapped
        shutil.copy(folder / target.name, target)


# With no compiler the package runs in plain PyTorch, and says so. One that fails is an error.
for_any_cpu = {*CSRC.rglob("*.cpp")} - {*CSRC.glob("isa/*.cpp")} | {CSRC / "isa/dispatch.cpp"}
kernel = Extension("sase_fast._C", sorted(source.as_posix() for source in for_any_cpu))
setup(
    ext_modules=[kernel] if has_compiler() else [],
    cmdclass={"build_ext": BuildWithNinja},
    options={"bdist_wheel": {"plat_name": CROSS_PLATFORM}},
)
