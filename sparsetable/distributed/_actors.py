"""A table's Ray actors: starting and finding them, calling them, and noticing their loss."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Self

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sparsetable._settings import Settings
from sparsetable.distributed._messages import Caller, ShardLostError, lost_error
from sparsetable.distributed._parcel import pack, unpack
from sparsetable.distributed._shard import Shard

_START_SECONDS = 120  # at least; a short timeout is not meant for starting processes
_PARCELS = 3  # in a call, beyond which the object store is quicker
_DIRECTORY = "sparsetable"
_RemoteShard: Any = ray.remote(Shard)


@dataclass(frozen=True)
class Plan:
    """What is fixed for a table's life. Ray keeps it under the table's name."""

    id: str
    name: str
    namespace: str
    table_names: list[str]
    epmap: list[str] | None
    height_sections: list[int] | None
    trainers: int | None
    threads: int
    detached: bool
    settings: Settings  # the first ones, which give the rows' shape and dtype


def _entry(name: str, namespace: str) -> str:
    return json.dumps([namespace, name])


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


def _start(plan: Plan, shard: int) -> Any:
    name, node = plan.table_names[shard], plan.epmap and _node(plan.epmap[shard])
    return _RemoteShard.options(
        name=name,
        namespace=plan.namespace,
        lifetime="detached" if plan.detached else None,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True) if node else "SPREAD",
        num_cpus=0,  # trainers that take every CPU must not keep a shard from starting
        memory=1 << 20,  # Ray places an actor that asks for nothing at random
        max_restarts=-1,  # empty, but with its name and owner, ready for a restore
        max_task_retries=3,  # safe, since a shard does each write once
        max_concurrency=100_000,  # waiting calls must never keep out the one that they wait for
    ).remote(plan.id, name, plan.trainers, plan.threads)


def _stop(actor: Any) -> None:
    ray.kill(actor)


class Actors:
    def __init__(self, plan: Plan, handles: list[Any], address: str) -> None:
        self.plan, self.handles, self.address = plan, handles, address
        self._process, self._job = os.getpid(), ray.get_runtime_context().get_job_id()
        self.closed = False

    @classmethod
    def start(cls, plan: Plan, address: str) -> Self:
        if cls.find(plan.name, plan.namespace, address) is not None:
            raise ValueError(
                f"a table named {plan.name!r} exists in the namespace {plan.namespace!r}; "
                "use ShardedTable.connect, or close it first"
            )
        for place in plan.epmap or ():
            if _node(place) is None:
                known = sorted({n["NodeManagerAddress"] for n in _live_nodes()})
                raise ValueError(f"epmap names {place!r}, but the cluster's nodes are {known}")
        actors = cls(plan, [], address)
        try:
            for shard in range(len(plan.table_names)):
                actors.handles.append(_start(plan, shard))
        except BaseException:
            actors.stop()
            raise
        return actors

    def publish(self) -> None:
        """Let `find` find the table."""
        entry = _entry(self.plan.name, self.plan.namespace)
        internal_kv._internal_kv_put(entry, json.dumps(asdict(self.plan)), namespace=_DIRECTORY)

    @classmethod
    def find(cls, name: str, namespace: str, address: str) -> Self | None:
        entry = internal_kv._internal_kv_get(_entry(name, namespace), namespace=_DIRECTORY)
        if entry is None:
            return None
        plan = Plan(**json.loads(entry))
        handles = [_named(shard, namespace) for shard in plan.table_names]
        # The entry outlives a table whose process ended without closing it.
        return cls(plan, handles, address) if any(h is not None for h in handles) else None

    def why_unusable(self) -> str | None:
        if self.closed:
            return "this table is closed"
        if os.getpid() != self._process:
            return "Ray does not work after a fork; spawn the process, and use ShardedTable.connect"
        if not ray.is_initialized() or ray.get_runtime_context().get_job_id() != self._job:
            return "Ray was shut down after this table was opened"
        return None

    def require_usable(self) -> None:
        if (reason := self.why_unusable()) is not None:
            raise RuntimeError(reason)

    def stop(self) -> None:
        """End every actor, and free the names."""
        plan = self.plan
        if (current := self.find(plan.name, plan.namespace, self.address)) and current.plan == plan:
            self.handles = current.handles  # another handle may have replaced some
            internal_kv._internal_kv_del(_entry(plan.name, plan.namespace), namespace=_DIRECTORY)
        for handle in self.handles:
            if handle is not None:
                _stop(handle)

    def revive(self, caller: Caller) -> None:
        """Wait until every shard has an actor that answers, replacing those that do not."""
        for shard in range(len(self.handles)):
            try:
                Round(self, caller, "ping", {shard: ()}).results()
            except ShardLostError:
                if (handle := self.handles[shard]) is not None:
                    _stop(handle)
                self.handles[shard] = _start(self.plan, shard)
        self.await_start(caller)

    def await_start(self, caller: Caller) -> None:
        caller = caller._replace(timeout=max(caller.timeout, _START_SECONDS))
        Round(self, caller, "ping", dict.fromkeys(range(len(self.handles)), ())).results()

    def replaced(self, shard: int) -> bool:
        """Whether a restore elsewhere has given this shard another actor, which is then used."""
        handle = _named(self.plan.table_names[shard], self.plan.namespace)
        if handle is None or handle == self.handles[shard]:
            return False
        self.handles[shard] = handle
        return True


class Round:
    """One call to each of some shards, sent at once."""

    def __init__(
        self, actors: Actors, caller: Caller, method: str, arguments: Mapping[int, Sequence[Any]]
    ) -> None:
        actors.require_usable()
        self._actors, self._caller = actors, caller
        self._method, self._arguments = method, arguments
        self.shards = list(arguments)
        self._calls = {shard: self._send(shard) for shard in arguments}

    def _lost(self, shard: int, what: str) -> ShardLostError:
        return lost_error(self._actors.plan.table_names[shard], what)

    def _send(self, shard: int) -> Any:
        actors = self._actors
        if actors.handles[shard] is None and not actors.replaced(shard):
            raise self._lost(shard, "has died")
        message = self._caller, self._method, self._arguments[shard]
        return actors.handles[shard].call.remote(*pack(message, _PARCELS))

    def _get(self, shard: int, seconds: float) -> Any:
        self._actors.require_usable()
        try:
            return unpack([ray.get(self._calls[shard], timeout=seconds)])
        except GetTimeoutError:
            raise
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            if not self._actors.replaced(shard):
                raise self._lost(shard, "has died") from error
        self._calls[shard] = self._send(shard)
        return self._get(shard, seconds)

    def _within(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for shard in self._calls:
            try:
                self._get(shard, max(deadline - time.monotonic(), 0))
            except GetTimeoutError:
                raise self._lost(shard, f"has not answered for {seconds:g} s") from None

    def _result(self, shard: int) -> Any:
        """A call may take any time, as a save does, so long as every shard shows signs of life."""
        timeout = self._caller.timeout
        if self._method == "ping":
            return self._within(timeout)
        while True:
            with suppress(GetTimeoutError):
                return self._get(shard, timeout / 4)
            for other in self._calls:  # one may have been restarted, and would answer a ping
                with suppress(GetTimeoutError):
                    self._get(other, 0)
            everyone = dict.fromkeys(range(len(self._actors.handles)), ())
            Round(self._actors, self._caller, "ping", everyone)._within(timeout / 2)

    def __iter__(self) -> Iterator[Any]:
        return (self._result(shard) for shard in self._calls)

    def results(self) -> list[Any]:
        return list(self)
