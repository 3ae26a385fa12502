"""Checks of single arguments. Each returns a plain Python value, or raises naming the argument."""

import importlib
import math
import numbers
from collections.abc import Collection, Iterable
from itertools import islice
from reprlib import repr as brief
from typing import Any, TypeVar

import numpy as np

_Kind = TypeVar("_Kind")

LISTS = (list, tuple, range)
MAX_DEPTH = 64  # NumPy's most axes
_INTEGERS = (int, numbers.Integral)  # the abstract class alone is slow to test for


def whole_number(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, _INTEGERS):
        raise TypeError(f"{name} must be an integer, got {brief(value)}")
    if not least <= int(value) <= most:
        bound = f"at least {least:,}" if int(value) < least else f"at most {most:,}"
        raise ValueError(f"{name} must be {bound}, got {value}")
    return int(value)


def real_number(name: str, value: Any, least: float = -math.inf) -> float:
    is_array = isinstance(value, np.ndarray) and value.ndim > 0
    if is_array or isinstance(value, bool | np.bool_) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {brief(value)}")
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, got {number}")
    if number < least:
        raise ValueError(f"{name} must be at least {least:g}, got {number}")
    return number


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, choices))}; got {brief(value)}"
        )
    return str(value)


def short_list(name: str, values: Any, most: int) -> list[Any]:
    """An endless iterable is refused too."""
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, got {brief(values)}")
    if len(entries := list(islice(values, most + 1))) > most:
        raise ValueError(f"{name} must have at most {most:,} entries, got {brief(values)}")
    return entries


def shape_of(name: str, values: Any) -> tuple[int, ...]:
    """np.shape, from the first entries alone: a range, or a list that repeats one, can be vast."""
    shape: tuple[int, ...] = ()
    while isinstance(values, LISTS):
        if len(shape) == MAX_DEPTH:
            raise ValueError(f"{name} has lists nested more than {MAX_DEPTH} deep, or holds itself")
        if not values:
            return (*shape, 0)
        length = values.index(values[-1]) + 1 if isinstance(values, range) else len(values)
        shape, values = (*shape, length), values[0]
    inner = getattr(values, "shape", ())
    return (*shape, *inner) if isinstance(inner, tuple) else shape


def extent(shape: tuple[int, ...]) -> int:
    """The elements of a shape, as if its empty axes were not there: those still take time."""
    return math.prod(filter(None, shape))


def instance_of(name: str, value: Any, kind: type[_Kind]) -> _Kind:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")
    return value


def reworded(error: Exception, place: str) -> Exception:
    """An error of the same kind that says where it arose, such as "in the table 'x'"."""
    if type(error).__module__ != "builtins" or len(error.args) != 1:
        error.add_note(f"This was {place}.")
        return error
    return type(error)(f"{place}: {error.args[0]}")


def optional_module(name: str, use: str) -> Any:
    """A module of a package that only `use` needs."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        package = name.partition(".")[0]
        raise ModuleNotFoundError(
            f"{use} needs {package}: pip install {package}", name=package
        ) from error
