"""A batch of many features, in any of the forms that a collection takes, as arrays on the host."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sparsetable._arrays import as_shaped
from sparsetable._checks import reworded
from sparsetable._keys import are_keys
from sparsetable._lists import as_lists
from sparsetable._store import CPU
from sparsetable._store.base import Array
from sparsetable.keys import as_keys, batch_shape
from sparsetable.lod import LoDTensor

ToKeys = Callable[[Any], Array]
_Input = tuple[Array, Array | None, Array | None]  # keys, offsets and weights


class Inputs(NamedTuple):
    """What `kernels.Features` copies and checks."""

    inputs: list[_Input]
    blocks: Array | None
    samples: int


def is_keyed_jagged(batch: Any) -> bool:
    """Whether it acts like TorchRec's KeyedJaggedTensor."""
    return hasattr(batch, "keys") and (hasattr(batch, "offsets") or hasattr(batch, "lengths"))


def as_inputs(
    batch: Any,
    names: tuple[str, ...],
    order: Array,
    dtype: np.dtype[Any],
    to_keys: ToKeys = as_keys,
) -> Inputs:
    """The features `names`. In an array, those are the columns `order`."""
    if isinstance(batch, Mapping):
        return _from_columns(batch, batch, names, dtype, to_keys)
    if hasattr(batch, "columns"):
        present = tuple(getattr(batch, "column_names", batch.columns))
        _positions(names, present)  # two columns of one name would be read as bags of two
        return _from_columns(batch, present, names, dtype, to_keys)
    if is_keyed_jagged(batch):
        return _from_keyed_jagged(batch, names, dtype, to_keys)
    keys = to_keys(batch)
    if keys.ndim != 2 or keys.shape[1] != len(names):
        raise ValueError(
            f"an array of keys needs the shape (samples, {len(names)}), with a column for each "
            f"feature, got {keys.shape}. Or pass a dict, a data frame or a KeyedJaggedTensor."
        )
    return Inputs([(np.ascontiguousarray(keys.T)[..., None], None, None)], order, len(keys))


def _require_all(names: Sequence[str], present: Any) -> None:
    if absent := [name for name in names if name not in present]:
        more = f" and {len(absent) - 1} more" if len(absent) > 1 else ""
        raise KeyError(
            f"the batch lacks the feature {absent[0]!r}{more}; it has {list(present)[:50]}"
        )


def _from_columns(
    batch: Any, present: Any, names: tuple[str, ...], dtype: np.dtype[Any], to_keys: ToKeys
) -> Inputs:
    _require_all(names, present)
    inputs, first = [], None
    for name in names:
        try:
            keys, offsets, _ = one = _as_input(batch[name], dtype, to_keys)
        except (OverflowError, TypeError, ValueError) as error:
            raise reworded(error, f"in the feature {name!r}") from None
        samples = len(keys) if offsets is None else len(offsets) - 1
        if samples != (first := samples if first is None else first):
            raise ValueError(
                f"the feature {name!r} has {samples:,} samples, but {names[0]!r} has {first:,}. "
                "Offsets have one entry more than there are samples."
            )
        inputs.append(one)
    return Inputs(inputs, None, first or 0)


def _as_input(value: Any, dtype: np.dtype[Any], to_keys: ToKeys) -> _Input:
    offsets = weights = None
    if isinstance(value, tuple):
        if len(value) not in (2, 3):
            raise ValueError("a tuple must be (keys, offsets) or (keys, offsets, weights)")
        value, offsets, weights = (*value, None)[:3]
    elif isinstance(value, LoDTensor):
        if len(value._levels) != 1:
            raise ValueError(f"a LoDTensor must have 1 level of offsets, got {len(value._levels)}")
        data, offsets = value.data, value._levels[0]
        value = data.reshape(-1) if data.shape[1:] == (1,) else data
    elif not hasattr(value, "strides") or value.dtype == object:
        value, offsets = _flattened(value)
    keys = value if are_keys(value) else to_keys(value)
    if weights is not None:
        weights = _as_weights(weights, dtype, keys)
    if offsets is not None:
        return keys, _as_offsets(offsets, keys, to_keys), weights
    if not 1 <= keys.ndim <= 2:
        raise ValueError(
            f"keys must have the shape (samples,) or (samples, length), got {keys.shape}"
        )
    return keys if keys.ndim == 2 else keys[:, None], None, weights


def _flattened(value: Any) -> tuple[Any, Any]:
    """Keys and offsets, if it holds lists."""
    if getattr(value, "is_nested", False):  # torch's jagged tensor
        if not hasattr(value, "lengths") or value.lengths() is not None:
            raise ValueError("a nested tensor must be contiguous, with layout=torch.jagged")
        return value.values(), value.offsets()
    if isinstance(value, list):
        if value and hasattr(value[0], "__torch_function__") and value[0].ndim:
            raise TypeError(
                "a list of tensors may be bags, or a tuple that a DataLoader made into a list. "
                "Pass tuple(value) for keys and offsets, or torch.stack(value) for bags."
            )
        batch_shape(value, "keys")
    if hasattr(value, "__torch_function__") or (lists := as_lists(value)) is None:
        return value, None
    if len(lists.nulls):
        raise TypeError(
            f"row {lists.nulls[0]} is null; give a sample that has no keys an empty list"
        )
    return lists.values, lists.offsets


def _as_weights(weights: Any, dtype: np.dtype[Any], keys: Array) -> Array:
    return np.require(
        as_shaped(CPU, weights, dtype, keys.shape, "weights"), requirements=["C", "A"]
    )


def _as_offsets(given: Any, keys: Array, to_keys: ToKeys) -> Array:
    """Their values are checked as they are copied."""
    try:
        offsets = to_keys(given)
    except (TypeError, OverflowError):
        raise ValueError("offsets must be integers") from None
    if keys.ndim != 1 or offsets.ndim != 1 or not len(offsets):
        raise ValueError(
            f"keys and offsets must be flat, with at least one offset; got the shapes {keys.shape} "
            f"and {offsets.shape}"
        )
    return offsets


@lru_cache(64)
def _positions(names: tuple[str, ...], present: tuple[str, ...]) -> Array:
    places = {name: at for at, name in enumerate(present)}
    _require_all(names, places)
    for at, name in enumerate(present):
        if places[name] != at and name in names:
            raise ValueError(f"the batch has the feature {name!r} twice")
    return np.array([places[name] for name in names], np.int64)


def keyed_jagged_parts(
    batch: Any, to_keys: ToKeys
) -> tuple[tuple[str, ...], Array, Array, Any, int]:
    """Its names, keys, offsets and weights, and the number of samples."""
    if hasattr(batch, "variable_stride_per_key") and batch.variable_stride_per_key():
        raise ValueError(
            "a KeyedJaggedTensor with a stride for each key is not supported; give every feature "
            "a bag for each sample"
        )
    present, keys = tuple(batch.keys()), to_keys(batch.values())
    if hasattr(batch, "offsets"):
        offsets = _as_offsets(batch.offsets(), keys, to_keys)
    else:
        offsets = np.concatenate([[0], np.cumsum(to_keys(batch.lengths()))])
    samples, extra = divmod(len(offsets) - 1, len(present) or 1)
    if extra:
        raise ValueError(f"{len(offsets) - 1:,} bags do not divide among {len(present)} features")
    weights = batch.weights_or_none() if hasattr(batch, "weights_or_none") else None
    return present, keys, offsets, weights, samples


def _from_keyed_jagged(
    batch: Any, names: tuple[str, ...], dtype: np.dtype[Any], to_keys: ToKeys
) -> Inputs:
    present, keys, offsets, weights, samples = keyed_jagged_parts(batch, to_keys)
    weights = None if weights is None else _as_weights(weights, dtype, keys)
    return Inputs([(keys, offsets, weights)], _positions(names, present), samples)
