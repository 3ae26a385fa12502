"""Pooling many features of tables that are divided among ranks, with one exchange for them all."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsetable._backend.collective import CollectiveBackend, fetch, request_rows
from sparsetable._backend.fetched import needs_found, numbered
from sparsetable._backend.interface import Backend
from sparsetable._bags import missing_in_step
from sparsetable._pooling import Pooling
from sparsetable._store.base import Array
from sparsetable._store.cpu.runtime import kernels

_Features = Sequence[tuple[str, str, int, str]]


def new_pooling(features: _Features, backends: list[Backend]) -> Pooling:
    ranks = {each.ranks if isinstance(each, CollectiveBackend) else None for each in backends}
    is_collective = len(ranks) == 1 and None not in ranks
    return (CollectivePooling if is_collective else Pooling)(features, backends)


class CollectivePooling(Pooling):
    """Plain sums are made straight from the rows that a batch fetches.

    For any others the rows go into tables of its own, which are pooled as any are.
    """

    def __init__(self, features: _Features, backends: list[Any]) -> None:
        super().__init__(features, backends)
        self._tables, self._rows = backends, [numbered(each.config.layout) for each in backends]
        self._fetched = Pooling(features, list(self._rows))
        self._numbered_layout = self._fetched._layout  # noqa: SLF001
        self._is_float32 = all(each.layout.read_dtype == np.float32 for each in self.configs)
        # Each table's first feature, and then their number.
        self._firsts = np.searchsorted(self._layout[:, 0], np.arange(len(backends) + 1))
        self._last: tuple[kernels.Features, kernels.Features] | None = None  # for `winners`

    def _fetch(self, bags: kernels.Features, rules: Sequence[str]) -> kernels.Features:
        """The same bags, of the numbers that their rows now have in `_fetched`."""
        keys = bags.keep()
        starts = np.append(bags.offsets[:, 0], len(keys))[self._firsts].tolist()
        tables, places = fetch(self._tables, keys, starts, rules)
        for table, fetched in enumerate(tables):
            try:
                fetched.number(self._rows[table], rules[table])  # which marks padding in `places`
            except LookupError as error:
                raise self.blame_table(table, error) from None
        inputs = [(places, np.append(bags.offsets[:, :-1], len(keys)), bags.weights)]
        blocks = np.arange(len(self.features))
        return kernels.Features(self._numbered_layout, self.dtype, inputs, blocks, bags.samples)

    def pool(self, bags: kernels.Features, missing: str | None = None) -> Array:
        rules = self.missing if missing is None else [missing] * len(self.missing)
        if (out := self._plain_sums(bags, rules)) is None:
            own = self._fetch(bags, rules)
            self._last = (bags, own) if self._maxima and missing is None else None
            out = self._fetched.pool(own)
        with self.device.active():
            return self.device.asarray(out)

    def _plain_sums(self, bags: kernels.Features, rules: Sequence[str]) -> Array | None:
        """None unless all are. Its messages are those of `_fetch`, so each rank chooses alone."""
        if not self._is_float32 or any(map(needs_found, rules)):
            return None
        routed = kernels.RoutedFeatures(bags, self._tables[0].ranks.size)
        if (keys := routed.keys) is None:
            return None
        return routed.pool(request_rows(self._tables, rules, lambda: keys), self.width)

    def winners(self, bags: kernels.Features) -> dict[int, Array]:
        if not self._maxima:
            return {}
        if self._last is not None and self._last[0] is bags:
            own = self._last[1]
        else:
            own = self._fetch(bags, list(map(missing_in_step, self.missing)))
        with self.device.active():
            return {n: self.device.asarray(a) for n, a in self._fetched.winners(own).items()}
