"""Noticing a copied model whose parameters are averaged, while its rows stay as they were."""

from types import SimpleNamespace

from sparsetable.embedding import EmbeddingTable


class Lineage:
    """What a deep copy of a layer knows of its source, whose `progress.steps` it watches."""

    def __init__(self, progress: SimpleNamespace, table: EmbeddingTable, writes: int) -> None:
        self._progress, self._table = progress, table
        self.restart(writes)

    def restart(self, writes: int) -> None:
        """The rows are now as their owner wants them. `writes` counts those to the parameter."""
        self._steps, self._writes, self._version = self._progress.steps, writes, self._changes()

    def _changes(self) -> object:
        backend = self._table._backend
        return None if backend.is_shared else backend.version

    def check(self, writes: int) -> None:
        if self._changes() != self._version:
            self.restart(writes)
        elif writes > self._writes and self._progress.steps > self._steps:
            raise RuntimeError(
                "this layer's parameter was written to, as by EMA or AveragedModel, but its rows "
                "are not parameters, and lack all that its source has learned since it was copied. "
                "Share the source's rows, as in average.items.table = model.items.table, or bring "
                "them up to date with load_state_dict or table.set."
            )
