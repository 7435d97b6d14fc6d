"""Clipping comes before unscaling, after each micro-batch, or after the step."""

import math
from collections.abc import Iterable, Iterator

from torch import Tensor

from gradaudit.live.fault import Fault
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
    also_reads_steps_with = (events.Clipped,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._unclipped_step: int | None = None  # the last, in its optimizer's own count

    def before_step(self, record: StepRecord) -> Iterator[Result]:
        scale: Tensor | None = None
        earlier: events.Clipped | None = None
        for event in record.events:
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
                if self._unclipped_step == record.earlier_steps - 1:
                    yield _warning(event, _TOO_LATE, "clip before step()")
            elif scale is not None and _is_meant_for_unscaled(event, float(scale)):
                yield _warning(event, _SCALED, "call scaler.unscale_(optimizer) first")
            else:
                earlier = event

    def after_step(self, record: StepRecord) -> Iterable[Result]:
        in_time = any(not clip.already_used for clip in record.all(events.Clipped))
        if not in_time and any(backward.details is not None for backward in record.applied):
            self._unclipped_step = record.earlier_steps
        return ()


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
