"""A quick proof that a step cannot overflow. Where it fails, a store tries the step to see."""

import math
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from sparsetable._store.base import Layout, Rule

_TAME_RATIO = 2e4  # sqrt(1e5 / (1 - 0.999)), and as much again for rounding


@cache
def largest_finite(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


def overflow_error(key: int) -> FloatingPointError:
    return FloatingPointError(
        f"the gradient of key {key} is not finite, or would overflow its row or optimizer state; "
        "nothing was changed. Skip this batch, clip the gradient or lower the learning rate."
    )


class TameAdam(Rule):
    """A step of Adam whose betas are tame, as were those of every step that made its state.

    The general bound on such a step is too loose for float16, which would try each one first.
    """


def is_tame(rule: Rule) -> bool:
    """Whether Adam's betas keep mean / sqrt(square) small, however they mix with other such ones.

    By Cauchy-Schwarz, a step takes that ratio's square from r to at most fade * r + gain.
    """
    _, rate1, rate2, *_ = rule.settings
    if rate2 > 0.99:  # the square may cancel to zero
        return False
    fade, gain = (1 - rate1) ** 2 / (1 - rate2), rate1**2 / rate2
    return fade <= 0.999 and gain <= 1e5


def surely_fits(rule: Rule, layout: Layout, g: float, w: float, s: float) -> bool:
    """Whether gradients, values and states no larger than g, w and s give a finite result."""
    work, value = _reach(rule, layout, g + rule.weight_decay * w, w, s)
    # Sums rather than max(), so that a NaN is passed on and fails the test.
    work += rule.weight_decay + sum(map(abs, rule.settings))
    return (
        work < largest_finite(layout.read_dtype) / 16 and value < largest_finite(layout.dtype) / 2
    )


def _reach(rule: Rule, layout: Layout, g: float, w: float, s: float) -> tuple[float, float]:
    """Bounds on every intermediate result of the formula, and on the new value."""
    match rule.formula, rule.settings:
        case "sgd", (lr,):
            return g, w + lr * g
        case "momentum", (lr, momentum, _):
            direction = (1 + momentum) * (g + momentum * s)
            return direction, w + lr * direction
        case "adagrad" | "rowwise_adagrad", (lr, eps):
            width = layout.width if rule.formula == "rowwise_adagrad" else 1
            return s + width * g * g + lr / (eps or 1e-23), w + lr * _normalised(eps, width)
        case "adam", (lr, _, _, eps, keep):
            ratio = (g + s) / eps if eps > 1e-37 else math.inf
            work = g + s + g * g + ratio
            if isinstance(rule, TameAdam):  # the last term is for squares that underflowed
                ratio = min(ratio, _TAME_RATIO + 1e-15 / eps)
            return work, w * abs(keep) + lr * ratio
        case "ftrl", (lr, beta, l1, l2):
            stiffness = (beta + math.sqrt(s + g * g)) / lr + l2 if lr else 0.0
            work = s + g * g + g + (w + 1) * stiffness + l1
            return work, w + lr * _normalised(beta + l2 * lr, 1)
    raise AssertionError(rule)


def _normalised(eps: float, width: int) -> float:
    """Bounds g / (sqrt(sum) + eps), where the sum holds g**2 / width unless that underflowed."""
    return math.sqrt(width) * (2 + 1e-22 / (eps or 1e-23))
