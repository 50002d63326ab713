"""The rules of the source tree that import-linter cannot see."""

import re
from pathlib import Path

import pytest
import torch

from sase_fast._ops.pool.launchers import cpp

ROOT = Path(__file__).parents[2]
CPP_LAYERS = ["base", "platform", "simd", "gemm", "ops", "isa", "python"]  # from the bottom up


def sources(*patterns):
    found = {path: path.read_text("utf-8") for pattern in patterns for path in ROOT.glob(pattern)}
    assert found
    return found.items()


def test_the_kernel_is_built():
    """Without it the package still runs, and the kernel's own tests are skipped."""
    assert cpp.obstacle(torch.device("cpu")) is None


def cpp_includes():
    """Each file's path under csrc, with the project's headers and the system's that it includes."""
    for path, source in sources("csrc/**/*.*"):
        own, system = (re.findall(f"#include {form}", source) for form in ('"(.*)"', "<(.*)>"))
        yield path.relative_to(ROOT / "csrc"), [Path(name) for name in own], system


def test_each_cpp_folder_includes_only_those_below_it():
    for path, own, _ in cpp_includes():
        layer = "python" if path.name == "bindings.cpp" else path.parts[0]
        for name in own:
            assert CPP_LAYERS.index(name.parts[0]) <= CPP_LAYERS.index(layer), (path, name)
            if layer == "ops" and name.parts[0] == "gemm":
                assert name.name in ("gemm.h", "types.h"), (path, name)


def test_cpp_that_is_compiled_for_any_cpu_reaches_no_vector_code():
    includes = {path: own for path, own, _ in cpp_includes()}

    def reached(path):
        return {path}.union(*map(reached, includes[path]))

    for path, own in includes.items():
        if path.suffix == ".cpp" and Path("isa/entry_points.h") not in own:
            assert Path("simd/vectors.h") not in reached(path), path


def test_only_the_platform_folder_knows_the_operating_system():
    for path, _, system in cpp_includes():
        c_headers = {name for name in system if name.endswith(".h") and "pybind11" not in name}
        assert path.parts[0] == "platform" or c_headers <= {"immintrin.h"}, path


def test_private_torch_names_stand_in_two_files():
    private = re.compile(
        r"\btorch(\.\w+)*\._(?!_)|from torch[\w.]* import _|\._(schema|modules|parameters)\b"
    )
    files = {
        path for path, text in sources("sase_fast/**/*.py", "kernels/*.py") if private.search(text)
    }
    assert files == {
        ROOT / "sase_fast/_core/torch_private.py",
        ROOT / "sase_fast/_fuser/torch_private.py",
    }


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_instruction_sets_are_listed_once(name):
    code = sources("setup.py", "Makefile", "csrc/**/*.*", "sase_fast/**/*.py", "tests/support/*.*")
    naming = {
        path.relative_to(ROOT).as_posix() for path, text in code if re.search(rf"\b{name}\b", text)
    }
    features = {"csrc/platform/cpu.h", "csrc/platform/cpu.cpp"}
    assert naming - features == {"csrc/isa/list.h", f"csrc/isa/{name}.cpp"}
