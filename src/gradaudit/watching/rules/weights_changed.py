"""Weights, or the optimizer's state, changed outside the optimizer's rule."""

import math
from collections.abc import Iterator

from gradaudit.numerics.reductions import norm
from gradaudit.watching import events
from gradaudit.watching.fault import Fault
from gradaudit.watching.rules.protocol import Rule
from gradaudit.watching.step_record import StepRecord


class WeightsChanged(Rule):
    covers = "weights between steps"
    reads_every_step = True  # also one that a scaler skips

    def before_update(self, record: StepRecord) -> Iterator[Fault]:
        for edit in record.all(events.WeightsEdited):
            summary = "something other than the optimizer moved {weights}"
            fault = Fault.of(edit, "weights-changed", summary, "this writes to them")
            distance = math.hypot(*map(norm, edit.differences.values()))
            fault.magnitudes = edit.differences
            fault.evidence = f"they moved by {distance:.1e} since the last update"
            yield fault
        for state_edit in record.all(events.StateEdited):
            summary = "the optimizer's state for {weights} was changed between steps"
            yield Fault.of(state_edit, "weights-changed", summary)

    def after_update(self, record: StepRecord) -> Iterator[Fault]:
        """A subclass may also write after the step that it inherits."""
        return self.before_update(record)
