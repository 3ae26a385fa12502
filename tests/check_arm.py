"""Builds for aarch64 and runs tests there, under qemu: python -m tests.check_arm [PYTEST ARGS]

It needs Debian, with g++-aarch64-linux-gnu and qemu-user installed. Python and its packages for Arm
are unpacked into build/arm, once. Ray and CuPy are not among them, so their tests skip.
"""

import os
import shlex
import shutil
import subprocess
import sys
from functools import partial
from importlib.metadata import version

from tests.helpers import ROOT

FOLDER = ROOT / "build" / "arm"
SYSTEM, PACKAGES, PYTHON = FOLDER / "system", FOLDER / "packages", FOLDER / "python"
# The digests are of NumPy's random numbers, so both sides need the same NumPy.
WHEELS = [f"numpy=={version('numpy')}", "ml-dtypes", "xxhash", "tqdm", "pytest", "pytest-timeout"]
WHEELS += ["hypothesis", "duckdb", "pandas", "polars", "pyarrow", "scipy"]
# The last torch whose wheel for Arm needs no CUDA, and what it imports.
WHEELS += ["filelock", "fsspec", "jinja2", "networkx", "sympy", "typing-extensions"]
TORCH = "torch==2.10.0"
TESTS = ["tests/contract", "tests/operators", "tests/released/test_stored.py"]
TESTS += ["tests/test_first_values.py", "tests/test_keys.py", "tests/serving/test_astype.py"]
TESTS += ["tests/test_cpu.py::test_rounding_to_half_precision_matches_numpy"]
TESTS += ["tests/test_cpu.py::test_same_bits_when_the_caller_flushes_subnormals"]
DIGESTS = "from tests.test_cpu import *; print(fingerprint(), every_kernel())"

run = partial(subprocess.run, check=True, cwd=ROOT)
output = partial(subprocess.check_output, text=True, cwd=ROOT)


def unpack_system():
    """apt keeps all its state in the folder, so this machine's packages stay as they are."""
    state = FOLDER / "apt"
    for name in "lists", "archives":
        (state / name / "partial").mkdir(parents=True)
    (state / "status").touch()
    options = ["APT::Architecture=arm64", "APT::Architectures=arm64", f"Dir::Cache={state}"]
    options += [f"Dir::State={state}", f"Dir::State::status={state}/status"]
    apt = ["apt-get", "-qq", *(f"-o={option}" for option in options)]
    run([*apt, "update"])
    names = "python3", "libpython3-dev", "libstdc++6", "libgomp1"
    run([*apt, "install", "--download-only", "--no-install-recommends", *names])
    for archive in state.glob("archives/*.deb"):
        run(["dpkg-deb", "--extract", archive, SYSTEM])


def install_packages():
    python = (SYSTEM / "usr/bin/python3").resolve().name.removeprefix("python")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:"]
    pip += ["--no-warn-conflicts", f"--target={PACKAGES}", f"--python-version={python}"]
    pip += [f"--platform=manylinux{tag}_aarch64" for tag in ("2014", "_2_28")]
    run([*pip, *WHEELS])
    run([*pip, "--no-deps", TORCH])  # pip would choose its dependencies for this machine


def write_launcher():
    """It is sys.executable too, so that tests can start other interpreters."""
    qemu = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", SYSTEM, "-0", PYTHON]
    qemu += ["-E", f"PYTHONHOME={SYSTEM}/usr", "-E", f"PYTHONPATH={ROOT}:{PACKAGES}"]
    command = shlex.join(map(str, [*qemu, SYSTEM / "usr/bin/python3"]))
    PYTHON.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    PYTHON.chmod(0o755)


def cross_compile():
    """In place: the modules have aarch64 in their names, so they lie beside this machine's."""
    settings = next(SYSTEM.glob("usr/lib/python3.*/_sysconfigdata__aarch64-linux-gnu.py"))
    shutil.copy(settings, FOLDER)
    headers = SYSTEM / "usr/include"
    flags = [f"-I{headers / settings.parent.name}", f"-I{PACKAGES}/numpy/_core/include"]
    variables = {
        "_PYTHON_HOST_PLATFORM": "linux-aarch64",
        "_PYTHON_SYSCONFIGDATA_NAME": settings.stem,
        "PYTHONPATH": str(FOLDER),
        "CPPFLAGS": shlex.join([*flags, f"-idirafter{headers}"]),
    }
    run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], env=os.environ | variables)


if __name__ == "__main__":
    if not all(map(shutil.which, ["apt-get", "aarch64-linux-gnu-g++", "qemu-aarch64"])):
        sys.exit("This check needs apt, and its packages g++-aarch64-linux-gnu and qemu-user.")
    if not PYTHON.exists():
        shutil.rmtree(FOLDER, ignore_errors=True)
        unpack_system()
        install_packages()
        write_launcher()
    cross_compile()
    here, there = (output([python, "-c", DIGESTS]) for python in (sys.executable, PYTHON))
    print(f"digests of training\n  here: {here}  Arm:  {there}", flush=True)
    assert here == there
    pytest = [PYTHON, "-m", "pytest", "-q", "--timeout=3000"]  # qemu is slow
    sys.exit(subprocess.call([*pytest, *(sys.argv[1:] or TESTS)], cwd=ROOT))
