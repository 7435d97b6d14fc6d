"""Arithmetic that works only while rounding is respected, written once for every back end."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

C = 2.0**30
KAHAN_TERMS = 30_000
ORBIT_STEPS = 30_000
_DT = 2.0**-8

Kernel = Callable[..., tuple[Any, ...]]
Iterate = Callable[[Kernel, list[float], int], list[float]]
"""Feeds a kernel its own float32 results so many times."""


def term_gradient(update: Any) -> tuple[Any, ...]:
    """What autograd computes for the term, for back ends that have no autograd."""
    return (update - ((C + update) - C),)


def kahan_step(total: Any, lost: Any, term: Any) -> tuple[Any, ...]:
    return *_compensated_add(total, lost, term), term


def two_sum(a: Any, b: Any) -> tuple[Any, ...]:
    total = a + b
    seen_b = total - a
    return total, (a - (total - seen_b)) + (b - seen_b)


def double_double_step(high: Any, low: Any, term: Any) -> tuple[Any, ...]:
    total, error = two_sum(high, term)
    return *two_sum(total, error + low), term


def orbit_step(*state: Any) -> tuple[Any, ...]:
    """A leapfrog step of a Kepler orbit: x, y, vx and vy, each followed by its compensation."""
    x, y, vx, vy = (state[n : n + 2] for n in range(0, 8, 2))
    x, y = _compensated_add(*x, vx[0] * (_DT / 2)), _compensated_add(*y, vy[0] * (_DT / 2))
    square = x[0] * x[0] + y[0] * y[0]
    pull = -_DT / (square * square**0.5)
    vx, vy = _compensated_add(*vx, x[0] * pull), _compensated_add(*vy, y[0] * pull)
    x, y = _compensated_add(*x, vx[0] * (_DT / 2)), _compensated_add(*y, vy[0] * (_DT / 2))
    return *x, *y, *vx, *vy


def _compensated_add(*parts: Any) -> tuple[Any, ...]:
    total, lost, term = parts
    adjusted = term - lost
    updated = total + adjusted
    return updated, (updated - total) - adjusted


def damage(iterate: Iterate) -> dict[str, float]:
    """Relative errors against exact arithmetic."""
    tenth = 13421773 / 2**27  # the float32 nearest to 0.1
    exact = Fraction(tenth) * KAHAN_TERMS
    total, _, _ = iterate(kahan_step, [0, 0, tenth], KAHAN_TERMS)
    high, low, _ = iterate(double_double_step, [0, 0, tenth], KAHAN_TERMS)
    small = 2.0**-30
    _, remainder = iterate(two_sum, [1, small], 1)
    x, _, y, _, vx, _, vy, _ = iterate(orbit_step, [1, 0, 0, 0, 0, 0, 1, 0], ORBIT_STEPS)
    energy = (vx**2 + vy**2) / 2 - 1 / math.hypot(x, y)
    return {
        "kahan": float(abs(Fraction(total) / exact - 1)),
        "two_sum": abs(remainder / small - 1),
        "double_double": float(abs((Fraction(high) + Fraction(low)) / exact - 1)),
        "orbit_energy": abs(energy / -0.5 - 1),
    }
