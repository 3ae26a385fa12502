"""What a frozen layer computes, in operators that torch.export, AOTInductor and ONNX all take.

A frozen layer is a bare nn.Module with buffers, whose `forward` is one of these functions. A pickle
of it carries this file's text, as that of a torch.fx module carries its code. So this file imports
nothing of sparsetable.
"""

import inspect
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class Method(partial[Any]):
    """A function of this file, bound to a module."""

    def __reduce__(self) -> tuple[Any, ...]:
        source = globals().get("SOURCE") or inspect.getsource(sys.modules[__name__])
        call = f"exec(SOURCE, globals()) or Method({self.func.__name__}, module)"
        return eval, (call, {"__name__": "frozen", "SOURCE": source, "module": self.args[0]})


def _as_integers(input: Any, name: str) -> Tensor:
    if not isinstance(input, Tensor) or input.is_floating_point() or input.dtype == torch.bool:
        got = input.dtype if isinstance(input, Tensor) else type(input).__name__
        raise TypeError(f"a frozen layer's {name} must be a tensor of integers, got {got}")
    return input.long()


def _find(table: Any, keys: Tensor) -> Tensor:
    """Each key's slot; or the one after the last, which has zeros.

    Keys are sorted within buckets, so a few steps of bisection do. ONNX has no searchsorted.
    """
    bucket = keys % (table.starts.shape[0] - 1)
    slot, end = table.starts[bucket], table.starts[bucket + 1]
    reach = int(table.sorted_keys.shape[0] - table.rows.shape[0])
    for power in reversed(range(reach.bit_length())):
        further = slot + 2**power
        slot = torch.where((further < end) & (table.sorted_keys[further] <= keys), further, slot)
    return torch.where(table.sorted_keys[slot] == keys, slot, table.rows.shape[0] - 1)


def _read(table: Any, keys: Tensor) -> Tensor:
    """Flat rows, in the dtype that they are summed in."""
    slots = _find(table, keys)
    rows = functional.embedding(slots, table.rows)
    if table.grids is None:
        return rows if rows.dtype == torch.float64 else rows.float()
    if table.code_pairs is not None:
        rows = functional.embedding(rows.long(), table.code_pairs).flatten(-2)[..., : table.width]
    grids = functional.embedding(slots, table.grids)
    return rows.float() * grids[..., :1] + grids[..., 1:]


def _pool(table: Any, keys: Any, offsets: Any, weights: Any, mode: str) -> Tensor:
    """A flat row for each bag. `offsets` has no last entry; without it, a bag is the last axis."""
    keys = _as_integers(keys, "keys")
    if keys.ndim != 1 if offsets is not None else keys.ndim < 2:
        raise ValueError(f"give flat keys with offsets, or 2-D keys without; got {keys.ndim}-D")
    if weights is not None and (mode == "max" or weights.shape != keys.shape):
        raise ValueError("weights must have the shape of the keys, and mode 'sum' or 'mean'")
    rows = _read(table, keys)
    if offsets is None:
        reduce = _reduce_last_axis
    else:
        starts = keys.new_zeros(keys.shape[0] + 1).scatter_add(0, offsets, torch.ones_like(offsets))
        reduce = partial(_reduce_bags, starts.cumsum(0)[:-1] - 1, offsets.shape[0])
    shares = (torch.ones_like(keys) if weights is None else weights).to(rows.dtype)[..., None]
    if table.padding_key is not None:
        shares = shares.masked_fill(keys[..., None] == table.padding_key, 0)
    if mode == "max":
        pooled = reduce(rows.masked_fill(shares == 0, -torch.inf), "amax")
    else:
        pooled = reduce(rows if weights is None else rows * shares, "sum")
    if mode == "sum":
        return pooled
    totals = reduce(shares, "sum")
    return (pooled / totals if mode == "mean" else pooled).masked_fill(totals == 0, 0)


def _reduce_last_axis(rows: Tensor, how: str) -> Tensor:
    return rows.amax(-2) if how == "amax" and rows.shape[-2] != 0 else rows.sum(-2)


def _reduce_bags(numbers: Tensor, bags: int, rows: Tensor, how: str) -> Tensor:
    """Not by embedding_bag, which ONNX runs as a loop over the bags."""
    start = rows.new_full((bags, rows.shape[1]), -torch.inf if how == "amax" else 0)
    return start.scatter_reduce(0, numbers[:, None].expand_as(rows), rows, how)


def _as_result(layer: Any, rows: Tensor) -> Tensor:
    return rows.reshape((*rows.shape[:-1], *layer.table.row_shape)).to(layer.like.dtype)


def embedding(layer: Any, input: Tensor) -> Tensor:
    if getattr(input, "is_nested", False):
        rows, lengths = embedding(layer, input.values()), input.lengths()  # type: ignore[attr-defined]
        return torch.nested.nested_tensor_from_jagged(rows, input.offsets(), lengths)  # type: ignore[attr-defined]
    return _as_result(layer, _read(layer.table, _as_integers(input, "keys")))


def embedding_bag(
    layer: Any, input: Tensor, offsets: Any = None, per_sample_weights: Any = None
) -> Tensor:
    bags = _bags(input, offsets, per_sample_weights, layer.include_last_offset)
    return _as_result(layer, _pool(layer.table, *bags, layer.mode))


def _bags(keys: Any, offsets: Any, weights: Any, has_last: bool) -> tuple[Any, Any, Any]:
    if getattr(keys, "is_nested", False):
        if offsets is not None or keys.lengths() is not None:
            raise ValueError("a nested input must be contiguous, and takes no offsets")
        keys, offsets, has_last = keys.values(), keys.offsets(), True
        weights = weights.values() if getattr(weights, "is_nested", False) else weights
    if offsets is not None:
        offsets = _as_integers(offsets, "offsets")[: -1 if has_last else None]
    return keys, offsets, weights


def collection(layer: Any, batch: Any) -> Tensor:
    if isinstance(batch, Tensor) and batch.shape[1:] == (len(layer.features),):
        batch = {name: batch[:, column] for column, name in enumerate(layer.features)}
    elif hasattr(batch, "weights_or_none"):
        batch = _from_keyed_jagged(batch)
    elif not isinstance(batch, Mapping):
        raise TypeError(
            "a frozen collection takes a dict of tensors, a KeyedJaggedTensor, or a tensor of "
            f"shape (samples, {len(layer.features)}); got {getattr(batch, 'shape', type(batch))}"
        )
    parts = []
    for name, (path, mode, _) in layer.features.items():
        value = batch[name] if isinstance(batch[name], tuple) else (batch[name], None)
        keys, offsets, weights = _bags(value[0], value[1], (*value, None)[2], has_last=True)
        if offsets is None and _as_integers(keys, "keys").ndim == 1:
            keys, weights = keys[:, None], None if weights is None else weights[:, None]
        parts.append(_pool(getattr(layer, path).table, keys, offsets, weights, mode))
    return torch.cat(parts, 1).to(getattr(layer, layer.widest).like.dtype)


def _from_keyed_jagged(batch: Any) -> dict[str, tuple[Any, ...]]:
    names, offsets, weights = batch.keys(), batch.offsets(), batch.weights_or_none()
    samples, features = (offsets.shape[0] - 1) // len(names), {}
    for number, name in enumerate(names):
        own = offsets[number * samples : (number + 1) * samples + 1]
        span = slice(int(own[0]), int(own[-1]))
        features[name] = (
            batch.values()[span],
            own - own[0],
            None if weights is None else weights[span],
        )
    return features


def split(layer: Any, pooled: Tensor) -> dict[str, Tensor]:
    return {name: pooled[..., columns] for name, (_, _, columns) in layer.features.items()}
