"""A tripped wire waits for an audit. What never gets one is unchecked, with its step."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from gradaudit.numerics import thresholds
from gradaudit.report.unchecked import Unchecked
from gradaudit.watching.events import Backward


@dataclass(eq=False)
class Trip:
    key: Hashable  # the same when it trips again
    description: str
    was_audited: Callable[[], bool]  # whether an audit has since seen the like
    was_cleared: Callable[[], bool]  # and, under a guard, found nothing wrong with it
    holds_back: bool = True  # under a guard
    needs_audit: bool = True  # else it brings one, but the verdict does not wait for it


@dataclass
class _Waiting:
    trip: Trip
    last_step: int
    windows: list[range] = field(default_factory=list)  # the steps to record
    backwards: list[Backward] = field(default_factory=list)  # the first ones, and the last


class WaitingTrips:
    def __init__(self, unchecked: Unchecked, is_guarded: bool) -> None:
        self._unchecked, self._is_guarded = unchecked, is_guarded
        self._waiting: dict[Hashable, _Waiting] = {}
        self._spent = 0

    def awaits(self, step: int) -> bool:
        """A term may come only on every 16th step, so the recording stays on until it is back."""
        return any(step in window for each in self._waiting.values() for window in each.windows)

    def has_budget(self, step: int) -> bool:
        """A guard has no limit: it could only hold the step back instead."""
        budget = thresholds.FREE_TRIPS + step // thresholds.STEPS_PER_SURPRISE
        return self._is_guarded or self._spent < budget

    def count_audit(self) -> None:
        self._spent += 1

    def add(self, trip: Trip, backward: Backward) -> None:
        step, waiting = backward.step, self._waiting.get(trip.key)
        if waiting is None and len(self._waiting) >= thresholds.MOST_TRIPS_WAITING:
            if trip.needs_audit:
                self._unchecked.mark(_item(trip, backward), step)
            return
        if waiting is None:
            waiting = self._waiting[trip.key] = _Waiting(trip, step)
        period, is_new = step - waiting.last_step, not waiting.backwards
        is_awaited = any(step in window for window in waiting.windows)
        if self._is_guarded or (not is_awaited and self.has_budget(step)):
            self._spent += 1
            waiting.windows = [range(step + period - 1, step + period + 2)] if period else []
            if is_new or self._is_guarded or period <= thresholds.STEPS_OF_PATIENCE:
                waiting.windows.append(range(step, step + thresholds.STEPS_OF_PATIENCE))
        waiting.trip, waiting.last_step = trip, step
        kept = [
            earlier
            for earlier in waiting.backwards
            if not (earlier.discarded or earlier.overflowed)
        ]
        waiting.backwards = [*kept[:2], backward]

    def drop_the_cleared(self) -> None:
        waiting = self._waiting.items()
        self._waiting = {key: each for key, each in waiting if not each.trip.was_cleared()}

    def unaudited(self) -> dict[str, int]:
        """The unchecked items as of now, with their steps. A gradient that no step used is none."""
        items: dict[str, int] = {}
        for waiting in self._waiting.values():
            used = [b for b in waiting.backwards if b.came_to_a_step]
            if used and waiting.trip.needs_audit and not waiting.trip.was_audited():
                items.setdefault(_item(waiting.trip, used[0]), used[0].step)
        return items


def _item(trip: Trip, backward: Backward) -> str:
    where = backward.origin.at_line()
    return f"the backward{where}: {trip.description}, and no audit has met it since"
