"""The parameter that stands for a table's rows, wherever torch deals in parameters.

Autograd runs a module's backward only if some parameter needs it, and every tool that clears, clips
or unscales gradients goes through `parameter.grad`. So each table has an anchor: one number that
nothing reads, whose `grad` is the gradient of the rows.
"""

from __future__ import annotations

import copy
import warnings
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch._dynamo
from torch import Tensor, nn
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils.hooks import RemovableHandle

from sparsetable._store.base import Array, Gradient
from sparsetable.embedding import EmbeddingTable
from sparsetable.torch._bridge import (
    active,
    after_backward,
    is_inside_ddp,
    is_plain_backward,
    to_private_array,
    to_tensor,
    uncompiled,
)
from sparsetable.torch._lineage import Lineage
from sparsetable.torch._pending import Pending

_AUTOGRADS_GRAD: Any = Tensor.grad  # the attribute that Anchor.grad hides from Python
_TENSORS_DATA: Any = Tensor.data
_ToTerm = Callable[[Array], Gradient]
_ANCHORS: WeakValueDictionary[int, Anchor] = WeakValueDictionary()  # by the id of the table

CLOCK = SimpleNamespace(steps=0)  # of all optimizers in this process


class Anchor(nn.Parameter):
    table: EmbeddingTable
    pending: Pending | None = None
    is_hidden = False  # while an optimizer that cannot use its gradient steps
    is_unstepped = True  # no SparseOptimizer has claimed it, or stepped since another optimizer
    patience = 4  # gradients, with others' steps between them, until it warns that none was used
    on_backward: Callable[[], None] | None = None
    is_replicated = False  # it has been trained inside DistributedDataParallel
    is_lent = False  # while it was learning, a copy of its layer came to share it
    progress: SimpleNamespace  # its steps, which its copies watch
    lineage: Lineage | None = None  # if it is a copy that no optimizer has claimed
    _clock = -1  # at its last gradient
    _hooks: OrderedDict[int, Callable[[Tensor], Tensor | None]] | None = None
    _unhooked: Pending | None = None  # this backward pass's terms, until the hooks have seen them
    _one: Tensor  # its gradient as autograd and DistributedDataParallel see it

    @classmethod
    def of(
        cls, table: EmbeddingTable, data: Tensor | None = None, requires_grad: bool = True
    ) -> Anchor:
        """Modules on one table share its anchor, as tied layers share their weight."""
        if (anchor := _ANCHORS.get(id(table))) is not None:
            return anchor
        if data is None:
            data = _zeros(table, 1)
        anchor = _ANCHORS[id(table)] = cls(data, requires_grad)
        anchor.table, anchor._one = table, torch.ones_like(data)
        anchor.progress = SimpleNamespace(steps=0)
        return anchor

    def __deepcopy__(self, memo: dict[int, Any]) -> Anchor:
        self.check_lineage()
        twin = Anchor.of(copy.deepcopy(self.table, memo), self.data.clone(), self.requires_grad)
        if twin is not self and not twin.is_inference():  # which counts no writes
            twin.lineage = Lineage(self.progress, twin.table, twin._version)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.check_lineage()
        return Anchor.of, (self.table, self.data.clone(), self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Anchor of {self.table!r}"

    @property
    def data(self) -> Tensor:
        """As any tensor's, except that writes through it are counted."""
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        _TENSORS_DATA.__set__(self, value)
        torch.autograd.graph.increment_version(self)

    @property
    @uncompiled
    def grad(self) -> Tensor | None:
        """The summed gradient, with a row for each distinct key. Changes to it reach the step."""
        if self.pending is None or self.is_hidden:
            return None
        pending = self.pending
        if pending.view is None:
            rows = pending.merged().rows
            with torch.inference_mode(False):  # it may be changed after that mode has ended
                # Torch takes no maximum of nothing.
                tensor = to_tensor(rows) if len(rows) else _zeros(self.table, 1, rows.shape[1])
                pending.view = RowGradient.of(tensor, self)
        return pending.view

    @grad.setter
    @uncompiled
    def grad(self, value: Tensor | None) -> None:
        present = None if value is None else self.grad
        if value is not None and present is not None and value.shape == present.shape:
            present.copy_(value.detach())
        elif value is None or not value.any():
            self.clear()
        else:
            raise RuntimeError(
                "a table's gradient has a row for each key and comes from loss.backward(); "
                "it cannot be assigned from torch.autograd.grad or from another model"
            )

    def clear(self) -> None:
        """Drop the gradient, unless this is the dense optimizer tidying up ahead of our step."""
        if self.pending is not None and self.pending.is_due:
            self.pending.is_stale = True
        else:
            self.pending = None

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        """`hook` gets the rows' summed gradient from each backward pass, and may return another."""
        self._hooks = self._hooks or OrderedDict()
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    def convert(self, data: Tensor) -> None:
        """Take another dtype or device."""
        _AUTOGRADS_GRAD.__set__(self, None)
        _TENSORS_DATA.__set__(self, data)
        self._one = torch.ones_like(data)

    def check_lineage(self) -> None:
        """Raise if the rows were left out of an average."""
        if self.lineage is not None:
            self.lineage.check(self._version)

    def is_learning(self) -> bool:
        """Whether the forward pass that is under way must prepare for a backward one."""
        self.check_lineage()
        is_learning = torch.is_grad_enabled() and self.requires_grad
        if is_learning and is_inside_ddp():
            self.is_replicated = True
        return is_learning

    def receive(self, grad: Tensor, to_term: _ToTerm) -> Tensor | None:
        """Take a result's gradient, in a backward pass. Returns what to give autograd for this."""
        if not self.is_replicated and is_plain_backward():
            after_backward(partial(self._keep, grad.detach(), to_term))
            return None  # nothing waits for it, and adding it up would slow a small batch
        after_backward(partial(self._keep_if_added, grad.detach(), to_term, *self._own_grad()))
        if self.on_backward is not None:
            self.on_backward()
        return self._one

    def _own_grad(self) -> tuple[Tensor | None, int | None]:
        grad = _AUTOGRADS_GRAD.__get__(self)
        return grad, None if grad is None else grad._version

    @uncompiled
    def _keep_if_added(
        self, grad: Tensor, to_term: _ToTerm, seen: Tensor | None, version: int | None
    ) -> None:
        """If autograd added nothing, this is torch.autograd.grad, which keeps no gradient."""
        now = self._own_grad()
        if now[0] is not seen or now[1] != version:
            self._keep(grad, to_term)

    @uncompiled
    def _keep(self, grad: Tensor, to_term: _ToTerm) -> None:
        table = self.table
        with active(device := table._backend.device):
            term = to_term(to_private_array(grad, device)).without(table.padding_key)
        if not self._hooks:
            return self._accumulate(term)
        self._unhooked = self._unhooked or Pending(device)
        self._unhooked.add(term)
        after_backward(self.run_hooks)  # which is after the pass's other terms

    @uncompiled
    def run_hooks(self) -> None:
        if self._unhooked is None:
            return
        term, self._unhooked = self._unhooked.merged(), None
        rows = to_tensor(term.rows)
        for hook in list((self._hooks or {}).values()):
            if len(rows) and (result := hook(rows)) is not None:
                rows.copy_(result.detach())
        self._accumulate(term)

    def _accumulate(self, term: Gradient) -> None:
        # If it is still hidden, a dense step failed, and zero_grad could not see it since.
        if self.pending is None or self.pending.is_stale or self.is_hidden:
            self.pending = Pending(self.table._backend.device)
        self.pending.add(term)
        self.is_hidden = False
        if self._clock != CLOCK.steps:
            self._clock, self.patience = CLOCK.steps, self.patience - 1
            if self.patience == 0:
                warnings.warn(
                    f"{self.table!r} keeps getting gradients, but what is stepped does not train "
                    "the rows. Step a SparseOptimizer that was made after the module joined the "
                    "model, or freeze the module with requires_grad_(False).",
                    stacklevel=1,
                )


def _zeros(table: EmbeddingTable, *shape: int) -> Tensor:
    with active(device := table._backend.device):
        return to_tensor(device.xp.zeros(shape, table._backend.config.layout.read_dtype)).clone()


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
            if func == _SET_DATA and isinstance(args[0], cls):
                args[0].anchor.grad = args[1]
                return None
            if func in _ZEROS:
                return _zero(*args)
            result = func(*args, **(kwargs or {}))
            return cls.of(result, args[0].anchor) if func in _ALIASES else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


# torch.compile must break its graph at these, not treat them as tensors.
torch._dynamo.config.nontraceable_tensor_subclasses |= {Anchor, RowGradient}
# Or one table would have torch clip all the dense gradients one by one.
_foreach_supported_types.append(RowGradient)

_ALIASES = (Tensor.detach, _TENSORS_DATA.__get__)
_SET_DATA = _TENSORS_DATA.__set__
_ZEROS = (Tensor.zero_, torch._foreach_zero_)


def _zero(grads: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
    for grad in [grads] if isinstance(grads, Tensor) else grads:
        if isinstance(grad, RowGradient):
            grad.anchor.clear()  # the keys go too, or Adam would move their rows
            if grad.anchor.pending is not None:
                continue
        grad.zero_()
    return grads


def _unscale_once(grads: list[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    """GradScaler meets an anchor twice if the dense optimizer was given model.parameters()."""
    unscale = torch._amp_foreach_non_finite_check_and_unscale_
    unscale([grad for grad in grads if not isinstance(grad, RowGradient)], found_inf, inverse)
    for grad in grads:
        if isinstance(grad, RowGradient) and (pending := grad.anchor.pending) is not None:
            unscale([grad], found_inf, torch.ones_like(inverse) if pending.is_unscaled else inverse)
            pending.is_unscaled |= bool(inverse != 1)
