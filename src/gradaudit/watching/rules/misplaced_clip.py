"""Clipping comes before unscaling, after each micro-batch, or after the step."""

import math
from collections.abc import Iterable, Iterator
from itertools import dropwhile

from gradaudit.live.fault import Fault
from gradaudit.numerics import thresholds
from gradaudit.numerics.readings import Reading
from gradaudit.report.finding import Severity
from gradaudit.watching import events
from gradaudit.watching.rules.rule import Context, Result, Rule
from gradaudit.watching.step_record import StepRecord

_SMALLEST_USUAL_CLIP = 0.01  # no one means a lower threshold for an unscaled gradient

_SCALED = "the gradient of {weights} is clipped while it still carries the loss scale"
_EACH_TIME = "the gradient of {weights} is clipped before all its micro-batches are in"
_TOO_LATE = "the gradient of {weights} is clipped after the step, which has no effect"


class MisplacedClip(Rule):
    covers = "clipping"
    also_reads_steps_with = (events.Clipped, events.Rescaled)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._clipped_step: int | None = None  # the last, in its optimizer's own count
        self._last_rescaled: events.Rescaled | None = None

    def before_step(self, record: StepRecord) -> Iterator[Result]:
        scale: Reading | None = None
        earlier: events.Clipped | None = None
        for given in record.events:
            event = self._as_clipping(given) if isinstance(given, events.Rescaled) else given
            if isinstance(event, events.Backward):
                scale = event.scale
                if earlier is not None and not earlier.reached.isdisjoint(event.reached):
                    yield _warning(earlier, _EACH_TIME, "clip once, after the last backward")
            elif isinstance(event, events.Unscaled | events.Rescaled):
                scale = None
            elif isinstance(event, events.GradientCleared):
                earlier = None
            elif not isinstance(event, events.Clipped) or not _has_effect(event):
                continue
            elif event.already_used:
                if record.earlier_steps and self._clipped_step != record.earlier_steps - 1:
                    yield _warning(event, _TOO_LATE, "clip before step()")
            elif (
                scale is not None
                and _is_unscaled_later(record, given)
                and _is_meant_for_unscaled(event, float(scale))
            ):
                yield _warning(event, _SCALED, "call scaler.unscale_(optimizer) first")
            else:
                earlier = event

    def after_step(self, record: StepRecord) -> Iterable[Result]:
        if any(not clip.already_used for clip in record.all(events.Clipped)):
            self._clipped_step = record.earlier_steps
        self._last_rescaled = next(reversed(record.all(events.Rescaled)), self._last_rescaled)
        return ()

    def _as_clipping(self, event: events.Rescaled) -> events.Clipped | events.Rescaled:
        """A factor by hand is a clip if it varies between steps, and the norm after it does not."""
        last, within = self._last_rescaled, thresholds.SAME_GRADIENT_WITHIN
        if last is None or not math.isclose(event.norm, last.norm, rel_tol=within):
            return event
        if math.isclose(event.factor, last.factor, rel_tol=thresholds.DOMINANCE * within):
            return event
        where = event.parameters, event.origin, event.mark
        return events.Clipped(*where, threshold=event.norm, coefficient=event.factor)


def _is_unscaled_later(record: StepRecord, clip: events.Event) -> bool:
    """One factor by hand may both unscale and clip."""
    if not isinstance(clip, events.Rescaled) or record.unscales_itself:
        return True
    later = dropwhile(lambda event: event is not clip, record.events)
    return any(isinstance(event, events.Unscaled) for event in later)


def _has_effect(clip: events.Clipped) -> bool:
    return clip.coefficient is not None and 0 < clip.coefficient < 1


def _is_meant_for_unscaled(clip: events.Clipped, scale: float) -> bool:
    """Return whether the threshold is nearer the unscaled norm than the scaled one."""
    assert clip.coefficient is not None
    is_small = clip.threshold < _SMALLEST_USUAL_CLIP * scale
    return is_small and clip.coefficient * math.sqrt(scale) < 1 < scale


def _warning(clip: events.Clipped, summary: str, advice: str) -> Fault:
    fault = clip.as_fault("misplaced-clip", summary, "this clips it", advice, Severity.WARNING)
    fault.evidence = f"the threshold of {clip.threshold:g} scales it by {clip.coefficient:.2g}"
    return fault
