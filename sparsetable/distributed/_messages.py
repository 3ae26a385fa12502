"""What a table's handles and its shards say to each other.

Every write goes to every shard with its handle's next number, and a shard does each number once.

A step takes one round of calls if its sender can prove, from the `Terms`, that no shard will refuse
it. Everything that the shards must agree on goes through a *hold* instead: a handle stops new
writes on every shard, and waits until those that some shard has done are done by all. Under it, it
saves, changes settings or terms, or asks each shard about a step before any takes it.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from sparsetable._bounds import Evicted
from sparsetable._settings import Settings
from sparsetable._store.base import Gradient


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
    hold: int  # which of the handle's holds the call is part of, or 0
    timeout: float


class Magnitudes(NamedTuple):
    """Bounds on the elements of a table."""

    values: float
    states: float


class Terms(NamedTuple):
    """What a handle may assume of every shard. They change only under a hold."""

    version: str  # of the settings
    ceiling: Magnitudes | None  # None: nothing is known


@dataclass
class Contribution:
    """One trainer's part of a step, for one shard."""

    gradient: Gradient
    trainer: int | None
    optimizer: Settings | None  # the sender's, whose rate may have changed
    terms: Terms
    proven: bool  # under these terms, no shard can overflow
    report: bool  # whether the sender wants the evicted rows


class Reply(NamedTuple):
    """The outcome of a write."""

    result: Any
    evicted: Evicted | None
    step: int
    magnitudes: Magnitudes


class Failed(NamedTuple):
    """An error as a result, so that the caller hears out the other shards before it raises."""

    error: Exception


class Unfinished(Enum):
    STAGED = auto()  # the shard keeps the contribution, and wants a decision under a hold
    STRANGER = auto()  # the handle must join first: it is new, or the table was restored


class Standing(NamedTuple):
    """Where a held shard stands."""

    terms: Terms
    done: dict[str, int]  # each handle's last write, unless all shards refused it
    settings: Settings
    magnitudes: Magnitudes


class Size(NamedTuple):
    rows: int
    nbytes: int
    capacity: int
    removals: int
    step: int
