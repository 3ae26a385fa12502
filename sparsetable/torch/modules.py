"""The layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from sparsetable._arrays import as_tensor
from sparsetable._bags import as_bags
from sparsetable._checks import instance_of, one_of
from sparsetable._store import CPU
from sparsetable._store.base import Array, Device
from sparsetable.embedding import EmbeddingTable
from sparsetable.keys import as_keys
from sparsetable.torch import _state
from sparsetable.torch._anchor import Anchor
from sparsetable.torch._bridge import active, uncompiled
from sparsetable.torch._functions import learning_lookup, learning_pool, lookup, pool

# What nn.Embedding takes and a table has no use for; and what it takes and a table cannot do.
_IGNORED = ("sparse", "norm_type")
_UNSUPPORTED = ("max_norm", "scale_grad_by_freq")
_INDEX_DTYPES = (torch.int64, torch.int32)


class TableModule(nn.Module):
    """What Embedding and EmbeddingBag share: a table, as a part of a model."""

    anchor: Anchor
    _parameters: dict[str, Any]  # forward finds the anchor here, quicker than by its attribute

    def __init__(self, *dim: Any, table: EmbeddingTable | None = None, **settings: Any) -> None:
        super().__init__()
        if table is None:
            table = _new_table(dim, settings)
        elif dim or settings:
            raise TypeError("give table= or the arguments for a new table, not both")
        self.anchor = Anchor.of(instance_of("table", table, EmbeddingTable))

    @classmethod
    def from_pretrained(cls, keys: Any, rows: Any, *, freeze: bool = True, **settings: Any) -> Self:
        """A module in which `keys` have `rows`. As in torch, it is frozen unless told otherwise."""
        device, rows = as_tensor(rows, "rows")
        keys = as_keys(keys)
        if keys.shape != rows.shape[:1] or rows.ndim < 2:
            raise ValueError(
                f"give flat keys and a row for each, got shapes {keys.shape} and {rows.shape}"
            )
        module = cls(rows.shape[1:], **{"dtype": rows.dtype, "device": device.name, **settings})
        module.table.set(keys, rows)
        return module.requires_grad_(not freeze)

    @property
    def table(self) -> EmbeddingTable:
        """The table that holds the rows. After assigning another, make a new SparseOptimizer."""
        return self.anchor.table

    @table.setter
    def table(self, table: EmbeddingTable) -> None:
        data = self.anchor.data.to(instance_of("table", table, EmbeddingTable).device, copy=True)
        old, self.anchor = self.anchor, Anchor.of(table, data, self.anchor.requires_grad)
        self.anchor.is_lent |= old.lineage is not None and self.anchor.requires_grad

    @property
    def embedding_dim(self) -> int | tuple[int, ...]:
        """The width of a row, or its shape."""
        return self.table.dim

    @property
    def padding_idx(self) -> int | None:
        """The key that reads as zeros and never trains, if there is one."""
        return self.table.padding_key

    def extra_repr(self) -> str:
        """The table, for printing a model."""
        return repr(self.table)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to`, `half` and the like call. Rows keep their dtype; results take the new one."""
        anchor = self.anchor
        data = fn(anchor.data.clone())
        if data.device != anchor.device:
            if anchor.pending is not None:
                raise RuntimeError("step or zero_grad before moving a table to another device")
            self.table.move(data.device)
        elif data.is_cpu and data.is_shared() and self._trains_here():  # type: ignore[no-untyped-call]
            raise RuntimeError(
                "share_memory() cannot share a table's rows: each process would train its own "
                "copy. Use DistributedDataParallel or a ShardedTable; or, only to read the rows, "
                "freeze the module first with requires_grad_(False)."
            )
        if (data.device, data.dtype) != (anchor.device, anchor.dtype):
            anchor.convert(data)
        self._parameters["anchor"] = None  # while torch converts what a subclass added
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]
        finally:
            self._parameters["anchor"] = anchor

    def _trains_here(self) -> bool:
        return self.anchor.requires_grad and not self.table._backend.is_shared

    def _replicate_for_data_parallel(self) -> Self:
        raise RuntimeError("nn.DataParallel cannot copy a table; use DistributedDataParallel")

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self.anchor.check_lineage()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + "anchor"]
        destination.update({prefix + name: v for name, v in _state.to_entries(self.table).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # Torch runs the hooks, loads what a subclass added, and reports the rest, which is ours.
        missing: list[str] = []
        unexpected: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, True, missing, unexpected, error_msgs
        )
        names = [key.removeprefix(prefix) for key in unexpected]
        entries = {name: state_dict[prefix + name] for name in names if _state.is_entry(name)}
        missing_keys += [key for key in missing if key != prefix + "anchor"]
        unexpected_keys += [prefix + name for name in names if name not in entries]
        if not entries:
            missing_keys.append(prefix + _state.SETTINGS)
            return
        try:
            _state.load_entries(self.table, entries)
            if self.anchor.lineage is not None:
                self.anchor.lineage.restart(self.anchor._version)
        except KeyError as error:
            error_msgs.append(f'the table at "{prefix}" cannot be loaded: it lacks {error}')
        except (TypeError, ValueError) as error:
            error_msgs.append(f'the table at "{prefix}" cannot be loaded: {error}')


class Embedding(TableModule):
    """nn.Embedding for any 64-bit keys, with no vocabulary. Train it with SparseOptimizer.

    Takes EmbeddingTable's arguments, as in `Embedding(64, optimizer=...)`, or an existing `table=`.
    `padding_idx` is another name for `padding_key`, and `seed=None` draws from torch's generator.
    """

    @uncompiled
    def forward(self, input: Any) -> Tensor:
        """The rows of the keys in `input`, which may have any shape."""
        if _is_jagged(input):
            rows = Embedding.forward(self, input.values())
            return torch.nested.nested_tensor_from_jagged(rows, input.offsets(), input.lengths())
        anchor = self._parameters["anchor"]
        with active(device := anchor.table._backend.device):
            keys = _keys_of(input, device)
            if anchor.is_learning():
                return _as_dtype_of(anchor, learning_lookup(anchor, keys))
            return _as_dtype_of(anchor, lookup(anchor.table, keys))


class EmbeddingBag(TableModule):
    """nn.EmbeddingBag for any 64-bit keys. It takes Embedding's arguments, and these.

    Args:
        mode: "mean", "sum" or "max".
        include_last_offset: whether `offsets` ends with the number of keys.
    """

    def __init__(
        self, *dim: Any, mode: str = "mean", include_last_offset: bool = False, **settings: Any
    ) -> None:
        one_of("mode", mode, ("sum", "mean", "max"))
        super().__init__(*dim, **settings)
        self.mode, self.include_last_offset = mode, include_last_offset

    def extra_repr(self) -> str:
        """The table and the mode, for printing a model."""
        return f"{super().extra_repr()}, mode={self.mode!r}"

    @uncompiled
    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Tensor:
        """A row for each bag: each row of a 2-D `input`, or the flat keys from each offset on."""
        anchor = self._parameters["anchor"]
        with active(anchor.table._backend.device):
            return self._pooled(anchor, input, offsets, per_sample_weights)

    def _pooled(self, anchor: Anchor, input: Any, offsets: Any, weights: Any) -> Tensor:
        device = anchor.table._backend.device
        if _is_jagged(input):
            if offsets is not None or input.lengths() is not None:
                raise ValueError("a nested input must be contiguous, and takes no offsets")
            keys, offsets = as_keys(input.values(), device), input.offsets()
            weights = weights.values() if _is_jagged(weights) else weights
        else:
            keys = _keys_of(input, device)
            offsets = self._closed(offsets, keys)
        bags = as_bags(anchor.table._backend, keys, offsets, self.mode, weights)
        learned = weights if isinstance(weights, Tensor) and weights.requires_grad else None
        if anchor.is_learning() or (learned is not None and torch.is_grad_enabled()):
            return _as_dtype_of(anchor, learning_pool(anchor, learned, bags))
        return _as_dtype_of(anchor, pool(anchor.table, bags))

    def _closed(self, offsets: Any, keys: Array) -> Array | None:
        """Torch's offsets as a table's, which always have the last."""
        if offsets is None and keys.ndim == 1:
            raise ValueError("a 1-D input needs offsets, where each bag starts; or make it 2-D")
        if offsets is None:
            return None
        offsets = _keys_of(offsets, CPU, "offsets")
        if self.include_last_offset:
            return offsets
        if offsets.ndim != 1:
            raise ValueError(f"offsets must be flat, got shape {offsets.shape}")
        closed = np.empty_like(offsets, shape=len(offsets) + 1)
        closed[:-1], closed[-1] = offsets, keys.size
        return closed


def _new_table(dim: tuple[Any, ...], settings: dict[str, Any]) -> EmbeddingTable:
    dim += tuple(settings.pop(name) for name in ("dim", "embedding_dim") if name in settings)
    if len(dim) != 1 or "num_embeddings" in settings:
        raise TypeError(
            "give the width of a row and no number of rows, which grows by itself, as in "
            "Embedding(64); or an existing table="
        )
    for name in _UNSUPPORTED:
        if settings.pop(name, None):
            raise TypeError(f"{name} is not supported; use the optimizer's weight_decay or Adagrad")
    if "padding_idx" in settings and "padding_key" not in settings:
        settings["padding_key"] = settings.pop("padding_idx")
    if settings.get("seed") is None:
        settings["seed"] = int(torch.randint(2**63 - 1, (), device="cpu"))
    defaults = {"dtype": torch.get_default_dtype(), "device": torch.get_default_device()}
    settings |= {name: value for name, value in defaults.items() if settings.get(name) is None}
    return EmbeddingTable(*dim, **{name: v for name, v in settings.items() if name not in _IGNORED})


def _keys_of(input: Any, device: Device, name: str = "keys") -> Array:
    if torch._C._get_tracing_state():
        raise RuntimeError("a trace would take these rows for constants; trace the later layers")
    is_plain = type(input) is Tensor and input.dtype in _INDEX_DTYPES and input.is_cpu
    return as_keys(input.numpy() if is_plain else input, device, name)


def _is_jagged(value: Any) -> bool:
    return type(value) is not Tensor and getattr(value, "layout", None) is torch.jagged


def _as_dtype_of(anchor: Anchor, rows: Tensor) -> Tensor:
    return rows if rows.dtype is anchor.dtype else rows.to(anchor.dtype)
