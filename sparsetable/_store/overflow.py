"""How large a row may get, and what is known of how far a step moves it."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from sparsetable._store.base import OVERFLOW_MESSAGE, Rule

# Bounds Adam's mean / sqrt(square) while all its steps are tame: sqrt(1e5 / (1 - 0.999)), and as
# much again for rounding. The general bound is too loose for float16, which would try every step.
TAME_RATIO = 2e4


@cache
def largest_finite(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


def overflow_error(key: int) -> FloatingPointError:
    return FloatingPointError(OVERFLOW_MESSAGE.format(key))


def is_tame(rule: Rule) -> bool:
    """Whether Adam's betas keep mean / sqrt(square) small, however they mix with other such ones.

    By Cauchy-Schwarz, a step takes that ratio's square from r to at most fade * r + gain.
    """
    _, rate1, rate2, *_ = rule.settings
    if rate2 > 0.99:  # the square may cancel to zero
        return False
    fade, gain = (1 - rate1) ** 2 / (1 - rate2), rate1**2 / rate2
    return fade <= 0.999 and gain <= 1e5
