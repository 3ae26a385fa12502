"""ShardedTable: making one, finding it, saving and copying it, and ending it."""

from __future__ import annotations

import reprlib
import secrets
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import ray

from sparsetable._checkpoint import CheckpointError, Manifest, as_metadata, with_newest
from sparsetable._checkpoint.folder import PathLike
from sparsetable._checks import instance_of, whole_number
from sparsetable._settings import Settings
from sparsetable._store.base import MAX_ROWS, Array
from sparsetable._store.cpu.threads import MAX_THREADS
from sparsetable.distributed import _checkpoints, _cluster
from sparsetable.distributed._actors import Actors, Plan
from sparsetable.distributed._arguments import (
    as_list,
    as_max_rows,
    as_text,
    as_timeout,
    as_trainer_id,
    as_trainers,
    require_cpu,
    shard_count,
)
from sparsetable.distributed._handle import Handle
from sparsetable.distributed._messages import ShardLostError
from sparsetable.distributed._part import Part, keeps_state
from sparsetable.distributed._routing import Routing
from sparsetable.distributed._session import Session
from sparsetable.embedding import EmbeddingTable
from sparsetable.keys import as_keys

_NAMESPACE = "sparsetable"
_TIMEOUT = 60.0
_SIZING = ("shards", "height_sections", "epmap", "table_names")  # each gives the number of shards
_COPY_ROWS = 1 << 16


class ShardedTable(Handle):
    """An EmbeddingTable whose rows are divided among Ray actors, for any number of trainers.

    It has the table's calls except `index`, and without `max_rows` gives the same bits.

    Args:
        dim: the width of a row, or its shape.
        shards: how many actors. The default is the length of the lists below, or 2.
        name: what other processes `connect` to. None draws one.
        trainers: if given, a step waits for an update from each of this many trainers, and sums
            them in order of id. Otherwise each update is a step, taken as it comes.
        trainer_id: this handle's, below `trainers`.
        height_sections: route by consecutive ranges of keys from 0, of these sizes, not by hash.
        epmap: each shard's node: its Ray id, address or host name. The default spreads them.
        table_names: each shard's name as a Ray actor.
        threads: for each shard.
        address: of the Ray cluster. The default is the one that this process is in, or else
            RAY_ADDRESS, or else a new one that listens on loopback only.
        namespace: Ray's, for the names.
        detached: whether the shards outlive this process.
        timeout: seconds after which a silent shard is lost, or a missing trainer is named.
        settings: EmbeddingTable's. `max_rows` and `capacity` are divided among the shards, and
            the only `device` is "cpu".
    """

    def __init__(
        self,
        dim: Any,
        *,
        shards: int | None = None,
        name: str | None = None,
        trainers: int | None = None,
        trainer_id: int = 0,
        height_sections: Iterable[int] | None = None,
        epmap: Iterable[str] | None = None,
        table_names: Iterable[str] | None = None,
        threads: int = 1,
        address: str | None = None,
        namespace: str = _NAMESPACE,
        detached: bool = False,
        timeout: float = _TIMEOUT,
        _fill: Callable[[Self], object] = lambda table: None,
        **settings: Any,
    ) -> None:
        # Everything is checked before Ray starts.
        require_cpu(settings.get("device", "cpu"))
        max_rows, capacity = settings.pop("max_rows", None), settings.pop("capacity", 0)
        model = EmbeddingTable(dim, **settings)
        title = f"table-{secrets.token_hex(4)}" if name is None else as_text("name", name)
        sections = as_list("height_sections", height_sections, whole_number)
        whole_number("the sum of height_sections", sum(sections or ()))
        epmap = as_list("epmap", epmap, as_text)
        table_names = as_list("table_names", table_names, as_text)
        shards = shard_count(shards, height_sections=sections, epmap=epmap, table_names=table_names)
        if table_names is not None and len(set(table_names)) < shards:
            raise ValueError(f"table_names must all differ, got {reprlib.repr(table_names)}")
        plan = Plan(
            id=secrets.token_hex(8),
            name=title,
            namespace=as_text("namespace", namespace),
            table_names=table_names or [f"{title}/{shard}" for shard in range(shards)],
            epmap=epmap,
            height_sections=sections,
            trainers=as_trainers(trainers),
            threads=whole_number("threads", threads, 1, MAX_THREADS),
            detached=instance_of("detached", detached, bool),
            settings={**model._settings(), "max_rows": None},
        )
        first = {**plan.settings, "max_rows": as_max_rows(max_rows, shards)}
        whole_number("capacity", capacity, 0, shards * MAX_ROWS)
        trainer_id, timeout = as_trainer_id(trainer_id, plan.trainers), as_timeout(timeout)
        address = _cluster.join(address, timeout, may_start=True)
        self._attach(Actors.start(plan, address), trainer_id, timeout, owns=not plan.detached)
        self.on_evict = model.on_evict
        try:
            self._session.start()
            self._reopen(first, None, set())
            _fill(self)
            if capacity:
                self.reserve(capacity)
            self._session.actors.publish()  # last, so that nobody connects to half a table
            if name is not None:
                self._session.actors.keep()
        except BaseException:
            self.close(destroy=True)
            raise

    @classmethod
    def connect(
        cls,
        name: str,
        *,
        address: str | None = None,
        trainer_id: int | None = None,
        namespace: str = _NAMESPACE,
        timeout: float = _TIMEOUT,
        on_evict: Callable[[Array, Array], object] | None = None,
    ) -> Self:
        """Another handle on the table of this name. This never starts a cluster.

        To update a table that has `trainers`, a handle needs a `trainer_id`.
        """
        name, namespace = as_text("name", name), as_text("namespace", namespace)
        address = _cluster.join(address, as_timeout(timeout), may_start=False)
        if (actors := Actors.find(name, namespace, address)) is None:
            raise ValueError(
                f"the Ray cluster at {address} has no table named {name!r} in the namespace "
                f"{namespace!r}. Unless it is detached, a table ends with the process that made it."
            )
        table = object.__new__(cls)
        trainer_id = None if trainer_id is None else as_trainer_id(trainer_id, actors.plan.trainers)
        table._attach(actors, trainer_id, as_timeout(timeout), owns=False)
        table.on_evict = on_evict
        with suppress(ShardLostError):  # the handle is then good for a restore
            table._session.refresh()
            table.metadata = table._session.read_all("metadata")[0]
        table.missing = table._session.mirror.missing
        return table

    def _attach(self, actors: Actors, trainer_id: int | None, timeout: float, owns: bool) -> None:
        sections = actors.plan.height_sections
        routing = Routing(len(actors.handles), None if sections is None else tuple(sections))
        self._plan, self._owns = actors.plan, owns
        self._source: _checkpoints.Source | None = None
        self._route(Session(actors, trainer_id, timeout), routing)
        # Sent to another process, a pickled copy would be trained in vain.
        ForkingPickler.register(type(self), lambda table: (_reconnect, (table._whereabouts(),)))
        ray.util.register_serializer(
            type(self), serializer=ShardedTable._whereabouts, deserializer=_reconnect
        )

    def _whereabouts(self) -> dict[str, Any]:
        names = "name", "address", "trainer_id", "namespace", "timeout", "missing", "optimizer"
        return {name: getattr(self, name) for name in names}

    def close(self, *, destroy: bool | None = None) -> None:
        """Let go of the table.

        `destroy` ends its actors. That is the default for its creator, unless it is `detached`.
        """
        with self._store.lock.writing:
            self._session.close(self._owns if destroy is None else destroy)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    # ---- Where the table is

    @property
    def name(self) -> str:
        """What other processes `connect` to."""
        self._session.actors.keep()
        return self._plan.name

    @property
    def namespace(self) -> str:
        """The Ray namespace of the table's name and its shards'."""
        return self._plan.namespace

    @property
    def address(self) -> str:
        """The cluster's, for `connect`."""
        return self._session.actors.address

    @property
    def table_names(self) -> list[str]:
        """Each shard's name as a Ray actor."""
        return list(self._plan.table_names)

    @property
    def epmap(self) -> list[str]:
        """The address of the node that each shard is on."""
        return self._session.addresses()

    @property
    def height_sections(self) -> list[int] | None:
        """The size of each shard's range of keys, or None if they go by hash."""
        return None if (sections := self._plan.height_sections) is None else list(sections)

    @property
    def trainers(self) -> int | None:
        """How many trainers a step waits for, or None if each update is a step."""
        return self._plan.trainers

    @property
    def trainer_id(self) -> int | None:
        """This handle's number among the trainers."""
        return self._session.trainer

    @property
    def timeout(self) -> float:
        """Seconds after which a silent shard is lost, or a missing trainer is named."""
        return self._session.timeout

    def _details(self) -> dict[str, Any]:
        place = {"name": repr(self._plan.name), "shards": self.shards}
        try:
            return {**place, **super()._details()}
        except RuntimeError as error:
            return {**place, "unusable": repr(str(error))}

    # ---- Reading ahead

    def prefetch(self, keys: Any, *, missing: str | None = None) -> Future[Array]:
        """Start a `lookup`, and return at once. `result()` gives the rows.

        They have every write that had returned when `prefetch` was called, and none that this
        handle makes afterwards.
        """
        return self._store.prefetch(as_keys(keys), self._missing_or(missing))

    # ---- Checkpoints

    def save(
        self,
        path: PathLike,
        *,
        incremental: bool = False,
        state: bool = True,
        metadata: Any = None,
        overwrite: bool = False,
    ) -> None:
        """As a local table's, at one step. The shards write side by side, so all need `path`."""
        metadata = as_metadata(self.metadata if metadata is None else metadata)
        options = {"incremental": incremental, "state": state, "overwrite": overwrite}
        lock = self._store.lock
        saved = _checkpoints.save(self._session, lock, path, self.missing, metadata, **options)
        self.metadata = metadata
        if self._source and self._source.folder.resolve() == saved.folder.resolve():
            self._source = saved._replace(folder=self._source.folder)

    @classmethod
    def load(cls, path: PathLike, **options: Any) -> Self:
        """A new table with all that is in a checkpoint, whatever number of shards wrote it.

        `options` are the constructor's, without the settings that the checkpoint has. By default
        the keys are divided as they were.
        """
        manifest = with_newest(path, lambda manifest: manifest)
        model = _checkpoints.model_of(manifest)
        if stored := sorted(options.keys() & manifest.settings.keys()):
            raise TypeError(f"{', '.join(stored)} comes from the checkpoint; assign it afterwards")
        if all(options.get(name) is None for name in _SIZING):
            options |= _checkpoints.saved_routing(manifest)

        def fill(table: Self) -> None:
            with_newest(path, partial(table._restore, verify=False))

        return cls(
            model.row_shape, dtype=model.dtype, max_rows=model.max_rows, _fill=fill, **options
        )

    def restore(self, path: PathLike) -> None:
        """Bring every shard to a checkpoint, and start again those that were lost.

        Other handles go on from there. A damaged checkpoint leaves the table as it was.
        """
        with_newest(path, self._restore)

    def _restore(self, manifest: Manifest, verify: bool = True) -> None:
        model = _checkpoints.model_of(manifest)
        self._require_room_for(model)
        with self._store.lock.writing:
            routing = self._store.routing
            self._source = _checkpoints.restore(self._session, routing, manifest, verify)
            self.missing, self.metadata = model.missing, manifest.metadata

    def _require_room_for(self, other: EmbeddingTable) -> None:
        as_max_rows(other.max_rows, self.shards)
        if (other.row_shape, other.dtype) != (self.row_shape, self.dtype):
            raise ValueError(
                f"the stored rows are {other.dim} of {other.dtype}, and this table's are "
                f"{self.dim} of {self.dtype}; use ShardedTable.load for a new table"
            )

    def refresh(self) -> bool:
        """Restore a loaded, unchanged table to its folder's newest state; False if it was there."""
        with self._store.lock.writing, self._store.lock.frozen:
            source, missing = self._source, self.missing
            if source is None:
                raise CheckpointError("only a table that was loaded or restored can refresh")
            if source.fingerprints != self._session.read_all("fingerprint"):
                raise CheckpointError(
                    f"the table was changed since it was loaded from {source.folder}, and a "
                    "refresh would lose that. Call restore to go back to the folder's state."
                )
            if with_newest(source.folder, lambda manifest: manifest.id) == source.id:
                return False
            self.restore(source.folder)
            self.missing = missing
            return True

    # ---- Copies

    def _reopen(self, settings: Settings, metadata: Any, origins: set[str]) -> None:
        """Become an empty table with these settings, on the same shards."""
        session, routing = self._session, self._store.routing
        with session.opening():
            session.open(
                [partial(Part, settings, routing, i, metadata, origins) for i in session.shards]
            )
        self.missing, self.metadata, self._source = settings["missing"], deepcopy(metadata), None

    def _origins(self) -> set[str]:
        """The checkpoints that this table wrote or came from, which a copy may then replace."""
        return set(self._session.read_all("origins")[0])

    def _become(self, other: EmbeddingTable, origins: Iterable[str] = ()) -> None:
        """Take on another table's settings, rows and state."""
        self._require_room_for(other)
        with self._store.lock.writing, other._store.lock.frozen, self._session.opening():
            if self.height_sections != getattr(other, "height_sections", None):
                self._store.routing.check(other.keys(), None)
            self._reopen(other._settings(), other.metadata, set(origins))
            for name, source in other._stores().items():
                for chunk in source.export(list(source.columns), _COPY_ROWS):
                    self._stores()[name].restore(chunk)

    def _placement(self) -> dict[str, Any]:
        """What a copy keeps of where the table is. It has a name of its own, and one trainer."""
        return {
            "shards": self.shards,
            "height_sections": self.height_sections,
            "threads": self._plan.threads,
            "namespace": self.namespace,
            "timeout": self.timeout,
        }

    def _start_as(self, other: EmbeddingTable, origins: set[str], **options: Any) -> None:
        options["_fill"] = lambda table: table._become(other, origins)
        ShardedTable.__init__(self, other.row_shape, dtype=other.dtype, **options)

    def to(self, device: Any) -> Self:
        """A copy on new shards, with all its settings and state."""
        copy = object.__new__(type(self))
        copy._start_as(
            self, self._origins(), device=device, on_evict=self.on_evict, **self._placement()
        )
        return copy

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "placement": self._placement()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        local = object.__new__(EmbeddingTable)
        local.__setstate__(state)
        self._start_as(local, set(), **state["placement"])


def _reconnect(whereabouts: dict[str, Any]) -> ShardedTable:
    """Another handle, with what the first had of its own."""
    missing, optimizer = whereabouts.pop("missing"), whereabouts.pop("optimizer")
    table = ShardedTable.connect(**whereabouts)
    table.missing = missing
    if keeps_state(table, optimizer):
        table.optimizer = optimizer
    return table
