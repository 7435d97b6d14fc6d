"""Limits the time that an audit spends in calls of slow black boxes."""

from collections.abc import Callable
from time import monotonic
from typing import ParamSpec, TypeVar

from gradaudit.report.unchecked import UncheckedError

_SECONDS_FOR_EACH_BLACK_BOX = 2.0  # a fast kernel needs no more
# Shared by the others; about as long as people wait for a test.
_SECONDS_FOR_SLOW_BLACK_BOXES = 30.0

P = ParamSpec("P")
T = TypeVar("T")


class CallBudget:
    """Each black box gets a little time of its own, so that a slow one cannot starve the rest."""

    def __init__(self) -> None:
        self._shared_seconds = 0.0

    def limited(self, function: Callable[P, T], what: str) -> Callable[P, T]:
        own_seconds = 0.0

        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            nonlocal own_seconds
            on_shared_time = own_seconds > _SECONDS_FOR_EACH_BLACK_BOX
            if on_shared_time and self._shared_seconds > _SECONDS_FOR_SLOW_BLACK_BOXES:
                raise UncheckedError(
                    f"{what}: it is too slow to measure within the budget of "
                    f"{_SECONDS_FOR_SLOW_BLACK_BOXES:g} seconds; use smaller inputs"
                )
            start = monotonic()
            try:
                return function(*args, **kwargs)
            finally:
                seconds = monotonic() - start
                own_seconds += seconds
                self._shared_seconds += seconds if on_shared_time else 0.0

        return call
