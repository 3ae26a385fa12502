"""Lookup and pooling for autograd. Their backward hands the rows' gradient to the anchor."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from sparsetable._bags import Bags, bag_gradient, bag_totals, pool_with_winners
from sparsetable._store import CPU
from sparsetable._store.base import Array, Gradient
from sparsetable.embedding import EmbeddingTable
from sparsetable.torch._anchor import Anchor
from sparsetable.torch._bridge import new_tensor, to_tensor, uncompiled


def lookup(table: EmbeddingTable, keys: Array) -> Tensor:
    store = table._backend
    if store.device is CPU:
        return to_tensor(table.lookup(keys))
    # Tensor.record_stream protects only memory that torch allocated.
    rows, out = new_tensor(
        keys.shape + table.row_shape, store.config.layout.read_dtype, store.device
    )
    store.read(keys, table.missing, out)
    return rows


def _per_bag(table: EmbeddingTable, bags: Bags, rows: Array) -> Tensor:
    tensor = to_tensor(rows.reshape(bags.shape + table.row_shape))
    return tensor if tensor.is_cpu else tensor.clone()  # as in `lookup`; bags are few


class Lookup(Function):
    @staticmethod
    def forward(ctx: Any, anchor: Anchor, keys: Array) -> Tensor:
        keys = keys.copy()  # the caller may refill its buffer
        ctx.anchor, ctx.to_term = (
            anchor,
            partial(_term, keys, anchor.table._backend.config.layout.width),
        )
        return lookup(anchor.table, keys)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        return ctx.anchor.receive(grad, ctx.to_term), None


def _term(keys: Array, width: int, grad: Array) -> Gradient:
    """Autograd has checked that `grad` has the result's shape and dtype."""
    return Gradient(keys.ravel(), grad.reshape(-1, width))


def pool(table: EmbeddingTable, bags: Bags) -> Tensor:
    rows = table._backend.pool(bags.keys, bags.offsets, bags.mode, bags.weights, table.missing)
    return _per_bag(table, bags, rows)


class Pool(Function):
    @staticmethod
    def forward(ctx: Any, anchor: Anchor, weights: Tensor | None, bags: Bags) -> Tensor:
        table = anchor.table
        ctx.anchor, ctx.bags, ctx.winners = anchor, bags._replace(keys=bags.keys.copy()), None
        if bags.mode == "max":
            rows, ctx.winners = pool_with_winners(table._backend, bags, table.missing)
            return _per_bag(table, bags, rows)
        pooled = pool(table, bags)
        if weights is not None and weights.requires_grad:
            ctx.weights_shape, ctx.weights_device = weights.shape, weights.device
            ctx.save_for_backward(*_slopes(table, bags, pooled))
        return pooled

    @staticmethod
    @uncompiled
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        anchor_grad = weights_grad = None
        if ctx.needs_input_grad[0]:
            to_term = partial(_pooled_term, ctx.anchor.table, ctx.bags, ctx.winners)
            anchor_grad = ctx.anchor.receive(grad, to_term)
        if ctx.needs_input_grad[1]:
            slopes, numbers = ctx.saved_tensors
            spread = grad.reshape(len(ctx.bags.offsets) - 1, slopes.shape[1])[numbers]
            weights_grad = spread.mul_(slopes).sum(1).view(ctx.weights_shape).to(ctx.weights_device)
        return anchor_grad, weights_grad, None


def _pooled_term(table: EmbeddingTable, bags: Bags, winners: Array, grad: Array) -> Gradient:
    backend = table._backend
    return bag_gradient(backend, bags, grad.reshape(-1, backend.config.layout.width), winners)


def _slopes(table: EmbeddingTable, bags: Bags, pooled: Tensor) -> tuple[Tensor, Tensor]:
    """For each key: how its bag's result changes with its weight, and which bag that is."""
    store, width = table._backend, table._backend.config.layout.width
    slopes = to_tensor(table.lookup(bags.keys).reshape(len(bags.keys), width))
    numbers = store.device.bag_numbers(bags.offsets, len(bags.keys))
    if bags.mode == "mean":
        totals = bag_totals(store, bags, numbers)[numbers]
        idle = totals == 0
        if table.padding_key is not None:
            idle |= bags.keys == table.padding_key
        slopes -= pooled.reshape(len(bags.offsets) - 1, width)[to_tensor(numbers)]
        slopes /= to_tensor(store.device.xp.where(idle, float("inf"), totals))[:, None]
    return slopes, to_tensor(numbers)


# Function.apply, without its Python wrapper, which is for torch.func and slows a small batch.
learning_lookup: Any = super(Function, Lookup).apply
learning_pool: Any = super(Function, Pool).apply
