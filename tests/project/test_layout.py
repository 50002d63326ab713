"""The rules of the source tree that import-linter cannot see."""

import re
from pathlib import Path

import pytest
import torch

from sase_fast._ops.pool.launchers import cpp

ROOT = Path(__file__).parents[2]
CPP_LAYERS = ["terms", "simd", "products", "sweep", "isa", "runtime"]  # from the bottom up


def sources(*patterns):
    found = {path: path.read_text("utf-8") for pattern in patterns for path in ROOT.glob(pattern)}
    assert found
    return found.items()


def test_the_kernel_is_built():
    """Without it the package still runs, and the kernel's own tests are skipped."""
    assert cpp.obstacle(torch.device("cpu")) is None


def test_each_cpp_folder_includes_only_those_below_it():
    for path, source in sources("csrc/*/*"):
        layer = path.parent.name
        for folder, name in re.findall(r'#include "(?:(\w+)/)?(.*)"', source):
            assert CPP_LAYERS.index(folder) <= CPP_LAYERS.index(layer), (path, name)
            if folder == "products" != layer:
                assert name == "products.h", path
            if layer == "runtime":  # it is compiled once, for any CPU
                assert folder in ("runtime", "terms") or name == "list.h", path


def test_private_torch_names_stand_in_two_files():
    private = re.compile(
        r"\btorch(\.\w+)*\._(?!_)|from torch[\w.]* import _|\._(schema|modules|parameters)\b"
    )
    files = {
        path for path, text in sources("sase_fast/**/*.py", "kernels/*.py") if private.search(text)
    }
    assert files == {ROOT / "sase_fast/_core/torch_private.py", ROOT / "sase_fast/_fuser/_torch.py"}


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_instruction_sets_are_listed_once(name):
    code = sources("setup.py", "Makefile", "csrc/*/*", "sase_fast/**/*.py", "tests/support/*.*")
    naming = {
        path.relative_to(ROOT).as_posix() for path, text in code if re.search(rf"\b{name}\b", text)
    }
    assert naming == {"csrc/isa/list.h", f"csrc/isa/{name}.cpp"}
