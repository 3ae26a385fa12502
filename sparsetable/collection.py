"""TableCollection: the tables of a model that has many features, read and stepped in one call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Self

from sparsetable._arrays import as_shaped
from sparsetable._backend.config import MISSING
from sparsetable._backend.interface import Outcome, frozen_together
from sparsetable._backend.joint import Request, commit_all, prepare_all
from sparsetable._checkpoint.collection import CollectionHistory, members_of
from sparsetable._checkpoint.folder import Folder, PathLike
from sparsetable._checks import instance_of, one_of
from sparsetable._collective_pooling import new_pooling
from sparsetable._pooling import Pooling
from sparsetable._store.base import MODES, Array
from sparsetable._store.signals import uninterrupted
from sparsetable.table import SparseTable


@dataclass(frozen=True)
class Feature:
    """An input of a model, which has a bag of keys for each sample.

    Args:
        table: the name of the table that its keys are looked up in.
        mode: how a bag's rows become one: "sum", "mean" or "max".
    """

    table: str
    mode: str = "sum"

    def __post_init__(self) -> None:
        instance_of("table", self.table, str)
        one_of("mode", self.mode, MODES)


class TableCollection(Mapping[str, Any]):
    """Tables by name, and the features that are looked up in them.

    A batch is a mapping from each feature to its keys, a data frame, an array with a column for
    each feature, or a KeyedJaggedTensor. The tables keep their own settings, and stay usable by
    themselves.

    Args:
        tables: EmbeddingTables on one device. A SparseTable of float32 or float64 can be pooled.
        features: for each, a Feature or the name of its table. By default each table has one
            feature of its own name. Features that share a table give it one step.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self, tables: Mapping[str, Any], features: Mapping[str, Feature | str] | None = None
    ) -> None:
        self._tables = _checked_tables(tables)
        self._features = _checked_features(features, self._tables)
        used = dict.fromkeys(feature.table for feature in self._features.values())
        self._used = [self._tables[name] for name in used]
        self._numbers = {name: number for number, name in enumerate(used)}
        self._history = CollectionHistory()
        self._cached = self._new_pooling()

    def _new_pooling(self) -> Pooling:
        features = [(n, f.mode, self._numbers[f.table], f.table) for n, f in self._features.items()]
        return new_pooling(features, [table._backend for table in self._used])

    def pooling(self) -> Pooling:
        """What pools the tables that have features, as they are now. :meta private:"""
        cached, backends = self._cached, [table._backend for table in self._used]
        if backends != cached.backends or [each.config for each in backends] != cached.configs:
            self._cached = cached = self._new_pooling()
        return cached

    # ---- What the collection is

    def __getitem__(self, name: str) -> Any:
        """The table of this name."""
        if name not in self._tables:
            raise KeyError(f"there is no table {name!r}, only {list(self._tables)}")
        return self._tables[name]

    def __iter__(self) -> Iterator[str]:
        """The tables' names."""
        return iter(self._tables)

    def __len__(self) -> int:
        """The number of tables."""
        return len(self._tables)

    def __repr__(self) -> str:
        return (
            f"TableCollection(tables={len(self)}, features={len(self._features)}, dim={self.dim})"
        )

    @property
    def features(self) -> Mapping[str, Feature]:
        """Each feature, in the order of the result's columns."""
        return MappingProxyType(self._features)

    @property
    def dim(self) -> int:
        """The width of the result of `pool`."""
        return self._cached.width

    @property
    def device(self) -> str:
        """Where the rows live."""
        return self.pooling().device.name

    @property
    def nbytes(self) -> int:
        """The memory that all the tables hold."""
        return sum(table.nbytes for table in self._tables.values())

    @property
    def metadata(self) -> Any:
        """The caller's JSON, as last saved or loaded; None at first. It can be assigned."""
        return self._history.metadata

    @metadata.setter
    def metadata(self, metadata: Any) -> None:
        self._history.metadata = metadata

    def stats(self) -> dict[str, dict[str, int]]:
        """Each table's `stats()`, by its name."""
        return {name: table.stats() for name, table in self._tables.items()}

    # ---- Pooling and training

    def pool(self, batch: Any, *, missing: str | None = None) -> Array:
        """A row for each sample, which has each feature's pooled row in the order of `features`.

        `missing` overrides the tables' settings for this call.
        """
        pooling = self.pooling()
        missing = None if missing is None else one_of("missing", missing, MISSING)
        return pooling.pool(pooling.bags(batch), missing)

    def prefetch(self, batch: Any) -> None:
        """Start bringing a batch's rows into the caches of the tables that are spilled."""
        pooling = self.pooling()
        pooling.prefetch(pooling.bags(batch))

    def split(self, pooled: Any) -> dict[str, Any]:
        """A view of each feature's columns in a result of `pool`, or in its gradient."""
        if (shape := tuple(getattr(pooled, "shape", ())))[-1:] != (self.dim,):
            raise ValueError(f"split takes an array of shape (samples, {self.dim}), got {shape}")
        return {feature.name: pooled[..., feature.columns] for feature in self._cached.in_order}

    def update_pooled(self, batch: Any, grad: Any) -> None:
        """Step every table, given the gradient of `pool(batch)`. After an error, none has moved."""
        pooling, outcomes = self.pooling(), dict[int, Outcome]()
        bags = pooling.bags(batch)
        shape = bags.samples, pooling.width
        with pooling.device.active():
            grad = as_shaped(pooling.device, grad, pooling.dtype, shape, "the gradient")
        gradients = pooling.gradients(bags, grad, pooling.winners(bags))
        optimizers = [None] * len(gradients)
        step = prepare_all(Request(pooling.backends, gradients, optimizers, pooling.blame_table))
        with ExitStack() as reports, uninterrupted():  # the stack runs all, whatever one raises
            try:
                commit_all(step, outcomes)
            finally:
                for number, outcome in reversed(outcomes.items()):
                    reports.callback(self._used[number].report, outcome)

    # ---- Checkpoints and copies

    def save(
        self,
        path: PathLike,
        *,
        incremental: bool = False,
        state: bool = True,
        metadata: Any = None,
        overwrite: bool = False,
        dtype: Any = None,
    ) -> None:
        """Write all tables as one atomic checkpoint. It takes the options of a table's `save`."""
        features = {name: vars(feature) for name, feature in self._features.items()}
        members = members_of(self._tables)
        for backend, _ in members.values():
            backend.config.astype(dtype)  # refused before the folder is touched
        options = {"incremental": incremental, "state": state, "overwrite": overwrite}
        self._history.save(members, features, Folder.at(path), metadata, dtype=dtype, **options)

    def refresh(self) -> bool:
        """As a table's `refresh`. A `pool` by another thread sees all tables old or all new."""
        return self._history.refresh(members_of(self._tables))

    def to(self, device: Any) -> Self:
        """A copy on `device`, with all its tables as of one moment."""
        return self._twin(lambda table: table.to(device))

    def astype(self, dtype: Any) -> Self:
        """A copy with each table's `astype(dtype)`, as of one moment."""
        return self._twin(lambda table: table.astype(dtype))

    def _twin(self, copy: Callable[[Any], Any]) -> Self:
        with frozen_together(table._backend for table in self._tables.values()), uninterrupted():
            twin = type(self)({name: copy(t) for name, t in self._tables.items()}, self._features)
            twin._history = self._history.for_copy()
        return twin

    def copy(self) -> Self:
        """An independent collection with the same tables, features and state."""
        return self.to(self.device)

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._tables, self._features), (self.metadata,)

    def __setstate__(self, state: tuple[Any]) -> None:
        (self.metadata,) = state


def _checked_tables(tables: Any) -> dict[str, Any]:
    if not isinstance(tables, Mapping) or not tables:
        raise TypeError(f"tables must be a dict with at least one table by name, got {tables!r}")
    names: dict[int, str] = {}
    for name, table in tables.items():
        instance_of("a table's name", name, str)
        layout = instance_of(f"the table {name!r}", table, SparseTable)._backend.config.layout
        if layout.read_dtype.name not in ("float32", "float64"):
            raise TypeError(
                f"the table {name!r} holds {table.dtype}; pooling needs an EmbeddingTable"
            )
        if names.setdefault(id(table), name) != name:
            raise ValueError(
                f"{names[id(table)]!r} and {name!r} are one table. List it once, and give it two "
                f"features, as in features={{{name!r}: {names[id(table)]!r}, ...}}."
            )
    return dict(tables)


def _checked_features(features: Any, tables: Mapping[str, Any]) -> dict[str, Feature]:
    if features is None:
        return {name: Feature(name) for name in tables}
    if not isinstance(features, Mapping) or not features:
        raise TypeError(f"features must be a dict with at least one feature, got {features!r}")
    checked = {}
    for name, given in features.items():
        feature = Feature(given) if isinstance(given, str) else given
        instance_of("a feature's name", name, str)
        if instance_of(f"the feature {name!r}", feature, Feature).table not in tables:
            raise ValueError(
                f"the feature {name!r} names the table {feature.table!r}, but there are only "
                f"{list(tables)}"
            )
        checked[name] = feature
    return checked
