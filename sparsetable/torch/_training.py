"""Who trains a table's rows, and noticing that nobody does."""

import gc
from enum import Enum
from types import SimpleNamespace
from weakref import WeakSet, ref

from torch import Tensor
from torch.optim import Optimizer

CLOCK = SimpleNamespace(steps=0)  # of all optimizers in this process
_UNHELD_LIMIT = 2  # gradients that may go unused while no optimizer holds the parameter
_HELD_LIMIT = 128  # and while one does, since the rows may be meant to step less often


class RuleSource(Enum):
    """Where a table's optimizer came from. Pickles store the values."""

    LAYER = "layer"  # the layer's optimizer=, so only a SparseOptimizer steps it
    TABLE = "table"  # a table= that had one; a torch optimizer of its kind keeps its state
    NONE = "none"  # the layer was made without; any torch optimizer may give it one
    TORCH = "torch"  # as NONE, after a torch optimizer did


_TORCH = RuleSource.TORCH  # an enum's members are slow to look up


class Training:
    """The optimizers that hold or step an anchor. It refers to them weakly."""

    _owner: ref[Optimizer] | None = None
    _clock = -1  # at the last gradient
    _unused = 0  # gradients since the rows' last step, with other steps between them
    skipped = 0  # steps since then by a torch optimizer that left the rows to their owner

    def __init__(self, source: RuleSource) -> None:
        self.source = source
        self.holders = WeakSet[Optimizer]()  # those known to list the anchor
        self.followed: list[ref[Optimizer]] = []  # those that trained the rows, the latest last
        self.progress = SimpleNamespace(steps=0)  # which copies of the layer watch

    @property
    def owner(self) -> Optimizer | None:
        """The SparseOptimizer that steps the rows, if there is one."""
        return None if self._owner is None else self._owner()

    def claim(self, owner: Optimizer) -> None:
        self._owner, self._unused, self.skipped = ref(owner), 0, 0
        if self.source is _TORCH:
            self.source = RuleSource.NONE

    def note_step(self) -> None:
        self._unused = self.skipped = 0

    def note_gradient(self, anchor: Tensor) -> None:
        """Raise if other parameters keep stepping and these rows do not."""
        if self._clock == CLOCK.steps:
            return
        self._clock, self._unused = CLOCK.steps, self._unused + 1
        if self._unused <= _UNHELD_LIMIT:
            return
        if self.owner is None and not self.holders:
            self.holders.update(_holders_of(anchor))
        if self.owner is None and not self.holders:
            cause = "no optimizer holds its parameter. Make the optimizer once the model has it"
        elif self._unused > _HELD_LIMIT:
            cause = f"its optimizer has sat out {_HELD_LIMIT} steps of others. Step that one too"
        else:
            return
        raise RuntimeError(
            f"{anchor!r} keeps getting gradients, but what is stepped does not train the rows: "
            f"{cause}, or freeze the layer with requires_grad_(False)."
        )


def _holders_of(anchor: Tensor) -> list[Optimizer]:
    """torch announces an optimizer only when it steps, so one that has not must be searched for."""
    optimizers = [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]
    return [
        optimizer
        for optimizer in optimizers
        for group in vars(optimizer).get("param_groups", ())
        if any(parameter is anchor for parameter in group["params"])
    ]
