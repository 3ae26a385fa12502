"""The parameter that stands for a table's rows, wherever torch deals in parameters.

Autograd runs a module's backward only if some parameter needs it, and every tool that clears, clips
or unscales gradients goes through `parameter.grad`. So each layer has an anchor: one number that
nothing reads, whose `grad` is the gradient of the rows. It is on the model's device and of its
dtype, as results are, wherever the rows may be.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sparsetable._store.base import Gradient
from sparsetable.embedding import EmbeddingTable
from sparsetable.torch import _private
from sparsetable.torch._bridge import active, to_tensor, uncompiled
from sparsetable.torch._lineage import Lineage, refuse_average
from sparsetable.torch._owners import averaged, is_divided
from sparsetable.torch._pending import Pending, State
from sparsetable.torch._training import RuleSource, Training

_AUTOGRADS_GRAD: Any = Tensor.grad  # the attribute that Anchor.grad hides from Python
_TENSORS_DATA: Any = Tensor.data
_NUMBERS = count()
_REPLICAS = attrgetter("replicas")
ANCHORS: WeakValueDictionary[int, Anchor] = WeakValueDictionary()  # by their handles' values


class Anchor(nn.Parameter):
    # Every step reads these, and a tensor's other attributes take several times as long to find.
    __slots__ = (
        "_after_hooks",
        "_hooks",
        "exported",
        "lineage",
        "pending",
        "replicas",
        "table",
        "training",
    )

    table: EmbeddingTable
    row_shape: tuple[int, ...]
    handle: Tensor  # its number, as a tensor, since torch.compile would treat an int as a constant
    training: Training
    rows_stay = False  # the rows stay where they are when the model moves
    pending: Pending | None
    replicas: Any  # of the DistributedDataParallel that it was last wrapped in
    lineage: Lineage | None  # if it is a copy that no optimizer has claimed
    exported: Tensor | None  # counts writes to the state_dicts made since the last load
    _copies: WeakValueDictionary[int, Anchor]
    _hooks: OrderedDict[int, Callable[[Tensor], Tensor | None]]
    _after_hooks: OrderedDict[int, Callable[[Tensor], None]]
    _unhooked: Pending | None = None  # this backward pass's terms, until the hooks have seen them
    _one: Tensor  # its gradient as autograd and DistributedDataParallel see it

    @classmethod
    def create(
        cls, table: EmbeddingTable, data: Tensor, requires_grad: bool, source: RuleSource
    ) -> Anchor:
        number = next(_NUMBERS)
        anchor = ANCHORS[number] = cls(data, requires_grad)
        anchor.table, anchor.row_shape, anchor.training = table, table.row_shape, Training(source)
        anchor.handle, anchor._one = torch.tensor(number, device="cpu"), torch.ones_like(data)
        anchor._hooks, anchor._after_hooks = OrderedDict(), OrderedDict()
        anchor._copies = WeakValueDictionary()
        anchor.pending = anchor.replicas = anchor.lineage = anchor.exported = None
        return anchor

    @classmethod
    def of(
        cls,
        table: EmbeddingTable,
        data: Tensor,
        requires_grad: bool = True,
        source: str = "table",
        rows_stay: bool = False,
    ) -> Anchor:
        """The table's anchor, which layers share as tied ones do their weight; pickles call this.

        A layer that differs from the others in being frozen, or in its device, gets its own.
        """
        for anchor in all_of(table):
            if (anchor.requires_grad, anchor.device) == (requires_grad, data.device):
                anchor.training.source = RuleSource(source)
                break
        else:
            anchor = cls.create(table, data, requires_grad, RuleSource(source))
        anchor.rows_stay |= rows_stay
        return anchor

    def _arguments(self) -> tuple[Any, ...]:
        source = self.training.source.value
        return torch.zeros_like(self), self.requires_grad, source, self.rows_stay

    def __deepcopy__(self, memo: dict[int, Any]) -> Anchor:
        self.check()
        twin = Anchor.of(copy.deepcopy(self.table, memo), *self._arguments())
        if twin.table is not self.table and not twin.is_inference():  # which counts no writes
            backend, writes = twin.table._backend, _private.writes_to(twin)
            twin.lineage = Lineage(self.training.progress, backend, writes)
            self._copies[id(twin)] = twin
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.check()
        return Anchor.of, (self.table, *self._arguments())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Anchor of {self.table!r}"

    def converted(self, data: Tensor) -> Anchor:
        """Take another dtype or device; in place, so that optimizers keep it, if torch can."""
        _AUTOGRADS_GRAD.__set__(self, None)
        try:
            _TENSORS_DATA.__set__(self, data)
        except RuntimeError:  # as to or from the meta device
            return Anchor.of(self.table, data, *self._arguments()[1:])
        self._one = torch.ones_like(data)
        return self

    # ---- Writes that were meant for the rows

    def detach(self) -> Tensor:
        """As any tensor's, except that an average which lacks the rows cannot be copied in."""
        value = super().detach()
        if self._copies and self._has_stale_copy():
            value.copy_ = refuse_average  # type: ignore[method-assign]
        return value

    @property
    def data(self) -> Tensor:
        """As `detach`, so writes through it are counted."""
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if self._has_stale_copy():
            refuse_average()
        _TENSORS_DATA.__set__(self, value)
        torch.autograd.graph.increment_version(self)

    def check(self) -> None:
        """Raise if the rows were left out of something that was done to the other parameters."""
        if self.lineage is not None and self._is_stale():
            refuse_average()
        if self.exported is not None and _private.writes_to(self.exported):
            raise RuntimeError(
                "this layer's state_dict was filled in place, as by torch.distributed.checkpoint, "
                "but it is a copy, so the rows are as they were. Call model.load_state_dict on it, "
                "or load with planner=sparsetable.torch.LoadPlanner(model)."
            )

    def _is_stale(self) -> bool:
        lineage = self.lineage
        return bool(lineage and lineage.is_stale(self.table._backend, _private.writes_to(self)))

    def _has_stale_copy(self) -> bool:
        return any(map(Anchor._is_stale, list(self._copies.values())))

    def note_load(self) -> None:
        """The rows were replaced, with their state."""
        self.exported, self.training.followed = None, []
        if self.lineage is not None:
            self.lineage.restart(self.table._backend, _private.writes_to(self))

    # ---- The gradient

    @property
    @uncompiled
    def grad(self) -> Tensor | None:
        """The summed gradient, with a row for each distinct key. Changes to it reach the step."""
        pending = self.pending
        # The compiler copies an input's gradient, which it expects to have the input's shape.
        if pending is None or pending.state is State.HIDDEN or _private.is_compiler_asking():
            return None
        if not pending.is_averaged and is_divided(self):
            pending = self.pending = averaged(self.table._backend, pending)
        if pending.view is None:
            rows = pending.summed().rows
            with torch.inference_mode(False):  # it may be changed after that mode has ended
                tensor = to_tensor(rows)
                if not len(rows):  # torch takes no maximum of nothing
                    tensor = tensor.new_zeros((1, rows.shape[1]))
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
                "a table's gradient has a row for each key and comes from loss.backward(); it "
                "cannot be assigned from torch.autograd.grad, compiled autograd or another model"
            )

    def clear(self) -> None:
        """Drop the gradient, but keep it if a SparseOptimizer has yet to follow a dense step."""
        if self.pending is not None and self.pending.state in (State.DUE, State.CLEARED):
            self.pending.state = State.CLEARED
        else:
            self.pending = None

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        """`hook` gets the rows' summed gradient from each backward pass, and may return another."""
        return _register(self._hooks, hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> RemovableHandle:
        """`hook` gets the anchor at the end of each backward pass that reached the rows."""
        return _register(self._after_hooks, hook)

    def receive(self, term: Gradient) -> Tensor | None:
        """Take a term, in a backward pass. Returns what to give autograd as this one's gradient."""
        if self.replicas is None and _private.is_plain_backward():
            _private.after_backward(partial(_keep_all, (self,), (term,)))
            return None  # nothing waits for it, and adding it up would slow a small batch
        _private.after_backward(partial(self._keep_if_added, term, *self._autograds_grad()))
        if self.replicas is not None:
            self.replicas.on_backward()
        return self._one

    def hide_gradient(self) -> None:
        """Make `grad` None for a torch optimizer. A compiled one also reads autograd's own."""
        _AUTOGRADS_GRAD.__set__(self, None)
        if self.pending is not None:
            self.pending.state = State.HIDDEN

    def _autograds_grad(self) -> tuple[Tensor | None, int | None]:
        grad = _AUTOGRADS_GRAD.__get__(self)
        return grad, None if grad is None else _private.writes_to(grad)

    @uncompiled
    def _keep_if_added(self, term: Gradient, seen: Tensor | None, writes: int | None) -> None:
        """If autograd added nothing, this is torch.autograd.grad, which keeps no gradient."""
        now = self._autograds_grad()
        if now[0] is not seen or now[1] != writes:
            self.keep(term)

    def keep(self, term: Gradient) -> None:
        self.training.note_gradient(self)
        if self._hooks or self._after_hooks:
            self._unhooked = self._with(self._unhooked, term)
            _private.after_backward(self.run_hooks)  # which is after the pass's other terms
        else:
            self.pending = self._with(self.pending, term)

    @uncompiled
    def run_hooks(self) -> None:
        if self._unhooked is None:
            return
        term, self._unhooked = self._unhooked.summed(), None
        rows = to_tensor(term.rows)
        for hook in list(self._hooks.values()):
            if len(rows) and (result := hook(rows)) is not None:
                rows.copy_(result.detach())
        self.pending = self._with(self.pending, term)
        for after in list(self._after_hooks.values()):
            after(self)

    def _with(self, pending: Pending | None, term: Gradient) -> Pending:
        # If it is still hidden, a dense step failed, and zero_grad could not see it since.
        if pending is None or pending.state in (State.CLEARED, State.HIDDEN):
            return Pending(self.table._backend.device, term)
        pending.add(term)
        return pending


def receive_all(
    anchors: Sequence[Anchor], terms: Sequence[Gradient], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """`Anchor.receive` for each that wants its term, with one callback if none needs more."""
    if all(wanted) and _private.is_plain_backward() and not any(map(_REPLICAS, anchors)):
        _private.after_backward(partial(_keep_all, anchors, terms))
        return [None] * len(anchors)
    each = zip(anchors, terms, wanted, strict=True)
    return [anchor.receive(term) if is_wanted else None for anchor, term, is_wanted in each]


@uncompiled
def _keep_all(anchors: Sequence[Anchor], terms: Sequence[Gradient]) -> None:
    for anchor, term in zip(anchors, terms, strict=True):
        anchor.keep(term)


def all_of(table: EmbeddingTable) -> list[Anchor]:
    return [anchor for anchor in list(ANCHORS.values()) if getattr(anchor, "table", None) is table]


def first_value(table: EmbeddingTable) -> Tensor:
    """What a new anchor holds: a zero like those that the table reads as."""
    with active(device := table._backend.device):
        return to_tensor(device.xp.zeros(1, table._backend.config.layout.read_dtype)).clone()


def _register(hooks: OrderedDict[int, Any], hook: Any) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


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
        if func is _private.UNSCALE:
            return _plainly(_unscale_once, args)
        if func in (Tensor.zero_, _private.ZERO_ALL):
            return _plainly(_zero, args)
        if func is torch.distributed.all_reduce:
            raise RuntimeError(
                "each rank's gradient is for other keys, so all_reduce cannot average it; wrap "
                "the model in DistributedDataParallel"
            )
        if func == _TENSORS_DATA.__set__ and isinstance(args[0], cls):
            args[0].anchor.grad = args[1]
            return None
        result = _plainly(func, args, kwargs)
        is_alias = func in (Tensor.detach, _TENSORS_DATA.__get__)
        return cls.of(result, args[0].anchor) if is_alias else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def _plainly(func: Callable[..., Any], args: Any, kwargs: Any = None) -> Any:
    """Call `func` as if all gradients were ordinary tensors."""
    return Tensor.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]


def _zero(grads: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
    for grad in [grads] if isinstance(grads, Tensor) else grads:
        if isinstance(grad, RowGradient):
            grad.anchor.clear()  # the keys go too, or Adam would move their rows
            if grad.anchor.pending is not None:
                continue
        grad.zero_()
    return grads


def _unscale_once(grads: list[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    """GradScaler meets an anchor twice if a dense optimizer holds it and is stepped apart."""
    unscale = _private.UNSCALE
    unscale([grad for grad in grads if not isinstance(grad, RowGradient)], found_inf, inverse)
    for grad in grads:
        if isinstance(grad, RowGradient) and (pending := grad.anchor.pending) is not None:
            unscale([grad], found_inf, torch.ones_like(inverse) if pending.is_unscaled else inverse)
            pending.is_unscaled |= bool(inverse != 1)
