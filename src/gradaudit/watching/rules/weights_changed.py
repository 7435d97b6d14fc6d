"""Weights, or the optimizer's state, changed outside the optimizer's rule."""

from collections.abc import Iterator

from gradaudit.watching import events
from gradaudit.watching.rules.rule import Note, Result, Rule
from gradaudit.watching.step_record import StepRecord


class WeightsChanged(Rule):
    covers = "weights between steps"
    also_reads_steps_with = (
        events.WeightsEdited,
        events.StateEdited,
        events.MastersApart,
        events.Remark,
    )

    def before_step(self, record: StepRecord) -> Iterator[Result]:
        for edit in record.all(events.WeightsEdited):
            summary = "something other than the optimizer moved {weights}"
            fault = edit.as_fault("weights-changed", summary, "this writes to them")
            fault.magnitudes = dict(edit.differences)
            fault.evidence = f"they moved by {edit.distance:.1e} since the last update"
            yield fault
        for state_edit in record.all(events.StateEdited):
            summary = "the optimizer's state for {weights} was changed between steps"
            yield state_edit.as_fault("weights-changed", summary)
        for apart in record.all(events.MastersApart):
            summary = "the model computes with other values of {weights} than their masters hold"
            label = "this loads them after the master weights were copied"
            advice = "copy the masters after loading, and copy them back after each step"
            yield apart.as_fault("weights-changed", summary, label if apart.origin else "", advice)
        yield from (Note(remark.text) for remark in record.all(events.Remark))

    def after_step(self, record: StepRecord) -> Iterator[Result]:
        """Judge the edits again, since a subclass may write after the step that it inherits."""
        return self.before_step(record)
