"""Keeping the tables of a DistributedDataParallel model equal on every rank."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel.distributed import DistributedDataParallel, _find_tensors

from sparsetable._store.base import Array, Gradient
from sparsetable.torch import _state
from sparsetable.torch._bridge import active, after_backward, to_tensor, uncompiled
from sparsetable.torch._group import TableGroup
from sparsetable.torch._pending import Pending

_BROADCAST_ELEMENTS = 1 << 24  # at a time, since torch keeps the GPU memory that they pass through


class Replicas:
    """Averages the rows' gradient when DDP averages the rest: at the end of a backward pass.

    So clipping and GradScaler see the same gradient on every rank, and decide alike.
    """

    def __init__(self, models: list[DistributedDataParallel], groups: list[TableGroup]) -> None:
        self.groups, self.ranks = groups, models[0].process_group
        self.rank, self.size = dist.get_rank(self.ranks), dist.get_world_size(self.ranks)
        self._is_queued = False
        # Torch's collectives want the device that the process group is for.
        self._device = models[0].device
        for model in models:
            if model not in _WATCHERS:
                model.register_forward_hook(_after_forward)
            _WATCHERS[model] = weakref.ref(self)
        for group in groups:
            if group.is_local:
                self._broadcast(group)
            else:
                self._check_common(group)

    def _check_common(self, group: TableGroup) -> None:
        names = [None] * self.size
        dist.all_gather_object(names, group.table.name, self.ranks)  # type: ignore[attr-defined]
        if len(set(names)) > 1:
            raise ValueError(
                f"in {group.name} the ranks have different ShardedTables, {names}; make it on one "
                "rank, and connect to it on the others"
            )

    def _broadcast(self, group: TableGroup) -> None:
        entries = _state.to_entries(group.table) if self.rank == 0 else {}
        outline = [{name: (tensor.shape, tensor.dtype) for name, tensor in entries.items()}]
        dist.broadcast_object_list(outline, group=self.ranks, device=self._device, group_src=0)
        for name, (shape, dtype) in outline[0].items():
            if self.rank:
                entries[name] = torch.empty(shape, dtype=dtype, device="cpu")
            for piece in torch.split(entries[name].view(-1), _BROADCAST_ELEMENTS):
                dist.broadcast(sent := piece.to(self._device), group=self.ranks, group_src=0)
                piece.copy_(sent)
        if self.rank:
            _state.load_entries(group.table, entries)

    def watch(self, model: DistributedDataParallel, output: Any) -> None:
        """Have a backward pass through `output` end by averaging."""
        if model._join_config.enable:
            raise RuntimeError(
                "Join is not supported with sparsetable modules; give every rank the same number "
                "of batches, as DistributedSampler does"
            )
        self._is_queued = False
        self._watch_anchors(model.require_backward_grad_sync)
        if model.require_backward_grad_sync:  # not under no_sync
            for tensor in _find_tensors(output):  # type: ignore[no-untyped-call]
                if tensor.grad_fn is not None:
                    tensor.register_hook(self._on_backward)

    def _watch_anchors(self, is_on: bool) -> None:
        """For an output in which torch finds no tensors. DDP then needs every anchor reached."""
        for group in self.groups:
            anchor = group.anchor
            anchor.on_backward = self._on_backward if is_on and anchor.is_replicated else None

    @uncompiled
    def _on_backward(self, _: Tensor | None = None) -> None:
        if not self._is_queued:
            self._is_queued = True
            # Queued from the queue, it comes after the anchors have their terms and DDP is done.
            after_backward(lambda: after_backward(self.average))

    @uncompiled
    def average(self) -> None:
        self._is_queued = False
        self._watch_anchors(False)
        for group in self.groups:
            group.anchor.run_hooks()
        pendings = [group.pending() for group in self.groups]
        sizes = [-1 if pending is None else len(pending.merged().keys) for pending in pendings]
        all_sizes = torch.stack(self._gather(torch.tensor(sizes), [len(sizes)] * self.size))
        for group, pending, each in zip(self.groups, pendings, all_sizes.T.tolist(), strict=True):
            if max(each) >= 0:
                with active(group.table._backend.device):
                    group.anchor.pending = self._averaged(group, pending, [max(n, 0) for n in each])

    def catch_up(self) -> None:
        """Average what came under no_sync, or by a way round the wrapper, on any rank."""
        pendings = [group.pending() for group in self.groups]
        is_behind = any(pending is not None and not pending.is_averaged for pending in pendings)
        ranks_behind = torch.tensor([int(is_behind)], device=self._device)
        dist.all_reduce(ranks_behind, group=self.ranks)
        if ranks_behind:
            self.average()

    def _averaged(self, group: TableGroup, pending: Pending | None, sizes: list[int]) -> Pending:
        device = group.table._backend.device
        own = group.no_gradient() if pending is None else pending.merged()
        counts: Array = own.counts
        if self.rank and pending is not None and pending.averaged_counts is not None:
            counts = counts.copy()  # every rank has those, and rank 0 alone sends them again
            counts[: len(pending.averaged_counts)] -= pending.averaged_counts
        keys, rows, counts = (
            device.asarray(torch.cat(self._gather(to_tensor(column), sizes)))
            for column in (own.keys, own.rows / self.size, counts)
        )
        averaged = Pending(device)
        averaged.add(Gradient(keys, rows, counts=counts))
        averaged.averaged_counts, averaged.is_averaged = averaged.merged().counts, True
        return averaged

    def _gather(self, own: Tensor, sizes: list[int]) -> list[Tensor]:
        """Every rank's tensor. Collectives want equal lengths, so the shorter ones are padded."""
        padded = own.new_zeros((max(*sizes, 1), *own.shape[1:]), device=self._device)
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, group=self.ranks)
        return [part[:size] for part, size in zip(parts, sizes, strict=True)]

    def share(self, group: TableGroup, gradient: Gradient) -> Gradient:
        """What this rank applies: all to its replica, or its part to a table that all use."""
        if group.is_local:
            return gradient
        xp = group.table._backend.device.xp
        return gradient.take(xp.arange(self.rank, len(gradient.keys), self.size))

    def wait(self) -> None:
        """No rank may read a common table before all have checked, or all have applied, theirs."""
        if not all(group.is_local for group in self.groups):
            dist.barrier(self.ranks)


# Kept apart from the models, so that they still pickle. A model's newest optimizer watches it.
_WATCHERS = weakref.WeakKeyDictionary[DistributedDataParallel, weakref.ref[Replicas]]()


@uncompiled
def _after_forward(model: DistributedDataParallel, _: Any, output: Any) -> None:
    replicas = _WATCHERS[model]() if model in _WATCHERS else None
    if replicas is not None and torch.is_grad_enabled():
        replicas.watch(model, output)
