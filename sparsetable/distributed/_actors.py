"""A table's Ray actors: starting, finding, calling, replacing and ending them."""

import json
import math
import os
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any, Self

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sparsetable._shards.messages import Caller
from sparsetable._shards.shard import Shard
from sparsetable._shards.transport import DiedError, Message, NoAnswerError, Spec
from sparsetable._store.cpu.runtime import set_num_threads
from sparsetable.distributed import _ray_private
from sparsetable.distributed._parcel import pack, unpack

_PROCESS_BYTES = 64 << 20  # less than an empty shard takes
_KEPT: set["Actors"] = set()
_PARCELS = 3  # in a call, beyond which the object store is quicker


class RayShard(Shard):
    """An async actor."""

    def __init__(self, table: str, name: str, trainers: int | None, threads: int) -> None:
        set_num_threads(threads)
        super().__init__(table, name, trainers)

    async def call(self, *parcels: Any) -> Any:
        return pack(await self.dispatch(*unpack(parcels)), 1)[0]

    async def address(self, caller: Caller) -> str:
        return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


_RemoteShard: Any = ray.remote(RayShard)


class _Record:
    """Some JSON that the cluster keeps: a "table"'s spec, or the id of the table of a "shard".

    It outlives a table whose process ended without closing it.
    """

    def __init__(self, kind: str, namespace: str, name: str) -> None:
        self._key, self._space = json.dumps([namespace, name]), f"sparsetable/{kind}"

    def get(self) -> Any:
        return json.loads(_ray_private.kv_get(self._space, self._key) or "null")

    def put(self, value: Any) -> None:
        _ray_private.kv_put(self._space, self._key, json.dumps(value))

    def delete(self) -> None:
        _ray_private.kv_delete(self._space, self._key)


def _named(name: str, namespace: str) -> Any:
    with suppress(ValueError):
        return ray.get_actor(name, namespace)


def _live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def _node(place: str) -> str | None:
    """The id of the live node that has this id, address or host name, with or without a port."""
    for node in _live_nodes():
        names = {node["NodeID"], node["NodeManagerAddress"], node["NodeManagerHostname"]}
        if names & {place, place.rpartition(":")[0]}:
            return str(node["NodeID"])
    return None


def _start(spec: Spec, shard: int) -> Any:
    name, node = spec.table_names[shard], spec.epmap and _node(spec.epmap[shard])
    return _RemoteShard.options(
        name=name,
        namespace=spec.namespace,
        lifetime="detached" if spec.detached else None,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True) if node else "SPREAD",
        num_cpus=0,  # trainers that take every CPU must not keep a shard from starting
        memory=1 << 20,  # Ray places an actor that asks for nothing at random
        # When memory runs short, Ray kills restartable actors first. A restart would not bring
        # the rows back anyway, and `restore` replaces a dead actor.
        max_restarts=0,
        max_task_retries=3,  # safe, since a shard does each write once
        max_concurrency=100_000,  # waiting calls must never keep out the one that they wait for
    ).remote(spec.id, name, spec.trainers, spec.threads)


def _stop(actor: Any) -> None:
    ray.kill(actor)


def _membership() -> tuple[str, str]:
    """The job alone would not do: the first one of every cluster has the same id."""
    context = ray.get_runtime_context()
    return context.get_job_id(), context.get_node_id()


def _require_place_for(spec: Spec) -> None:
    for place in set(spec.epmap or ()):
        if _node(place) is None:
            known = sorted({n["NodeManagerAddress"] for n in _live_nodes()})
            raise ValueError(f"epmap names {place!r}, but the cluster's nodes are {known}")
    memory = ray.cluster_resources().get("memory", math.inf)
    if (shards := len(spec.table_names)) * _PROCESS_BYTES > memory:
        raise ValueError(
            f"each of the {shards:,} shards is a process, and the cluster's {memory / 2**30:.1f} "
            "GiB would not hold them even empty; a few for each machine are enough"
        )


class Actors:
    """A `Transport`. A name may pass to a later table, so it is followed only while it is ours."""

    def __init__(self, spec: Spec, address: str) -> None:
        self.spec, self.address = spec, address
        self.handles: list[Any] = [None] * len(spec.table_names)
        self._process, self._membership = os.getpid(), _membership()
        self._record = _Record("table", spec.namespace, spec.name)
        self._owners = [_Record("shard", spec.namespace, name) for name in spec.table_names]
        self._is_starter = self.closed = False

    @classmethod
    def start(cls, spec: Spec, address: str) -> Self:
        if cls.find(spec.name, spec.namespace, address) is not None:
            raise ValueError(
                f"a table named {spec.name!r} exists in the namespace {spec.namespace!r}; "
                "use ShardedTable.connect, or close it first"
            )
        _require_place_for(spec)
        actors = cls(spec, address)
        try:
            for shard, owner in enumerate(actors._owners):
                actors.handles[shard], actors._is_starter = _start(spec, shard), True
                owner.put(spec.id)
        except BaseException:
            actors.stop()
            raise
        return actors

    def sibling(self, spec: Spec) -> Self:
        return self.start(spec, self.address)

    def publish(self) -> None:
        """Let `find` find the table."""
        self._record.put(asdict(self.spec))

    @classmethod
    def find(cls, name: str, namespace: str, address: str) -> Self | None:
        if (spec := _Record("table", namespace, name).get()) is None:
            return None
        actors = cls(Spec(**spec), address)
        alive = sum(map(actors.replaced, range(len(actors.handles))))
        # A detached table lasts until it is destroyed, so it can be restored with no shard left.
        return actors if alive or actors.spec.detached else None

    def why_unusable(self) -> str | None:
        if self.closed:
            return "this table is closed"
        if os.getpid() != self._process:
            return "Ray does not work after a fork; spawn the process, and use ShardedTable.connect"
        if not ray.is_initialized() or _membership() != self._membership:
            return "Ray was shut down after this table was opened"
        return None

    now = staticmethod(time.monotonic)

    def send(self, shard: int, message: Message) -> Any:
        if self.handles[shard] is None and not self.replaced(shard):
            raise DiedError
        return self.handles[shard].call.remote(*pack(message, _PARCELS))

    def answer(self, call: Any, seconds: float) -> Any:
        try:
            return unpack([ray.get(call, timeout=seconds)])
        except GetTimeoutError:
            raise NoAnswerError from None
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            raise DiedError from error

    def _has_name(self, shard: int) -> bool:
        return bool(self._owners[shard].get() == self.spec.id)

    def replaced(self, shard: int) -> bool:
        """Whether this shard now has another actor, as after a restore, which is then used."""
        handle = _named(self.spec.table_names[shard], self.spec.namespace)
        if handle is None or handle == self.handles[shard] or not self._has_name(shard):
            return False
        self.handles[shard] = handle
        return True

    def replace(self, shard: int) -> None:
        if not self._has_name(shard):
            raise RuntimeError(
                f"the table {self.spec.name!r} has ended, so it cannot be restored. Connect again "
                "if a new one has its name, or make one with ShardedTable.load."
            )
        if (handle := self.handles[shard]) is not None:
            _stop(handle)
        self.handles[shard], self._is_starter = _start(self.spec, shard), True
        self.keep()

    def keep(self) -> None:
        """Others may use the table. Ray ends an actor once its starter has dropped its handle."""
        if self._is_starter and not self.closed:
            _KEPT.add(self)

    def stop(self) -> None:
        """End every actor, and free the names."""
        _KEPT.discard(self)
        if (self._record.get() or {}).get("id") == self.spec.id:
            self._record.delete()
        for shard, owner in enumerate(self._owners):
            if self._has_name(shard):
                self.replaced(shard)
                owner.delete()
            if (handle := self.handles[shard]) is not None:
                _stop(handle)
