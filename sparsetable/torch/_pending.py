"""A table's gradient between backward and step. docs/architecture.md shows its states."""

from enum import Enum, auto

from torch import Tensor

from sparsetable._backend.interface import Backend
from sparsetable._store.base import Array, Device, Gradient
from sparsetable.torch._bridge import active


class State(Enum):
    """All but OPEN arise only if a torch optimizer holds rows that a SparseOptimizer steps."""

    OPEN = auto()  # backward adds to it, and zero_grad drops it
    HIDDEN = auto()  # that optimizer is stepping, and must find no gradient
    DUE = auto()  # it has stepped, and the SparseOptimizer is to come
    CLEARED = auto()  # zero_grad came while it was due: that step may have it, and no later one


_OPEN = State.OPEN  # an enum's members are slow to look up


class Pending:
    """The terms of every backward pass since the last step. They are summed only on demand."""

    # The next four describe the sum as it is, so a new term resets them.
    is_summed = False
    is_averaged = False  # over the ranks
    is_unscaled = False  # by a GradScaler
    view: Tensor | None = None  # of the summed rows, once torch has asked for them
    averaged_counts: Array | None = None  # of the first keys, if all ranks have those
    _later: list[Gradient] | None = None  # all terms but the first
    _later_keys = 0

    def __init__(self, device: Device, term: Gradient) -> None:
        self.device, self.state, self._first = device, _OPEN, term

    @classmethod
    def averaged(cls, device: Device, shares: Gradient) -> "Pending":
        """The average over the ranks, given all their `share`s joined."""
        pending = cls(device, shares)
        pending.averaged_counts, pending.is_averaged = pending.summed().counts, True
        return pending

    def to_send(self, rank: int) -> Gradient:
        """The sum, with the counts that this rank adds to the others'."""
        own = self.summed()
        if not rank or self.averaged_counts is None:
            return own
        counts: Array = own.counts
        with active(self.device):
            counts = counts.copy()  # every rank has the first ones, and rank 0 alone sends them
            counts[: len(self.averaged_counts)] -= self.averaged_counts
        return own._replace(counts=counts)

    def share(self, rank: int, ranks: int) -> Gradient:
        """This rank's terms, divided by the number of ranks. The device must be active."""
        own = self.to_send(rank)
        return own._replace(rows=own.rows / ranks)

    def add(self, term: Gradient) -> None:
        self.state, self.view = State.OPEN, None
        self.is_summed = self.is_averaged = self.is_unscaled = False
        self._later = self._later or []
        self._later.append(term)
        self._later_keys += len(term.keys) + 1
        # Memory stays in proportion to the distinct keys, and time to the terms.
        if self._later_keys > 2 * len(self._first.keys):
            self.summed()

    def summed(self) -> Gradient:
        """One row and count for each key, in order of first appearance. They may be changed."""
        if not self.is_summed:
            if (term := self.joined()).is_summed:  # what is known of its rows may not last
                term = Gradient(term.keys, term.rows, counts=term.counts)
            else:
                with active(self.device):
                    term = self.device.reduce_by_key(term)
            self._first, self._later, self._later_keys, self.is_summed = term, None, 0, True
        return self._first

    def joined(self) -> Gradient:
        """All terms as one, in which keys may repeat."""
        if self._later is None:
            return self._first
        with active(self.device):
            return Gradient.concatenate([self._first, *self._later], self.device)

    def for_step(self) -> Gradient:
        """As `joined`. If the step then refuses it, any zero_grad drops it."""
        self.state = _OPEN
        return self._first if self._later is None else self.joined()


def no_gradient(backend: Backend) -> Gradient:
    xp, layout = backend.device.xp, backend.config.layout
    keys = xp.empty(0, "int64")
    return Gradient(keys, xp.empty((0, layout.width), layout.read_dtype), counts=keys)
