"""The optimizer steps with gradients that still carry a scaler's factor."""

import math
from collections.abc import Iterator

from gradaudit.report.finding import Severity
from gradaudit.watching import events
from gradaudit.watching.fault import Fault
from gradaudit.watching.rules.protocol import Rule
from gradaudit.watching.step_record import StepRecord


class ScaleNotRemoved(Rule):
    covers = "the loss scale"

    def before_update(self, record: StepRecord) -> Iterator[Fault]:
        assert record.update is not None
        scales = [b.scale for b in record.applied if b.scale is not None and b.followed]
        if not scales or record.update.unscales_itself or record.all(events.Unscaled):
            return
        scale = float(scales[-1])
        by_hand = math.prod(event.factor for event in record.all(events.Rescaled))
        if scale > 1 and by_hand * math.sqrt(scale) > 1:
            yield Fault(
                "scale-not-removed",
                Severity.WARNING,
                "the gradient of {weights} still carries the loss scale at the step",
                record.reached,
                record.update.origin,
                "this steps without the scaler",
                "call scaler.step(optimizer), and then scaler.update()",
                f"it is {scale * by_hand:,.6g} times the loss's derivative",
            )
