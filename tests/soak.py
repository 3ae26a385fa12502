"""Threads read, train, erase, save and fork one table at once, and check it against a model."""

import argparse
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from array import array
from collections import Counter
from pathlib import Path

import numpy as np

import sparsetable as st
from tests.test_concurrency import in_background

WRITERS, READERS, KEYS_EACH = 2, 3, 150_000
LONGEST_WAIT = 10  # seconds that a write may take while no save or fork holds it back


def usage():
    """What must not grow."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "resident MiB": pages * os.sysconf("SC_PAGE_SIZE") >> 20,
        "Python objects": sys.getallocatedblocks(),
        "open files": len(os.listdir("/proc/self/fd")),
        "mappings": Path("/proc/self/maps").read_text().count("\n"),
    }


class Soak:
    """Every element of the rows of a key and of its twin, ~key, equals `model[key]`.

    A writer has keys of its own, and makes their `edits` odd while it changes them. So whoever
    sees the same even number before and after a read knows what the row must hold.
    """

    def __init__(self, folder, large):
        self.folder, self.pause = folder, 10 if large else 0.3
        self.table = st.EmbeddingTable(
            256 if large else 8,
            optimizer=st.optim.SGD(1),
            init=st.init.Constant(0),
            dtype="float16" if large else "float32",
        )
        # The writers' keys come first. Of the rest, which only fill the table, none is written.
        size = 2**30 // self.table.dim + 2 * WRITERS * KEYS_EACH if large else WRITERS * KEYS_EACH
        self.model, self.edits = np.arange(size, dtype=np.float32) % 1000, np.zeros(size, np.int32)
        for keys in self.all_keys():
            self.table[[keys, ~keys]] = self.model[keys, None]
        self.done = Counter()
        self.holds = {"saves": 0, "forks": 0}  # odd during one
        self.waits = [0.0] * WRITERS  # the longest

    def all_keys(self):
        return np.array_split(np.arange(len(self.model)), len(self.model) // 20_000)

    def draw(self, rng, low, high):
        keys = rng.integers(low, high, 25_000 if rng.random() < 0.002 else rng.integers(1, 20))
        self.done["calls"] += 1
        self.done["keys"] += 2 * len(keys)
        return keys

    def check(self, table, keys, edits, expected):
        """`edits` and then `expected` were taken before `table` was."""
        rows = table.lookup([keys, ~keys])
        assert (rows == rows[0, :, :1]).all(), "a call was seen half done"
        settled = (edits == self.edits[keys]) & (edits % 2 == 0)
        assert (rows[0, :, 0] == expected)[settled].all(), "a row differs from the model"
        self.done["rows checked"] += 2 * int(settled.sum())

    def check_all(self, get_table):
        edits, model = self.edits.copy(), self.model.copy()
        table = get_table()
        for keys in self.all_keys():
            self.check(table, keys, edits[keys], model[keys])

    def writer(self, number):
        rng, table = np.random.default_rng(number), self.table

        def write():
            keys = self.draw(rng, number * KEYS_EACH, (number + 1) * KEYS_EACH)
            both, choice, value = np.concatenate([keys, ~keys]), rng.integers(4), rng.integers(100)
            self.edits[keys] += 1
            holds, start = self.holds.copy(), time.monotonic()
            if choice == 0:
                table.erase(both)
                self.model[keys] = 0
            elif choice == 1:
                table[both] = self.model[keys] = value
            else:
                table.update(both, np.full((len(both), table.dim), -1, np.float32))
                np.add.at(self.model, keys, 1)
            if holds == self.holds and not any(count % 2 for count in holds.values()):
                self.waits[number] = max(self.waits[number], time.monotonic() - start)
            self.edits[keys] += 1
            self.check(table, keys, self.edits[keys], self.model[keys])
            self.done[f"writes by {number}"] += 1

        return write

    def reader(self, number):
        rng = np.random.default_rng([1, number])

        def read():
            keys = self.draw(rng, 0, len(self.model) if number else WRITERS * KEYS_EACH)
            self.check(self.table, keys, self.edits[keys], self.model[keys])

        return read

    def holding_writers(self, name, job):
        self.holds[name] += 1
        result = job()
        self.holds[name] += 1
        return result

    def saved_and_loaded(self):
        self.holding_writers("saves", lambda: self.table.save(self.folder, incremental=True))
        return st.load(self.folder)

    def save(self):
        self.check_all(self.saved_and_loaded)
        self.done["saves"] += 1
        time.sleep(self.pause)

    def fork(self):
        if not (child := self.holding_writers("forks", os.fork)):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(600)
                keys = np.arange(KEYS_EACH // 10)
                self.table.add([keys, ~keys], 1)
                self.model[keys] += 1
                self.check_all(lambda: self.table)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0, "a forked child failed"
        self.done["forks"] += 1
        time.sleep(self.pause)

    def run(self, seconds):
        """Returns `usage` at each tenth of a second, in arrays, which add no Python objects."""
        samples, end = {name: array("q") for name in usage()}, time.monotonic() + seconds
        jobs = *map(self.writer, range(WRITERS)), *map(self.reader, range(READERS))
        with in_background(*jobs, self.save, self.fork) as failed:
            while time.monotonic() < end and not failed.wait(0.1):
                for name, amount in usage().items():
                    samples[name].append(amount)
        self.check_all(lambda: self.table)
        self.check_all(self.saved_and_loaded)
        assert np.array_equal(self.table.index(self.table.keys()), np.arange(len(self.table)))
        assert max(self.waits) < LONGEST_WAIT, "readers starved a writer"
        assert all(self.done[f"writes by {number}"] for number in range(WRITERS))
        return samples


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("seconds", type=float, nargs="?", default=120)
    parser.add_argument(
        "--large",
        action="store_true",
        help="more than 2**31 elements, in about 12 GiB of memory and 10 GiB of disk",
    )
    options = parser.parse_args()
    sys.setswitchinterval(1e-4)
    with tempfile.TemporaryDirectory() as temporary:
        soak = Soak(Path(temporary, "table"), options.large)
        samples = soak.run(options.seconds)
    elements = len(soak.table) * soak.table.dim
    assert elements > 2**31 or not options.large
    print(f"{elements:,} elements;", ", ".join(f"{n:,} {name}" for name, n in soak.done.items()))
    print(f"the longest write outside a save or fork: {max(soak.waits):.3f} s")
    for name, amounts in samples.items():
        # A leak lifts the least, which no passing copy does. The first quarter warms up.
        least = [min(part) for part in np.array_split(amounts, 4)]
        print(f"{name}, the least in each quarter:", *least)
        assert least[-1] <= 1.2 * least[1] + 4, f"{name} kept growing"
    assert threading.active_count() == 1


if __name__ == "__main__":
    main()
