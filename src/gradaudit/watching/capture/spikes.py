"""Notices a loss or a gradient far above its recent range."""

import math
from collections import deque
from typing import NamedTuple

_RECENT_STEPS, _FEWEST_STEPS = 50, 10
_RANGES_ABOVE = 3.0  # beyond the highest recent value, in units of highest minus lowest
_QUIET_STEPS = 20  # after a spike, since a run that diverges has one on every step


class Spike(NamedTuple):
    size: float  # how many times as far above its range as it takes to count
    description: str


class RecentRange:
    """``least_rise`` is the share of the highest value by which a very steady series must rise."""

    def __init__(self, subject: str, least_rise: float) -> None:
        self._subject, self._least_rise = subject, least_rise
        self._values: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._quiet_steps = _FEWEST_STEPS

    def add(self, value: float | None) -> Spike | None:
        """Enter a step's value, and return the spike if it is one. A NaN is an error instead."""
        if value is None or not math.isfinite(value):
            return None
        low, high = min(self._values, default=value), max(self._values, default=value)
        self._values.append(value)
        self._quiet_steps -= 1
        allowed = max(_RANGES_ABOVE * (high - low), self._least_rise * abs(high))
        if self._quiet_steps >= 0 or not allowed or value - high <= allowed:
            return None
        self._quiet_steps = _QUIET_STEPS
        text = f"{self._subject} was {value:.3g}, far above its recent {low:.3g} to {high:.3g}"
        return Spike((value - high) / allowed, text)
