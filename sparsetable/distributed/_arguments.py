"""Checks of a ShardedTable's own arguments."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, TypeVar

from sparsetable._backend.routing import MAX_SHARDS
from sparsetable._checks import instance_of, real_number, whole_number

_Result = TypeVar("_Result")
_MAX_TRAINERS = 2**16
_MAX_SECONDS = 10**9


def as_text(name: str, value: Any) -> str:
    if not instance_of(name, value, str):
        raise ValueError(f"{name} must not be empty")
    return str(value)


def as_list(name: str, values: Any, check: Callable[[str, Any], _Result]) -> list[_Result] | None:
    if values is None:
        return None
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list with an entry for each shard, got {values!r}")
    values = list(islice(values, MAX_SHARDS + 1))
    if not 0 < len(values) <= MAX_SHARDS:
        raise ValueError(f"{name} must have from 1 to {MAX_SHARDS:,} entries, one for each shard")
    return [check(f"each of {name}", value) for value in values]


def shard_count(shards: int | None, **lists: Sequence[Any] | None) -> int:
    lengths = {name: len(values) for name, values in lists.items() if values is not None}
    shards = next(iter(lengths.values()), 2) if shards is None else shards
    shards = whole_number("shards", shards, 1, MAX_SHARDS)
    for name, length in lengths.items():
        if length != shards:
            raise ValueError(f"{name} needs an entry for each of the {shards} shards, got {length}")
    return shards


def as_timeout(timeout: float) -> float:
    if not 0 < (seconds := real_number("timeout", timeout)) <= _MAX_SECONDS:
        raise ValueError(f"timeout must be above 0 and at most {_MAX_SECONDS:,} s, got {timeout}")
    return seconds


def as_trainers(trainers: int | None) -> int | None:
    return None if trainers is None else whole_number("trainers", trainers, 1, _MAX_TRAINERS)


def as_trainer_id(trainer_id: int, trainers: int | None) -> int:
    return whole_number("trainer_id", trainer_id, 0, (trainers or 2**63) - 1)
