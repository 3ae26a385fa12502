"""Noticing a copied model whose parameters are averaged, while its rows stay as they were."""

from types import SimpleNamespace
from typing import Any, NoReturn

from sparsetable._backend.interface import Backend


class Lineage:
    """Tells whether a deep copy of a layer is an average that lacks its source's rows.

    It is if its parameter was written to and the source has stepped, but its table is unchanged.
    """

    def __init__(self, progress: SimpleNamespace, backend: Backend, writes: int) -> None:
        self._progress = progress
        self.restart(backend, writes)

    def restart(self, backend: Backend, writes: int) -> None:
        """Take the copy's rows to be up to date. `writes` counts the writes to its parameter."""
        self._steps, self._writes, self._version = self._progress.steps, writes, backend.version

    def is_stale(self, backend: Backend, writes: int) -> bool:
        if writes > self._writes and backend.version != self._version:
            self.restart(backend, writes)
        return bool(writes > self._writes and self._progress.steps > self._steps)


def refuse_average(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "a copy of a sparsetable layer had its parameter written to, as by EMA or AveragedModel, "
        "but its rows are not parameters, and lack all that the source has learned since. Share "
        "the source's rows, as in average.items.table = model.items.table, or bring them up to "
        "date with load_state_dict or table.set."
    )
