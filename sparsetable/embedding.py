"""EmbeddingTable: a table whose absent rows have a value, and which learns."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from sparsetable import _reads, _statistics
from sparsetable._arrays import as_gradient, scalar_or_array
from sparsetable._backend.config import TableConfig, as_optimizer, checked_kind
from sparsetable._backend.interface import Outcome
from sparsetable._backend.local import LocalBackend
from sparsetable._bags import as_bags, bag_gradient, winners_for_step
from sparsetable._checkpoint.history import History
from sparsetable._checks import whole_number
from sparsetable._store import get_device, on_its_device
from sparsetable._store.base import Array, Gradient, counts_of, steps_of
from sparsetable._store.signals import uninterrupted
from sparsetable.init import Initializer, Normal
from sparsetable.keys import as_keys
from sparsetable.optim import Optimizer
from sparsetable.selected_rows import SelectedRows
from sparsetable.table import SparseTable

_DEFAULT_INIT = Normal(std=0.01)


class EmbeddingTable(SparseTable):
    """A SparseTable of floats that learns from sparse gradients.

    Reading never writes: an unseen key reads as its first value, which depends only on the seed
    and the key, and gets a row with its first update.

    Args:
        dim: the width of a row, or its shape.
        optimizer: one of `sparsetable.optim`, which the table copies. `update` needs it.
        init: one of `sparsetable.init`.
        seed: fixes the first values and the rounding of half precision. None draws one.
        missing: what an absent key reads as: "init", "zeros" or "error".
        padding_key: reads as zeros, is left out of pooling, and never gets a row.
        dtype: float32 or float64; or float16 or bfloat16, which are read and trained in float32.
            "qint8" and "qint4" only serve; see `astype`.
        device: where the rows live: "cpu", "cuda" or "cuda:N".
        capacity: rows to make room for at once.
        admit_after: updates give a key a row once it has occurred this often.
        max_rows: the most rows that the table holds after any call.
        evict: which rows go first: "lru", the least recent, or "lfu", the least frequent.
        on_evict: called with (keys, rows) after rows were evicted or expired.
        cache_rows: the most rows to keep on the device, beside those of the current batch.
        spill: a folder for the other rows. Without it, those of a GPU are in host memory.
    """

    _on_evict: Callable[[Array, Array], object] | None = None

    def __init__(
        self,
        dim: Any,
        *,
        optimizer: Optimizer | None = None,
        init: Initializer = _DEFAULT_INIT,
        seed: int | None = None,
        missing: str = "init",
        padding_key: int | None = None,
        dtype: Any = "float32",
        device: Any = "cpu",
        capacity: int = 0,
        admit_after: int = 1,
        max_rows: int | None = None,
        evict: str = "lru",
        on_evict: Callable[[Array, Array], object] | None = None,
        cache_rows: int | None = None,
        spill: Any = None,
    ) -> None:
        config = TableConfig(
            dim,
            dtype,
            checked_kind("init", init, Initializer),
            secrets.randbits(63) if seed is None else seed,
            padding_key,
            missing,
            as_optimizer(optimizer),
            admit_after,
            max_rows,
            evict,
            cache_rows=cache_rows,
            spill=spill,
        )
        self._attach(LocalBackend(config, get_device(device)), History())
        if on_evict is not None:
            self.on_evict = on_evict
        self.reserve(capacity)

    # ---- Settings

    @property
    def init(self) -> Initializer:
        """The initializer of new rows."""
        init = self._backend.config.init
        assert init is not None
        return init

    @property
    def seed(self) -> int:
        """The seed that was given, or else drawn."""
        return self._backend.config.seed

    @property
    def padding_key(self) -> int | None:
        """The key that reads as zeros, if there is one."""
        return self._backend.config.padding_key

    @property
    def step(self) -> int:
        """The number of updates so far, empty ones too."""
        return self._backend.step

    @property
    def missing(self) -> str:
        """What an absent key reads as: "init", "zeros" or "error". It can be assigned."""
        return self._backend.config.missing

    @missing.setter
    def missing(self, missing: str) -> None:
        self._backend.configure(missing=missing)

    @property
    def optimizer(self) -> Optimizer | None:
        """The table's copy of its optimizer. Assigning one of another class resets the state."""
        return self._backend.config.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        self._backend.configure(optimizer=as_optimizer(optimizer))

    @property
    def admit_after(self) -> int:
        """How often a key must occur in updates before it gets a row. It can be assigned."""
        return self._backend.latest_config().admit_after

    @admit_after.setter
    def admit_after(self, count: int) -> None:
        self._change(self._backend.configure, admit_after=count)

    @property
    def max_rows(self) -> int | None:
        """The most rows that the table keeps, or None. Assigning a lower number evicts at once."""
        return self._backend.latest_config().max_rows

    @max_rows.setter
    def max_rows(self, rows: int | None) -> None:
        self._change(self._backend.configure, max_rows=rows)

    @property
    def evict(self) -> str:
        """Which rows go first: "lru" or "lfu"."""
        return self._backend.config.evict

    @property
    def on_evict(self) -> Callable[[Array, Array], object] | None:
        """Called with (keys, rows) after rows were evicted or expired. It can be assigned."""
        return self._on_evict

    @on_evict.setter
    def on_evict(self, callback: Callable[[Array, Array], object] | None) -> None:
        if callback is not None and not callable(callback):
            raise TypeError(f"on_evict must be a function of (keys, rows), got {callback!r}")
        with uninterrupted(except_waits=True):
            self._backend.configure(returns_evicted=callback is not None)
            self._on_evict = callback

    def _details(self) -> dict[str, Any]:
        bound = {} if self.max_rows is None else {"max_rows": self.max_rows}
        return {**super()._details(), "step": self.step, "optimizer": self.optimizer, **bound}

    # ---- Reading

    def lookup(self, keys: Any, *, missing: str | None = None, out: Any = None) -> Array:
        """The keys' rows. `missing` overrides the table's setting for this call."""
        if missing is None and out is None:
            backend = self._backend
            return backend.read(as_keys(keys, backend.device), backend.config.missing)
        return self._read(keys, self._missing_or(missing), out)

    @on_its_device
    def _read(self, keys: Any, missing: str, out: Any) -> Array:
        return _reads.read(self._backend, as_keys(keys, self._backend.device), missing, out)

    def get(self, keys: Any, default: Any = None, *, out: Any = None) -> Array:
        """As `lookup`, except that absent keys read as `default` if it is given."""
        if default is None:
            return self.lookup(keys, out=out)
        return super().get(keys, default, out=out)

    @on_its_device
    def pool(
        self,
        keys: Any,
        offsets: Any = None,
        *,
        mode: str = "sum",
        weights: Any = None,
        missing: str | None = None,
    ) -> Array:
        """The "sum", "mean" or "max" of each bag's rows; zeros for an empty bag.

        Bag i is keys[offsets[i]:offsets[i + 1]]. Without `offsets`, the last axis of `keys` is the
        bag. `weights` has one number for each key; "mean" then divides by their sum.
        """
        backend, missing = self._backend, self._missing_or(missing)
        bags = as_bags(backend, as_keys(keys, backend.device), offsets, mode, weights)
        rows = backend.pool(bags.keys, bags.offsets, mode, bags.weights, missing)
        return rows.reshape(bags.shape + self.row_shape)

    def state(self, keys: Any) -> dict[str, Array]:
        """The optimizer's state for these keys, by name. An absent key has its starting state."""
        keys = as_keys(keys, self._backend.device)
        chunk = self._backend.gather(keys.reshape(-1))
        return {name: rows.reshape(keys.shape + rows.shape[1:]) for name, rows in chunk.items()}

    @on_its_device
    def usage(self, keys: Any) -> tuple[Any, Any]:
        """(last_step, count): when and how often each row was written; (-1, 0) without a row."""
        backend, keys = self._backend, as_keys(keys, self._backend.device)
        backend.config.require_unquantized()
        usage = backend.gather(keys.reshape(-1), ["usage"])["usage"].reshape(keys.shape)
        count, steps = counts_of(usage).view(np.int64), steps_of(usage).view(np.int64)
        last_step = backend.device.xp.where(count, steps, -1)
        return scalar_or_array(last_step), scalar_or_array(count)

    def describe(
        self, *, quantiles: Sequence[float] = (0, 0.01, 0.25, 0.5, 0.75, 0.99, 1)
    ) -> dict[str, dict[float, float]]:
        """{"norm": {quantile: value}, "age": ..., "count": ...} over the rows; NaN if it has none.

        A row's age is the steps since its last write, and its count is that of `usage`. A quantized
        table has only norms.
        """
        return _statistics.describe(self._backend, quantiles)

    # ---- Training

    @on_its_device
    def update(self, keys: Any, grad: Any = None) -> None:
        """Take one optimizer step, given the gradient of `lookup(keys)`, or a SelectedRows.

        Each key's gradients are summed in order, and its row is updated once. A gradient that is
        not finite, or would overflow a row or its state, raises FloatingPointError.
        """
        if isinstance(keys, SelectedRows) != (grad is None):
            raise TypeError("update takes keys and their gradient, or one SelectedRows")
        if grad is None:
            keys, grad = keys.rows, keys.value
        backend = self._backend
        keys = as_keys(keys, backend.device)
        rows = as_gradient(backend.device, backend.config.layout, grad, keys.shape)
        self._step(Gradient(keys.reshape(-1), rows))

    @on_its_device
    def update_pooled(
        self, keys: Any, grad: Any, offsets: Any = None, *, mode: str = "sum", weights: Any = None
    ) -> None:
        """Take one optimizer step, given the gradient of `pool` with the same arguments.

        With "max", each element's gradient goes to the first key that has the maximum now.
        """
        backend = self._backend
        bags = as_bags(backend, as_keys(keys, backend.device), offsets, mode, weights)
        rows = as_gradient(backend.device, backend.config.layout, grad, bags.shape)
        winners = winners_for_step(backend, bags) if mode == "max" else None
        self._step(bag_gradient(backend, bags, rows, winners))

    def _step(self, gradient: Gradient) -> None:
        self._change(self._backend.update, gradient.without(self._backend.config.padding_key))

    # ---- Other writes

    @on_its_device
    def insert(self, keys: Any) -> Any:
        """Make rows for the absent keys now, at their first values. Returns `index(keys)`.

        A ShardedTable, which has no index, returns None.
        """
        backend, keys = self._backend, as_keys(keys, self._backend.device)
        slots = None if backend.is_shared else backend.device.xp.empty(keys.shape, np.int64)
        self._write(backend.write, keys.reshape(-1), None)
        return None if slots is None else scalar_or_array(backend.find(keys, slots))

    def touch(self, keys: Any) -> None:
        """Count a use of the keys that have rows, as a write would."""
        self._change(self._backend.touch, as_keys(keys, self._backend.device).reshape(-1))

    def expire(self, older_than: int) -> int:
        """Erase the rows last written more than `older_than` steps ago; return how many."""
        return int(self._change(self._backend.expire, whole_number("older_than", older_than)))

    def _write(self, write: Callable[..., Outcome], keys: Array, rows: Array | None) -> Array:
        padding_key, xp = self._backend.config.padding_key, self._backend.device.xp
        if padding_key is None or (is_kept := keys != padding_key).all():
            return self._change(write, keys, rows)
        kept, is_new = xp.flatnonzero(is_kept), xp.zeros(len(keys), bool)
        result = self._change(write, keys[kept], None if rows is None else rows[kept])
        if result is not None:
            is_new[kept] = result
        return is_new

    def _change(self, change: Callable[..., Outcome], *arguments: Any, **settings: Any) -> Any:
        """Make a change that may evict, and return its result."""
        if self._on_evict is None:
            return change(*arguments, **settings).result
        report = None
        try:
            with uninterrupted(except_waits=True):
                report = self._report_of(outcome := change(*arguments, **settings))
        finally:  # a signal that waited for the change raises here, and the rows must not be lost
            if report is not None:
                report()
        return outcome.result

    def _report_of(self, outcome: Outcome) -> Callable[[], object] | None:
        if outcome.evicted is None or (callback := self._on_evict) is None:
            return None
        rows, dtype = outcome.evicted["values"], self._backend.config.layout.read_dtype
        with self._backend.device.active():
            return partial(callback, outcome.evicted["keys"], rows.astype(dtype, copy=False))

    def report(self, outcome: Outcome) -> None:
        """Give `on_evict` the rows that a change evicted. :meta private:"""
        if (report := self._report_of(outcome)) is not None:
            report()
