"""What a table's handles and its shards say to each other.

Every write goes to every shard with its handle's next number, and a shard does each number once.
So it does each call that is made under a lease.

A step takes one round of calls if its sender can prove, from the `Assumptions`, that no shard will
refuse it. Everything that the shards must agree on goes through a *lease* instead: a handle stops
new writes on every shard, and waits until those that some shard has done are done by all. Under it,
it saves, changes settings or assumptions, or asks each shard about a step before any takes it.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from sparsetable._backend.interface import Outcome
from sparsetable._backend.snapshot import Snapshot
from sparsetable._store.base import Gradient
from sparsetable.optim import Optimizer


class ShardLostError(RuntimeError):
    """A shard has died or does not answer. `restore` brings all shards back to a checkpoint."""


class PartialWriteError(ShardLostError):
    """A write reached only some shards. `restore` undoes it; repeating it would not mend it."""


def lost_error(shard: str, what: str) -> ShardLostError:
    return ShardLostError(
        f"shard {shard!r} {what}. Call restore(path) to bring every shard back to a checkpoint."
    )


class Caller(NamedTuple):
    table: str  # an id that no later table of the same name has
    handle: str
    lease: int  # which of the handle's leases the call is part of, or 0
    timeout: float
    call: int = 0  # its number among the handle's calls, which a repeat of it has too


class Magnitudes(NamedTuple):
    """Bounds on the elements of a table."""

    values: float
    states: float


class Assumptions(NamedTuple):
    """What a handle may assume of every shard. They change only under a lease."""

    version: str  # of the settings
    ceiling: Magnitudes | None  # None: nothing is known


@dataclass
class Contribution:
    """One trainer's part of a step, for one shard."""

    gradient: Gradient
    trainer: int | None
    optimizer: Optimizer | None  # the sender's, whose rate may have changed
    assumptions: Assumptions
    proven: bool  # under these assumptions, no shard can overflow
    returns_evicted: bool  # whether the sender wants them


class Reply(NamedTuple):
    """A shard's answer to a write."""

    outcome: Outcome
    step: int
    magnitudes: Magnitudes


class Failed(NamedTuple):
    """An error as a result, so that the caller hears out the other shards before it raises."""

    error: Exception


class Unfinished(Enum):
    STAGED = auto()  # the shard keeps the contribution, and wants a decision under a lease
    UNREGISTERED = auto()  # the handle must join first: it is new, or the table was restored


class Status(NamedTuple):
    """A shard's answer to a lease."""

    assumptions: Assumptions
    done: dict[str, int]  # each handle's last write, unless all shards refused it
    settings: Snapshot  # without its rows
    magnitudes: Magnitudes


class Size(NamedTuple):
    rows: int
    removals: object
    step: int
