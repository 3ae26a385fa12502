"""Lookup and pooling, and their gradients, for eager autograd and for the operators."""

from typing import Any

from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from sparsetable._backend.interface import Backend
from sparsetable._bags import (
    Bags,
    as_bags,
    bag_gradient,
    bag_totals,
    pool_with_winners,
    summed_bag_gradient,
)
from sparsetable._store import CPU
from sparsetable._store.base import Array, Gradient
from sparsetable.torch._anchor import Anchor
from sparsetable.torch._bridge import (
    active,
    copy_to_rows,
    host_rows,
    new_tensor,
    to_keys,
    to_tensor,
    uncompiled,
)

# The terms' elements up to which their sums stay in cache, and backward is the place to add them.
_SUMMED_AT_ONCE = 1 << 19


def lookup(backend: Backend, keys: Array) -> Tensor:
    config = backend.config
    if backend.device is CPU:
        return to_tensor(backend.read(keys, config.missing))
    # Tensor.record_stream protects only memory that torch allocated.
    layout = config.layout
    rows, out = new_tensor(keys.shape + layout.shape, layout.read_dtype, backend.device)
    backend.read(keys, config.missing, out)
    return rows


def lookup_gradient(backend: Backend, keys: Array, grad: Tensor) -> Gradient:
    """Autograd has checked that `grad` has the result's shape."""
    device, layout = backend.device, backend.config.layout
    with active(device):
        rows, largest = copy_to_rows(grad, device, layout.width)
        return Gradient(keys.ravel(), rows, None, None, None, largest).without(layout.padding_key)


class Lookup(Function):
    @staticmethod
    def forward(ctx: Any, anchor: Anchor, backend: Backend, keys: Array) -> Tensor:
        ctx.anchor, ctx.keys = anchor, keys.copy()  # the caller may refill its buffer
        return lookup(backend, keys)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        term = lookup_gradient(ctx.anchor.table._backend, ctx.keys, grad)
        return ctx.anchor.receive(term), None, None


def to_bags(
    backend: Backend, input: Any, offsets: Any, has_last: bool, mode: str, weights: Any
) -> Bags:
    """Check torch's arguments. A table's offsets always have the last."""
    keys = to_keys(input, backend.device)
    if offsets is not None:
        offsets = to_keys(offsets, CPU, "offsets")
        if offsets.ndim != 1:
            raise ValueError(f"offsets must be flat, got shape {offsets.shape}")
    elif keys.ndim == 1:
        raise ValueError("a 1-D input needs offsets, where each bag starts; or make it 2-D")
    return as_bags(backend, keys, offsets, mode, weights, has_last)


def pool(backend: Backend, bags: Bags, with_winners: bool = False) -> tuple[Tensor, Array | None]:
    """Each bag's row; and for the gradient of "max", the position that each element is from."""
    config, winners = backend.config, None
    keys, offsets, mode, weights, shape = bags
    if with_winners and mode == "max":
        rows, winners = pool_with_winners(backend, bags, config.missing)
    else:
        rows = backend.pool(keys, offsets, mode, weights, config.missing)
    tensor = to_tensor(rows if len(shape) == 1 else rows.reshape(shape + config.shape))
    # As in `lookup`; bags are few.
    return tensor if backend.device is CPU or tensor.is_cpu else tensor.clone(), winners


def pool_gradient(backend: Backend, bags: Bags, winners: Array | None, grad: Tensor) -> Gradient:
    device, layout = backend.device, backend.config.layout
    elements = len(bags.keys) * layout.width
    is_small = device is CPU and winners is None and elements <= _SUMMED_AT_ONCE
    if is_small and (summed := summed_bag_gradient(layout, bags, host_rows(grad, layout.width))):
        return summed.without(layout.padding_key)
    with active(device):
        rows, _ = copy_to_rows(grad, device, layout.width)
        return bag_gradient(backend, bags, rows, winners).without(layout.padding_key)


def weight_slopes(backend: Backend, bags: Bags, pooled: Tensor) -> tuple[Tensor, Tensor]:
    """For each key: how its bag's result changes with its weight, and which bag that is."""
    device, layout = backend.device, backend.config.layout
    slopes = lookup(backend, bags.keys).reshape(len(bags.keys), layout.width)
    numbers = device.bag_numbers(bags.offsets, len(bags.keys))
    if bags.mode == "mean":
        totals = bag_totals(backend, bags, numbers)[numbers]
        idle = totals == 0
        if layout.padding_key is not None:
            idle |= bags.keys == layout.padding_key
        slopes -= pooled.reshape(-1, layout.width)[to_tensor(numbers)]
        slopes /= to_tensor(device.xp.where(idle, float("inf"), totals))[:, None]
    return slopes, to_tensor(numbers)


def weight_gradient(grad: Tensor, slopes: Tensor, numbers: Tensor) -> Tensor:
    return grad.reshape(-1, slopes.shape[1])[numbers].mul_(slopes).sum(1)


class Pool(Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Anchor, weights: Tensor | None, backend: Backend, bags: Bags
    ) -> Tensor:
        """`weights` are given only if they learn."""
        ctx.anchor, ctx.bags = anchor, Bags(bags.keys.copy(), *bags[1:])
        pooled, ctx.winners = pool(backend, bags, with_winners=True)
        if weights is not None:
            ctx.weights_shape, ctx.weights_device = weights.shape, weights.device
            ctx.save_for_backward(*weight_slopes(backend, bags, pooled))
        return pooled

    @staticmethod
    @uncompiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        anchor_grad = weights_grad = None
        if ctx.needs_input_grad[0]:
            term = pool_gradient(ctx.anchor.table._backend, ctx.bags, ctx.winners, grad)
            anchor_grad = ctx.anchor.receive(term)
        if ctx.needs_input_grad[1]:
            weights_grad = _weights_backward(ctx, grad)
        return anchor_grad, weights_grad, None, None


@once_differentiable
def _weights_backward(ctx: Any, grad: Tensor) -> Tensor:
    flat = weight_gradient(grad, *ctx.saved_tensors)
    return flat.view(ctx.weights_shape).to(ctx.weights_device)


# Function.apply, without its Python wrapper, which is for torch.func and slows a small batch.
learning_lookup: Any = super(Function, Lookup).apply
learning_pool: Any = super(Function, Pool).apply
