"""Checks of a ShardedTable's own arguments."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from sparsetable._checks import instance_of, real_number, whole_number
from sparsetable._store.base import MAX_ROWS
from sparsetable.distributed._routing import MAX_SHARDS

_Result = TypeVar("_Result")


def as_text(name: str, value: Any) -> str:
    if not instance_of(name, value, str):
        raise ValueError(f"{name} must not be empty")
    return str(value)


def as_list(name: str, values: Any, check: Callable[[str, Any], _Result]) -> list[_Result] | None:
    if values is None:
        return None
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list with an entry for each shard, got {values!r}")
    return [check(f"each of {name}", value) for value in values]


def shard_count(shards: int | None, **lists: Sequence[Any] | None) -> int:
    lengths = {name: len(values) for name, values in lists.items() if values is not None}
    shards = next(iter(lengths.values()), 2) if shards is None else shards
    shards = whole_number("shards", shards, 1, MAX_SHARDS)
    for name, length in lengths.items():
        if length != shards:
            raise ValueError(f"{name} needs an entry for each of the {shards} shards, got {length}")
    return shards


def as_max_rows(max_rows: int | None, shards: int) -> int | None:
    if max_rows is None:
        return None
    return whole_number(f"max_rows, for {shards} shards,", max_rows, shards, shards * MAX_ROWS)


def as_timeout(timeout: float) -> float:
    if (seconds := real_number("timeout", timeout)) <= 0:
        raise ValueError(f"timeout must be above 0 seconds, got {timeout}")
    return seconds


def as_trainer_id(trainer_id: int, trainers: int | None) -> int:
    return whole_number("trainer_id", trainer_id, 0, (trainers or 2**63) - 1)
