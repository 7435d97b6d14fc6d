"""Weights, or the optimizer's state, changed outside the optimizer's rule."""

import math
from collections.abc import Iterator

from gradaudit.numerics.reductions import norm
from gradaudit.watching import events
from gradaudit.watching.rules.rule import Result, Rule
from gradaudit.watching.step_record import StepRecord


class WeightsChanged(Rule):
    covers = "weights between steps"
    also_reads_steps_with = (events.WeightsEdited, events.StateEdited)

    def before_step(self, record: StepRecord) -> Iterator[Result]:
        for edit in record.all(events.WeightsEdited):
            summary = "something other than the optimizer moved {weights}"
            fault = edit.as_fault("weights-changed", summary, "this writes to them")
            distance = math.hypot(*map(norm, edit.differences.values()))
            fault.magnitudes = dict(edit.differences)
            fault.evidence = f"they moved by {distance:.1e} since the last update"
            yield fault
        for state_edit in record.all(events.StateEdited):
            summary = "the optimizer's state for {weights} was changed between steps"
            yield state_edit.as_fault("weights-changed", summary)

    def after_step(self, record: StepRecord) -> Iterator[Result]:
        """Judge the edits again, since a subclass may write after the step that it inherits."""
        return self.before_step(record)
