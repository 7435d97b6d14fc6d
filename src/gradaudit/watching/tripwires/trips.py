"""A tripped wire waits for an audit. What never gets one is unchecked, with its step."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from gradaudit.report.unchecked import Unchecked, UncheckedItem, UncheckedKind
from gradaudit.watching.events import Backward, GradientFates
from gradaudit.watching.scheduler import Scheduler

_MOST_TRIPS_WAITING = 64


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
    backwards: list[Backward]  # the first ones that tripped it, and the last


class WaitingTrips:
    def __init__(self, unchecked: Unchecked, scheduler: Scheduler, fates: GradientFates) -> None:
        self._unchecked, self._scheduler, self._fates = unchecked, scheduler, fates
        self._waiting: dict[Hashable, _Waiting] = {}

    def add(self, trip: Trip, backward: Backward) -> None:
        """Remember a trip, and ask for the steps on which it may come again to be recorded."""
        waiting, fates = self._waiting.get(trip.key), self._fates
        if waiting is None and len(self._waiting) >= _MOST_TRIPS_WAITING:
            if trip.needs_audit:
                self._unchecked.mark(_item(trip, backward))
            return
        self._scheduler.request_return_of(trip.key, backward.step)
        earlier = [] if waiting is None else waiting.backwards
        kept = [b for b in earlier if not (fates.was_discarded(b) or fates.has_overflowed(b))]
        self._waiting[trip.key] = _Waiting(trip, [*kept[:2], backward])

    def drop_the_cleared(self) -> None:
        for key in [key for key, each in self._waiting.items() if each.trip.was_cleared()]:
            del self._waiting[key]
            self._scheduler.withdraw(key)

    def unaudited(self) -> list[UncheckedItem]:
        """Return the unchecked items as of now. A gradient that no step has used makes none."""
        items = []
        for waiting in self._waiting.values():
            used = list(filter(self._fates.was_applied, waiting.backwards))
            if used and waiting.trip.needs_audit and not waiting.trip.was_audited():
                items.append(_item(waiting.trip, used[0]))
        return list(dict.fromkeys(items))


def _item(trip: Trip, backward: Backward) -> UncheckedItem:
    text = f"the backward{backward.origin.at_line()}: {trip.description}"
    return UncheckedItem(text, UncheckedKind.NOT_AUDITED, backward.step)
