"""The programs in the manual of release 0f99251 run unchanged. They check their own results."""

import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from tests.suites import as_program

PROGRAMS = sorted((Path(__file__).parent / "manual").glob("*.py.txt"))


def test_no_program_is_missing():
    assert len(PROGRAMS) == 11


@pytest.mark.parametrize("program", [as_program(p, p.read_text("utf-8")) for p in PROGRAMS])
def test_the_program_runs(program, tmp_path):
    (tmp_path / "page.py").write_bytes(program.read_bytes())
    # Shards start a cluster of their own, and write no token to the home.
    variables = {**os.environ, "RAY_ADDRESS": "", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
