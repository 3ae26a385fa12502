"""One checkpoint of a model, its optimizer and its tables."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sparsetable._backend.collective import CollectiveBackend
from sparsetable._backend.interface import Backend
from sparsetable._backend.local import LocalBackend
from sparsetable._backend.ranks import Call, Ranks
from sparsetable._backend.snapshot import Snapshot
from sparsetable._checkpoint import bundle, parts
from sparsetable._checkpoint.folder import Folder, PathLike
from sparsetable._checkpoint.history import Written
from sparsetable._checkpoint.manifest import CheckpointError, Manifest
from sparsetable._checkpoint.reading import Files, check_indexes, settings_of, with_newest
from sparsetable._checkpoint.remote import RemoteFolder
from sparsetable._checkpoint.saving import Lineage, Order
from sparsetable._checks import instance_of
from sparsetable._store.signals import uninterrupted
from sparsetable.embedding import EmbeddingTable
from sparsetable.torch import _state, _state_dicts
from sparsetable.torch._anchor import Anchor
from sparsetable.torch._rank_saves import Led, Together
from sparsetable.torch._training import RuleSource
from sparsetable.torch._wrappers import first_layers, unwrapped
from sparsetable.torch.sharding import ranks_of

_KIND = "torch.nn.Module"
_LINEAGES = WeakKeyDictionary[nn.Module, Lineage]()


def save(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    incremental: bool = False,
    metadata: Any = None,
    overwrite: bool = False,
) -> None:
    """Write the dense state and all tables as one checkpoint, without copying a table.

    Whenever a save stops, the folder opens as the old state or as the new one. If `model` is
    wrapped in DistributedDataParallel, every rank must call this, and rank 0 writes. After `shard`
    too, and then each rank writes its own rows.

    Args:
        path: a folder, which is made if need be.
        model: any module.
        optimizer: its state_dict is saved too.
        incremental: append only the rows that changed since this model last saved to the folder or
            loaded from it. The dense state is always written whole.
        metadata: any JSON, which `load` returns.
        overwrite: replace a checkpoint that this model neither wrote nor came from.
    """
    inner, ranks = unwrapped(instance_of("model", model, nn.Module)), _ranks_of(model)

    def attachments() -> dict[str, memoryview]:
        with _state_dicts.without_tables():
            states = {"model": inner.state_dict()}
        if optimizer is not None:
            states["optimizer"] = _without_numpy(optimizer.state_dict())
        return {name: _to_bytes(state) for name, state in states.items()}

    anchors = _anchors_of(inner)
    divided = _divided(anchors)

    def write(led: Sequence[Led] = ()) -> None:
        backends: dict[str, Any] = {name: a.table._backend for name, a in anchors.items()}
        backends |= zip(divided, led, strict=True)
        for anchor in anchors.values():
            anchor.check()
        lent = [name for name, a in anchors.items() if a.training.source is RuleSource.TORCH]
        tables = {name: (backends[name], a.table.metadata) for name, a in anchors.items()}
        settings = {"kind": _KIND, "follow_torch": lent}
        contents = bundle.Contents(settings, metadata, tables, attachments, write=write_table)
        lineage = _LINEAGES.setdefault(inner, Lineage())
        bundle.save(
            Folder.at(path), lineage, contents, incremental=incremental, overwrite=overwrite
        )

    def write_table(backend: Any, since: str | None, order: Order, number: int, _: bool) -> Written:
        if isinstance(backend, Led):
            return backend.write_parts(since, order, number)
        return bundle.write_table(backend, since, order, number * (ranks.size if ranks else 1))

    if ranks is None:
        write()
    elif divided:
        Together(list(divided.values())).run(write)
    else:
        ranks.agree(Call.SAVE, 0, lambda: None if ranks.rank else write())


def load(path: PathLike, model: nn.Module, optimizer: Optimizer | None = None) -> Any:
    """Fill `model`, its tables and `optimizer` from what `save` wrote, and return the metadata.

    A checkpoint that is damaged, or is of another model, raises CheckpointError and changes
    nothing; nor does a URL that fails, unless the model has a ShardedTable. If `model` is wrapped
    in DistributedDataParallel, or was given to `shard`, every rank must call this.
    """
    inner, ranks = unwrapped(instance_of("model", model, nn.Module)), _ranks_of(model)
    folder, check = Folder.at(path), partial(_checked, inner, optimizer)
    if ranks is None:
        manifest = with_newest(folder, lambda each: _fill(inner, optimizer, True, check(each)))
    else:  # no rank changes anything until all have checked
        stored = ranks.agree(Call.LOAD, 0, lambda: with_newest(folder, check))
        if len(set(ranks.gather(Call.LOAD, 0, lambda: stored.manifest.id))) > 1:
            raise CheckpointError(
                f"the ranks found different checkpoints at {path}. They must see one folder, "
                "which nothing else saves to meanwhile."
            )
        is_first = ranks.rank == 0
        manifest = ranks.agree(Call.LOAD, 0, lambda: _fill(inner, optimizer, is_first, stored))
    _LINEAGES.setdefault(inner, Lineage()).origins.add(manifest.id)
    return manifest.metadata


class _Stored(NamedTuple):
    manifest: Manifest
    dense: dict[str, Any]
    optimizer: Any
    staged: dict[str, Snapshot | None]  # None for a table that is still to be read


def _checked(model: nn.Module, optimizer: Any, manifest: Manifest) -> _Stored:
    if manifest.settings.get("kind") != _KIND:
        raise CheckpointError(
            f"{manifest.path} holds no model. Open it with sparsetable.load, and give a layer that "
            "as table=."
        )
    if optimizer is not None and "optimizer" not in manifest.attachments:
        raise CheckpointError(f"{manifest.path} holds no optimizer; load only the model.")
    anchors, dense = _anchors_of(model), _from_bytes(bundle.read_attachment(manifest, "model"))
    _require_fit(model, anchors, manifest, dense)
    state = optimizer and _from_bytes(bundle.read_attachment(manifest, "optimizer"))
    staged = {name: _staged(manifest.tables[name], each.table) for name, each in anchors.items()}
    return _Stored(manifest, dense, state, staged)


def _staged(stored: Manifest, table: EmbeddingTable) -> Snapshot | None:
    """Read a table's files before any table changes, since one cannot be put back.

    Rows from a local disk are only checked if the table has some, or all would be held twice.
    """
    backend = table._backend
    if backend.is_mapped:
        with _snapshots(stored, backend) as snapshots:
            _state.require_same_rows(table, snapshots)
    elif isinstance(backend, LocalBackend | CollectiveBackend) and (
        isinstance(stored.folder, RemoteFolder) or not len(backend)
    ):
        check_indexes(stored)
        with _snapshots(stored, backend) as snapshots:
            return backend.stage(*snapshots)
    if isinstance(backend, CollectiveBackend):
        share = parts.share_of(stored, backend.routing, backend.ranks.rank)
        with Files(stored, share, "verifying") as files:
            files.check()
    else:
        bundle.verify(stored)
    return None


@contextmanager
def _snapshots(stored: Manifest, backend: Backend) -> Iterator[list[Snapshot]]:
    if isinstance(backend, CollectiveBackend):
        with parts.files_for(stored, backend.routing, backend.ranks.rank) as files:
            yield parts.snapshots_of(files, stored, backend.routing)
    else:
        with Files(stored, stored.saves, "loading") as files:
            yield files.snapshots()


def _fill(model: nn.Module, optimizer: Any, is_first: bool, checked: _Stored) -> Manifest:
    (manifest, dense, state, staged), anchors = checked, _anchors_of(model)
    with uninterrupted():
        if optimizer is not None:
            optimizer.load_state_dict(state)  # first, since it checks for itself
        with _state_dicts.without_tables():
            model.load_state_dict(dense)
        try:
            for name, anchor in anchors.items():
                _fill_table(anchor, manifest, name, staged[name], is_first)
        except Exception as error:
            error.add_note("The model is only partly loaded. Load it again before you use it.")
            raise
    return manifest


def _fill_table(
    anchor: Anchor, manifest: Manifest, name: str, staged: Snapshot | None, is_first: bool
) -> None:
    table, backend, stored = anchor.table, anchor.table._backend, manifest.tables[name]
    had_rule = table.optimizer is not None
    if not backend.is_mapped and (is_first or not backend.is_shared):
        with nullcontext([staged]) if staged else _snapshots(stored, backend) as snapshots:
            if _state.restore(table, snapshots, stored.metadata):
                bundle.note_load(manifest, name, backend)
    _state_dicts.note_load(anchor, not had_rule and name in manifest.settings["follow_torch"])


def _require_fit(
    model: nn.Module, anchors: dict[str, Anchor], manifest: Manifest, dense: dict[str, Any]
) -> None:
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("the model is on the meta device; call model.to_empty(device=...) first")
    with _state_dicts.without_tables():
        own = model.state_dict(keep_vars=True)
    faults = [f"only one has {name!r}" for name in own.keys() ^ dense.keys()]
    faults += [
        f"only one has the table {name!r}" for name in anchors.keys() ^ manifest.tables.keys()
    ]
    for name in own.keys() & dense.keys():
        is_sized = isinstance(own[name], Tensor) and not nn.parameter.is_lazy(own[name])
        if is_sized and own[name].shape != dense[name].shape:
            faults.append(f"{name!r} is stored as {list(dense[name].shape)}")
    for name in anchors.keys() & manifest.tables.keys():
        try:
            _state.require_fit(anchors[name].table, settings_of(manifest.tables[name])[0])
        except ValueError as error:
            faults.append(f"in the table {name!r}, {error}")
    if faults:
        raise CheckpointError(f"{manifest.path} is of another model: {'; '.join(sorted(faults))}.")


def _anchors_of(model: nn.Module) -> dict[str, Anchor]:
    """One for each table, by the path of its first layer."""
    return {path: layer.anchor for path, layer in first_layers(model).items()}


def _to_bytes(state: Any) -> memoryview:
    torch.save(state, file := io.BytesIO())
    return file.getbuffer()


def _from_bytes(data: memoryview) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _without_numpy(value: Any) -> Any:
    """A scheduler may leave NumPy's numbers in the groups, and a safe load refuses those."""
    if type(value) is dict:
        return {name: _without_numpy(each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    return value.item() if isinstance(value, np.generic) else value


def _divided(anchors: dict[str, Anchor]) -> dict[str, CollectiveBackend]:
    backends = {name: anchor.table._backend for name, anchor in anchors.items()}
    return {name: each for name, each in backends.items() if isinstance(each, CollectiveBackend)}


def _ranks_of(model: nn.Module) -> Ranks | None:
    """Those that its tables are divided among, or else those of its DistributedDataParallel."""
    found = {each.ranks for each in _divided(_anchors_of(model)).values()}
    if len(found) > 1:
        raise ValueError("the model's tables are on different groups; save each group's part apart")
    wrappers = (each for each in model.modules() if isinstance(each, DistributedDataParallel))
    return found.pop() if found else next((ranks_of(w.process_group) for w in wrappers), None)
