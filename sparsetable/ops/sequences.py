"""Reordering sequences by time step, as a recurrent network reads them, and back."""

from dataclasses import dataclass

from sparsetable._arrays import as_tensor, check_indices
from sparsetable._checks import instance_of
from sparsetable._store import device_of, on_its_device
from sparsetable._store.base import Array
from sparsetable.keys import as_keys
from sparsetable.lod import LoDTensor
from sparsetable.ops.dense import take


@dataclass(eq=False)
class SequenceBatch:
    """Sequences by time step. `data` may be replaced by as many rows of another shape."""

    data: Array  # time step t is data[starts[t]:starts[t + 1]]
    starts: Array
    source_rows: Array  # where each row was in the LoDTensor
    order: Array  # the sequences, longest first, as they stand within each time step
    offsets: Array  # the LoDTensor's one level


@on_its_device
def sequence_to_batch(x: LoDTensor, *, reverse: bool = False) -> SequenceBatch:
    """The rows of a one-level LoDTensor by time step; with `reverse`, each sequence backwards."""
    if len(instance_of("x", x, LoDTensor)._levels) != 1:
        raise ValueError(f"x must have 1 level of offsets, got {len(x._levels)}")
    device = device_of(x.data)
    xp, offsets = device.xp, device.asarray(x._levels[0]).copy()
    lengths = xp.diff(offsets)
    order = xp.argsort(-lengths, kind="stable")
    running = len(lengths) - xp.cumsum(xp.bincount(lengths))[:-1]  # sequences at each time step
    starts = xp.concatenate([offsets[:1], xp.cumsum(running)])
    time = device.bag_numbers(starts, len(x.data))
    place = xp.arange(len(time)) - starts[time]
    rows = (offsets[order + 1] - 1)[place] - time if reverse else offsets[order][place] + time
    return SequenceBatch(take(device, x.data, rows), starts, rows, order, offsets)


def batch_to_sequence(batch: SequenceBatch) -> LoDTensor:
    """The inverse of `sequence_to_batch`."""
    device, data = as_tensor(instance_of("batch", batch, SequenceBatch).data, "batch.data")
    rows = as_keys(batch.source_rows, device, "source_rows")
    if rows.shape != (len(data),):
        raise ValueError(f"batch.data has {len(data)} rows, but source_rows has shape {rows.shape}")
    return _unbatched(data, rows, batch.offsets)


@on_its_device
def _unbatched(data: Array, rows: Array, offsets: Array) -> LoDTensor:
    device = device_of(data)
    check_indices(rows, len(data), "source row", "batch.data")
    inverse = device.xp.full(len(rows), -1)
    inverse[rows] = device.xp.arange(len(rows))
    if (inverse < 0).any():
        raise ValueError(f"source_rows must name each row once, but lacks {inverse.argmin()}")
    return LoDTensor(take(device, data, inverse), [offsets])
