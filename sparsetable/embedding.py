"""EmbeddingTable: a table whose absent rows have a value, and which learns."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from sparsetable._arrays import FLOATS, as_dtype, as_factor, as_row_shape
from sparsetable._bags import Bags, as_bags, bag_gradient, pool_with_winners
from sparsetable._bounds import Bounds, Evicted
from sparsetable._checkpoint.tables import History
from sparsetable._checks import one_of, whole_number
from sparsetable._settings import Settings, check_kind, describe, rebuild
from sparsetable._store import get_device, on_its_device
from sparsetable._store.base import (
    MAX_COUNT,
    MAX_ROWS,
    MAX_STEP,
    STEP_SHIFT,
    Array,
    Gradient,
    Layout,
    Rule,
    Store,
)
from sparsetable._store.overflow import TameAdam, is_tame, largest_finite
from sparsetable._store.whole import whole
from sparsetable.init import Initializer, Normal
from sparsetable.keys import as_key, as_keys
from sparsetable.optim import Optimizer
from sparsetable.selected_rows import SelectedRows
from sparsetable.table import SparseTable, _plain

_Result = TypeVar("_Result")
_MISSING = ("init", "zeros", "error")
_DEFAULT_INIT = Normal(std=0.01)


class EmbeddingTable(SparseTable):
    """A SparseTable of floats that learns from sparse gradients.

    Reading never writes: an unseen key reads as its first value, a pure function of (seed, key),
    and gets a row with its first update.

    Args:
        dim: the width of a row, or its shape.
        optimizer: one of `sparsetable.optim`, which the table copies. `update` needs it.
        init: one of `sparsetable.init`.
        seed: fixes the first values and the rounding of half precision. None draws one.
        missing: what an absent key reads as: "init", "zeros" or "error".
        padding_key: reads as zeros, is left out of pooling, and never gets a row.
        dtype: float32 or float64; or float16 or bfloat16, which are read and trained in float32.
        device: where the rows live: "cpu", "cuda" or "cuda:N".
        capacity: rows to make room for at once.
        admit_after: updates give a key a row once it has occurred this often.
        max_rows: the most rows that the table holds after any call.
        evict: which rows go first: "lru", the least recent, or "lfu", the least frequent.
        on_evict: called with (keys, rows) after rows were evicted or expired.
    """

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
    ) -> None:
        self._init, self._history = init, History()
        self._optimizer: Optimizer | None = None
        self._optimizer_from = 0  # the step at which its count starts
        self._wild_betas = False  # whether float16 rows took a step of Adam that was not tame
        self._open(_layout(dim, dtype, init, seed, padding_key), device)
        self._bounds.order = one_of("evict", evict, ("lru", "lfu"))
        self.optimizer = optimizer
        self.missing = missing
        self.on_evict = on_evict
        self.admit_after = admit_after
        self.max_rows = max_rows
        self.reserve(capacity)

    def _open(self, layout: Layout, device: Any) -> None:
        self._store = store = get_device(device).new_store(layout)
        self._bounds = Bounds(store)

    # ---- Settings

    @property
    def init(self) -> Initializer:
        """How rows start."""
        return self._init

    @property
    def seed(self) -> int:
        """The one that was given, or drawn."""
        assert self._store.layout.first is not None
        return self._store.layout.first.seed

    @property
    def padding_key(self) -> int | None:
        """The key that reads as zeros, if there is one."""
        return self._store.layout.padding_key

    @property
    def step(self) -> int:
        """The number of updates so far, empty ones too."""
        return self._store.step

    @property
    def missing(self) -> str:
        """What an absent key reads as: "init", "zeros" or "error". It can be assigned."""
        return self._missing

    @missing.setter
    def missing(self, missing: str) -> None:
        self._missing = one_of("missing", missing, _MISSING)

    @property
    def optimizer(self) -> Optimizer | None:
        """The table's own copy. Assigning another kind starts state, and Adam's count, afresh."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        store, states = self._bounds.store, {}
        if optimizer is not None:
            check_kind("optimizer", optimizer, Optimizer)
            optimizer, states = optimizer._copy_for(store.layout), optimizer._states(store.layout)
        with store.lock.writing:
            same_kind = type(optimizer) is type(self._optimizer)
            start = self._optimizer_from if same_kind else store.step
            wild = same_kind and self._wild_betas

            def assign() -> None:
                self._optimizer, self._optimizer_from, self._wild_betas = optimizer, start, wild

            whole(store, partial(store.set_states, states, keep=same_kind), assign)

    @property
    def admit_after(self) -> int:
        """The occurrences in updates that earn a key its row. It can be assigned."""
        return self._bounds.admit_after

    @admit_after.setter
    def admit_after(self, count: int) -> None:
        count = whole_number("admit_after", count, 1, MAX_COUNT)
        with self._store.lock.writing:
            self._bounds.set_admit_after(count)

    @property
    def max_rows(self) -> int | None:
        """Assigning a number below the table's length evicts at once."""
        return self._bounds.max_rows

    @max_rows.setter
    def max_rows(self, rows: int | None) -> None:
        rows = None if rows is None else whole_number("max_rows", rows, 1, MAX_ROWS)
        self._evicting(partial(self._bounds.set_max_rows, rows))

    @property
    def evict(self) -> str:
        """Which rows go first: "lru" or "lfu"."""
        return self._bounds.order

    @property
    def on_evict(self) -> Callable[[Array, Array], object] | None:
        """Called with (keys, rows) after rows were evicted or expired. It can be assigned."""
        return self._on_evict

    @on_evict.setter
    def on_evict(self, callback: Callable[[Array, Array], object] | None) -> None:
        if callback is not None and not callable(callback):
            raise TypeError(f"on_evict must be a function of (keys, rows), got {callback!r}")
        self._on_evict = callback

    def _details(self) -> dict[str, Any]:
        bound = {} if self.max_rows is None else {"max_rows": self.max_rows}
        return {**super()._details(), "step": self.step, "optimizer": self.optimizer, **bound}

    # ---- Reading

    def lookup(self, keys: Any, *, missing: str | None = None, out: Any = None) -> Array:
        """The keys' rows. `missing` overrides the table's setting for this call."""
        if missing is None and out is None:
            return self._store.read(as_keys(keys, self._store.device), self._missing)
        return self._read(as_keys(keys, self._store.device), self._missing_or(missing), out)

    def get(self, keys: Any, default: Any = None, *, out: Any = None) -> Array:
        """`lookup`; or if there is a `default`, that for absent keys."""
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
        bags = as_bags(self._store, as_keys(keys, self._store.device), offsets, mode, weights)
        rows = self._store.pool(
            bags.keys, bags.offsets, mode, bags.weights, self._missing_or(missing)
        )
        return rows.reshape(bags.shape + self.row_shape)

    def state(self, keys: Any) -> dict[str, Array]:
        """The optimizer's state for these keys, by name. An absent key has its starting state."""
        store, keys = self._store, as_keys(keys, self._store.device)
        with store.lock.reading:
            names = list(self._optimizer._states(store.layout)) if self._optimizer else []
            chunk = store.gather(keys.reshape(-1), names)
        return {name: rows.reshape(keys.shape + rows.shape[1:]) for name, rows in chunk.items()}

    @on_its_device
    def usage(self, keys: Any) -> tuple[Any, Any]:
        """(last_step, count): when and how often each row was written; (-1, 0) without a row."""
        store, keys = self._store, as_keys(keys, self._store.device)
        with store.lock.reading:
            usage = store.gather(keys.reshape(-1), ["usage"])["usage"].reshape(keys.shape)
        count = (usage & MAX_COUNT).astype(np.int64)
        last_step = (usage >> STEP_SHIFT).astype(np.int64)
        return _plain(store.device.xp.where(count > 0, last_step, -1)), _plain(count)

    def stats(self) -> dict[str, int]:
        """Rows, bytes and waiting keys now; rows ever admitted, and ever evicted or expired."""
        with self._store.lock.reading:
            return {
                "rows": len(self),
                "nbytes": self.nbytes,
                "waiting": len(self._bounds.waiting),
                "admitted": self._bounds.admitted,
                "evicted": self._bounds.evicted,
            }

    def _missing_or(self, missing: str | None) -> str:
        return self._missing if missing is None else one_of("missing", missing, _MISSING)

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
        keys = as_keys(keys, self._store.device)
        self._apply(Gradient(keys.reshape(-1), self._gradient_rows(grad, keys.shape)))

    @on_its_device
    def update_pooled(
        self, keys: Any, grad: Any, offsets: Any = None, *, mode: str = "sum", weights: Any = None
    ) -> None:
        """Take one optimizer step, given the gradient of `pool` with the same arguments.

        With "max", each element's gradient goes to the first key that has the maximum now.
        """
        bags = as_bags(self._store, as_keys(keys, self._store.device), offsets, mode, weights)
        self._apply(self._pooled_gradient(bags, grad))

    def _gradient_rows(self, grad: Any, shape: tuple[int, ...]) -> Array:
        device, layout = self._store.device, self._store.layout
        grad = as_factor(device, grad, layout.read_dtype, shape + layout.shape, "the gradient")
        return grad.reshape(math.prod(shape), layout.width)

    def _pooled_gradient(self, bags: Bags, grad: Any, winners: Array | None = None) -> Gradient:
        rows = self._gradient_rows(grad, bags.shape)
        if bags.mode == "max" and winners is None:
            missing = "zeros" if self._missing == "zeros" else "init"
            _, winners = pool_with_winners(self._store, bags, missing)
        return bag_gradient(self._store, bags, rows, winners)

    def _rule(self) -> Rule:
        if self._optimizer is None:
            raise RuntimeError(
                "this table has no optimizer; give it one, such as "
                "table.optimizer = sparsetable.optim.Adagrad(lr=0.05)"
            )
        rule = self._optimizer._rule(self._store.step + 1 - self._optimizer_from)
        if rule.formula != "adam" or self.dtype != np.float16:
            return rule
        self._wild_betas |= not is_tame(rule)
        return rule if self._wild_betas else TameAdam(*rule)

    def _without_padding(self, gradient: Gradient) -> Gradient:
        kept = self._unpadded(gradient.keys)
        return gradient if kept is None else gradient.take(kept)

    def _check(self, gradient: Gradient) -> None:
        """Raise what `_apply` would, so that several tables can step together or not at all."""
        with self._store.lock.reading:
            self._store.check(self._without_padding(gradient), self._rule())

    def _apply(self, gradient: Gradient) -> None:
        gradient = self._without_padding(gradient)
        self._evicting(lambda: self._bounds.apply(gradient, self._rule()))

    # ---- Other writes

    @on_its_device
    def insert(self, keys: Any) -> Any:
        """Make rows for the absent keys now, at their first values. Returns `index(keys)`."""
        keys = as_keys(keys, self._store.device)
        self._write(keys.reshape(-1), None)
        return self.index(keys)

    def touch(self, keys: Any) -> None:
        """Count a use of the keys that have rows, as a write would."""
        self._touch(as_keys(keys, self._store.device).reshape(-1))

    def expire(self, older_than: int) -> int:
        """Erase the rows last written more than `older_than` steps ago; return how many."""
        older_than = whole_number("older_than", older_than)
        return self._evicting(partial(self._bounds.expire, older_than))

    def _touch(self, keys: Array, counts: Array | None = None) -> None:
        self._evicting(partial(self._bounds.touch, keys, counts))

    def _write(self, keys: Array, rows: Array | None, counts: Array | None = None) -> Array:
        return self._direct(self._store.write, keys, rows, counts)

    def _add(self, keys: Array, rows: Array, counts: Array | None = None) -> None:
        self._direct(self._store.add, keys, rows, counts)

    def _direct(
        self, write: Callable[[Array, Array, Array], Array], keys: Array, rows: Array, counts: Array
    ) -> Array:
        """Write without going through admission."""
        if (kept := self._unpadded(keys)) is not None:
            padded = self._store.device.xp.zeros(len(keys), bool)
            keys, rows, counts = (None if a is None else a[kept] for a in (keys, rows, counts))
        action = partial(write, keys, rows, counts)
        is_new = self._evicting(partial(self._bounds.write, action, keys, counts))
        if kept is None or is_new is None:
            return is_new
        padded[kept] = is_new
        return padded

    def _erase(self, keys: Array) -> int:
        return self._bounds.erase(keys)

    def _unpadded(self, keys: Array) -> Array | None:
        """The positions that are not padding, or None if all are not."""
        padding_key = self._store.layout.padding_key
        if padding_key is None or (kept := keys != padding_key).all():
            return None
        return self._store.device.xp.flatnonzero(kept)

    def _evicting(self, change: Callable[[], _Result]) -> _Result:
        """Run a change under the lock, and then give `on_evict` the rows that it evicted."""
        bounds, callback, gone = self._bounds, self._on_evict, None
        try:
            with self._store.lock.writing:
                bounds.reports = callback is not None
                try:
                    return change()
                finally:
                    gone, bounds.gone = bounds.gone, None
        finally:  # a signal that waited for the write raises here, and the rows must not be lost
            if gone and callback is not None:
                callback(gone.keys, gone.rows)

    def _report(self, evicted: Evicted | None) -> None:
        if evicted is not None and self._on_evict is not None:
            self._on_evict(*evicted)

    # ---- Copies

    def _settings(self) -> Settings:
        return {
            **super()._settings(),
            "kind": "EmbeddingTable",
            "optimizer": describe(self._optimizer),
            "init": describe(self._init),
            **{name: getattr(self, name) for name in _PLAIN_SETTINGS},
            "step": self.step,
            "optimizer_from": self._optimizer_from,
            "counters": {name: getattr(self._bounds, name) for name in Bounds.COUNTERS},
            **({"wild_betas": True} if self._wild_betas else {}),
        }

    def _stores(self) -> dict[str, Store]:
        return {**super()._stores(), "waiting": self._bounds.waiting}

    def _configure(self, settings: Settings, device: Any) -> None:
        EmbeddingTable.__init__(
            self,
            settings["shape"],
            dtype=settings["dtype"],
            device=device,
            optimizer=rebuild(settings["optimizer"]),
            init=rebuild(settings["init"]),
            on_evict=vars(self).get("_on_evict"),
            **{name: settings[name] for name in _PLAIN_SETTINGS},
        )
        step = whole_number("step", settings["step"], 0, MAX_STEP)
        self._store.step = self._bounds.waiting.step = step
        self._optimizer_from = whole_number("optimizer_from", settings["optimizer_from"], 0, step)
        self._wild_betas = bool(settings.get("wild_betas"))
        for name in Bounds.COUNTERS:
            setattr(self._bounds, name, whole_number(name, settings["counters"][name]))

    def _take_settings(self, other: Self) -> None:
        super()._take_settings(other)
        self._init, self._missing = other._init, other._missing
        self._optimizer, self._optimizer_from = other._optimizer, other._optimizer_from
        self._wild_betas = other._wild_betas
        self._store.step = self._bounds.waiting.step = other._store.step
        for name in ("admit_after", "max_rows", "order", *Bounds.COUNTERS):
            setattr(self._bounds, name, getattr(other._bounds, name))


_PLAIN_SETTINGS = ("seed", "missing", "padding_key", "admit_after", "max_rows", "evict")


def _layout(dim: Any, dtype: Any, init: Initializer, seed: int | None, padding_key: Any) -> Layout:
    dtype = as_dtype(dtype)
    if dtype not in FLOATS:
        raise TypeError(
            f"an EmbeddingTable's dtype must be one of {', '.join(map(str, FLOATS))}; "
            f"got {dtype}. A SparseTable holds the others."
        )
    check_kind("init", init, Initializer)
    seed = secrets.randbits(63) if seed is None else whole_number("seed", seed, 0, 2**64 - 1)
    first = init._first_values(seed)
    if not first.largest <= largest_finite(dtype):
        raise ValueError(f"{init} gives values that {dtype} cannot hold")
    if padding_key is not None:
        padding_key = as_key(padding_key, "padding_key")
    return Layout(as_row_shape(dim), dtype, first, padding_key, counted=True)
