"""Finding the extension, and refusing one that does not fit."""

import shutil
from pathlib import Path

import pytest

from sase_fast._ops.pool.launchers import cpp

ROOT = Path(__file__).parents[2]
FIRST_USE = """
import sys
sys.path.insert(1, "site")  # after the clone, and before any real install
import torch, sase_fast, sase_fast.kernels
print(*sase_fast.get_route(sase_fast.StructuredSelfAttention(4, 3, 2), torch.ones(5, 4)))
print(sase_fast.__file__, sys.modules["sase_fast._C"].__file__, sase_fast.kernels.__file__)
"""


@pytest.fixture
def clone(tmp_path):
    """Unbuilt source in the folder where Python starts, and an install further along its path."""
    source = shutil.copytree(
        ROOT / "sase_fast", tmp_path / "sase_fast", ignore=shutil.ignore_patterns("*.so")
    )
    installed = shutil.copytree(source, tmp_path / "site/sase_fast")
    shutil.copytree(ROOT / "kernels", installed / "kernels")
    shutil.copy(cpp.extension.__file__, installed)
    return source


def test_an_unbuilt_clone_uses_the_installed_kernels(clone, python):
    done = python("-c", FIRST_USE)
    assert done.stdout.startswith("fused cpp"), done.stdout + done.stderr
    folders = [Path(path).parent for path in done.stdout.splitlines()[1].split()]
    installed = clone.parent / "site/sase_fast"
    assert folders == [clone, installed, installed / "kernels"]


def test_an_extension_with_other_fields_is_refused(clone, python):
    types = clone / "_ops/pool/types.py"
    types.write_text(types.read_text("utf-8").replace("    dpenalty:", "    dp:"), "utf-8")
    done = python("-c", FIRST_USE)
    assert done.stdout.startswith("plain reference"), done.stdout + done.stderr
    assert "built from other sources" in done.stdout
