"""Dividing ids and rows among shards, and putting them together again."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np

from sparsetable._arrays import check_indices
from sparsetable._checks import instance_of, short_list, whole_number
from sparsetable._store import device_of, get_device, on_its_device
from sparsetable._store.base import Array, Device
from sparsetable.keys import as_keys
from sparsetable.ops.dense import take
from sparsetable.selected_rows import SelectedRows, joined
from sparsetable.table import SparseTable

_MAX_SHARDS = 2**16


def _by_shard(device: Device, owners: Array, shards: int) -> list[Array]:
    """The positions that each shard owns, in order."""
    xp = device.xp
    order = xp.argsort(owners.astype(np.uint16), kind="stable")  # a radix sort, at 16 bits
    ends = xp.cumsum(xp.bincount(owners, minlength=shards)).tolist()
    return list(xp.split(order, ends[:-1]))


@on_its_device
def split_ids(ids: Any, shards: int) -> list[Array]:
    """For each shard, the distinct ids with id % shards equal to its number, sorted."""
    device, shards = device_of(ids), whole_number("shards", shards, 1, _MAX_SHARDS)
    distinct = device.xp.sort(device.distinct(as_keys(ids, device, "ids").reshape(-1))[0])
    return [distinct[positions] for positions in _by_shard(device, distinct % shards, shards)]


def merge_ids(ids: Any, parts: Iterable[Any], rows: Iterable[Any]) -> Array:
    """The row of each of `ids`, where rows[s][i] is the row of the id parts[s][i].

    As in `lookup_table`, a last axis of 1 in `ids` becomes the row.
    """
    parts, rows = short_list("parts", parts, _MAX_SHARDS), short_list("rows", rows, _MAX_SHARDS)
    if len(parts) != len(rows) or not parts:
        raise ValueError(f"each part needs its rows; got {len(parts)} parts and {len(rows)} rows")
    pieces = [
        SelectedRows(as_keys(part, device_of(value), "parts").reshape(-1), value)
        for part, value in zip(parts, rows, strict=True)
    ]
    known = joined([piece for piece in pieces if len(piece)] or pieces[:1])
    return _rows_of(known, as_keys(ids, get_device(known.device), "ids"))


@on_its_device
def _rows_of(known: SelectedRows, ids: Array) -> Array:
    device = get_device(known.device)
    positions = SparseTable((), dtype=np.int64, device=known.device)
    positions[known.rows] = device.xp.arange(len(known))
    shape = ids.shape[:-1] if ids.ndim > 1 and ids.shape[-1] == 1 else ids.shape
    merged = take(device, known.value, positions[ids.reshape(-1)])
    return merged.reshape(shape + merged.shape[1:])


@on_its_device
def split_selected_rows(x: SelectedRows, height_sections: Iterable[int]) -> list[SelectedRows]:
    """Divide `x` into consecutive sections of these heights. Each one's rows count from 0."""
    device = get_device(instance_of("x", x, SelectedRows).device)
    heights = short_list("height_sections", height_sections, _MAX_SHARDS)
    heights = [whole_number("a height section", height) for height in heights]
    whole_number("the number of height_sections", len(heights), 1)
    starts = [0, *accumulate(heights)]
    total = whole_number("the sum of height_sections", starts.pop())
    check_indices(x.rows, total, "row", "height_sections")
    owners = device.xp.searchsorted(device.asarray(starts), x.rows, side="right") - 1
    return [
        SelectedRows(x.rows[at] - start, take(device, x.value, at), height)
        for at, start, height in zip(
            _by_shard(device, owners, len(heights)), starts, heights, strict=True
        )
    ]
