"""Clipping comes before unscaling, after each micro-batch, or after the step."""

import math
from collections.abc import Iterable, Iterator

from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.report.finding import Severity
from gradaudit.watching import events
from gradaudit.watching.fault import Fault
from gradaudit.watching.rules.protocol import Context, Rule
from gradaudit.watching.step_record import StepRecord

_SCALED = "the gradient of {weights} is clipped while it still carries the loss scale"
_EACH_TIME = "the gradient of {weights} is clipped before all its micro-batches are in"
_TOO_LATE = "the gradient of {weights} is clipped after the step, which has no effect"


class MisplacedClip(Rule):
    covers = "clipping"
    reads_every_step = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._last_step_was_unclipped = False

    def before_update(self, record: StepRecord) -> Iterator[Fault]:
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
                if self._last_step_was_unclipped:
                    yield _warning(event, _TOO_LATE, "clip before step()")
            elif scale is not None and _is_meant_for_unscaled(event, float(scale)):
                yield _warning(event, _SCALED, "call scaler.unscale_(optimizer) first")
            else:
                earlier = event

    def after_update(self, record: StepRecord) -> Iterable[Fault]:
        in_time = any(not clip.already_used for clip in record.all(events.Clipped))
        followed = any(backward.followed for backward in record.applied)
        self._last_step_was_unclipped = followed and not in_time
        return ()


def _has_effect(clip: events.Clipped) -> bool:
    return clip.coefficient is not None and 0 < clip.coefficient < 1


def _is_meant_for_unscaled(clip: events.Clipped, scale: float) -> bool:
    """It is right to multiply the threshold by the scale. This one is nearer the unscaled norm."""
    assert clip.coefficient is not None
    is_small = clip.threshold < thresholds.SMALLEST_USUAL_CLIP * scale
    return is_small and clip.coefficient * math.sqrt(scale) < 1 < scale


def _warning(clip: events.Clipped, summary: str, advice: str) -> Fault:
    fault = Fault.of(clip, "misplaced-clip", summary, "this clips it", advice, Severity.WARNING)
    fault.evidence = f"the threshold of {clip.threshold:g} scales it by {clip.coefficient:.2g}"
    return fault
