"""Builds the C++ extension with ninja. The metadata is in pyproject.toml."""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# No -march=native, which would tie the wheel to this CPU, and no -ffast-math, which drops NaNs.
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-pthread", "-fvisibility=hidden", "-ffp-contract=fast"]
X86_FLAGS = {"isa_avx2": "-mavx2 -mfma -mf16c", "isa_avx512": "-mavx512f -mfma"}
LINK_FLAGS = "-bundle -undefined dynamic_lookup" if sys.platform == "darwin" else "-shared -ldl"


class BuildWithNinja(build_ext):
    """Gives each instruction set its own flags, and rebuilds only what changed."""

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        flags = [*FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
        for include in (pybind11.get_include(), sysconfig.get_path("include")):
            flags += ["-isystem", include]
        compiler = f"{os.environ.get('CXX', 'c++')} {ninja.escape(shlex.join(flags))}"
        x86 = platform.machine() == "x86_64"
        sources = [Path(s).resolve() for s in ext.sources if x86 or Path(s).stem not in X86_FLAGS]

        with (folder / "build.ninja").open("w", encoding="utf-8") as file:
            writer = ninja.Writer(file)
            writer.rule("cxx", f"{compiler} $isa -MMD -MF $out.d -c $in -o $out", depfile="$out.d")
            writer.rule("link", f"{compiler} $in {LINK_FLAGS} -o $out")
            for source in sources:
                isa = {"isa": X86_FLAGS.get(source.stem, "")}
                writer.build(f"{source.stem}.o", "cxx", str(source), variables=isa)
            writer.build(str(target), "link", [f"{source.stem}.o" for source in sources])
        subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", folder], check=True)


setup(
    ext_modules=[Extension("sase_fast._C", sorted(map(str, Path("csrc").glob("*.cpp"))))],
    cmdclass={"build_ext": BuildWithNinja},
)
