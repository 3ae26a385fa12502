"""ShardedTable: making one, finding it, saving and copying it, and ending it."""

from __future__ import annotations

import reprlib
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self, cast

import ray

from sparsetable._backend.config import Counters, as_tiers, to_settings
from sparsetable._backend.conversion import local_copy
from sparsetable._backend.interface import Backend
from sparsetable._backend.routing import as_max_rows
from sparsetable._backend.snapshot import Snapshot
from sparsetable._checkpoint.folder import Folder, PathLike
from sparsetable._checkpoint.history import History
from sparsetable._checkpoint.manifest import Manifest, read_manifest
from sparsetable._checkpoint.reading import with_newest
from sparsetable._checks import instance_of, whole_number
from sparsetable._shards import checkpoints
from sparsetable._shards.backend import ShardedBackend, require_cpu
from sparsetable._shards.checkpoints import ShardedHistory
from sparsetable._shards.messages import ShardLostError
from sparsetable._shards.transport import Spec
from sparsetable._store.base import MAX_ROWS, Array
from sparsetable._store.cpu.threads import MAX_THREADS
from sparsetable.distributed import _cluster
from sparsetable.distributed._actors import Actors
from sparsetable.distributed._arguments import (
    as_list,
    as_text,
    as_timeout,
    as_trainer_id,
    as_trainers,
    shard_count,
)
from sparsetable.embedding import EmbeddingTable

_NAMESPACE = "sparsetable"
_TIMEOUT = 60.0
_SIZING = ("shards", "height_sections", "epmap", "table_names")  # each gives the number of shards


class ShardedTable(EmbeddingTable):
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
        settings: EmbeddingTable's. `max_rows`, `capacity` and `cache_rows` are divided among the
            shards, `spill` is a folder on each one's machine, and the only `device` is "cpu".
    """

    _backend: ShardedBackend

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
        tiers = as_tiers(settings.pop("cache_rows", None), settings.pop("spill", None), on_cpu=True)
        model = EmbeddingTable(dim, **settings)
        model._backend.config.require_unquantized()
        title = f"table-{secrets.token_hex(4)}" if name is None else as_text("name", name)
        sections = as_list("height_sections", height_sections, whole_number)
        whole_number("the sum of height_sections", sum(sections or ()))
        epmap = as_list("epmap", epmap, as_text)
        table_names = as_list("table_names", table_names, as_text)
        shards = shard_count(shards, height_sections=sections, epmap=epmap, table_names=table_names)
        if table_names is not None and len(set(table_names)) < shards:
            raise ValueError(f"table_names must all differ, got {reprlib.repr(table_names)}")
        spec = Spec(
            id=secrets.token_hex(8),
            name=title,
            namespace=as_text("namespace", namespace),
            table_names=table_names or [f"{title}/{shard}" for shard in range(shards)],
            epmap=epmap,
            height_sections=sections,
            trainers=as_trainers(trainers),
            threads=whole_number("threads", threads, 1, MAX_THREADS),
            detached=instance_of("detached", detached, bool),
            settings=to_settings(model._backend.config, Counters()),
            cache_rows=tiers["cache_rows"],
            spill=tiers["spill"] and str(tiers["spill"]),
        )
        config = replace(model._backend.config, max_rows=as_max_rows(max_rows, shards))
        whole_number("capacity", capacity, 0, shards * MAX_ROWS)
        trainer_id, timeout = as_trainer_id(trainer_id, spec.trainers), as_timeout(timeout)
        address = _cluster.join(address, timeout, may_start=True)
        actors = Actors.start(spec, address)
        with ShardedBackend.starting(actors, config, trainer_id, timeout) as backend:
            self._attach(backend, ShardedHistory())
            self.on_evict = model.on_evict
            _fill(self)
            self.reserve(capacity)
        if name is not None:
            actors.keep()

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
        trainer_id = None if trainer_id is None else as_trainer_id(trainer_id, actors.spec.trainers)
        backend = ShardedBackend(actors, trainer_id, as_timeout(timeout), owns=False)
        table = cls.from_backend(backend, ShardedHistory())
        table.on_evict = on_evict
        with suppress(ShardLostError), backend.frozen:  # if it is lost, the handle can restore it
            table.metadata = backend.session.read_all("metadata")[0]
            table.missing = backend.session.read_all("settings")[0].config.missing
        return table

    def _attach(self, backend: Backend, history: History) -> None:
        super()._attach(backend, history)
        self._session = cast(ShardedBackend, backend).session
        self._actors = cast(Actors, self._session.transport)
        self._spec = self._actors.spec
        if history.lineage.origins or history.metadata is not None:  # a copy shares its history
            self._session.read_all("inherit", history.lineage.origins, history.metadata)
        # Another process gets a handle on this table. Its updates to a pickled copy would be lost.
        ForkingPickler.register(type(self), lambda table: (_reconnect, (_handle_state(table),)))
        ray.util.register_serializer(type(self), serializer=_handle_state, deserializer=_reconnect)

    def close(self, *, destroy: bool | None = None) -> None:
        """Let go of the table.

        `destroy` ends its actors. That is the default for its creator, unless it is `detached`.
        """
        self._backend.close(destroy)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    # ---- Where the table is

    @property
    def shards(self) -> int:
        """How many shards there are."""
        return self._backend.routing.shards

    @property
    def name(self) -> str:
        """What other processes `connect` to."""
        self._actors.keep()
        return self._spec.name

    @property
    def namespace(self) -> str:
        """The Ray namespace of the table's name and its shards'."""
        return self._spec.namespace

    @property
    def address(self) -> str:
        """The cluster's, for `connect`."""
        return self._actors.address

    @property
    def table_names(self) -> list[str]:
        """Each shard's name as a Ray actor."""
        return list(self._spec.table_names)

    @property
    def epmap(self) -> list[str]:
        """The address of the node that each shard is on."""
        return self._session.addresses()

    @property
    def height_sections(self) -> list[int] | None:
        """The size of each shard's range of keys, or None if they go by hash."""
        return None if (sections := self._spec.height_sections) is None else list(sections)

    @property
    def trainers(self) -> int | None:
        """How many trainers a step waits for, or None if each update is a step."""
        return self._spec.trainers

    @property
    def trainer_id(self) -> int | None:
        """This handle's number among the trainers."""
        return self._session.trainer

    @property
    def timeout(self) -> float:
        """Seconds after which a silent shard is lost, or a missing trainer is named."""
        return self._session.timeout

    def _details(self) -> dict[str, Any]:
        place = {"name": repr(self._spec.name), "shards": self.shards}
        try:
            return {**place, **super()._details()}
        except RuntimeError as error:
            return {**place, "unusable": repr(str(error))}

    # ---- Checkpoints

    @classmethod
    def load(cls, path: PathLike, **options: Any) -> Self:
        """A new table with all that is in a checkpoint, whatever number of shards wrote it.

        `options` are the constructor's, without the settings that the checkpoint has. By default
        the keys are divided as they were.
        """
        folder = Folder.at(path)
        manifest = read_manifest(folder)
        config = checkpoints.config_of(manifest)
        if stored := sorted(options.keys() & manifest.settings.keys()):
            raise TypeError(f"{', '.join(stored)} comes from the checkpoint; assign it afterwards")
        if all(options.get(name) is None for name in _SIZING):
            options |= checkpoints.saved_routing(manifest)

        def fill(table: Self) -> None:
            with_newest(folder, partial(cls._restore, table, verify=False))

        return cls(
            config.shape, dtype=config.dtype, max_rows=config.max_rows, _fill=fill, **options
        )

    def restore(self, path: PathLike) -> None:
        """Bring every shard to a checkpoint, and start again those that were lost.

        Other handles go on from there. A damaged checkpoint leaves the table as it was.
        """
        with_newest(Folder.at(path), self._restore)

    def _restore(self, manifest: Manifest, verify: bool = True) -> None:
        with self._backend.lock.writing, self._session.opening():
            checkpoints.read_into_shards(self._backend, manifest, verify)
            self._history.came_from(self._backend, manifest)

    # ---- Copies and pickles

    def astype(self, dtype: Any) -> EmbeddingTable:  # type: ignore[override]
        """As any table's, but the copy is an EmbeddingTable in this process.

        For new shards of another dtype, `save(path, dtype=dtype)` and then `load` that.
        """
        backend, history = local_copy(self._backend, dtype), History(metadata=self.metadata)
        twin = EmbeddingTable.from_backend(backend, history)
        twin.on_evict = self.on_evict
        return twin

    def __getstate__(self) -> dict[str, Any]:
        placement = {
            "shards": self.shards,
            "height_sections": self.height_sections,
            "threads": self._spec.threads,
            "namespace": self.namespace,
            "timeout": self.timeout,
            **self._spec.tiers,
        }
        return {**super().__getstate__(), "placement": placement}

    def __setstate__(self, state: dict[str, Any]) -> None:
        snapshot, metadata = Snapshot.from_state(state), state.get("metadata")

        def fill(table: Self) -> None:
            self._backend.restore(snapshot)
            self._attach(self._backend, ShardedHistory(metadata=metadata))

        shape, dtype = snapshot.config.shape, snapshot.config.dtype
        ShardedTable.__init__(self, shape, dtype=dtype, _fill=fill, **state["placement"])


def _handle_state(table: ShardedTable) -> dict[str, Any]:
    names = "name", "address", "trainer_id", "namespace", "timeout", "missing", "optimizer"
    return {name: getattr(table, name) for name in names}


def _reconnect(arguments: dict[str, Any]) -> ShardedTable:
    """Another handle, with what the first had of its own."""
    missing, optimizer = arguments.pop("missing"), arguments.pop("optimizer")
    table = ShardedTable.connect(**arguments)
    table.missing = missing
    if optimizer is not None and optimizer.keeps_state_of(table.optimizer):
        table.optimizer = optimizer
    return table
