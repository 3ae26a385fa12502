"""Keeping the tables of a DistributedDataParallel model equal on every rank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sparsetable._backend.collective import CollectiveBackend
from sparsetable._backend.conversion import converted
from sparsetable._backend.interface import Backend
from sparsetable._backend.snapshot import Section
from sparsetable._store import CPU
from sparsetable._store.base import Chunk, Gradient
from sparsetable.embedding import EmbeddingTable
from sparsetable.torch import _private, _state
from sparsetable.torch._anchor import Anchor
from sparsetable.torch._bridge import active, to_tensor, uncompiled
from sparsetable.torch._owners import Owners, give_gradient, is_divided
from sparsetable.torch._pending import Pending, no_gradient

# Kept apart from the models, so that they still pickle.
_REPLICAS: WeakKeyDictionary[DistributedDataParallel, Replicas] = WeakKeyDictionary()


class Replicas:
    """Averages the rows' gradient when DDP averages the rest: at the end of a backward pass.

    So clipping and GradScaler see the same gradient on every rank, and decide alike.
    """

    is_training = False  # the wrapper has run since the last step; if not, each rank is on its own
    _is_armed = False  # the next backward pass ends by averaging

    def __init__(self, model: DistributedDataParallel, inner: nn.Module) -> None:
        named = inner.named_parameters()
        kept = [p for name, p in named if name not in model.parameters_to_ignore]
        self.anchors = [parameter for parameter in kept if isinstance(parameter, Anchor)]
        self.rank, self.size = model.process_group.rank(), model.process_group.size()
        # The anchors outlive the wrapper, and must not keep its process group alive.
        self._model = ref(model)
        self._versions: list[object] = []
        for anchor in self.anchors:
            anchor.replicas, anchor.lineage = self, None
        _REPLICAS[model] = self

    @property
    def group(self) -> Any:
        """The process group, or None once the wrapper is gone."""
        return None if (model := self._model()) is None else model.process_group

    @property
    def _device(self) -> torch.device:
        """The device that the process group's collectives need their tensors on."""
        return self.anchors[0].device

    def _copied(self) -> list[Anchor]:
        """The anchors whose tables are not divided among the ranks."""
        return [anchor for anchor in self.anchors if not is_divided(anchor)]

    def _tables(self) -> list[EmbeddingTable]:
        return list({id(anchor.table): anchor.table for anchor in self._copied()}.values())

    def _any_rank(self, is_so: bool) -> bool:
        ranks = torch.tensor([int(is_so)], device=self._device)
        dist.all_reduce(ranks, group=self.group)
        return bool(ranks)

    def broadcast(self) -> None:
        """Give every rank the tables of rank 0, unless none has changed since the last time."""
        tables = self._tables()
        if tables and self._any_rank([t._backend.version for t in tables] != self._versions):
            for table in tables:
                (self._require_same_shards if table._backend.is_shared else self._send)(table)
            self._versions = [table._backend.version for table in tables]

    def _require_same_shards(self, table: Any) -> None:
        names = [None] * self.size
        dist.all_gather_object(names, table.name, self.group)
        if len(set(names)) > 1:
            raise ValueError(
                f"the ranks have different ShardedTables in one layer, {names}; make it on one "
                "rank, and connect to it on the others"
            )

    def _send(self, table: EmbeddingTable) -> None:
        """Copy rank 0's table a chunk at a time, since it may be larger than memory."""
        if self.rank:
            return self._receive(table)
        with table._backend.frozen:
            snapshot = table._backend.snapshot()
            sizes = {name: (s.columns, s.rows) for name, s in snapshot.sections.items()}
            self._from_rank_0((replace(snapshot, sections={}), sizes, table.metadata))
            for section in snapshot.sections.values():
                for chunk in section.chunks(section.names):
                    self._from_rank_0({name: CPU.asarray(rows) for name, rows in chunk.items()})

    def _receive(self, table: EmbeddingTable) -> None:
        outline, sizes, metadata = self._from_rank_0(None)
        left = {name: rows for name, (_, rows) in sizes.items()}

        def chunks(store: str, names: Sequence[str]) -> Iterator[Chunk]:
            while left[store]:
                left[store] -= len((chunk := self._from_rank_0(None))["keys"])
                yield {name: chunk[name] for name in names}

        sections = {
            n: Section(kinds, rows, partial(chunks, n)) for n, (kinds, rows) in sizes.items()
        }
        _state.require_fit(table, outline.config.astype(table.dtype))
        _state.restore(
            table, [converted(replace(outline, sections=sections), table.dtype)], metadata
        )
        for store in left:  # a mapped table takes no more than it compares
            list(chunks(store, []))

    def _from_rank_0(self, message: Any) -> Any:
        dist.broadcast_object_list(
            box := [message], group=self.group, device=self._device, group_src=0
        )
        return box[0]

    def note_forward(self, model: DistributedDataParallel) -> None:
        if _private.is_joining(model) and any(anchor.requires_grad for anchor in self.anchors):
            raise RuntimeError(
                "Join is not supported with sparsetable modules; give every rank the same number "
                "of batches, as DistributedSampler does"
            )
        self.is_training = any(anchor.requires_grad for anchor in self.anchors)
        self._is_armed = self.is_training and model.require_backward_grad_sync  # not under no_sync
        for anchor in self.anchors:
            anchor.replicas = self

    @uncompiled
    def on_backward(self, _: Tensor | None = None) -> None:
        if self._is_armed:
            self._is_armed = False
            # Queued from the queue, it comes after the anchors have their terms and DDP is done.
            _private.after_backward(lambda: _private.after_backward(self._average))

    @uncompiled
    def _average(self) -> None:
        for anchor in self.anchors:
            anchor.run_hooks()
        sizes = list(map(_keys_to_send, self.anchors))
        own = torch.tensor(sizes, device="cpu")
        all_sizes = torch.stack(self._gather(own, [len(sizes)] * self.size)).T.tolist()
        for anchor, each in zip(self.anchors, all_sizes, strict=True):
            if max(each) >= 0 and is_divided(anchor):
                give_gradient(anchor)  # so that all ranks take part if it is read
            elif max(each) >= 0:
                with active(anchor.table._backend.device):
                    anchor.pending = self._averaged(anchor, [max(size, 0) for size in each])

    def catch_up(self) -> None:
        """Average any gradient that was computed under no_sync, or without the wrapper."""
        pendings = [anchor.pending for anchor in self._copied()]
        is_behind = any(each is not None and not each.is_averaged for each in pendings)
        if self.is_training and pendings and self._any_rank(is_behind):
            self._average()

    def _averaged(self, anchor: Anchor, sizes: list[int]) -> Pending:
        backend, pending = anchor.table._backend, anchor.pending
        own = no_gradient(backend) if pending is None else pending.share(self.rank, self.size)
        keys, rows, counts = (
            backend.device.asarray(torch.cat(self._gather(to_tensor(column), sizes)))
            for column in (own.keys, own.rows, own.counts)
        )
        return Pending.averaged(backend.device, Gradient(keys, rows, counts=counts))

    def _gather(self, own: Tensor, sizes: list[int]) -> list[Tensor]:
        """Every rank's tensor. Collectives want equal lengths, so the shorter ones are padded."""
        padded = own.new_zeros((max(*sizes, 1), *own.shape[1:]), device=self._device)
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, group=self.group)
        return [part[:size] for part, size in zip(parts, sizes, strict=True)]

    def share(self, backend: Backend, gradient: Gradient) -> Gradient:
        """This rank's part of the gradient of a table that all ranks use."""
        return gradient.take(backend.device.xp.arange(self.rank, len(gradient.keys), self.size))

    def wait(self) -> None:
        """If the ranks share a ShardedTable, wait until all have checked or applied their part."""
        if any(anchor.table._backend.is_shared for anchor in self.anchors):
            dist.barrier(self.group)


def _keys_to_send(anchor: Anchor) -> int:
    """How many keys' gradients this rank will send, or -1 if it has no gradient."""
    if anchor.pending is None:
        return -1
    return 0 if is_divided(anchor) else len(anchor.pending.summed().keys)


def replicas_of(model: DistributedDataParallel) -> Replicas:
    """The wrapper's Replicas. They are made here if it was copied or unpickled."""
    return _REPLICAS.get(model) or Replicas(model, model.module)


def on_wrap(model: DistributedDataParallel, inner: nn.Module) -> None:
    """Called as `model` is made, on every rank."""
    if isinstance(inner, nn.ParameterList):
        raise RuntimeError("replicate() cannot average a table's rows; use DistributedDataParallel")
    model.register_forward_hook(_after_forward)
    Replicas(model, inner).broadcast()


def note_forward() -> None:
    """Called by a layer that is about to learn."""
    if (model := _private.running_ddp()) is not None:
        replicas_of(model).note_forward(model)


@uncompiled
def _after_forward(model: DistributedDataParallel, _: Any, output: Any) -> None:
    """A rank whose batch reached no table must take part in the averaging too."""
    if torch.is_grad_enabled():
        (replicas := replicas_of(model)).note_forward(model)
        for tensor in _private.tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(replicas.on_backward)  # type: ignore[no-untyped-call]


def catch_up(anchors: list[Anchor]) -> list[Any]:
    """Make the ranks agree on these gradients. Returns the `Replicas` and `Owners` that step."""
    found, divided = [], []
    for anchor in anchors:
        if type(anchor.table._backend) is CollectiveBackend:
            divided.append(anchor)
        replicas, pending = anchor.replicas, anchor.pending
        if replicas is None or replicas in found or replicas.group is None:
            continue
        if replicas.is_training or (pending is not None and pending.is_averaged):
            replicas.catch_up()
            found.append(replicas)
    return [*found, *Owners.of(divided)] if divided else found
