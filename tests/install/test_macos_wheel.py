"""What can be read off the macOS wheel, and off torch's, with no Mac. See tools/wheels.py."""

import os
import re
import zipfile
from pathlib import Path

import lief
import pytest

ROOT = Path(__file__).parents[2]
WHEEL, PYTHON = Path(os.environ["MACOS_WHEEL"]), Path(os.environ["MACOS_PYTHON"])
(TORCH,) = {path.resolve() for path in PYTHON.glob("lib/python*/site-packages/torch/lib")}
FLAT_LOOKUP = -2  # the ordinal of a symbol that any loaded library may define


def linked(binary):
    return [each.name for each in binary.libraries if each.command.name != "ID_DYLIB"]


def exports(binary):
    return {symbol.name for symbol in binary.exported_symbols}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with zipfile.ZipFile(WHEEL) as wheel:
        (name,) = [name for name in wheel.namelist() if name.endswith(".so")]
        abi = WHEEL.name.split("-")[3].removeprefix("cp")
        assert name == f"sase_fast/_C.cpython-{abi}-darwin.so"
        return lief.parse(wheel.extract(name, tmp_path_factory.mktemp("wheel")))


def test_the_tag_is_true_of_the_binary(kernel):
    major, minor = re.search(r"macosx_(\d+)_(\d+)_arm64", WHEEL.name).groups()
    assert kernel.header.cpu_type == lief.MachO.Header.CPU_TYPE.ARM64
    assert list(kernel.build_version.minos[:2]) == [int(major), int(minor)]
    assert kernel.has_code_signature  # without one, Apple silicon loads nothing
    assert "_PyInit__C" in exports(kernel)


def test_every_undefined_symbol_is_the_systems_or_pythons(kernel):
    """The linker has found the system's in its list of libSystem's."""
    assert linked(kernel) == ["/usr/lib/libSystem.B.dylib"]
    looked_up = {b.symbol.name for b in kernel.bindings if b.library_ordinal == FLAT_LOOKUP}
    assert "_PyModuleDef_Init" in looked_up
    assert not looked_up - exports(lief.parse((PYTHON / "bin/python").resolve()))


def test_torchs_library_links_the_openmp_functions_that_we_look_up():
    source = (ROOT / "csrc/platform/openmp.cpp").read_text("utf-8")
    (library,) = re.findall(r'"/(\w+\.dylib)"', source)
    wanted = {f"_{name}" for name in re.findall(r'"((?:GOMP|omp)_\w+)"', source)}
    assert len(wanted) == 3
    assert "@rpath/libomp.dylib" in linked(lief.parse(TORCH / library))
    assert wanted <= exports(lief.parse(TORCH / "libomp.dylib"))
