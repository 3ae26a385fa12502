"""The layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import has_torch_function_unary

from sparsetable._arrays import as_tensor
from sparsetable._checks import instance_of, one_of
from sparsetable._store.base import MODES
from sparsetable.embedding import EmbeddingTable
from sparsetable.keys import as_keys
from sparsetable.table import SparseTable
from sparsetable.torch import _functions, _operators, _state, _state_dicts
from sparsetable.torch._anchor import Anchor, all_of, first_value
from sparsetable.torch._bridge import active, to_keys, uncompiled
from sparsetable.torch._private import is_jit_tracing
from sparsetable.torch._replicas import note_forward
from sparsetable.torch._training import RuleSource

# What nn.Embedding takes and a table has no use for; and what it takes and a table cannot do.
_IGNORED = ("sparse", "norm_type")
_UNSUPPORTED = ("max_norm", "scale_grad_by_freq")
_NO_WEIGHT = (
    "a sparsetable layer has no weight. Read and write rows with layer.table[keys], choose first "
    "values with init=, and tie layers with Embedding(table=other.table)."
)


class TableModule(nn.Module):
    """What Embedding and EmbeddingBag share: a table, as a part of a model."""

    _parameters: dict[str, Any]

    def __init__(
        self,
        *dim: Any,
        table: EmbeddingTable | None = None,
        device: Any = None,
        rows_device: Any = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if table is not None and (dim or settings or (device is not None and rows_device is None)):
            raise TypeError("give table= or the arguments for a new table, not both")
        device = torch.get_default_device() if device is None else torch.device(device)
        if table is None:
            place = (
                ("cpu" if device.type == "meta" else device) if rows_device is None else rows_device
            )
            table, source = _new_table(dim, settings | {"device": place}), RuleSource.LAYER
        else:
            table, source = instance_of("table", table, EmbeddingTable), RuleSource.TABLE
            if rows_device is not None:
                _move_rows(table, rows_device)
        source = RuleSource.NONE if table.optimizer is None else source
        rows_stay = rows_device is not None or _stays(table)
        data = first_value(table).to(device if rows_stay or device.type == "meta" else None)
        # Not by register_parameter, which Accelerate patches to make a copy.
        self._parameters["anchor"] = Anchor.of(table, data, _learns(table), source.value, rows_stay)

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
    def anchor(self) -> Anchor:
        """The parameter that stands for the rows. Its `grad` is theirs."""
        return self._parameters["anchor"]  # type: ignore[no-any-return]

    @property
    def table(self) -> EmbeddingTable:
        """The table that holds the rows. After assigning another, make a new optimizer."""
        return self.anchor.table

    @table.setter
    def table(self, table: EmbeddingTable) -> None:
        old = self.anchor
        if instance_of("table", table, EmbeddingTable) is old.table:
            return
        source = RuleSource.NONE if table.optimizer is None else RuleSource.TABLE
        rows_stay = old.rows_stay or _stays(table)
        data = first_value(table).to(old.device if rows_stay else None, old.dtype)
        learns = old.requires_grad and _learns(table)
        if old.lineage is None:
            anchor = Anchor.of(table, data, learns, source.value, rows_stay)
        else:  # an average that shares its source's rows may be frozen without them
            anchor, old.lineage = Anchor.create(table, data, learns, source), None
            anchor.rows_stay = rows_stay
        self._parameters["anchor"] = anchor

    @property
    def embedding_dim(self) -> int | tuple[int, ...]:
        """The width of a row, or its shape."""
        return self.table.dim

    @property
    def padding_idx(self) -> int | None:
        """The key that reads as zeros and never trains, if there is one."""
        return self.table.padding_key

    def reset_parameters(self) -> None:
        """Empty the table, and draw a new seed for its first values."""
        _state.reset(self.table, _new_seed())
        for anchor in all_of(self.table):
            anchor.note_load()

    def extra_repr(self) -> str:
        """The table, for printing a model."""
        return repr(self.table)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(_NO_WEIGHT)
        if _state.is_entry(name) and name not in dir(self):
            return _state_dicts.Entry()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" or (name == "anchor" and not isinstance(value, Anchor)):
            raise AttributeError(_NO_WEIGHT)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to`, `half` and the like call. Rows keep their dtype; results take the new one."""
        anchor = self.anchor
        data = fn(torch.zeros_like(anchor)).zero_()
        if data.device != anchor.device and not anchor.rows_stay:
            _move_rows(self.table, data.device)
        elif data.is_cpu and data.is_shared() and self._trains_here():  # type: ignore[no-untyped-call]
            raise RuntimeError(
                "share_memory() cannot share a table's rows: each process would train its own "
                "copy. Use DistributedDataParallel or a ShardedTable; or, only to read the rows, "
                "freeze the module first with requires_grad_(False)."
            )
        if (data.device, data.dtype) != (anchor.device, anchor.dtype):
            anchor = anchor.converted(data)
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
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + "anchor"]
        _state_dicts.add_table(self.anchor, destination, prefix)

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
        state_dict.pop(prefix + "anchor", None)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, True, missing, unexpected, error_msgs
        )
        names = [key.removeprefix(prefix) for key in unexpected]
        entries = {name: state_dict[prefix + name] for name in names if _state.is_entry(name)}
        missing_keys += [key for key in missing if key != prefix + "anchor"]
        unexpected_keys += [prefix + name for name in names if name not in entries]
        _state_dicts.load_table(self.anchor, entries, prefix, missing_keys, error_msgs)
        if self.anchor.is_meta and entries and local_metadata.get("assign_to_params_buffers"):
            device = next(iter(entries.values())).device
            self._apply(lambda t: torch.empty_like(t, device=device) if t.is_meta else t, False)


class Embedding(TableModule):
    """nn.Embedding for any 64-bit keys, with no vocabulary.

    Takes EmbeddingTable's arguments, as in `Embedding(64)`, or an existing `table=`. The torch
    optimizer that holds its parameter trains it; with `optimizer=`, a SparseOptimizer does.
    `padding_idx` is another name for `padding_key`, and `seed=None` draws from torch's generator.
    `rows_device="cpu"` keeps the rows there when the model moves.
    """

    def forward(self, input: Any) -> Tensor:
        """The rows of the keys in `input`, which may have any shape."""
        if type(input) is not Tensor and _is_jagged(input):
            return self._jagged(input)
        anchor = self._parameters["anchor"]
        if is_dynamo_compiling() and isinstance(input, Tensor):
            return _operators.lookup(*_operands(anchor), input)  # type: ignore[no-any-return]
        return _lookup(anchor, input)

    def _jagged(self, input: Any) -> Tensor:
        keys, offsets, lengths = input.values(), input.offsets(), input.lengths()
        if lengths is None:
            rows = Embedding.forward(self, keys)
        else:  # the values between the sequences are no keys
            used = _used_positions(offsets[:-1], lengths)
            some = Embedding.forward(self, keys[used])
            rows = some.new_zeros((len(keys), *some.shape[1:])).index_copy(0, used, some)
        return torch.nested.nested_tensor_from_jagged(rows, offsets, lengths)


class EmbeddingBag(TableModule):
    """nn.EmbeddingBag for any 64-bit keys. It takes Embedding's arguments, and these.

    Args:
        mode: "mean", "sum" or "max".
        include_last_offset: whether `offsets` ends with the number of keys.
    """

    def __init__(
        self, *dim: Any, mode: str = "mean", include_last_offset: bool = False, **settings: Any
    ) -> None:
        one_of("mode", mode, MODES)
        super().__init__(*dim, **settings)
        self.mode, self.include_last_offset = mode, include_last_offset

    def extra_repr(self) -> str:
        """The table and the mode, for printing a model."""
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Tensor:
        """A row for each bag: each row of a 2-D `input`, or the flat keys from each offset on."""
        has_last, weights = self.include_last_offset, per_sample_weights
        if type(input) is not Tensor and _is_jagged(input):
            if offsets is not None or input.lengths() is not None:
                raise ValueError("a nested input must be contiguous, and takes no offsets")
            input, offsets, has_last = input.values(), input.offsets(), True
            weights = weights.values() if _is_jagged(weights) else weights
        return pool_bags(self._parameters["anchor"], input, offsets, has_last, self.mode, weights)


def pool_bags(
    anchor: Anchor, input: Any, offsets: Any, has_last: bool, mode: str, weights: Any
) -> Tensor:
    bags = input, offsets, has_last, mode, weights
    learns = isinstance(weights, Tensor) and weights.requires_grad and torch.is_grad_enabled()
    if is_dynamo_compiling() and all(
        each is None or isinstance(each, Tensor) for each in (input, offsets, weights)
    ):
        return _operators.pool(*_operands(anchor), *bags, learns)[0]  # type: ignore[no-any-return]
    return _pool(anchor, bags, weights if learns else None)


def _operands(anchor: Anchor) -> tuple[Any, ...]:
    learns = torch.is_grad_enabled() and anchor.requires_grad
    return anchor, anchor.handle, anchor.row_shape, learns


def is_learning(anchors: Sequence[Anchor], input: Any) -> bool:
    """Check an eager call, and tell whether it must prepare for a backward pass."""
    input = input[0] if type(input) is tuple and input else input  # a feature's keys and offsets
    if is_jit_tracing() or (has_torch_function_unary(input) and _is_traced(input)):
        _operators.refuse_export()
    for anchor in anchors:
        if type(anchor) is not Anchor:
            raise TypeError("a table's parameter cannot be replaced, as by torch.func or FSDP")
        if anchor.lineage is not None or anchor.exported is not None:
            anchor.check()
    for anchor in anchors if torch.is_grad_enabled() else ():
        if anchor.requires_grad:
            note_forward()
            return True
    return False


def _is_traced(input: Any) -> bool:
    return isinstance(input, torch.fx.Proxy) or get_proxy_mode() is not None


@uncompiled
def _lookup(anchor: Anchor, input: Any) -> Tensor:
    learns, backend = is_learning((anchor,), input), anchor.table._backend
    with active(device := backend.device):
        keys = to_keys(input, device)
        if learns:
            return as_result(anchor, _functions.learning_lookup(anchor, backend, keys))
        return as_result(anchor, _functions.lookup(backend, keys))


@uncompiled
def _pool(anchor: Anchor, arguments: tuple[Any, ...], learned: Tensor | None) -> Tensor:
    learns, backend = is_learning((anchor,), arguments[0]), anchor.table._backend
    with active(backend.device):
        bags = _functions.to_bags(backend, *arguments)
        if learns or learned is not None:
            return as_result(anchor, _functions.learning_pool(anchor, learned, backend, bags))
        return as_result(anchor, _functions.pool(backend, bags)[0])


def as_result(anchor: Anchor, rows: Tensor) -> Tensor:
    is_alike = rows.dtype is anchor.dtype and not anchor.rows_stay
    return rows if is_alike else rows.to(anchor.device, anchor.dtype)


def _is_jagged(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.jagged


def _used_positions(starts: Tensor, lengths: Tensor) -> Tensor:
    shifts = (starts - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
    return (shifts + torch.arange(len(shifts), device=shifts.device)).unique()  # type: ignore[no-untyped-call, no-any-return]


def _learns(table: EmbeddingTable) -> bool:
    return table._backend.config.layout.learns


def _new_seed() -> int:
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def _stays(table: EmbeddingTable) -> bool:
    """Whether its rows stay where they are when the model moves."""
    return table._backend.is_shared or table.cache_rows is not None


def _new_table(dim: tuple[Any, ...], settings: dict[str, Any]) -> EmbeddingTable:
    dim += tuple(settings.pop(name) for name in ("dim", "embedding_dim") if name in settings)
    if len(dim) != 1 or "num_embeddings" in settings:
        raise TypeError(
            "give the width of a row and no number of rows, which grows by itself, as in "
            "Embedding(64); or an existing table="
        )
    if isinstance(dim[0], SparseTable):  # its keys would be taken for a row's shape
        raise TypeError("give an existing table by name, as in Embedding(table=table)")
    for name in _UNSUPPORTED:
        if settings.pop(name, None):
            raise TypeError(f"{name} is not supported; use the optimizer's weight_decay or Adagrad")
    if "padding_idx" in settings and "padding_key" not in settings:
        settings["padding_key"] = settings.pop("padding_idx")
    if settings.get("seed") is None:
        settings["seed"] = _new_seed()
    if settings.get("dtype") is None:
        settings["dtype"] = torch.get_default_dtype()
    return EmbeddingTable(*dim, **{name: v for name, v in settings.items() if name not in _IGNORED})


def _move_rows(table: EmbeddingTable, device: Any) -> None:
    if str(device) != table.device:
        if any(anchor.pending is not None for anchor in all_of(table)):
            raise RuntimeError("step or zero_grad before moving a table to another device")
        table.move(device)
