"""Builds, tests and times sparsetable on this machine's GPU in ten minutes, and writes a report.

It uses the packages of the Python that runs it, and installs nothing.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
_LINES = 200  # of each step's output, from its end

_MACHINE = """
import cupy, torch
print("CuPy", cupy.__version__, "and torch", torch.__version__, flush=True)
for number in range(cupy.cuda.runtime.getDeviceCount()):
    print(number, cupy.cuda.runtime.getDeviceProperties(number)["name"].decode())
assert [*map(int, cupy.__version__.split(".")[:2])] >= [14, 2], "needs CuPy 14.2+"
assert torch.__version__ >= "2.11" and torch.cuda.is_available(), "needs torch 2.11+ with CUDA"
"""
# A pool would hide an overrun inside its own blocks.
_UNPOOLED = "import cupy, pytest; cupy.cuda.set_allocator(None); raise SystemExit(pytest.main())"
_OPTIONS = "-q", "-rf", "--tb=short", "-o", "timeout=0"
_LIBRARY = "numpy", "ml_dtypes", "xxhash", "tqdm", "cupy", "torch"
_TESTING = *_LIBRARY, "pytest", "hypothesis"


class Step(NamedTuple):
    seconds: int
    needs: tuple[str, ...]  # modules
    arguments: tuple[str, ...]  # of Python
    under: tuple[str, ...] = ()  # a program that runs it
    needs_gpu: bool = True


STEPS = {
    "machine": Step(30, ("cupy", "torch"), ("-c", _MACHINE), needs_gpu=False),
    "build": Step(
        180,
        ("numpy", "Cython", "setuptools"),
        ("setup.py", "--quiet", "build_ext", "--inplace"),
        needs_gpu=False,
    ),
    "tests": Step(150, _TESTING, ("-m", "pytest", *_OPTIONS, "tests/gpu", "-k", "not nvrtc")),
    "rows": Step(100, (*_LIBRARY, "pandas", "matplotlib"), ("-m", "scoreboard", "-v", "^GPU")),
    "contract": Step(70, _TESTING, ("-m", "pytest", *_OPTIONS, "tests/contract", "-k", "cuda")),
    "sanitizer": Step(
        70,
        _TESTING,
        ("-c", _UNPOOLED, *_OPTIONS, "tests/gpu/test_tables.py", "-k", "float32 or not float"),
        ("compute-sanitizer", "--error-exitcode", "1"),
    ),
}


def run(step, scale):
    """Its verdict and its output."""
    missing = [name for name in step.needs if find_spec(name) is None]
    missing += [name for name in step.under[:1] if shutil.which(name) is None]
    if missing:
        return f"not run: needs {', '.join(missing)}", ""
    command = [*step.under, sys.executable, "-u", *step.arguments]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
        )
        try:
            verdict = "failed" if process.wait(step.seconds * scale) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its compilers
                process.wait()
        log.seek(0)
        return verdict, "".join(log.readlines()[-_LINES:]).strip()


def check(steps, report, scale=1.0):
    """Whether all passed. The report is written after each step, in case the card is taken away."""
    rows, outputs, verdicts = [], [], {}
    report.parent.mkdir(parents=True, exist_ok=True)
    for name, step in steps.items():
        start = time.monotonic()
        # Without a card the tests would pass on the emulator, and prove nothing.
        failed = [n for n in ("machine", "build") if verdicts.get(n, "passed") != "passed"]
        if step.needs_gpu and failed:
            verdicts[name], output = f"not run: see {' and '.join(failed)}", ""
        else:
            verdicts[name], output = run(step, scale)
        rows.append(f"| {name} | {verdicts[name]} | {time.monotonic() - start:.0f} |\n")
        outputs.append(f"\n## {name}\n\n```\n{output}\n```\n" if output else "")
        print(rows[-1], end="", flush=True)
        head = "# sparsetable on a GPU\n\n| step | result | seconds |\n| --- | --- | --- |\n"
        report.write_text("".join([head, *rows, *outputs]), "utf-8")
    return set(verdicts.values()) == {"passed"}


def main():
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("--skip", nargs="+", default=[], choices=list(STEPS)[1:])
    parser.add_argument("--scale", type=float, default=1, help="multiplies every time limit")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-check.md")
    options = parser.parse_args()
    steps = {name: step for name, step in STEPS.items() if name not in options.skip}
    has_passed = check(steps, options.report, options.scale)
    print(f"The report is in {options.report}")
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
