"""EmbeddingBagCollection: a layer over many features and their tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import Function
from torch.compiler import is_dynamo_compiling

from sparsetable._batches import keyed_jagged_parts
from sparsetable._checks import instance_of, reworded
from sparsetable._pooling import Pooling
from sparsetable._store import CPU
from sparsetable._store.base import Array
from sparsetable.collection import Feature, TableCollection
from sparsetable.embedding import EmbeddingTable
from sparsetable.hashing import hash_keys
from sparsetable.table import SparseTable
from sparsetable.torch._anchor import Anchor, receive_all
from sparsetable.torch._bridge import active, densified, to_keys, to_tensor, uncompiled
from sparsetable.torch._private import own_parameters
from sparsetable.torch.modules import Embedding, as_result, is_learning, pool_bags

_PLACES = ("device", "rows_device")  # the settings that also go with a table that exists


class EmbeddingBagCollection(nn.Module):
    """A TableCollection as a layer: all features in one call, with one node in the graph.

    Each table has a parameter of its own, and trains as that of an EmbeddingBag does.

    Args:
        tables: for each name, the width of a new table or an existing EmbeddingTable. A
            TableCollection brings its features too.
        features: as for a TableCollection.
        settings: Embedding's arguments, such as `optimizer=`, for the new tables. Each derives a
            seed of its own from `seed` and its name.
    """

    def __init__(
        self,
        tables: Mapping[str, Any],
        features: Mapping[str, Feature | str] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if not isinstance(tables, Mapping):
            raise TypeError(f"tables must be a dict of widths or tables by name, got {tables!r}")
        is_for_new = settings.keys() - _PLACES
        if settings.get("device") is not None and settings.get("rows_device") is None:
            is_for_new.add("device")  # alone, it moves no table
        if is_for_new and all(isinstance(table, EmbeddingTable) for table in tables.values()):
            raise TypeError(
                f"{', '.join(sorted(is_for_new))} is for new tables, and there are none"
            )
        self._layers = {name: _new_layer(name, table, settings) for name, table in tables.items()}
        for name, layer in self._layers.items():
            if hasattr(self, path := _path(name)):
                raise ValueError(f"the table {name!r} and another would both be named {path!r}")
            self.add_module(path, layer)
        if isinstance(tables, TableCollection) and features is None:
            self._use(tables)
        else:
            self._use(TableCollection(self._by_name(), features))

    def __setattr__(self, path: str, value: Any) -> None:
        """A layer that takes the place of a table's is pooled from then on."""
        for name in vars(self).get("_layers", ()) if path.startswith("table_") else ():
            if _path(name) == path:
                layers = self._layers | {name: instance_of(path, value, Embedding)}
                tables = {each: layer.table for each, layer in layers.items()}
                collection = TableCollection(tables, self._collection.features)
                self._layers = layers
                self._use(collection)
        super().__setattr__(path, value)

    def _by_name(self) -> dict[str, EmbeddingTable]:
        return {name: layer.table for name, layer in self._layers.items()}

    def _use(self, collection: TableCollection) -> None:
        self._collection = collection
        used = dict.fromkeys(feature.table for feature in collection.features.values())
        self._used = [own_parameters(self._layers[name]) for name in used]
        self._used_tables = [collection[name] for name in used]
        self._features = [
            (n, self._layers[f.table], f.mode) for n, f in collection.features.items()
        ]

    @property
    def tables(self) -> TableCollection:
        """The tables, by name. `Embedding(table=layer.tables[name])` is tied to this layer."""
        if (tables := self._by_name()) != dict(self._collection):  # a layer was given another
            self._use(TableCollection(tables, self._collection.features))
        return self._collection

    @property
    def embedding_dim(self) -> int:
        """The width of the result."""
        return self.tables.dim

    def split(self, pooled: Tensor) -> dict[str, Tensor]:
        """A view of each feature's columns in a result."""
        return self._collection.split(pooled)

    def extra_repr(self) -> str:
        """The features, for printing a model."""
        return f"features={list(self._collection.features)}"

    def forward(self, batch: Any) -> Tensor:
        """A row for each sample. `batch` has any form that a TableCollection takes."""
        if is_dynamo_compiling() and _is_of_tensors(batch, self._features):
            return self._by_feature(batch)
        return self._at_once(batch)

    @uncompiled
    def _at_once(self, batch: Any) -> Tensor:
        anchors = [parameters["anchor"] for parameters in self._used]
        learns = is_learning(
            anchors, next(iter(batch.values()), None) if type(batch) is dict else batch
        )
        if [anchor.table for anchor in anchors] != self._used_tables:
            self._use(self.tables)
        pooling = self._collection.pooling()
        with active(pooling.device):
            bags = pooling.bags(batch, _host_keys)
            if bags.weights is not None and (learned := _learned_weights(batch)):
                return self._with_weights(pooling, bags, learned)
            rows = _learning_pool(pooling, bags, *anchors) if learns else _pooled(pooling, bags)
        return as_result(anchors[pooling.widest], rows)

    def _with_weights(self, pooling: Pooling, bags: Any, learned: dict[str, Tensor]) -> Tensor:
        """Weights that learn take a call for each feature."""
        inputs = {}
        for number, feature in enumerate(pooling.features):
            _, own = pooling.own_bags(bags, number)
            inputs[feature.name] = own.keys, own.offsets, learned.get(feature.name, own.weights)
        return self._by_feature(inputs)

    def _by_feature(self, batch: Any) -> Tensor:
        """As so many EmbeddingBags, which the compiler knows."""
        parts = []
        for position, (name, layer, mode) in enumerate(self._features):
            value: Any = batch[:, position] if isinstance(batch, Tensor) else batch[name]
            keys, offsets, weights = _parts(value)
            if offsets is None and keys.ndim == 1:
                keys, weights = keys[:, None], None if weights is None else weights[:, None]
            rows = pool_bags(layer.anchor, keys, offsets, True, mode, weights)
            parts.append(rows.flatten(1) if rows.ndim > 1 else rows[:, None])
        return torch.cat(parts, 1)


def _path(name: str) -> str:
    """With a prefix, since a table may well be named "items" or "type"."""
    return f"table_{name}".replace(".", "_")


def _new_layer(name: str, table: Any, settings: dict[str, Any]) -> Embedding:
    try:
        if isinstance(table, SparseTable):
            table = instance_of("a layer's table", table, EmbeddingTable)
            if settings.get("rows_device") is None:
                return Embedding(table=table)
            return Embedding(table=table, **{n: settings[n] for n in _PLACES if n in settings})
        if (seed := settings.get("seed")) is not None:
            settings = settings | {"seed": int(hash_keys(name, salt=seed)) % 2**63}
        return Embedding(table, **settings)
    except (TypeError, ValueError) as error:
        raise reworded(error, f"in the table {name!r}") from None


def _host_keys(keys: Any) -> Array:
    return to_keys(keys, CPU)


def _pooled(pooling: Pooling, bags: Any) -> Tensor:
    rows = to_tensor(pooling.pool(bags))
    return rows if rows.is_cpu else rows.clone()  # record_stream protects only torch's memory


class Pool(Function):
    @staticmethod
    def forward(ctx: Any, pooling: Pooling, bags: Any, *anchors: Anchor) -> Tensor:
        pooling.keep(bags)
        rows = _pooled(pooling, bags)
        ctx.inputs = pooling, bags, pooling.winners(bags), anchors
        return rows

    @staticmethod
    @uncompiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pooling, bags, winners, anchors = ctx.inputs
        with active(device := pooling.device):
            rows = device.asarray(densified(grad))
            terms = pooling.gradients(bags, rows, winners)
        return None, None, *receive_all(anchors, terms, ctx.needs_input_grad[2:])


_learning_pool: Any = super(Function, Pool).apply


def _learned_weights(batch: Any) -> dict[str, Tensor]:
    """Each feature's weights, flat, where they need a gradient. The batch has been checked."""
    if not torch.is_grad_enabled():
        return {}
    if isinstance(batch, Mapping):
        given = {
            n: value[2] for n, value in batch.items() if isinstance(value, tuple) and value[2:]
        }
        return {n: w.flatten() for n, w in given.items() if getattr(w, "requires_grad", False)}
    names, _, offsets, weights, samples = keyed_jagged_parts(batch, _host_keys)
    if not getattr(weights, "requires_grad", False):
        return {}
    return {
        n: weights[offsets[i * samples] : offsets[(i + 1) * samples]] for i, n in enumerate(names)
    }


def _is_of_tensors(batch: Any, features: list[tuple[str, Embedding, str]]) -> bool:
    """Whether the compiler can take it apart. If not, the eager call names any fault in it."""
    if isinstance(batch, Tensor):
        return batch.ndim == 2 and batch.shape[1] == len(features)
    if not isinstance(batch, dict):
        return False
    samples = [_samples(batch.get(name), mode) for name, _, mode in features]
    return all(each is not None and each == samples[0] for each in samples)


def _parts(value: Any) -> Any:
    """A feature's keys, offsets and weights."""
    return (*value, None)[:3] if isinstance(value, tuple) else (value, None, None)


def _samples(value: Any, mode: str) -> int | None:
    """How many bags a feature has. None unless it is of plain tensors, in shapes that fit."""
    if isinstance(value, tuple) and len(value) not in (2, 3):
        return None
    keys, offsets, weights = _parts(value)
    if not isinstance(keys, Tensor) or keys.is_nested:
        return None
    if not all(part is None or isinstance(part, Tensor) for part in (offsets, weights)):
        return None
    if weights is not None and mode == "max":
        return None
    if offsets is None:
        return keys.shape[0] if keys.ndim in (1, 2) else None
    return offsets.shape[0] - 1 if keys.ndim == offsets.ndim == 1 else None
