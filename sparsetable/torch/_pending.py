"""A table's gradient between backward and step. docs/architecture.md shows its states."""

from enum import Enum, auto

from torch import Tensor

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
