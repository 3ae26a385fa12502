"""The `sparsetable` command."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest

import sparsetable as st
from sparsetable._checkpoint import progress
from tests.checkpoints.common import chain, everything
from tests.helpers import ROOT


def test_info_tells_what_is_there(tmp_path, run):
    table = chain(tmp_path)
    info = json.loads(run("info", "--json", tmp_path))
    assert (info["rows"], info["step"], info["mappable"]) == (len(table), 4, False)
    assert info["bytes"] == sum(path.stat().st_size for path in tmp_path.glob("*.npy"))
    lines = dict(line.split(maxsplit=1) for line in run("info", tmp_path).splitlines())
    assert (lines["rows"], lines["dtype"]) == (str(len(table)), "float32")


def test_verify_fails_on_damage_and_names_the_file(tmp_path, run):
    chain(tmp_path)
    assert "is whole" in run("verify", tmp_path)
    path = next(tmp_path.glob("*erased.npy"))
    path.unlink()
    command = [sys.executable, "-m", "sparsetable", "verify", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith(f"sparsetable: {path} is missing")


def test_compact_makes_a_checkpoint_mappable(tmp_path, run):
    table = chain(tmp_path)
    run("compact", tmp_path)
    assert everything(st.load(tmp_path, mmap=True)) == everything(table)


@pytest.mark.parametrize("height", [None, 10])
def test_convert_goes_to_a_checkpoint_and_back(tmp_path, run, height):
    source, folder, back = (tmp_path / name for name in ("source", "folder", "back"))
    st.io.write_paddle(st.SelectedRows([7, 2, 7], np.array([[1.0], [2], [4]]), height), source)
    for pair in (source, folder), (folder, back):
        run("convert", *pair)
        assert "--overwrite" in run("convert", *pair, status=1)
        run("convert", *pair, "--overwrite")
    rows = st.io.read_paddle(back)
    assert (rows.rows.tolist(), rows.value.tolist(), rows.height) == ([7, 2], [[5], [2]], height)
    run("convert", folder, back, "--overwrite", "--height", 20)
    assert st.io.read_paddle(back).height == 20


def test_convert_explains_a_source_that_it_cannot_read(tmp_path, run):
    (tmp_path / "text").write_text("text")
    for name in "text", "absent":
        assert name in run("convert", tmp_path / name, tmp_path / "target", status=1)
    assert not (tmp_path / "target").exists()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_long_work_shows_a_bar_only_on_a_terminal(tmp_path, monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "DELAY", 0)
    chain(tmp_path), st.load(tmp_path), st.io.verify(tmp_path)
    shown = [word in stream.getvalue() for word in ("saving", "loading", "verifying")]
    assert shown == [is_terminal] * 3
