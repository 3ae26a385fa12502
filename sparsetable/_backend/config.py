"""A table's settings and counters, and their stored form, which is JSON."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from sparsetable import init as initializers
from sparsetable import optim
from sparsetable._arrays import FLOATS, as_dtype, as_quantization, as_row_shape
from sparsetable._checks import one_of, whole_number
from sparsetable._paths import Url, as_url, local_path
from sparsetable._store.base import MAX_COUNT, MAX_STEP, Column, Device, Layout, Quantization, Rule
from sparsetable._store.overflow import TAME_RATIO, is_tame, largest_finite
from sparsetable.init import Initializer
from sparsetable.keys import as_key
from sparsetable.optim import Optimizer

Settings: TypeAlias = dict[str, Any]

MISSING = ("init", "zeros", "error")
LIMITS = {"admit_after", "max_rows"}  # the settings whose assignment may evict
# Keys that wait for admission have no row: only their usage is kept.
WAITING = Layout((0,), np.dtype(np.uint8), counted=True)
_PLAIN_FIELDS = ("seed", "missing", "padding_key", "admit_after", "max_rows", "evict")
_UNSTORED = ("returns_evicted", "cache_rows", "spill")
_CONVERTIBLE = [*map(str, FLOATS), *Quantization]
_SERVING = {"optimizer": None, "admit_after": 1, "max_rows": None, "returns_evicted": False}
_TALLIES = ("admitted", "evicted", "writes", "clock")
_KINDS = {
    name: getattr(module, name)
    for module in (initializers, optim)
    for name in module.__all__
    if name not in ("Initializer", "Optimizer")
}


@dataclass(frozen=True)
class TableConfig:
    """All of a table's settings, checked. From `init` to `evict` is for an EmbeddingTable."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    init: Initializer | None = None
    seed: int = 0
    padding_key: int | None = None
    missing: str = "error"
    optimizer: Optimizer | None = None  # from `for_table`. Its rates are changed in place
    admit_after: int = 1
    max_rows: int | None = None
    evict: str = "lru"
    quantization: Quantization | None = None  # `dtype` may name it, and is then float32
    # These belong to one table in one place, and are not stored.
    returns_evicted: bool = False  # whether writes return the evicted rows
    cache_rows: int | None = None
    spill: Path | None = None

    def __post_init__(self) -> None:
        if (quantization := as_quantization(self.dtype)) is not None:
            object.__setattr__(self, "quantization", quantization)
            object.__setattr__(self, "dtype", np.dtype(np.float32))
        if self.quantization and (self.optimizer or self.admit_after != 1 or self.max_rows):
            self.require_unquantized()
        checked: Settings = {"shape": as_row_shape(self.shape), "dtype": as_dtype(self.dtype)}
        if self.init is not None:
            checked |= self._checked_for_learning(self.init, checked["dtype"])
        if self.cache_rows is not None or self.spill is not None:
            checked |= as_tiers(self.cache_rows, self.spill)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def _checked_for_learning(self, init: Initializer, dtype: np.dtype[Any]) -> Settings:
        if dtype not in FLOATS:
            raise TypeError(
                f"an EmbeddingTable's dtype must be one of {', '.join(map(str, FLOATS))}; "
                f"got {dtype}. A SparseTable holds the others."
            )
        if not init.first_values(0).largest <= largest_finite(dtype):
            raise ValueError(f"{init} gives values that {dtype} cannot hold")
        padding_key, max_rows = self.padding_key, self.max_rows
        return {
            "seed": whole_number("seed", self.seed, 0, 2**64 - 1),
            "padding_key": None if padding_key is None else as_key(padding_key, "padding_key"),
            "missing": one_of("missing", self.missing, MISSING),
            "admit_after": whole_number("admit_after", self.admit_after, 1, MAX_COUNT),
            "max_rows": None if max_rows is None else whole_number("max_rows", max_rows, 1),
            "evict": one_of("evict", self.evict, ("lru", "lfu")),
        }

    @property
    def kind(self) -> str:
        return "SparseTable" if self.init is None else "EmbeddingTable"

    @property
    def stored_dtype(self) -> np.dtype[Any] | Quantization:
        return self.quantization or self.dtype

    def require_unquantized(self) -> None:
        if self.quantization is not None:
            raise ValueError(
                f"a {self.quantization} table is read-only, and has no optimizer, bounds or usage; "
                'table.astype("float32") gives one that can be changed and trained'
            )

    def require_runs_on(self, device: Device) -> None:
        if self.quantization is not None and device.name != "cpu":
            raise ValueError(
                f"a {self.quantization} table can only be on the CPU, not on {device.name}. "
                'Quantize table.to("cpu"), and give a layer rows_device="cpu".'
            )

    def astype(self, dtype: Any) -> Self:
        """The config of this table in another dtype; itself if that is None or its own."""
        if dtype is None:
            return self
        quantization, target = as_quantization(dtype), None
        with suppress(TypeError):
            target = quantization or as_dtype(dtype)
        if str(target) == str(self.stored_dtype):
            return self
        if self.dtype not in FLOATS or str(target) not in _CONVERTIBLE:
            raise TypeError(
                f"a table converts only between {', '.join(_CONVERTIBLE)}; "
                f"got {self.stored_dtype} to {dtype!r}"
            )
        changes: Settings = {} if quantization is None else _SERVING
        return replace(self, dtype=dtype, quantization=None, **changes)

    @property
    def dim(self) -> int | tuple[int, ...]:
        return self.shape[0] if len(self.shape) == 1 else self.shape

    @cached_property
    def layout(self) -> Layout:
        first = None if self.init is None else self.init.first_values(self.seed)
        counted = first is not None and self.quantization is None
        return Layout(self.shape, self.dtype, first, self.padding_key, counted, self.quantization)

    @cached_property
    def state_columns(self) -> dict[str, Column]:
        return self.optimizer.state_columns(self.layout) if self.optimizer else {}

    @property
    def stores(self) -> dict[str, dict[str, Column]]:
        """The columns of the "rows", and of the keys that are "waiting" for admission."""
        rows = {**self.layout.columns, **self.state_columns}
        return {"rows": rows, "waiting": WAITING.columns} if self.layout.learns else {"rows": rows}

    def succeeding(self, other: Self) -> Self:
        """A copy to replace `other`, with the unstored fields of that and its own optimizer."""
        own = {name: getattr(other, name) for name in _UNSTORED}
        if self.optimizer is None and all(getattr(self, name) == own[name] for name in own):
            return self
        optimizer = self.optimizer and self.optimizer.for_table()
        if any(getattr(self, name) != own[name] for name in own):
            return replace(self, optimizer=optimizer, **own)
        twin = object.__new__(type(self))  # checking it again would slow the copy of a small table
        vars(twin).update(vars(self), optimizer=optimizer)
        return twin


class Counters(NamedTuple):
    """What a table has counted, beside its rows' usage."""

    step: int = 0
    optimizer_from: int = 0  # the step at which the optimizer's own count starts
    extreme_betas: bool = False  # whether float16 rows took a step of Adam that was not tame
    admitted: int = 0
    evicted: int = 0
    writes: int = 0  # since LFU last halved the counts
    clock: int = 0  # ticks since the last step, times 2**32

    def tallies(self) -> dict[str, Any]:
        """Those that each part of a table counts for itself."""
        return {name: getattr(self, name) for name in _TALLIES}

    @staticmethod
    def total(parts: Sequence["Counters"]) -> "Counters":
        sums: Settings = {name: sum(getattr(part, name) for part in parts) for name in _TALLIES}
        return parts[0]._replace(**sums)


def next_rule(
    config: TableConfig, optimizer: Optimizer | None, step: int, counters: Counters
) -> tuple[Rule, Counters]:
    """The rule of the step after `step`, by `optimizer` if one is given; and the counters then."""
    if optimizer is None:
        optimizer = config.optimizer
    elif not optimizer.keeps_state_of(config.optimizer):
        raise ValueError(f"{optimizer} keeps other state than the table's {config.optimizer}")
    if optimizer is None or config.quantization is not None:
        config.require_unquantized()
        raise RuntimeError(
            "this table has no optimizer; give it one, such as "
            "table.optimizer = sparsetable.optim.Adagrad(lr=0.05)"
        )
    if step == MAX_STEP:
        raise OverflowError(f"a table takes at most {MAX_STEP:,} steps; copy its rows to a new one")
    rule = optimizer.rule(step + 1 - counters.optimizer_from)
    if rule.formula != "adam" or config.dtype != np.float16 or counters.extreme_betas:
        return rule, counters
    if is_tame(rule):
        return rule._replace(ratio_limit=TAME_RATIO), counters
    return rule, counters._replace(extreme_betas=True)


def as_tiers(cache_rows: Any, spill: Any, on_cpu: bool = False) -> Settings:
    """`cache_rows` and `spill`, checked, as fields of a config."""
    if cache_rows is None and spill is not None:
        raise ValueError("spill needs cache_rows=, the number of rows to keep in memory")
    if cache_rows is not None and spill is None and on_cpu:
        raise ValueError(
            "cache_rows needs spill=, a folder on a fast local disk for the other rows. "
            "Only a table on a GPU can keep them in host memory."
        )
    if spill is not None:
        if not isinstance(spill, str | PathLike) or spill == "":
            raise TypeError(f"spill must be the path of a folder, got {spill!r}")
        if url := as_url(spill):
            raise ValueError(f"spill must be a folder on a local disk, not the URL {Url(url)}")
        spill = local_path(spill)
    rows = None if cache_rows is None else whole_number("cache_rows", cache_rows, 1)
    return {"cache_rows": rows, "spill": spill}


def checked_kind(name: str, value: Any, base: type) -> Any:
    """Only the library's own classes will do: a kernel cannot run a subclass's code."""
    kinds = [kind for kind in _KINDS.values() if issubclass(kind, base)]
    if type(value) not in kinds:
        calls = ", ".join(f"{kind.__name__}(...)" for kind in kinds)
        raise TypeError(f"{name} must be made by {base.__module__}: {calls}; got {value!r}")
    return value


def as_optimizer(given: Any) -> Optimizer | None:
    """A table's own copy of the caller's."""
    return None if given is None else checked_kind("optimizer", given, Optimizer).for_table()


def to_settings(config: TableConfig, counters: Counters) -> Settings:
    dtype = config.stored_dtype.name
    settings = {"kind": config.kind, "shape": list(config.shape), "dtype": dtype}
    if config.init is None:
        return settings
    return {
        **settings,
        "optimizer": _describe(config.optimizer),
        "init": _describe(config.init),
        **{name: getattr(config, name) for name in _PLAIN_FIELDS},
        "step": counters.step,
        "optimizer_from": counters.optimizer_from,
        "counters": counters.tallies(),
        **({"wild_betas": True} if counters.extreme_betas else {}),
    }


def from_settings(settings: Settings) -> tuple[TableConfig, Counters]:
    """It checks them as a constructor would, since they may come from a damaged file."""
    if settings["kind"] == "SparseTable":
        return TableConfig(settings["shape"], settings["dtype"]), Counters()
    config = TableConfig(
        settings["shape"],
        settings["dtype"],
        checked_kind("init", _rebuild(settings["init"]), Initializer),
        optimizer=as_optimizer(_rebuild(settings["optimizer"])),
        **{name: settings[name] for name in _PLAIN_FIELDS},
    )
    step = whole_number("step", settings["step"], 0, MAX_STEP)
    return config, Counters(
        step,
        whole_number("optimizer_from", settings["optimizer_from"], 0, step),
        bool(settings.get("wild_betas")),
        *(whole_number(name, settings["counters"][name]) for name in _TALLIES),
    )


def _describe(value: Initializer | Optimizer | None) -> Settings | None:
    if value is None:
        return None
    given = {field.name: getattr(value, field.name) for field in fields(value)}
    listed = {name: list(v) if isinstance(v, tuple) else v for name, v in given.items()}
    return {"kind": type(value).__name__, **listed}


def _rebuild(settings: Settings | None) -> Any:
    if settings is None:
        return None
    return _KINDS[settings["kind"]](**{name: v for name, v in settings.items() if name != "kind"})
