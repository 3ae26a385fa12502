"""Saving, loading, mapping and refreshing, and the command line."""

import subprocess
import sys
import tracemalloc
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import sparsetable as st

from .workload import BATCH, DRAWS, ROWS, WIDTHS, filled, key_batches, random_keys, random_rows


class _Saved:
    params: Any = WIDTHS
    param_names: tuple[str, ...] = ("width",)

    def setup(self, width: int, draw: str = "uniform") -> None:
        keys, self.directory = random_keys(ROWS), TemporaryDirectory()
        self.table = filled(st.EmbeddingTable(width, optimizer=st.optim.RowwiseAdagrad()), keys)
        self.batches, self.gradient = key_batches(keys, draw), random_rows(BATCH, width)
        self.folder = Path(self.directory.name)
        self.table.save(self.folder)

    def teardown(self, *_: Any) -> None:
        self.directory.cleanup()

    def step(self) -> None:
        self.table.update(next(self.batches), self.gradient)


class Full(_Saved):
    def time_save(self, _: int) -> None:
        self.table.save(self.folder)

    def time_load(self, _: int) -> None:
        st.load(self.folder)

    def peakmem_load(self, _: int) -> None:
        st.load(self.folder)

    def time_verify(self, _: int) -> None:
        st.io.verify(self.folder)

    def time_mapped_open(self, _: int) -> None:
        st.load(self.folder, mmap=True)

    def time_step_with_changes_recorded(self, _: int) -> None:
        self.step()

    def track_extra_bytes_of_a_save(self, _: int) -> int:
        """The worse of a full save and a delta of every row."""
        self.table.touch(self.table.keys())
        tracemalloc.start()
        for incremental in True, False:
            self.table.save(self.folder, incremental=incremental)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak


class Deltas(_Saved):
    number, repeat, warmup_time = 1, 3, 0  # a call uses up what `setup` prepared

    def setup(self, width: int, draw: str = "uniform") -> None:
        super().setup(width)
        self.replica = st.load(self.folder)
        self.step()
        self.table.save(self.folder, incremental=True)
        self.step()

    def time_save(self, _: int) -> None:
        self.table.save(self.folder, incremental=True)

    def time_refresh(self, _: int) -> None:
        self.replica.refresh()

    def time_load(self, _: int) -> None:
        st.load(self.folder)

    def time_compact(self, _: int) -> None:
        st.io.compact(self.folder)

    def track_bytes_a_key_of_one_step(self, _: int) -> float:
        before = st.io.info(self.folder)["bytes"]
        self.table.save(self.folder, incremental=True)
        return (st.io.info(self.folder)["bytes"] - before) / BATCH


class Command(_Saved):
    """In a new process, so with the time to start."""

    params, param_names = ("info", "verify", "compact", "convert"), ("command",)

    def setup(self, command: str) -> None:  # type: ignore[override]
        super().setup(16)
        target = [self.folder / "rows", "--overwrite"] if command == "convert" else []
        self.line = [sys.executable, "-m", "sparsetable", command, self.folder, *target]

    def time_command(self, _: str) -> None:
        subprocess.run(list(map(str, self.line)), check=True, capture_output=True)


class Mapped(_Saved):
    params, param_names = (WIDTHS, DRAWS), ("width", "draw")

    def setup(self, width: int, draw: str = "uniform") -> None:
        super().setup(width, draw)
        self.mapped = st.load(self.folder, mmap=True)
        self.mapped.lookup(self.table.keys())

    def time_lookup(self, *_: Any) -> None:
        self.mapped.lookup(next(self.batches))
