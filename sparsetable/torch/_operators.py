"""Lookup and pooling as torch.library operators, which torch.compile keeps in its graph.

They take the anchor for autograd, and its handle to find the table when they run. A gradient leaves
the graph through an operator that has an effect and no result.
"""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.library import custom_op

from sparsetable._backend.interface import Backend
from sparsetable.torch import _functions, _private
from sparsetable.torch._anchor import ANCHORS
from sparsetable.torch._bridge import active, to_keys, to_tensor, torch_dtype
from sparsetable.torch._replicas import note_forward

_NO_CUDA_GRAPH = (torch.Tag.cudagraph_unsafe,)  # a CUDA graph would replay them without the table


def refuse_export() -> NoReturn:
    raise RuntimeError(
        "a trace or an export would take a live table's rows for constants; export the copy that "
        'sparsetable.torch.freeze(model, missing="zeros") returns'
    )


def _new_result(anchor: Tensor, *shape: int) -> Tensor:
    """A fake result. Export is refused here, as in traced code torch 2.10 always reports one."""
    if torch.compiler.is_exporting():
        refuse_export()
    return anchor.new_empty(shape)


def _backend_to_read(handle: Tensor, is_learning: bool) -> Backend:
    anchor = ANCHORS[int(handle)]
    anchor.check()
    if is_learning:
        note_forward()
    return anchor.table._backend


@custom_op("sparsetable::lookup", mutates_args=(), tags=_NO_CUDA_GRAPH)
def lookup(
    anchor: Tensor, handle: Tensor, row_shape: list[int], is_learning: bool, keys: Tensor
) -> Tensor:
    backend = _backend_to_read(handle, is_learning)
    with active(backend.device):
        return _functions.lookup(backend, to_keys(keys, backend.device)).to(anchor)


@lookup.register_fake
def _(anchor: Tensor, handle: Tensor, row_shape: list[int], _: bool, keys: Tensor) -> Tensor:
    return _new_result(anchor, *keys.shape, *row_shape)


@custom_op("sparsetable::pool", mutates_args=(), tags=_NO_CUDA_GRAPH)
def pool(
    anchor: Tensor,
    handle: Tensor,
    row_shape: list[int],
    is_learning: bool,
    keys: Tensor,
    offsets: Tensor | None,
    has_last: bool,
    mode: str,
    weights: Tensor | None,
    with_slopes: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The bags' rows; then winners, slopes and bag numbers, each empty unless it is needed."""
    backend = _backend_to_read(handle, is_learning)
    with active(backend.device):
        bags = _functions.to_bags(backend, keys, offsets, has_last, mode, weights)
        pooled, won = _functions.pool(backend, bags, is_learning)
        winners, slopes, numbers = _for_backward(anchor, row_shape, 0, 0)
        if won is not None:
            winners = to_tensor(won).to(winners)
        if with_slopes:
            found = _functions.weight_slopes(backend, bags, pooled)
            slopes, numbers = found[0].to(slopes), found[1].to(numbers)
        return pooled.to(anchor), winners, slopes, numbers


@pool.register_fake
def _(anchor: Tensor, handle: Tensor, row_shape: list[int], *rest: Any) -> tuple[Tensor, ...]:
    is_learning, keys, offsets, has_last, mode, _, with_slopes = rest
    shape = keys.shape[:-1] if offsets is None else (offsets.shape[0] - int(has_last),)
    bags = math.prod(shape) if is_learning and mode == "max" else 0
    more = _for_backward(anchor, row_shape, bags, keys.numel() if with_slopes else 0)
    return _new_result(anchor, *shape, *row_shape), *more


def _for_backward(anchor: Tensor, row_shape: list[int], bags: int, keys: int) -> tuple[Tensor, ...]:
    width, new = math.prod(row_shape), anchor.new_empty
    return new((bags, width), dtype=torch.int64), new((keys, width)), new(keys, dtype=torch.int64)


@custom_op("sparsetable::record", mutates_args=(), tags=_NO_CUDA_GRAPH)
def record(
    handle: Tensor,
    grad: Tensor,
    keys: Tensor,
    offsets: Tensor | None,
    has_last: bool,
    mode: str | None,
    weights: Tensor | None,
    winners: Tensor | None,
) -> None:
    """Give the anchor the gradient of a pool, or with no `mode` that of a lookup."""
    if (anchor := ANCHORS.get(int(handle))) is None:  # the model was dropped before backward
        return
    backend = anchor.table._backend
    device = backend.device
    # The compiler reuses the memory of every argument, so none may be kept.
    grad, keys = grad.to(torch_dtype(backend.config.layout.read_dtype)), keys.clone()
    with active(device):
        if mode is None:
            term = _functions.lookup_gradient(backend, to_keys(keys, device), grad)
        else:
            bags = _functions.to_bags(backend, keys, offsets, has_last, mode, weights)
            won = device.asarray(winners) if mode == "max" else None
            term = _functions.pool_gradient(backend, bags, won, grad)
    anchor.receive(term)


record.register_fake(lambda *_: None)
record.register_effect(_private.ORDERED)


def _keep_lookup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1], inputs[4])


def _lookup_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    handle, keys = ctx.saved_tensors
    record(handle, grad, keys, None, False, None, None, None)
    return grad.new_ones(1), *[None] * 4


def _keep_pool(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, handle, _, _, keys, offsets, ctx.has_last, ctx.mode, weights, ctx.with_slopes = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(handle, keys, offsets, weights, *output[1:])


def _pool_backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    handle, keys, offsets, weights, winners, slopes, numbers = ctx.saved_tensors
    anchor_grad = weights_grad = None
    if ctx.needs_input_grad[0]:
        record(handle, grad, keys, offsets, ctx.has_last, ctx.mode, weights, winners)
        anchor_grad = grad.new_ones(1)
    if ctx.with_slopes:
        flat = _functions.weight_gradient(grad, slopes, numbers)
        weights_grad = flat.view(weights.shape).to(weights)
    return anchor_grad, *[None] * 7, weights_grad, None


lookup.register_autograd(_lookup_backward, setup_context=_keep_lookup)
pool.register_autograd(_pool_backward, setup_context=_keep_pool)
