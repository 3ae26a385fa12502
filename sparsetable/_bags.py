"""Bags of keys: checking them, and sending their rows' gradient back to the keys."""

import math
import reprlib
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sparsetable._arrays import as_shaped
from sparsetable._backend.interface import Backend
from sparsetable._checks import one_of
from sparsetable._keys import are_keys, copy_offsets
from sparsetable._store.base import MODES, Array, Gradient, Layout
from sparsetable._store.cpu.runtime import kernels
from sparsetable.keys import as_keys, batch_shape

WEIGHTED_MAX = "weights go with mode 'sum' or 'mean', not with 'max'"
_new_tuple = tuple.__new__  # a NamedTuple's own constructor takes twice as long


class Bags(NamedTuple):
    keys: Array  # flat
    offsets: Array
    mode: str
    weights: Array | None
    shape: tuple[int, ...]  # of the result, without the row's


def as_bags(
    backend: Backend, keys: Array, offsets: Any, mode: str, weights: Any, has_last: bool = True
) -> Bags:
    device = backend.device
    if type(mode) is not str or mode not in MODES:
        one_of("mode", mode, MODES)
    if offsets is not None:
        if keys.ndim != 1:
            raise ValueError(f"with offsets, keys must be flat, got shape {keys.shape}")
        offsets = as_offsets(offsets, "offsets", len(keys), "len(keys)", has_last)
        shape: tuple[int, ...] = (len(offsets) - 1,)
    elif keys.ndim:
        shape = batch_shape(keys, "keys")[:-1]  # empty bags count too
        offsets = device.xp.arange(math.prod(shape) + 1) * keys.shape[-1]
    else:
        raise ValueError("one key is no bag; pass a list of keys, or use lookup")
    if weights is not None:
        if mode == "max":
            raise ValueError(WEIGHTED_MAX)
        weights = as_shaped(
            device, weights, backend.config.layout.read_dtype, keys.shape, "weights"
        )
        weights = weights.flatten()
    flat = keys if keys.ndim == 1 else keys.reshape(-1)
    return _new_tuple(Bags, (flat, device.asarray(offsets), mode, weights, shape))


def as_offsets(given: Any, name: str, end: int, counted: str, has_last: bool = True) -> Array:
    """A checked copy on the host, where no other thread has it. `counted` says what `end` is."""
    try:
        given = given if are_keys(given) else as_keys(given, name=name)
    except (TypeError, OverflowError):
        raise ValueError(f"{name} must be integers, got {reprlib.repr(given)}") from None
    offsets, is_in_order = copy_offsets(given, end, has_last)
    if is_in_order and given.ndim == 1:
        return offsets
    if given.ndim != 1 or not offsets.size:
        raise ValueError(f"{name} must be a flat list that starts at 0, got shape {given.shape}")
    if offsets[0] != 0 or offsets[-1] != end:
        raise ValueError(
            f"{name} must start at 0 and end at {counted}, {end}; got {offsets[0]} and "
            f"{offsets[-1]}. It has one entry more than the groups that it marks."
        )
    at = (offsets[1:] < offsets[:-1]).argmax()
    raise ValueError(
        f"{name} must never fall, got {offsets[at]} then {offsets[at + 1]} at position {at}"
    )


def pool_with_winners(backend: Backend, bags: Bags, missing: str) -> tuple[Array, Array]:
    """Each bag's maximum, and the position that each element is from: -1 in an empty bag."""
    winners = backend.device.xp.full(
        (len(bags.offsets) - 1, backend.config.layout.width), -1, np.int64
    )
    return backend.pool(bags.keys, bags.offsets, "max", None, missing, winners), winners


def missing_in_step(missing: str) -> str:
    """A step makes absent rows, so they raise no error in it."""
    return "zeros" if missing == "zeros" else "init"


def winners_for_step(backend: Backend, bags: Bags) -> Array:
    """Where each maximum is from now."""
    return pool_with_winners(backend, bags, missing_in_step(backend.config.missing))[1]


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


def kernel_feature(
    table: int, column: int, width: int, mode: str, padding_key: int | None
) -> tuple[int, ...]:
    """A Feature of joint/bags.pxi."""
    return table, column, width, MODES.index(mode), padding_key is not None, padding_key or 0


@lru_cache(256)
def _lone_feature(width: int, mode: str, padding_key: int | None) -> Array:
    return np.array([kernel_feature(0, 0, width, mode, padding_key)], np.int64)


def summed_bag_gradient(layout: Layout, bags: Bags, rows: Array) -> Gradient | None:
    """`bag_gradient` on the CPU, summed by one thread; or None if the step should do that."""
    feature = _lone_feature(layout.width, bags.mode, layout.padding_key)
    inputs = [(bags.keys, bags.offsets, bags.weights)]
    features = kernels.Features(feature, layout.read_dtype, inputs, None, len(bags.offsets) - 1)
    return kernels.sum_by_table(features, rows)[0]


def bag_totals(backend: Backend, bags: Bags, numbers: Array) -> Array:
    """What "mean" divides each bag by: its weights' sum, or its count, without padding."""
    xp, weights, padding_key = backend.device.xp, bags.weights, backend.config.layout.padding_key
    if padding_key is not None:
        weights = xp.where(bags.keys == padding_key, 0, 1 if weights is None else weights)
    if weights is None:
        return xp.diff(bags.offsets)
    return backend.device.bincount(numbers, weights, len(bags.offsets) - 1)
