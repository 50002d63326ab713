"""Builds wheels for other systems with Zig's Clang, and runs tests on them.

wheels.py build windows macos --python 3.12
wheels.py test windows -- tests/ops -k dropout     without `--`: a short check of the wheel
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from systems import NATIVE, OWN_VERSION, ROOT, SYSTEMS, UV, ZIG, Python, build_python, run

DIST = ROOT / "dist"
TEST_TOOLS = "pip", "numpy", "pytest", "pytest-xdist", "hypothesis"


def build(python: Python) -> None:
    """From a source distribution, so that the wheel has nothing that one lacks."""
    system = python.system
    include = [] if python.name == NATIVE else ["-isystem", str(python.download().include)]
    libraries = [f"-L{python.folder}/libs"] if python.name == "windows" else []
    zig = [*ZIG, "c++", "-target", system.zig, "-g0", *include]
    with tempfile.TemporaryDirectory() as folder:
        run(
            *(*UV, "build", "-q", "--python", build_python(python.version), "--out-dir", folder),
            CXX=shlex.join(zig),
            LDFLAGS=shlex.join(["-s", *libraries]),
            SASE_FAST_PLATFORM=system.wheel,
            SETUPTOOLS_EXT_SUFFIX=system.extension.format(python.abi),
        )
        (wheel,) = Path(folder).glob("*.whl")
        if python.name.startswith("linux"):
            audit = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", wheel])
            if f'tag: "{system.wheel}"' not in " ".join(audit.decode().split()):
                sys.exit(f"{wheel.name} needs more than its tag says:\n{audit.decode()}")
        DIST.mkdir(exist_ok=True)
        for earlier in python.wheels():
            earlier.unlink()
        shutil.copy(wheel, DIST)
    print("built", python.wheel.relative_to(ROOT))


def test(python: Python, arguments: list[str]) -> None:
    """In an empty folder, so that only the installed package can be imported."""
    python.download()
    if python.name == "macos":  # which cannot run here
        python.install("--no-deps", "torch")
        places = {"MACOS_WHEEL": str(python.wheel), "MACOS_PYTHON": str(python.folder)}
        tests = "--noconftest", "tests/install/test_macos_wheel.py"
        run(sys.executable, "-m", "pytest", "-q", *tests, **places)
        return
    # Not every extra has wheels for a free-threaded Python, and only Windows' tests need them.
    extras = ["--extra", "test"] if python.name == "windows" and arguments else []
    python.install("-r", ROOT / "pyproject.toml", *extras, *TEST_TOOLS)
    arguments = arguments or ["--noconftest", "tests/install/test_wheel.py"]
    paths = [ROOT / word if word.startswith("tests") else word for word in arguments]
    with tempfile.TemporaryDirectory() as empty:
        pip = "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--force-reinstall"
        python.run(*pip, "--root-user-action=ignore", python.wheel, cwd=Path(empty))
        python.run("-m", "pytest", "-q", "-pno:cacheprovider", *paths, cwd=Path(empty))


def main() -> None:
    own, _, for_pytest = shlex.join(sys.argv[1:]).partition(" -- ")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=["build", "test"])
    parser.add_argument("systems", nargs="+", choices=SYSTEMS)
    parser.add_argument("--python", default=OWN_VERSION, help="a version, such as 3.12 or 3.14t")
    args = parser.parse_args(shlex.split(own))
    for name in args.systems:
        python = Python(name, args.python)
        build(python) if args.action == "build" else test(python, shlex.split(for_pytest))


if __name__ == "__main__":
    main()
