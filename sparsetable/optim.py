"""How rows learn. Names, defaults and formulas are PyTorch's, where it has the rule.

Every optimizer is lazy: a row outside the batch does not move, and neither does its state.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, replace
from functools import lru_cache
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from sparsetable._checks import real_number
from sparsetable._store.base import Column, Layout, Rule

__all__ = ["FTRL", "SGD", "Adagrad", "Adam", "AdamW", "Optimizer", "RowwiseAdagrad"]

_ANY_LAYOUT = Layout((1,), np.dtype(np.float32))
_rule = lru_cache(256)(Rule)  # a step asks for one for each table, and most are equal


@dataclass
class Optimizer(ABC):
    """The base of the optimizers. Settings are checked whenever they are assigned."""

    lr: float
    _is_in_table = False
    _state = None  # as `_kept_state` found it, until a setting changes
    # Replaced by each assignment to a table's copy, so that one of an equal value shows too.
    assignments = MappingProxyType(dict[str, object]())

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__:
            raise AttributeError(f"{type(self).__name__} has no setting {name!r}")
        value = self._checked(name, value)
        if self._is_in_table and not self.keeps_state_of(replace(self, **{name: value})):
            raise ValueError(
                f"{name}={value} changes the state that the table keeps for each row; "
                "assign a new optimizer to the table instead"
            )
        object.__setattr__(self, name, value)
        object.__setattr__(self, "_state", None)
        if self._is_in_table:
            object.__setattr__(self, "assignments", self.assignments | {name: object()})

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def _checked(self, name: str, value: Any) -> Any:
        return real_number(name, value, 0)

    def for_table(self) -> Self:
        """The copy that a table keeps. :meta private:"""
        copy = replace(self)
        object.__setattr__(copy, "_is_in_table", True)
        return copy

    def keeps_state_of(self, other: "Optimizer | None") -> bool:
        """Whether the two differ only in their rates. :meta private:"""
        if other is None or type(other) is not type(self):
            return False
        return Optimizer._kept_state(other) == self._kept_state()

    def _kept_state(self) -> dict[str, Column]:
        """Remembered, since a scheduler has every step of every table ask for it."""
        if (state := self._state) is None:
            object.__setattr__(self, "_state", state := self.state_columns(_ANY_LAYOUT))
        return state

    @abstractmethod
    def state_columns(self, layout: Layout) -> dict[str, Column]:
        """What is kept for each row, in the order that the formula takes it. :meta private:"""

    @abstractmethod
    def rule(self, count: int) -> Rule:
        """This optimizer's step number `count`, from 1. :meta private:"""


def _like_rows(layout: Layout, *names: str, first: float = 0.0) -> dict[str, Column]:
    return dict.fromkeys(names, Column(layout.shape, layout.read_dtype, first))


@dataclass
class SGD(Optimizer):
    """Gradient descent, as torch.optim.SGD. With momentum, its state is "momentum_buffer"."""

    lr: float = 1e-3
    _: KW_ONLY
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    def _checked(self, name: str, value: Any) -> Any:
        if name != "nesterov":
            return super()._checked(name, value)
        if value not in (True, False):
            raise TypeError(f"nesterov must be True or False, got {value!r}")
        if value and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0")
        return bool(value)

    def state_columns(self, layout: Layout) -> dict[str, Column]:
        return _like_rows(layout, "momentum_buffer") if self.momentum else {}

    def rule(self, count: int) -> Rule:
        if self.momentum:
            return _rule("momentum", (self.lr, self.momentum, self.nesterov), self.weight_decay)
        return _rule("sgd", (self.lr,), self.weight_decay)


@dataclass
class Adagrad(Optimizer):
    """As torch.optim.Adagrad. Its state is "sum", each element's squared gradients."""

    lr: float = 1e-2
    _: KW_ONLY
    eps: float = 1e-10
    initial_accumulator_value: float = 0.0
    weight_decay: float = 0.0

    def state_columns(self, layout: Layout) -> dict[str, Column]:
        return _like_rows(layout, "sum", first=self.initial_accumulator_value)

    def rule(self, count: int) -> Rule:
        return _rule("adagrad", (self.lr, self.eps), self.weight_decay)


@dataclass
class RowwiseAdagrad(Adagrad):
    """Adagrad with one "sum" for a whole row, of the mean of its squared gradient."""

    def state_columns(self, layout: Layout) -> dict[str, Column]:
        return {"sum": Column((), layout.read_dtype, self.initial_accumulator_value)}

    def rule(self, count: int) -> Rule:
        return _rule("rowwise_adagrad", (self.lr, self.eps), self.weight_decay)


@dataclass
class Adam(Optimizer):
    """As torch.optim.SparseAdam. Its state is "exp_avg" and "exp_avg_sq"."""

    lr: float = 1e-3
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def _checked(self, name: str, value: Any) -> Any:
        if name == "betas":
            pair = hasattr(value, "__len__") and len(value) == 2
            if not pair or not all(0 <= real_number(name, beta) < 1 for beta in value):
                raise ValueError(f"betas must be two numbers in [0, 1), got {value!r}")
            return tuple(map(float, value))
        if name == "eps" and value == 0:
            raise ValueError("eps must be above 0")
        return super()._checked(name, value)

    def state_columns(self, layout: Layout) -> dict[str, Column]:
        return _like_rows(layout, "exp_avg", "exp_avg_sq")

    def rule(self, count: int) -> Rule:
        beta1, beta2 = self.betas
        lr = self.lr * math.sqrt(1 - beta2**count) / (1 - beta1**count)
        return _rule("adam", (lr, 1 - beta1, 1 - beta2, self.eps, self._kept()))

    def _kept(self) -> float:
        return 1.0


@dataclass
class AdamW(Adam):
    """Adam, after shrinking the batch's rows by lr * weight_decay."""

    _: KW_ONLY
    weight_decay: float = 1e-2

    def _kept(self) -> float:
        return 1 - self.lr * self.weight_decay


@dataclass
class FTRL(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013); `l1` makes elements exactly zero. State: "z" and "n".

    It trains on from whatever value a row has, so first values and rows that were set survive.
    """

    lr: float = 0.1
    _: KW_ONLY
    beta: float = 1.0
    l1: float = 0.0
    l2: float = 0.0

    def state_columns(self, layout: Layout) -> dict[str, Column]:
        return _like_rows(layout, "z", "n")

    def rule(self, count: int) -> Rule:
        return _rule("ftrl", (self.lr, self.beta, self.l1, self.l2))
