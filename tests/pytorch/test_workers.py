"""What a DataLoader's workers cost beside a table that trains."""

import os
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT

PROGRAM = """
import re, torch
from multiprocessing import active_children
from pathlib import Path
from torch.utils.data import DataLoader
from sparsetable.torch import Embedding

def workers_memory():
    texts = (Path(f"/proc/{child.pid}/smaps_rollup").read_text() for child in active_children())
    return sum(int(re.search(r"Private_Dirty: +(\\d+)", text)[1]) << 10 for text in texts)

def copies_kept(loader):
    batches = iter(loader)
    first, before = next(batches), workers_memory()
    for keys in first, *batches:
        layer(keys).sum().backward()
        opt.step()
    return (workers_memory() - before) / layer.table.nbytes

if __name__ == "__main__":
    layer, data = Embedding(1024), range(1 << 14)
    opt = torch.optim.SGD(layer.parameters())
    layer.table.insert(data)
    print(copies_kept(%s), copies_kept(%s))
"""


@pytest.mark.slow
@pytest.mark.measures_memory
@pytest.mark.skipif(not os.path.exists("/proc/self/smaps_rollup"), reason="needs Linux")
def test_the_manuals_loader_keeps_no_copy_of_the_rows(tmp_path):
    page = (ROOT / "docs/pytorch.md").read_text("utf-8")
    loader = re.search(r"^loader = (DataLoader\(.*?\))$", page, re.M | re.S)[1]
    loader = loader.replace("num_workers=4", "num_workers=1")
    (tmp_path / "train.py").write_text(PROGRAM % (loader.replace("forkserver", "fork"), loader))
    done = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert list(map(float, done.stdout.split())) == pytest.approx([1, 0], abs=0.3)
