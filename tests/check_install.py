"""Installs as a user would, and runs the README: python -m tests.check_install PYTHON...

For each Python, a wheel built from the sdist and the last commit through git each go into a fresh
venv outside the checkout.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.helpers import ROOT
from tests.test_docs import blocks_of

run = partial(subprocess.run, check=True)


def check(python, source, folder):
    run([python, "-m", "venv", folder / "venv"])
    programs = folder / "venv" / "bin"
    run([programs / "pip", "install", "--quiet", source])
    (without_torch,) = (code for code in blocks_of(ROOT / "README.md") if "torch" not in code)
    run([programs / "python", "-I", "-c", without_torch], cwd=folder)
    run([programs / "sparsetable", "verify", "items"], cwd=folder)
    package = next(folder.glob("venv/lib/*/site-packages/sparsetable"))
    sources = ROOT / "sparsetable"
    for pattern in "py.typed", "*.pyi", "formulas.h", "*.cu":
        names = [path.relative_to(sources) for path in sources.rglob(pattern)]
        assert names and all((package / name).exists() for name in names), pattern
    print(f"{python}: {source} works")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as dist:
        run([sys.executable, "-m", "build", "--sdist", "--outdir", dist, ROOT], capture_output=True)
        for python in sys.argv[1:]:
            for source in next(Path(dist).glob("*.tar.gz")), f"git+{ROOT.as_uri()}":
                with tempfile.TemporaryDirectory() as folder:
                    check(python, source, Path(folder))
