"""The parameter that stands for a table's rows, wherever torch deals in parameters.

Autograd runs a module's backward only if some parameter needs it, and every tool that clears, clips
or unscales gradients goes through `parameter.grad`. So each module has an anchor: one number that
nothing reads, whose `grad` is the gradient of the rows.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, nn

from sparsetable._store.base import Array, Gradient
from sparsetable.embedding import EmbeddingTable
from sparsetable.torch._bridge import (
    after_backward,
    is_inside_ddp,
    to_private_array,
    to_tensor,
    uncompiled,
)
from sparsetable.torch._pending import Pending

_AUTOGRADS_GRAD: Any = Tensor.grad  # the attribute that Anchor.grad hides from Python
_ToTerm = Callable[[Array], Gradient]


class Anchor(nn.Parameter):
    table: EmbeddingTable
    pending: Pending | None = None
    is_hidden = False  # while an optimizer that cannot use its gradient steps
    is_unstepped = True  # no SparseOptimizer has claimed it, or stepped since another optimizer
    peers: Sequence[Anchor] = ()  # the anchors of all modules on this table, if there are several
    is_replicated = False  # it has been trained inside DistributedDataParallel
    _one: Tensor  # its gradient as autograd and DistributedDataParallel see it

    @classmethod
    def of(
        cls, table: EmbeddingTable, data: Tensor | None = None, requires_grad: bool = True
    ) -> Anchor:
        if data is None:
            store = table._store
            data = to_tensor(store.device.xp.zeros(1, store.layout.read_dtype)).clone()
        anchor = cls(data, requires_grad)
        anchor.table, anchor._one = table, torch.ones_like(data)
        return anchor

    def __deepcopy__(self, memo: dict[int, Any]) -> Anchor:
        return Anchor.of(copy.deepcopy(self.table, memo), self.data.clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Anchor.of, (self.table, self.data.clone(), self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Anchor of {self.table!r}"

    @property
    @uncompiled
    def grad(self) -> Tensor | None:
        """The summed gradient, with a row for each distinct key. Changes to it reach the step."""
        if self.pending is None or self.is_hidden:
            return None
        rows = self.pending.merged().rows
        if not len(rows):  # torch takes no maximum of nothing
            rows = self.pending.device.xp.zeros((1, rows.shape[1]), rows.dtype)
        return RowGradient.of(to_tensor(rows), self)

    @grad.setter
    @uncompiled
    def grad(self, value: Tensor | None) -> None:
        present = None if value is None else self.grad
        if value is not None and present is not None and value.shape == present.shape:
            present.copy_(value.detach())
        elif value is None or not value.any():
            self.pending = None
        else:
            raise RuntimeError(
                "a table's gradient has a row for each key and comes from loss.backward(); "
                "it cannot be assigned from torch.autograd.grad or from another model"
            )

    def convert(self, data: Tensor) -> None:
        """Take another dtype or device."""
        _AUTOGRADS_GRAD.__set__(self, None)
        self.data, self._one = data, torch.ones_like(data)

    def is_learning(self) -> bool:
        """Whether the forward pass that is under way must prepare for a backward one."""
        is_learning = self.requires_grad and torch.is_grad_enabled()
        if is_learning and is_inside_ddp():
            self.is_replicated = True
        return is_learning

    def receive(self, grad: Tensor, to_term: _ToTerm) -> Tensor:
        """Take a result's gradient, in a backward pass. Returns what to give autograd for this."""
        seen = _AUTOGRADS_GRAD.__get__(self)
        version = None if seen is None else seen._version
        after_backward(partial(self._keep, grad.detach(), to_term, seen, version))
        return self._one

    @uncompiled
    def _keep(
        self, grad: Tensor, to_term: _ToTerm, seen: Tensor | None, version: int | None
    ) -> None:
        if _AUTOGRADS_GRAD.__get__(self) is seen and (seen is None or seen._version == version):
            return  # autograd added nothing: this is torch.autograd.grad, which keeps no gradient
        term = to_term(to_private_array(grad, self.table._store.device))
        self.holder().accumulate(self.table._without_padding(term))

    def holder(self) -> Anchor:
        """Modules on one table keep one gradient, so that its norm is that of their sum."""
        for peer in self.peers:
            if peer.requires_grad:
                return peer
        return self

    def accumulate(self, term: Gradient) -> None:
        if self.pending is None:
            self.pending = Pending(self.table._store.device)
        self.pending.add(term)
        self.is_hidden = False


class RowGradient(Tensor):
    """An ordinary tensor, but for the few calls that must mean something else for a table."""

    anchor: Anchor

    @classmethod
    def of(cls, rows: Tensor, anchor: Anchor) -> RowGradient:
        gradient = rows.as_subclass(cls)
        gradient.anchor = anchor
        return gradient

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch._amp_foreach_non_finite_check_and_unscale_:
                return _unscale_once(*args)
            if func is torch.distributed.all_reduce:
                raise RuntimeError(
                    "each rank's gradient is for other keys, so all_reduce cannot average it; wrap "
                    "the model in DistributedDataParallel and give that to SparseOptimizer"
                )
            result = func(*args, **(kwargs or {}))
            if func in _ALIASES:
                return cls.of(result, args[0].anchor)
            if func in _ZEROS:  # the keys go too, or Adam would move their rows
                for tensor in args if func is Tensor.zero_ else args[0]:
                    if isinstance(tensor, cls):
                        tensor.anchor.pending = None
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


# torch.compile must break its graph at these, not treat them as tensors.
torch._dynamo.config.nontraceable_tensor_subclasses |= {Anchor, RowGradient}

_ALIASES = (Tensor.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
_ZEROS = (Tensor.zero_, torch._foreach_zero_)


def _unscale_once(grads: list[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    """GradScaler meets an anchor twice if the dense optimizer was given model.parameters()."""
    unscale = torch._amp_foreach_non_finite_check_and_unscale_
    unscale([grad for grad in grads if not isinstance(grad, RowGradient)], found_inf, inverse)
    for grad in grads:
        if isinstance(grad, RowGradient) and (pending := grad.anchor.pending) is not None:
            unscale([grad], found_inf, torch.ones_like(inverse) if pending.is_unscaled else inverse)
            pending.is_unscaled |= bool(inverse != 1)
