"""A table's gradient between backward and step."""

from torch import Tensor

from sparsetable._store.base import Array, Device, Gradient
from sparsetable.torch._bridge import active


class Pending:
    """The terms of every backward pass since the last step. They are summed only on demand."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.terms: list[Gradient] = []
        self.is_merged = False
        self.is_unscaled = False  # by a GradScaler
        self.is_averaged = False  # over the ranks
        self.is_due = False  # the dense half of its step is taken, and the rows' half is to come
        self.is_stale = False  # cleared while due: that step may have it, and no later one
        self.averaged_counts: Array | None = None  # of the first keys, if all ranks have those
        self.view: Tensor | None = None  # of the merged rows, once torch has asked for them
        self._later = 0  # keys in all terms but the first

    def add(self, term: Gradient) -> None:
        self.is_merged = self.is_unscaled = self.is_averaged = self.is_due = False
        self.view = None
        self._later += len(term.keys) + 1 if self.terms else 0
        self.terms.append(term)
        # Memory stays in proportion to the distinct keys, and time to the terms.
        if self._later > 2 * len(self.terms[0].keys):
            self.merged()

    def merged(self) -> Gradient:
        """One row and count for each key, in order of first appearance. They may be changed."""
        if not self.is_merged:
            with active(self.device):
                self.terms = [self.device.reduce_by_key(self._joined())]
            self.is_merged, self._later = True, 0
        return self.terms[0]

    def for_step(self) -> Gradient:
        gradient = self._joined()
        self.is_due = False  # if the step refuses it, any zero_grad drops it
        return gradient

    def _joined(self) -> Gradient:
        if len(self.terms) == 1:
            return self.terms[0]
        with active(self.device):
            return Gradient.concatenate(self.terms, self.device)
