"""Checks that a manylinux wheel has an OpenMP of its own, and shares one with torch.

check_install runs this file, with the modules to import in their order.
"""

import multiprocessing
import os
import sys
from importlib import import_module
from pathlib import Path

import numpy as np


def train(st):
    """One step that is large enough to be shared out."""
    table = st.EmbeddingTable(8, optimizer=st.optim.SGD(1), init=st.init.Constant(0))
    table.update(np.arange(200_000), np.ones((200_000, 8), np.float32))
    assert (table.values() == -1).all()


def main(names):
    modules = {name: import_module(name) for name in names}
    st, torch = modules["sparsetable"], modules.get("torch")
    mapped = Path("/proc/self/maps").read_text().splitlines()
    libraries = {Path(line.split(maxsplit=5)[-1]) for line in mapped if "/libgomp" in line}
    assert len(libraries) == 1, libraries
    # So the system need not have one.
    assert libraries.pop().is_relative_to(Path(modules[names[0]].__file__).resolve().parent)

    st.set_num_threads(2)
    if torch:
        torch.ones(1_000_000).exp()
    before = len(os.listdir("/proc/self/task"))
    train(st)
    assert len(os.listdir("/proc/self/task")) - before == (0 if torch else 1)

    child = multiprocessing.get_context("fork").Process(target=train, args=[st], daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    print(f"import {', '.join(names)}: one pool of threads, and a forked child trains")


if __name__ == "__main__":
    main(sys.argv[1:])
