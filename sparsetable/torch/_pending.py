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


class Pending:
    """The terms of every backward pass since the last step. They are summed only on demand."""

    state = State.OPEN
    # The next four describe the sum as it is, so a new term resets them.
    is_summed = False
    is_averaged = False  # over the ranks
    is_unscaled = False  # by a GradScaler
    view: Tensor | None = None  # of the summed rows, once torch has asked for them
    averaged_counts: Array | None = None  # of the first keys, if all ranks have those
    _later = 0  # keys in all terms but the first

    def __init__(self, device: Device, term: Gradient) -> None:
        self.device, self._terms = device, [term]

    @classmethod
    def averaged(cls, device: Device, shares: Gradient) -> "Pending":
        """From every rank's `share`."""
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
        """This rank's terms of the average over some. The device must be active."""
        own = self.to_send(rank)
        return own._replace(rows=own.rows / ranks)

    def add(self, term: Gradient) -> None:
        self.state, self.view = State.OPEN, None
        self.is_summed = self.is_averaged = self.is_unscaled = False
        self._later += len(term.keys) + 1
        self._terms.append(term)
        # Memory stays in proportion to the distinct keys, and time to the terms.
        if self._later > 2 * len(self._terms[0].keys):
            self.summed()

    def summed(self) -> Gradient:
        """One row and count for each key, in order of first appearance. They may be changed."""
        if not self.is_summed:
            if (term := self.joined()).is_summed:  # what is known of its rows may not last
                self._terms = [Gradient(term.keys, term.rows, counts=term.counts)]
            else:
                with active(self.device):
                    self._terms = [self.device.reduce_by_key(term)]
            self.is_summed, self._later = True, 0
        return self._terms[0]

    def joined(self) -> Gradient:
        """All terms as one, in which keys may repeat."""
        if len(self._terms) == 1:
            return self._terms[0]
        with active(self.device):
            return Gradient.concatenate(self._terms, self.device)


def no_gradient(backend: Backend) -> Gradient:
    xp, layout = backend.device.xp, backend.config.layout
    keys = xp.empty(0, "int64")
    return Gradient(keys, xp.empty((0, layout.width), layout.read_dtype), counts=keys)
