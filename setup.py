"""Builds the C++ extension with ninja. The metadata is in pyproject.toml."""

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
CXX = shlex.split(os.environ.get("CXX") or "c++")
# No -march=native, which would tie the wheel to this CPU, and no -ffast-math, which drops NaNs.
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-pthread", "-fvisibility=hidden", "-ffp-contract=fast"]
LINK_FLAGS = "-bundle -undefined dynamic_lookup" if sys.platform == "darwin" else "-shared -ldl"


def instruction_sets(compiler: list[str]) -> dict[Path, str]:
    """The sources that isa/list.h names for the compiler's target, with their flags."""
    program = """
        #include "isa/list.h"
        #define SHOW(name, flags, ...) instruction_set name flags
        SASE_INSTRUCTION_SETS(SHOW)
    """
    shown = subprocess.check_output([*compiler, "-E", "-xc++", "-"], input=program, text=True)
    found = re.findall(r'instruction_set (\w+) "(.*?)"', shown)
    return {CSRC / "isa" / f"{name}.cpp": flags for name, flags in found}


class BuildWithNinja(build_ext):
    """Gives each instruction set its own flags, and rebuilds only what changed."""

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        compiler = [*CXX, *FLAGS, f"-I{CSRC.resolve()}"]
        compiler += shlex.split(os.environ.get("CXXFLAGS", ""))
        for include in (pybind11.get_include(), sysconfig.get_path("include")):
            compiler += ["-isystem", include]
        sources = {Path(source): "" for source in ext.sources} | instruction_sets(compiler)

        command = ninja.escape(shlex.join(compiler))
        with (folder / "build.ninja").open("w", encoding="utf-8") as file:
            writer = ninja.Writer(file)
            writer.rule("cxx", f"{command} $isa -MMD -MF $out.d -c $in -o $out", depfile="$out.d")
            writer.rule("link", f"{command} $in {LINK_FLAGS} -o $out")
            objects = [f"{source.relative_to(CSRC).with_suffix('.o')}" for source in sources]
            for output, (source, flags) in zip(objects, sources.items(), strict=True):
                writer.build(output, "cxx", str(source.resolve()), variables={"isa": flags})
            writer.build(str(target), "link", objects)
        subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", folder], check=True)


# With no compiler the package runs in plain PyTorch, and says so. One that fails is an error.
for_any_cpu = {*CSRC.rglob("*.cpp")} - {*CSRC.glob("isa/*.cpp")} | {CSRC / "isa/dispatch.cpp"}
kernel = Extension("sase_fast._C", sorted(map(str, for_any_cpu)))
setup(ext_modules=[kernel] if shutil.which(CXX[0]) else [], cmdclass={"build_ext": BuildWithNinja})
