"""Explains how gradients have changed between two sets of fingerprints.

One factor for all is unscaling or clipping by norm, and one cut for all is clipping by value.
Anything else is an edit, and is blamed on the lines that made it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np

from gradaudit.live.tracked import Masks, Tracked
from gradaudit.numerics.fingerprints import Fingerprints, Flags
from gradaudit.numerics.readings import Numbers, Reading
from gradaudit.report.intent import Mark
from gradaudit.tape.origin import Origin
from gradaudit.watching import events

_COLLECTIVES = "torch.distributed.distributed_c10d"


class Write(NamedTuple):
    """One write to a gradient that was seen as it happened."""

    origin: Origin | None
    before: Fingerprints
    after: Fingerprints
    # Whether it only clamped the gradient, and the least and largest element after it and before.
    clamping: Reading | None = None

    def heights(self) -> set[float]:
        """Return the magnitudes at which it cut the gradient off, if it did no more than that."""
        if self.clamping is None:
            return set()
        only_clamps, low, high, old_low, old_high = self.clamping.numbers.tolist()
        heights = {*([-low] if old_low < low else []), *([high] if old_high > high else [])}
        return heights if only_clamps and all(height > 0 for height in heights) else set()


@dataclass(frozen=True, eq=False)
class Change:
    """One gradient, from the last time that it was accounted for until now."""

    parameter: Tracked
    start: Fingerprints
    end: Fingerprints
    clipped_by: tuple[Reading, ...] = ()  # the coefficients of torch's own clipping
    writes: tuple[Write, ...] = ()
    rounding: float = 0.0  # of a coarser dtype that it has passed through

    @property
    def old(self) -> Numbers:
        return self.start.of(self.parameter.key) * math.prod(map(float, self.clipped_by))

    @property
    def new(self) -> Numbers:
        return self.end.of(self.parameter.key)

    def beyond(self, old: Numbers, new: Numbers, factor: float) -> Flags:
        """Return the numbers that this factor does not explain."""
        expected = old * (factor if factor > 0 else 1.0)
        allowed = self.end.allowance(self.parameter.key, expected, self.rounding)
        return ~(np.abs(new - expected) <= allowed)

    def stretches(self) -> Iterator[tuple[Numbers, Numbers]]:
        """Yield its fingerprints at both ends of each stretch between two cuts."""
        key, start = self.parameter.key, self.old
        for write in self.writes:
            if write.heights():
                yield start, write.before.of(key)
                start = write.after.of(key)
        yield start, self.new


@np.errstate(all="ignore")
def explain(
    changes: Sequence[Change], unseen_writer: Origin | None, mark: Mark | None
) -> list[events.ParameterEvent]:
    """Return the events that these changes amount to. They belong to one optimizer."""
    changes = [c for c in changes if c.old.shape == c.new.shape and np.isfinite(c.old).all()]
    if all(np.array_equal(change.old, change.new) for change in changes):
        return []
    found: list[events.ParameterEvent] = []
    emptied = [change for change in changes if not change.new.any()]
    if lost := [change for change in emptied if change.old.any()]:
        origin = _last_writer(lost) or unseen_writer
        found.append(events.GradientCleared(_all_of(emptied), origin, mark, had_content=True))
        changes = [change for change in changes if change.new.any()]
    factors = [_factor_of(change) for change in changes if change.old.any()]
    factor = 1.0 if 2 * factors.count(1.0) >= len(factors) else median(factors)
    cuts = [write for change in changes for write in change.writes if write.heights()]
    heights = {height for write in cuts for height in write.heights()}
    edited = {c: flags for c in changes if (flags := _edited(c, factor, len(heights) == 1)).any()}
    if len(heights) == 1:
        cut = [change for change in changes if any(write.heights() for write in change.writes)]
        found.append(_clipping_by_value(cut, cuts, max(heights), mark))
    if edited:
        return [*found, *_edits(edited, changes, unseen_writer, mark)]
    if any(change.beyond(change.old, change.old * factor, 1.0).any() for change in changes):
        norm = math.hypot(*(change.end.norm(change.parameter.key) for change in changes))
        origin = _last_writer(changes) or unseen_writer
        found.append(events.Rescaled(_all_of(changes), origin, mark, factor=factor, norm=norm))
    return found


def are_as_foreseen(changes: Sequence[Change]) -> bool:
    """Return whether nothing has happened to them but torch's own clipping, as on most steps."""
    courses = {(c.start, c.end, c.clipped_by, c.writes) for c in changes}
    if len(courses) != 1:
        return False
    ((start, end, coefficients, writes),) = courses
    if writes or len(end.keys) != len(changes):
        return False
    return end.is_scaled_from(start, math.prod(map(float, coefficients)))


def _factor(old: Numbers, new: Numbers) -> float:
    """Return the ratio that most of the larger numbers share."""
    if not old.any() or np.array_equal(old, new):
        return 1.0
    sizes = np.abs(old)
    larger = sizes >= np.median(sizes[sizes > 0])
    return float(np.median(new[larger].astype(np.float64) / old[larger]))


def _factor_of(change: Change) -> float:
    return math.prod(_factor(*stretch) for stretch in change.stretches())


def _edited(change: Change, factor: float, are_cuts_alike: bool) -> Flags:
    """Return the numbers that neither the factor of all gradients nor their one cut explains."""
    flags = change.beyond(change.old, change.new, factor)
    stretches = list(change.stretches())
    if len(stretches) == 1 or not are_cuts_alike:
        return flags
    has_own_factor = change.beyond(change.new * _factor_of(change), change.new * factor, 1.0).any()
    if has_own_factor or any(change.beyond(*each, _factor(*each)).any() for each in stretches):
        return flags
    return np.zeros_like(flags)


def _edits(
    edited: dict[Change, Flags],
    changes: Sequence[Change],
    unseen_writer: Origin | None,
    mark: Mark | None,
) -> list[events.GradientEdited]:
    """Return one event for each line that has edited, so that accepting one hides no other."""
    blamed = list(_editing_lines(changes))
    if unseen := [change for change in edited if _has_unseen_edit(change)]:
        blamed.append((unseen_writer, unseen))
    # A line that scales most gradients leaves the others as the odd ones.
    shown = [(origin, [change for change in own if change in edited]) for origin, own in blamed]
    fallback = blamed[0][0] if blamed else _last_writer(list(edited)) or unseen_writer
    writers = (write.origin for change in changes for write in change.writes if write.origin)
    is_summed = any(origin.outside(_COLLECTIVES) for origin in writers)
    return [
        events.GradientEdited(
            _masks(own, edited), origin, origin.mark if origin else mark, is_summed
        )
        for origin, own in [each for each in shown if each[1]] or [(fallback, list(edited))]
    ]


def _editing_lines(changes: Sequence[Change]) -> Iterator[tuple[Origin | None, list[Change]]]:
    """Yield each line that did more than scale or cut all gradients alike, and what it changed."""
    by_line: dict[object, dict[Change, list[Write]]] = {}
    for change in changes:
        for write in change.writes:
            line = write.origin and (write.origin.line(), write.origin.mark)
            by_line.setdefault(line, {}).setdefault(change, []).append(write)
    for writes in by_line.values():
        effects = {change: _effect(change, own) for change, own in writes.items()}
        factors = [effects.get(change, 1.0) for change in changes if change.old.any()]
        heights = {h for own in writes.values() for write in own for h in write.heights()}
        changed = [
            change
            for change, effect in effects.items()
            if math.isnan(effect)
            or (len(heights) > 1 and any(write.heights() for write in writes[change]))
            or (effect != 1 and any(_differ(change, effect, other) for other in factors))
        ]
        origin = writes[changed[0]][0].origin if changed else None
        # Whether a collective gives the right average is for the ranks to judge together.
        if changed and not (origin and origin.outside(_COLLECTIVES)):
            yield origin, changed


def _effect(change: Change, writes: list[Write]) -> float:
    """Return the factor that these writes amount to, or NaN if they do more than scale or cut."""
    key, total = change.parameter.key, 1.0
    for write in writes:
        old, new = write.before.of(key), write.after.of(key)
        if not write.heights():
            factor = _factor(old, new) if old.shape == new.shape else math.nan
            total *= (
                math.nan if math.isnan(factor) or change.beyond(old, new, factor).any() else factor
            )
    return total


def _differ(change: Change, factor: float, other: float) -> bool:
    return bool(change.beyond(change.old * factor, change.old * other, 1.0).any())


def _has_unseen_edit(change: Change) -> bool:
    """Return whether it changed between the writes that were seen, as by a hook or by NumPy."""
    key = change.parameter.key
    starts = [change.old, *(write.after.of(key) for write in change.writes)]
    ends = [*(write.before.of(key) for write in change.writes), change.new]
    gaps = zip(starts, ends, strict=True)
    return any(old.shape != new.shape or change.beyond(old, new, 1.0).any() for old, new in gaps)


def _clipping_by_value(
    changes: Sequence[Change], cuts: list[Write], height: float, mark: Mark | None
) -> events.Clipped:
    largest = max(np.abs(write.clamping.numbers[1:]).max() for write in cuts if write.clamping)
    where = _all_of(changes), cuts[0].origin, mark
    return events.Clipped(*where, height, coefficient=height / float(largest), by_value=True)


def _last_writer(changes: Sequence[Change]) -> Origin | None:
    return next((change.writes[-1].origin for change in changes if change.writes), None)


def _all_of(changes: Sequence[Change]) -> Masks:
    return {change.parameter: None for change in changes}


def _masks(changes: Sequence[Change], flags: dict[Change, Flags]) -> Masks:
    return {c.parameter: c.parameter.spread(c.end, flags[c]) for c in changes}
