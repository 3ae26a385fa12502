"""Arrow, Parquet, samples and descriptions; and checkpoints at a URL, without a network."""

from pathlib import Path
from tempfile import TemporaryDirectory

import sparsetable as st
from sparsetable import cli

from .workload import BATCH, ROWS, WIDTHS, extra, filled, random_keys


class _Filled:
    params, param_names = WIDTHS, ("width",)

    def setup(self, width: int) -> None:
        self.table = filled(st.EmbeddingTable(width), random_keys(ROWS // 4))


class Columns(_Filled):
    def setup(self, width: int) -> None:
        self.arrow = extra("pyarrow")
        super().setup(width)
        self.batch = self.arrow.table(self.table).slice(0, BATCH)

    def time_arrow_stream(self, _: int) -> None:
        for _batch in self.arrow.RecordBatchReader.from_stream(self.table):
            pass

    def time_set_from_arrow(self, _: int) -> None:
        self.table.set(self.batch["key"], self.batch["value"])

    def time_sample(self, _: int) -> None:
        self.table.sample(BATCH)

    def time_describe(self, _: int) -> None:
        self.table.describe()


class Parquet(_Filled):
    def setup(self, width: int) -> None:
        extra("pyarrow")
        super().setup(width)
        self.directory = TemporaryDirectory()
        self.table.save(Path(self.directory.name, "table"))
        self.time_write(width)

    def teardown(self, _: int) -> None:
        self.directory.cleanup()

    def convert(self, *names: str) -> None:
        paths = (str(Path(self.directory.name, name)) for name in names)
        assert cli.main(["convert", *paths, "--overwrite"]) == 0

    def time_write(self, _: int) -> None:
        self.convert("table", "rows.parquet")

    def time_read(self, _: int) -> None:
        self.convert("rows.parquet", "again")


class Url(_Filled):
    def setup(self, width: int) -> None:
        self.files = extra("fsspec").filesystem("memory")
        super().setup(width)
        self.table.save("memory://table")

    def teardown(self, _: int) -> None:
        self.files.rm("table", recursive=True)

    def time_save(self, _: int) -> None:
        self.table.save("memory://table")

    def time_load(self, _: int) -> None:
        st.load("memory://table")
