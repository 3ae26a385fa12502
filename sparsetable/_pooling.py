"""Pooling many features into one matrix, and dividing its gradient among their tables.

The kernels do all features in one call if every table is on this CPU and reads as one dtype.
Otherwise each feature goes to its table's backend by itself.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsetable._backend.interface import Backend
from sparsetable._backend.joint import cpu_backends
from sparsetable._bags import (
    WEIGHTED_MAX,
    Bags,
    as_offsets,
    bag_gradient,
    kernel_feature,
    winners_for_step,
)
from sparsetable._batches import ToKeys, as_inputs
from sparsetable._checks import reworded
from sparsetable._store import CPU
from sparsetable._store.base import Array, Gradient
from sparsetable._store.cpu.runtime import kernels
from sparsetable.keys import as_keys


class Placed(NamedTuple):
    """A feature, with its table and its columns in the result."""

    name: str
    mode: str
    table: int  # among those that have features
    table_name: str
    position: int  # among the features, in the caller's order
    columns: slice


class Pooling:
    """Pools a collection's features. Make a new one if a table's backend or config changes."""

    def __init__(
        self, features: Sequence[tuple[str, str, int, str]], backends: list[Backend]
    ) -> None:
        """`features` have the first four fields of `Placed`."""
        self.backends, self.configs = backends, [backend.config for backend in backends]
        layouts = [config.layout for config in self.configs]
        self.device, self.missing = backends[0].device, [c.missing for c in self.configs]
        self.dtype = np.result_type(*{layout.read_dtype for layout in layouts})
        self.in_order, self.width = list[Placed](), 0
        for position, (name, mode, table, table_name) in enumerate(features):
            start, self.width = self.width, self.width + layouts[table].width
            self.in_order.append(
                Placed(name, mode, table, table_name, position, slice(start, self.width))
            )
        for feature in self.in_order:
            if (device := backends[feature.table].device) is not self.device:
                raise ValueError(
                    f"the tables of a collection must be on one device, but {feature.table_name!r} "
                    f"is on {device.name} and {self.in_order[0].table_name!r} on {self.device.name}"
                )
        # A table's features are side by side, so that its keys are too.
        self.features = sorted(self.in_order, key=lambda feature: feature.table)
        self._names = tuple(feature.name for feature in self.features)
        self._order = np.array([feature.position for feature in self.features], np.int64)
        self._layout = np.array([self._kernel_entry(f) for f in self.features], np.int64)
        self._maxima = [number for number, f in enumerate(self.features) if f.mode == "max"]
        self._padded = [n for n, layout in enumerate(layouts) if layout.padding_key is not None]
        self.widest = [layout.read_dtype for layout in layouts].index(self.dtype)  # a table
        is_uniform = all(layout.read_dtype == self.dtype for layout in layouts)
        self._sums_at_once = is_uniform and self.device is CPU
        self._local = cpu_backends(backends) if is_uniform else None

    def _kernel_entry(self, feature: Placed) -> tuple[int, ...]:
        layout = self.configs[feature.table].layout
        place = feature.table, feature.columns.start, layout.width
        return kernel_feature(*place, feature.mode, layout.padding_key)

    def _blame(self, number: int, error: Exception) -> Exception:
        feature = self.features[number]
        return reworded(
            error, f"in the feature {feature.name!r} of the table {feature.table_name!r}"
        )

    def blame_table(self, table: int, error: Exception) -> Exception:
        features = [feature for feature in self.features if feature.table == table]
        names = " and ".join(repr(feature.name) for feature in features)
        return reworded(
            error, f"in the table {features[0].table_name!r}, which has the feature {names}"
        )

    def bags(self, batch: Any, to_keys: ToKeys = as_keys) -> kernels.Features:
        """The batch, checked."""
        inputs, blocks, samples = as_inputs(batch, self._names, self._order, self.dtype, to_keys)
        bags = kernels.Features(self._layout, self.dtype, inputs, blocks, samples)
        number = bags.faulty
        try:
            if number is not None:
                keys, offsets, _ = inputs[number if blocks is None else 0]
                as_offsets(offsets, "offsets", len(keys), "len(keys)")
                raise ValueError("the offsets were changed while they were being read")
            for number in self._maxima:
                if inputs[number if blocks is None else 0][2] is not None:
                    raise ValueError(WEIGHTED_MAX)
        except ValueError as error:
            raise self._blame(number or 0, error) from None
        return bags

    def own_bags(self, bags: kernels.Features, number: int) -> tuple[Backend, Bags]:
        """One feature's table, and its bags on that table's device."""
        feature, offsets, asarray = self.features[number], bags.offsets[number], self.device.asarray
        backend, own, weights = self.backends[feature.table], slice(offsets[0], offsets[-1]), None
        if bags.weights is not None and feature.mode != "max":
            weights = asarray(
                bags.weights[own].astype(backend.config.layout.read_dtype, copy=False)
            )
        keys, offsets = asarray(bags.keep()[own]), asarray(offsets - offsets[0])
        return backend, Bags(keys, offsets, feature.mode, weights, (bags.samples,))

    def keep(self, bags: kernels.Features) -> None:
        """Take what `gradients` needs, so that the caller may reuse its buffers."""
        (bags.number if self._sums_at_once else bags.keep)()

    def pool(self, bags: kernels.Features, missing: str | None = None) -> Array:
        rules = self.missing if missing is None else [missing] * len(self.missing)
        if self._local is not None:
            out = bags.pool([backend.store for backend in self._local], rules, self.width)
            if out is not None:  # or else a key is absent, and the loop below names it
                return out
        with self.device.active():
            out = self.device.xp.empty((bags.samples, self.width), self.dtype)
            for number, feature in enumerate(self.features):
                backend, own = self.own_bags(bags, number)
                try:
                    rows = backend.pool(
                        own.keys, own.offsets, own.mode, own.weights, rules[feature.table]
                    )
                except LookupError as error:
                    raise self._blame(number, error) from None
                out[:, feature.columns] = rows.reshape(bags.samples, backend.config.layout.width)
            return out

    def prefetch(self, bags: kernels.Features) -> None:
        for number, feature in enumerate(self.features):
            if self.configs[feature.table].cache_rows:
                with self.device.active():
                    backend, own = self.own_bags(bags, number)
                    backend.prefetch(own.keys, "zeros")

    def winners(self, bags: kernels.Features) -> dict[int, Array]:
        """For each feature that takes a maximum, the positions that its elements are from now."""
        winners = {}
        for number in self._maxima:
            with self.device.active():
                winners[number] = winners_for_step(*self.own_bags(bags, number))
        return winners

    def gradients(
        self, bags: kernels.Features, grad: Array, winners: dict[int, Array]
    ) -> list[Gradient]:
        """Each table's gradient, which shares no memory with `grad`."""
        gradients: list[Any] = [None] * len(self.backends)
        if self._sums_at_once:
            gradients = kernels.sum_by_table(bags, grad)
        if None in gradients:
            with self.device.active():
                for table, summed in enumerate(gradients):
                    gradients[table] = summed or self._gradient(table, bags, grad, winners)
        for table in self._padded:
            with self.device.active():
                gradients[table] = gradients[table].without(self.configs[table].padding_key)
        return gradients

    def _gradient(
        self, table: int, bags: kernels.Features, grad: Array, winners: dict[int, Array]
    ) -> Gradient:
        """The terms are joined and not summed, which would round them in another order."""
        xp, terms = self.device.xp, list(self._terms(table, bags, grad, winners))
        if len(terms) == 1:
            return terms[0]
        sources, weights, start = [], [], 0
        for keys, rows, own_sources, own_weights, *_ in terms:
            sources.append(start + (xp.arange(len(keys)) if own_sources is None else own_sources))
            weights.append(xp.ones(len(keys), rows.dtype) if own_weights is None else own_weights)
            start += len(rows)
        columns = [term.keys for term in terms], [term.rows for term in terms], sources, weights
        return Gradient(*map(xp.concatenate, columns))

    def _terms(
        self, table: int, bags: kernels.Features, grad: Array, winners: dict[int, Array]
    ) -> Iterator[Gradient]:
        for number in np.flatnonzero(self._layout[:, 0] == table).tolist():
            backend, own = self.own_bags(bags, number)
            with np.errstate(over="ignore"):  # the step refuses what became infinite
                rows = grad[:, self.features[number].columns].astype(
                    backend.config.layout.read_dtype
                )
            yield bag_gradient(backend, own, rows, winners.get(number))
