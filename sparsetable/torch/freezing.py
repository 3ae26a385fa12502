"""A copy of a model in which each table is a few of torch's buffers."""

import copy
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import nn

from sparsetable._backend.conversion import converted
from sparsetable._backend.interface import frozen_together
from sparsetable._checks import instance_of, reworded
from sparsetable._store import CPU
from sparsetable._store.base import Array, matrix
from sparsetable._store.signals import uninterrupted
from sparsetable.embedding import EmbeddingTable
from sparsetable.torch import _plain
from sparsetable.torch._anchor import Anchor
from sparsetable.torch._bridge import to_tensor
from sparsetable.torch._private import FORWARD_HOOKS
from sparsetable.torch._wrappers import first_layers, layers_of, unwrapped
from sparsetable.torch.collection import EmbeddingBagCollection
from sparsetable.torch.modules import Embedding, EmbeddingBag, TableModule

_FORWARDS: dict[Any, Any] = {
    Embedding.forward: _plain.embedding,
    EmbeddingBag.forward: _plain.embedding_bag,
    EmbeddingBagCollection.forward: _plain.collection,
}
_KEPT = ("embedding_dim", "padding_idx")  # properties of the layers


def freeze(model: nn.Module, *, missing: str | None = None, dtype: Any = None) -> Any:
    """A copy of `model` made only of torch's own modules, buffers and operators.

    torch.export, AOTInductor and ONNX take it, and whatever runs it needs no sparsetable. Its
    layers are called as before, with tensors. Their rows no longer change.

    Args:
        model: any module, or one layer.
        missing: unseen keys read as zeros in the copy. Unless they do in every table, pass "zeros"
            to accept that.
        dtype: store the rows as `astype(dtype)` would, such as "qint8". None keeps each table's.
    """
    model = unwrapped(instance_of("model", model, nn.Module))
    if missing not in (None, "zeros"):
        raise ValueError(
            f'missing must be "zeros", as a frozen layer has no other; got {missing!r}'
        )
    for layer in layers_of(model).values():
        layer.anchor.check()
    layers, tables = first_layers(model), dict[int, nn.Module]()
    for path, layer in layers.items():
        if missing is None and layer.table.missing != "zeros":
            raise ValueError(
                f"{_named(path)} has missing={layer.table.missing!r}, but unseen keys read as "
                'zeros in a frozen layer. Pass missing="zeros" to accept that.'
            )
    with frozen_together(layer.table._backend for layer in layers.values()), uninterrupted():
        for path, layer in layers.items():
            try:
                tables[id(layer.table)] = _as_buffers(layer.table, dtype).to(layer.anchor.device)
            except (OverflowError, ValueError) as error:
                raise reworded(error, f"in {_named(path)}") from None
    # deepcopy puts these in the layers' places, and so never reaches a table.
    stand_ins = {
        id(module): (module, nn.Module())
        for module in model.modules()
        if isinstance(module, TableModule | EmbeddingBagCollection)
    }
    memo: dict[int, Any] = {key: plain for key, (_, plain) in stand_ins.items()}
    for module, plain in stand_ins.values():
        _imitate(module, plain, memo)
        if isinstance(module, TableModule):
            plain.table = tables[id(module.table)]
            plain.register_buffer("like", torch.zeros_like(module.anchor), persistent=False)
        else:
            _imitate_collection(module, plain)
    return copy.deepcopy(model, memo)


def _named(path: str) -> str:
    return f"the layer {path!r}" if path else "the layer"


def _imitate(layer: nn.Module, plain: Any, memo: dict[int, Any]) -> None:
    if type(layer).forward not in _FORWARDS:
        raise TypeError(
            f"{type(layer).__name__} overrides a sparsetable layer's forward, which freeze cannot "
            "copy. Make it an nn.Module that holds the layer and calls it."
        )
    added = [name for name in vars(layer) if not name.startswith("_")]  # as by a subclass
    added += [n for n, p in layer.named_parameters(recurse=False) if not isinstance(p, Anchor)]
    for name in *_KEPT, *FORWARD_HOOKS, *added:
        if hasattr(layer, name):
            setattr(plain, name, copy.deepcopy(getattr(layer, name), memo))
    for name, buffer in layer.named_buffers(recurse=False):
        plain.register_buffer(name, copy.deepcopy(buffer, memo))
    for name, child in layer.named_children():
        plain.add_module(name, copy.deepcopy(child, memo))
    plain.forward = _plain.Method(_FORWARDS[type(layer).forward], plain)


def _imitate_collection(layer: EmbeddingBagCollection, plain: Any) -> None:
    pooling = layer.tables.pooling()
    paths = {
        id(child.table): name for name, child in layer.named_children() if hasattr(child, "table")
    }
    path_of = {
        feature.table: paths[id(layer.tables[feature.table_name])] for feature in pooling.in_order
    }
    plain.features = {f.name: (path_of[f.table], f.mode, f.columns) for f in pooling.in_order}
    plain.widest, plain.split = path_of[pooling.widest], _plain.Method(_plain.split, plain)


def _as_buffers(table: EmbeddingTable, dtype: Any) -> nn.Module:
    """A module with the keys sorted into buckets, their rows in that order, and a row of zeros."""
    snapshot = converted(table._backend.snapshot(state=False), dtype)
    section, layout = snapshot.sections["rows"], snapshot.config.layout
    keys = section.arrays(["keys"], CPU)["keys"]
    order, starts = _buckets(keys)
    slots = np.empty_like(order)
    slots[order] = np.arange(len(order))
    shape, stored_dtype, _ = section.columns["values"]
    rows, at = matrix(np.zeros((len(keys) + 1, *shape), stored_dtype)), 0
    for chunk in section.chunks(["values"]):
        values = matrix(CPU.asarray(chunk["values"]))
        rows[slots[at : at + len(values)]], at = values, at + len(values)
    # A search reads this far past the last row's key, and takes its number of steps from that.
    reach = 2 ** int(max(np.diff(starts).max() - 1, 0)).bit_length()
    sorted_keys = np.concatenate([keys[order], np.zeros(reach, np.int64)])
    buffers = {"starts": starts, "sorted_keys": sorted_keys, "rows": rows}
    if layout.quantization is not None:
        buffers |= _split_codes(rows, layout.quantization.bits)
    module: Any = nn.Module()
    for name in "starts", "sorted_keys", "rows", "grids", "code_pairs":
        module.register_buffer(name, to_tensor(buffers[name]) if name in buffers else None)
    module.row_shape, module.width = layout.shape, layout.width
    module.padding_key = layout.padding_key
    return module  # type: ignore[no-any-return]


def _buckets(keys: Array) -> tuple[Array, Array]:
    """The order of the keys by their remainder and then by value, and where each bucket starts."""
    # A prime, so that ids which step by a round number still spread out.
    size = next(n for n in count(len(keys) // 2 + 2) if (n % np.arange(2, int(n**0.5) + 1)).all())
    buckets = keys % size
    starts = np.concatenate([[0], np.bincount(buckets, minlength=size).cumsum()])
    return np.lexsort([keys, buckets]), starts


def _split_codes(rows: Array, bits: int) -> dict[str, Array]:
    codes, grids = rows[:, :-8].copy(), rows[:, -8:].copy().view(np.float32)
    if bits == 8:
        return {"rows": codes.view(np.int8), "grids": grids}
    byte = np.arange(256, dtype=np.uint8).view(np.int8)
    return {"rows": codes, "grids": grids, "code_pairs": np.stack([byte << 4 >> 4, byte >> 4], 1)}
