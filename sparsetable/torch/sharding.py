"""Dividing a model's tables among the ranks of a process group."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import nn

from sparsetable._backend.collective import CollectiveBackend
from sparsetable._backend.local import LocalBackend
from sparsetable._backend.ranks import Call, Ranks
from sparsetable._backend.snapshot import Section
from sparsetable._checkpoint.saving import Lineage
from sparsetable._checks import instance_of
from sparsetable._store import CPU
from sparsetable._store.base import Array, Chunk
from sparsetable.embedding import EmbeddingTable
from sparsetable.torch._rank_saves import CollectiveHistory
from sparsetable.torch._wrappers import first_layers

_Model = TypeVar("_Model", bound=nn.Module)
_RANKS = WeakKeyDictionary[dist.ProcessGroup, Ranks]()


def shard(model: _Model, group: dist.ProcessGroup | None = None) -> _Model:
    """Divide each table in `model` among the ranks by its keys' hash, and return `model`.

    Call it on every rank, before DistributedDataParallel. As with that, the rows and settings are
    rank 0's. From then on every rank must take each forward pass and each step, and the model is
    saved by `sparsetable.torch.save`. A ShardedTable stays as it is, and so does a quantized table.

    Args:
        model: a module that is or holds an Embedding, EmbeddingBag or EmbeddingBagCollection.
        group: the ranks; by default, all.
    """
    layers = first_layers(instance_of("model", model, nn.Module))
    if not layers:
        raise ValueError("the model has no sparsetable.torch.Embedding or EmbeddingBag")
    ranks = ranks_of(group)
    tables = {path: each.table for path, each in layers.items() if not _stays(each.table, ranks)}
    _require_alike(ranks, tables)
    # No table changes until every rank has its part of them all.
    parts = [_own_part(table, ranks) for table in tables.values()]
    for table, part in zip(tables.values(), parts, strict=True):
        table._backend, table._history = part
    return model


def _stays(table: EmbeddingTable, ranks: Ranks) -> bool:
    backend = table._backend
    is_divided = isinstance(backend, CollectiveBackend) and backend.ranks is ranks
    return is_divided or backend.is_shared or backend.config.quantization is not None


def ranks_of(group: Any) -> Ranks:
    if not dist.is_initialized():
        raise RuntimeError(
            "shard needs a process group; call torch.distributed.init_process_group first"
        )
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that has this rank, got {group!r}")
    if group not in _RANKS:
        on_host = "cpu:" in dist.get_backend_config(group)
        # The tables outlive the group, and must not keep its threads and sockets alive.
        _RANKS[group] = Ranks(group.rank(), group.size(), partial(_all_to_all, ref(group), on_host))
    return _RANKS[group]


def _all_to_all(
    group: ref[Any], on_host: bool, came: Array, data: Array, coming: list[int], going: list[int]
) -> None:
    if (ranks := group()) is None:
        raise RuntimeError("the process group that this table was divided among is destroyed")
    sent, received = torch.from_numpy(data), torch.from_numpy(came)
    device = "cpu" if on_host else torch.accelerator.current_accelerator()
    target = received if on_host else torch.empty_like(received, device=device)
    dist.all_to_all_single(target, sent.to(device), coming, going, ranks)
    if target is not received:
        received.copy_(target)


def _require_alike(ranks: Ranks, tables: dict[str, EmbeddingTable]) -> None:
    def outline() -> list[tuple[str, Any, str]]:
        for path, table in tables.items():
            if type(table._backend) is not LocalBackend:
                raise TypeError(f"the table of {path!r} is divided among other ranks already")
        return [(path, table.dim, table.dtype.name) for path, table in tables.items()]

    first, *others = ranks.gather(Call.SHARD, 0, outline)
    for rank, other in enumerate(others, 1):
        if other != first:
            raise ValueError(
                f"the ranks must have the same tables, but rank 0 has {first} and rank {rank} "
                f"has {other}"
            )


def _own_part(table: EmbeddingTable, ranks: Ranks) -> tuple[CollectiveBackend, CollectiveHistory]:
    """This rank's keys of rank 0's table, which come a chunk at a time."""
    whole: Any = table._backend
    with whole.frozen:
        source = whole.snapshot()
        about = replace(source, sections={}), secrets.randbits(62), table.metadata
        first, subject, metadata = ranks.gather(Call.SHARD, 0, lambda: about)[0]
        part = CollectiveBackend(whole.sibling(table.device), ranks, subject)
        sections = {
            name: Section(columns, 0, partial(_scattered, part, source.sections[name]))
            for name, columns in first.config.stores.items()
        }
        ranks.agree(Call.SHARD, 0, lambda: part.restore(replace(first, sections=sections)))
    if table.optimizer == part.config.optimizer:  # whoever holds it still controls the table
        part.configure(optimizer=table.optimizer)
    return part, CollectiveHistory(Lineage(table._history.lineage.ids), metadata)


def _scattered(part: CollectiveBackend, source: Section, names: Sequence[str]) -> Iterator[Chunk]:
    ranks = part.ranks
    chunks = source.chunks(names) if ranks.rank == 0 else iter(())

    def divide() -> Sequence[Chunk | None]:
        if (chunk := next(chunks, None)) is None:
            return [None] * ranks.size
        chunk = {name: CPU.asarray(rows) for name, rows in chunk.items()}
        positions = part.routing.positions(chunk["keys"])
        return [{name: rows[at] for name, rows in chunk.items()} for at in positions]

    while (own := ranks.swap_objects(Call.SHARD, part.subject, divide)[0]) is not None:
        yield own
