"""Installs as a user would, and runs the README: python -m tests.check_install PYTHON...

For each Python, a wheel built from the sdist and the last commit through git each go into a fresh
venv outside the checkout. On Linux the wheel is made as cibuildwheel makes it, through auditwheel,
and the one for this interpreter is also run beside its torch.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from functools import partial
from pathlib import Path

from tests.helpers import ROOT
from tests.test_docs import blocks_of

run = partial(subprocess.run, check=True)


def install(python, folder, *packages):
    """Into a new venv. Returns the folder of its programs."""
    run([python, "-m", "venv", folder])
    run([folder / "bin" / "pip", "install", "--quiet", *packages])
    return folder / "bin"


def manylinux_wheel(python, sdist, folder):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["cibuildwheel"]
    tools = install(python, folder / "tools", "auditwheel", "patchelf")
    variables = os.environ | settings["linux"]["environment"]
    variables["PATH"] = f"{tools}:{variables['PATH']}"
    run([tools / "pip", "wheel", "--quiet", "--no-deps", "-w", folder, sdist], env=variables)
    run([tools / "auditwheel", "repair", *folder.glob("*.whl")], env=variables, cwd=folder)
    return next(folder.glob("wheelhouse/*manylinux*.whl"))


def check_openmp(package):
    """With the installed package, and this interpreter's torch."""
    variables = os.environ | {"PYTHONPATH": str(package.parent), "OMP_NUM_THREADS": "2"}
    for order in ["sparsetable"], ["sparsetable", "torch"], ["torch", "sparsetable"]:
        script = ROOT / "tests" / "check_openmp.py"
        run([sys.executable, "-P", script, *order], env=variables, timeout=200)


def check(python, source, folder):
    programs = install(python, folder / "venv", source)
    (without_torch,) = (code for code in blocks_of(ROOT / "README.md") if "torch" not in code)
    run([programs / "python", "-I", "-c", without_torch], cwd=folder)
    run([programs / "sparsetable", "verify", "items"], cwd=folder)
    package = next(folder.glob("venv/lib/*/site-packages/sparsetable"))
    sources = ROOT / "sparsetable"
    for pattern in "py.typed", "*.pyi", "formulas.h", "*.cu":
        names = [path.relative_to(sources) for path in sources.rglob(pattern)]
        assert names and all((package / name).exists() for name in names), pattern
    print(f"{python}: {source} works")
    return package


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as dist:
        run([sys.executable, "-m", "build", "--sdist", "--outdir", dist, ROOT], capture_output=True)
        for python in sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                source = next(Path(dist).glob("*.tar.gz"))
                if sys.platform == "linux":
                    source = manylinux_wheel(python, source, Path(folder))
                package = check(python, source, Path(folder))
                if f"-cp3{sys.version_info.minor}-manylinux" in source.name:
                    check_openmp(package)
            with tempfile.TemporaryDirectory() as folder:
                check(python, f"git+{ROOT.as_uri()}", Path(folder))
