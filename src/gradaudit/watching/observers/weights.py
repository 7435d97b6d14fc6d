"""Compares the weights' fingerprints from one step to the next. They should move only at steps."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from gradaudit.live.tracked import Masks, Tracked, weight_prints
from gradaudit.numerics import thresholds
from gradaudit.numerics.fingerprints import Fingerprints
from gradaudit.numerics.noise import eps, is_low_precision
from gradaudit.numerics.readings import Numbers
from gradaudit.report.intent import Mark, current_mark
from gradaudit.tape.origin import Origin
from gradaudit.watching.events import Event, Remark, WeightsEdited
from gradaudit.watching.observers.writes import WeightWrites
from gradaudit.watching.optimizers import WatchedOptimizer

_LAST_BITS = "between some steps, weights changed in their last bits alone"

Earlier = dict[Tracked, Fingerprints]


class WeightObserver:
    """``activity`` gives a number that stays the same only while nothing can have moved them."""

    def __init__(self, writes: WeightWrites, activity: Callable[[], int | None]) -> None:
        self.self_normalising: set[int] = set()  # keys of embeddings with a max_norm
        self.has_given_up = False  # then nothing is remembered
        self._writes, self._activity = writes, activity
        self._latest: tuple[int, int | None] | None = None  # an optimizer's number, and when

    def forget(self, parameters: Iterable[Tracked]) -> None:
        self._latest = None
        for parameter in parameters:
            parameter.observed.pop(Fingerprints, None)

    def remember(self, parameters: Sequence[Tracked]) -> Fingerprints:
        """Take them as they are, and return their fingerprints. Frozen ones have none."""
        self._writes.forget(parameters)
        moving = [
            parameter
            for parameter in parameters
            if parameter.tensor.requires_grad
            or Fingerprints in parameter.observed
            or parameter.tensor.grad is not None
        ]
        prints = weight_prints(moving)
        for parameter in () if self.has_given_up else moving:
            parameter.observed[Fingerprints] = prints
        return prints

    def have_moved(self, parameters: Sequence[Tracked]) -> bool:
        earlier = _earlier(parameters)
        return any(True for _ in _changes(earlier, weight_prints(earlier)))

    def report_edits(self, optimizer: WatchedOptimizer) -> Fingerprints:
        """Add an event for what has moved since it was remembered, and remember it as it is now."""
        if (unchanged := self._unchanged(optimizer)) is not None:
            return unchanged
        earlier, line_of = _earlier(optimizer.parameters), self._writes.lines_so_far()
        now = self._remember_for_now(optimizer)
        if earlier:
            optimizer.add_later(partial(self._edits, earlier, now, line_of, current_mark()))
        return now

    def trust(self, optimizer: WatchedOptimizer, title: str) -> None:
        """Accept what an optimizer with a rule of its own has done to the weights."""
        if self._unchanged(optimizer) is None:
            earlier, now = _earlier(optimizer.parameters), self._remember_for_now(optimizer)
            remark = Remark(f"the update rule of {title} was trusted")
            optimizer.add_later(lambda: [remark for _ in _changes(earlier, now)][:1])

    def _unchanged(self, optimizer: WatchedOptimizer) -> Fingerprints | None:
        """Return the last fingerprints if they are sure to hold, as between a wrapper's hooks."""
        activity = self._activity()
        is_unchanged = activity is not None and self._latest == (optimizer.number, activity)
        return optimizer.weight_prints if is_unchanged else None

    def _remember_for_now(self, optimizer: WatchedOptimizer) -> Fingerprints:
        prints = optimizer.weight_prints = self.remember(optimizer.parameters)
        self._latest = optimizer.number, self._activity()
        return prints

    def _edits(
        self,
        earlier: Earlier,
        now: Fingerprints,
        line_of: Callable[[Masks], Origin | None],
        mark: Mark | None,
    ) -> list[Event]:
        found: list[Event] = []
        masks, differences, distance = Masks(), {}, 0.0
        for parameter, old, new in _changes(earlier, now):
            if parameter.key in self.self_normalising:
                continue
            if is_rounding(old, new, eps(now.form(parameter.key)[1])):
                found = [Remark(_LAST_BITS)]
                continue
            moved = ~((old == new) | (np.isnan(old) & np.isnan(new)))
            change = np.nan_to_num(np.where(moved, new, 0) - np.where(moved, old, 0))
            masks[parameter] = parameter.spread(now, moved)
            if (difference := parameter.spread(now, change)) is not None:
                differences[parameter] = difference
            distance = math.hypot(distance, now.size_of(parameter.key, change))
        if masks:
            edit = WeightsEdited(masks, line_of(masks), mark, differences, distance)
            found.append(edit)
        return found


def _earlier(parameters: Iterable[Tracked]) -> Earlier:
    return {p: prints for p in parameters if (prints := p.observed.get(Fingerprints)) is not None}


def _changes(earlier: Earlier, now: Fingerprints) -> Iterator[tuple[Tracked, Numbers, Numbers]]:
    """Yield the weights whose fingerprint has changed, unless they have another form by now."""
    if all(prints.equals(now) for prints in set(earlier.values())):
        return
    for parameter, prints in earlier.items():
        key = parameter.key
        if key in now and prints.form(key) == now.form(key):
            old, new = prints.of(key), now.of(key)
            if not np.array_equal(old, new, equal_nan=True):
                yield parameter, old, new


@np.errstate(all="ignore")
def is_rounding(old: Numbers, new: Numbers, rounding: float) -> bool:
    """Return whether the change is what is left when weights are moved away and back, as by SAM."""
    if not np.array_equal(np.isfinite(old), np.isfinite(new)):
        return False
    old, new = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (old, new))
    change, size = new - old, max(float(np.sqrt(np.mean(old**2))), thresholds.SMALLEST_WEIGHT_SCALE)
    if not (
        np.abs(change)
        <= thresholds.ROUNDINGS_OF_A_DIFFERENCE * rounding * np.maximum(np.abs(old), size)
    ).all():
        return False
    if not is_low_precision(rounding):
        return True
    # In 16 bits a real edit can be as small. But it would lean one way, or move a few elements
    # by more than their own last bit.
    last_bit = rounding * np.maximum(np.abs(old), thresholds.SMALLEST_WEIGHT_SCALE)
    widespread = np.count_nonzero(change) >= thresholds.LEAST_SHARE_MOVING * len(old)
    if not widespread and (np.abs(change) > last_bit).any():
        return False
    lean = abs(float(change @ old)) / (float(old @ old) or 1.0)
    return lean <= rounding * thresholds.ROUNDINGS_OF_A_SUM / math.sqrt(len(old))
