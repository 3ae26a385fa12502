"""Threads read, train, erase, save and fork one table at once: python -m tests.soak [SECONDS]"""

import os
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import sparsetable as st
from tests.test_concurrency import in_background

WRITERS, KEYS_EACH, WIDTH = 2, 300_000, 8


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def check_rows(rows):
    """Each write changes all of a row's elements alike, so a torn row shows."""
    assert (rows == rows[:, :1]).all()


def soak(seconds, folder):
    """Returns how many calls and keys there were, and the resident memory each second."""
    table = st.EmbeddingTable(WIDTH, optimizer=st.optim.SGD(1), init=st.init.Constant(0))
    model, done = np.zeros(WRITERS * KEYS_EACH, np.float32), Counter()

    def draw(rng, low, high):
        keys = rng.integers(low, high, 50_000 if rng.random() < 0.002 else rng.integers(1, 40))
        done["calls"] += 1
        done["keys"] += len(keys)
        return keys

    def writer(number):
        rng = np.random.default_rng(number)

        def write():  # each writer has keys of its own, so it knows what they hold
            keys = draw(rng, number * KEYS_EACH, (number + 1) * KEYS_EACH)
            choice = rng.integers(4)
            if choice == 0:
                table.erase(keys)
                model[keys] = 0
            elif choice == 1:
                table[keys] = model[keys] = rng.integers(100)
            else:
                table.update(keys, np.full((len(keys), WIDTH), -1, np.float32))
                np.add.at(model, keys, 1)
            assert (table[keys] == model[keys, None]).all()
            done["writes"] += 1

        return write

    def read(rng=np.random.default_rng(9)):  # noqa: B008
        check_rows(table.lookup(draw(rng, 0, len(model))))

    def save():
        table.save(folder, incremental=True)
        check_rows(st.load(folder).values())
        done["saves"] += 1
        time.sleep(0.3)

    def fork():
        child = os.fork()
        if not child:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(120)
                table.add(table.keys(), 1)
                check_rows(table.values())
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        done["forks"] += 1
        time.sleep(0.3)

    sizes = []
    with in_background(*map(writer, range(WRITERS)), read, save, fork):
        for _ in range(seconds):
            time.sleep(1)
            sizes.append(resident())
    table.save(folder, incremental=True)
    for each in table, st.load(folder):
        assert (each[np.arange(len(model))] == model[:, None]).all()
    return done, sizes


if __name__ == "__main__":
    sys.setswitchinterval(1e-4)
    with tempfile.TemporaryDirectory() as temporary:
        done, sizes = soak(int(sys.argv[1]) if sys.argv[1:] else 120, Path(temporary, "table"))
    quarters = [int(np.median(part)) >> 20 for part in np.array_split(sizes, 4)]
    print(dict(done), "resident MiB in each quarter:", quarters)
    assert quarters[-1] <= 1.2 * quarters[1], "memory keeps growing"
