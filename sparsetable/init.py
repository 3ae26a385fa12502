"""How a row starts. Its first value depends on the table's seed and the row's key, nothing else."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields

from sparsetable._checks import real_number
from sparsetable._store.base import FirstValues

__all__ = ["Constant", "Initializer", "Normal", "Uniform"]


@dataclass(frozen=True)
class Initializer(ABC):
    """The base of the initializers."""

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, real_number(field.name, getattr(self, field.name)))

    @abstractmethod
    def first_values(self, seed: int) -> FirstValues:
        """What the kernels draw from. :meta private:"""


@dataclass(frozen=True)
class Normal(Initializer):
    """Normally distributed values."""

    mean: float = 0.0
    std: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("std", self.std, 0)

    def first_values(self, seed: int) -> FirstValues:
        return FirstValues("normal", self.mean, self.std, seed)


@dataclass(frozen=True)
class Uniform(Initializer):
    """Values spread evenly between `low` and `high`."""

    low: float
    high: float

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("high", self.high, self.low)

    def first_values(self, seed: int) -> FirstValues:
        return FirstValues("uniform", self.low, self.high - self.low, seed)


@dataclass(frozen=True)
class Constant(Initializer):
    """The same value everywhere."""

    value: float

    def first_values(self, seed: int) -> FirstValues:
        return FirstValues("constant", self.value, 0.0, seed)
