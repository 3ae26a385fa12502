"""Bags of keys: checking them, and sending their rows' gradient back to the keys."""

import math
import reprlib
from typing import Any, NamedTuple

import numpy as np

from sparsetable._arrays import as_factor
from sparsetable._backend.interface import Backend
from sparsetable._checks import one_of
from sparsetable._store.base import Array, Gradient
from sparsetable.keys import as_keys, batch_shape


class Bags(NamedTuple):
    keys: Array  # flat
    offsets: Array
    mode: str
    weights: Array | None
    shape: tuple[int, ...]  # of the result, without the row's


def as_bags(backend: Backend, keys: Array, offsets: Any, mode: str, weights: Any) -> Bags:
    device = backend.device
    one_of("mode", mode, ("sum", "mean", "max"))
    if offsets is not None:
        if keys.ndim != 1:
            raise ValueError(f"with offsets, keys must be flat, got shape {keys.shape}")
        offsets = as_offsets(offsets, "offsets", len(keys), "len(keys)")
        shape: tuple[int, ...] = (len(offsets) - 1,)
    elif keys.ndim:
        shape = batch_shape(keys, "keys")[:-1]  # empty bags count too
        offsets = device.xp.arange(math.prod(shape) + 1) * keys.shape[-1]
    else:
        raise ValueError("one key is no bag; pass a list of keys, or use lookup")
    if weights is not None:
        if mode == "max":
            raise ValueError("weights go with mode 'sum' or 'mean', not with 'max'")
        weights = as_factor(
            device, weights, backend.config.layout.read_dtype, keys.shape, "weights"
        )
        weights = weights.flatten()
    return Bags(keys.reshape(-1), device.asarray(offsets), mode, weights, shape)


def as_offsets(given: Any, name: str, end: int, counted: str) -> Array:
    """A checked copy on the host, where no other thread has it. `counted` says what `end` is."""
    try:
        offsets = as_keys(given, name=name).copy()
    except (TypeError, OverflowError):
        raise ValueError(f"{name} must be integers, got {reprlib.repr(given)}") from None
    if offsets.ndim != 1 or not offsets.size:
        raise ValueError(f"{name} must be a flat list that starts at 0, got shape {offsets.shape}")
    if offsets[0] != 0 or offsets[-1] != end:
        raise ValueError(
            f"{name} must start at 0 and end at {counted}, {end}; got {offsets[0]} and "
            f"{offsets[-1]}. It has one entry more than the groups that it marks."
        )
    if (falls := offsets[1:] < offsets[:-1]).any():
        at = falls.argmax()
        raise ValueError(
            f"{name} must never fall, got {offsets[at]} then {offsets[at + 1]} at position {at}"
        )
    return offsets


def pool_with_winners(backend: Backend, bags: Bags, missing: str) -> tuple[Array, Array]:
    """Each bag's maximum, and the position that each element is from: -1 in an empty bag."""
    winners = backend.device.xp.full(
        (len(bags.offsets) - 1, backend.config.layout.width), -1, np.int64
    )
    return backend.pool(bags.keys, bags.offsets, "max", None, missing, winners), winners


def bag_gradient(backend: Backend, bags: Bags, rows: Array, winners: Array | None) -> Gradient:
    """The keys' gradient, from `rows` with one for each bag. Only "max" needs `winners`."""
    xp, width = backend.device.xp, backend.config.layout.width
    if winners is not None:
        terms = xp.zeros((len(bags.keys) + 1, width), rows.dtype)  # -1 lands in the extra row
        terms[winners, xp.arange(width)] = rows
        return Gradient(bags.keys, terms[:-1])
    numbers = backend.device.bag_numbers(bags.offsets, len(bags.keys))
    if bags.mode == "mean":
        totals = bag_totals(backend, bags, numbers).astype(rows.dtype)
        with np.errstate(over="ignore", invalid="ignore"):  # the step refuses what is not finite
            rows = rows / xp.where(totals == 0, np.inf, totals)[:, None]
    return Gradient(bags.keys, rows, numbers, bags.weights)


def bag_totals(backend: Backend, bags: Bags, numbers: Array) -> Array:
    """What "mean" divides each bag by: its weights' sum, or its count, without padding."""
    xp, weights, padding_key = backend.device.xp, bags.weights, backend.config.layout.padding_key
    if padding_key is not None:
        weights = xp.where(bags.keys == padding_key, 0, 1 if weights is None else weights)
    if weights is None:
        return xp.diff(bags.offsets)
    return backend.device.bincount(numbers, weights, len(bags.offsets) - 1)
