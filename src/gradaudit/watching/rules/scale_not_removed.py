"""The loss scale does not cancel: it is never removed, or only some of the losses have it."""

import math
from collections.abc import Iterator
from itertools import dropwhile

from gradaudit.live.fault import Fault
from gradaudit.report.finding import Severity
from gradaudit.watching import events
from gradaudit.watching.rules.rule import Result, Rule, Steps
from gradaudit.watching.step_record import StepRecord


class ScaleNotRemoved(Rule):
    covers = "the loss scale"
    reads = Steps.APPLIED

    def before_step(self, record: StepRecord) -> Iterator[Result]:
        scaled = [b for b in record.applied if b.scale is not None]
        scale = 1.0 if not scaled or scaled[-1].scale is None else float(scaled[-1].scale)
        if scale <= 1:
            return
        if _still_carries_scale(record, scaled[-1], scale):
            yield Fault(
                "scale-not-removed",
                Severity.WARNING,
                "the gradient of {weights} still carries the loss scale at the step",
                record.reached,
                record.origin,
                "nothing has unscaled it since the last backward",
                "call scaler.step(optimizer), and then scaler.update()",
                f"it is {scale:,.6g} times the loss's derivative",
            )
        # A backward that is given its seed may get the scale from there.
        elif plain := [b for b in record.applied if b.scale is None and not b.seeded]:
            yield Fault(
                "scale-not-removed",
                Severity.WARNING,
                "a loss that was never scaled is unscaled with the others, for {weights}",
                record.reached,
                plain[0].origin,
                "this loss does not go through scaler.scale()",
                evidence=f"it counts {scale:,.6g} times too little",
            )


def _still_carries_scale(record: StepRecord, last: events.Backward, scale: float) -> bool:
    later = list(dropwhile(lambda event: event is not last, record.events))
    if record.unscales_itself or any(isinstance(e, events.Unscaled) for e in later):
        return False
    by_hand = math.prod(event.factor for event in later if isinstance(event, events.Rescaled))
    return by_hand * math.sqrt(scale) > 1
