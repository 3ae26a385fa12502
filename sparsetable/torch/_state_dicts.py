"""Tables in a model's state_dict: once for all the layers that share one, and never half loaded."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sparsetable.torch import _state
from sparsetable.torch._anchor import Anchor, all_of
from sparsetable.torch._state import SETTINGS
from sparsetable.torch._training import RuleSource

_IN_PARTS = "If the checkpoint is in several files, join their dicts and load that once."
_WITH_TABLES = ContextVar("with_tables", default=True)


class Export(NamedTuple):
    """Where a `settings` tensor came from."""

    anchor: ref[Anchor]
    prefix: str
    version: object
    names: list[str]
    added: dict[str, Tensor]  # entries that a LoadPlanner found in a checkpoint besides these


EXPORTS: Any = WeakIdKeyDictionary()
# For each table: torch's list of missing keys, which is one for a whole load_state_dict, and the
# entries that were loaded in that call.
_LOADS: Any = WeakIdKeyDictionary()


@contextmanager
def without_tables() -> Iterator[None]:
    """Inside this, state_dict and load_state_dict deal with the dense state alone."""
    token = _WITH_TABLES.set(False)
    try:
        yield
    finally:
        _WITH_TABLES.reset(token)


def add_table(anchor: Anchor, destination: dict[str, Any], prefix: str) -> None:
    if not _WITH_TABLES.get():
        return
    anchor.check()
    version = anchor.table._backend.version
    entries = _already_in(destination, anchor, version)
    if entries is None:
        more = {"follows_torch": True} if anchor.training.source is RuleSource.TORCH else {}
        entries = _state.to_entries(anchor.table, **more)
        entries[SETTINGS] = _watched(anchor, entries[SETTINGS])
        EXPORTS[entries[SETTINGS]] = Export(ref(anchor), prefix, version, list(entries), {})
    destination.update({prefix + name: tensor for name, tensor in entries.items()})


def _already_in(destination: dict[str, Any], anchor: Anchor, version: object) -> Any:
    """Layers on one table share its entries, as tied layers share their weight."""
    for settings, export in list(EXPORTS.items()):
        other = export.anchor()
        is_same = other is not None and other.table is anchor.table and export.version == version
        if is_same and destination.get(export.prefix + SETTINGS) is settings:
            return {name: destination[export.prefix + name] for name in export.names}
    return None


def _watched(anchor: Anchor, settings: Tensor) -> Tensor:
    """`settings`, as a tensor whose writes the anchor counts even after it has gone."""
    with torch.inference_mode(False):
        if anchor.exported is None:
            anchor.exported = settings.new_empty(0)
        watched = anchor.exported.detach()  # which shares the count, but from here on no memory
        watched.data = settings.clone()
    return watched


def load_table(
    anchor: Anchor, entries: dict[str, Tensor], prefix: str, missing: list[str], errors: list[str]
) -> None:
    if not _WITH_TABLES.get():
        return
    if not any(tensor.numel() for tensor in entries.values()):  # safetensors keeps empty ones
        missing.append(prefix + SETTINGS)
        return
    call, loaded = _LOADS.get(anchor.table, (None, {}))
    if call is missing and all(n in loaded and _is_equal(loaded[n](), entries[n]) for n in entries):
        return
    try:
        fill(anchor, entries)
    except KeyError as error:
        errors.append(f'the table at "{prefix}" cannot be loaded: it lacks {error}. {_IN_PARTS}')
    except (TypeError, ValueError) as error:
        errors.append(f'the table at "{prefix}" cannot be loaded: {error}')
    else:
        _LOADS[anchor.table] = missing, {name: ref(tensor) for name, tensor in entries.items()}


def _is_equal(one: Tensor | None, other: Tensor) -> bool:
    return one is other or (one is not None and one.dtype == other.dtype and one.equal(other))


def fill(anchor: Anchor, entries: Mapping[str, Tensor]) -> None:
    """Load a layer's table from all of its entries."""
    if (export := EXPORTS.get(entries[SETTINGS])) is not None:
        entries = export.added | dict(entries)
    had_rule = anchor.table.optimizer is not None
    _state.load_entries(anchor.table, entries)
    note_load(anchor, not had_rule and "follows_torch" in _state.settings_of(entries))


def note_load(anchor: Anchor, has_lent_rule: bool) -> None:
    for each in all_of(anchor.table):
        each.note_load()
        if has_lent_rule and each.training.source is RuleSource.NONE:
            each.training.source = RuleSource.TORCH


class Entry(nn.Module):
    """Stands in for `layer.rows.keys` and the like, which some tools look up as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name == "shape":  # which is asked for before an entry is assigned
            raise RuntimeError(
                "a table cannot be loaded one tensor at a time, as from_pretrained does. Make the "
                "model from its config, then call model.load_state_dict(load_file(path))."
            )
        return super().__getattr__(name) if name.startswith("_") else self
