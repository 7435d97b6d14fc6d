"""The gradient at the step is not what backward produced for it."""

from collections.abc import Iterator

from gradaudit.live.fault import Fault
from gradaudit.report.finding import Severity
from gradaudit.report.unchecked import UncheckedItem
from gradaudit.watching import events
from gradaudit.watching.rules.rule import Result, Rule
from gradaudit.watching.step_record import Outcome, StepRecord

_KEPT = "zero_grad() is missing: the gradient of an earlier step joins this one, for {weights}"
_LEFT_OVER = "gradients left by another optimizer's loss join this step, for {weights}"
_EDITED = "the gradient of {weights} was changed between backward and the step"
_CLEARED = "the gradient of {weights} was cleared between backward and the step"


class EditedGradient(Fault):
    """The fault that an edit is. In a job, the edit may be an average that is written by hand."""

    def __init__(self, edit: events.GradientEdited) -> None:
        super().__init__("gradient-changed", Severity.ERROR, _EDITED, edit.parameters, edit.origin)
        self.label, self.mark, self.by_collective = "this changes it", edit.mark, edit.by_collective


class GradientChanged(Rule):
    covers = "gradients between backward and step"
    judges_updates_by_hand = True
    also_reads_steps_with = (
        events.GradientAssigned,
        events.GradientKept,
        events.GradientLeftOver,
        events.GradientCleared,
        events.GradientEdited,
    )

    def before_step(self, record: StepRecord) -> Iterator[Result]:
        if record.outcome is not Outcome.APPLIED:
            return
        if record.all(events.GradientAssigned):
            yield UncheckedItem("a step with gradients that no backward() left there")
        for kept in record.all(events.GradientKept):
            adding = (b for b in record.applied if not b.reached.isdisjoint(kept.reached))
            origin = next((backward.origin for backward in adding), record.origin)
            label, advice = "this adds to a used gradient", "call zero_grad() after each step"
            yield Fault(
                "gradient-changed", Severity.ERROR, _KEPT, kept.parameters, origin, label, advice
            )
        for left in record.all(events.GradientLeftOver):
            advice = "call zero_grad() just before this optimizer's own backward"
            yield left.as_fault("gradient-changed", _LEFT_OVER, "this backward left them", advice)
        for cleared in _cleared_after_the_last_backward(record):
            advice = "call zero_grad() before backward or after the step"
            yield cleared.as_fault("gradient-changed", _CLEARED, "this clears it", advice)
        yield from map(EditedGradient, record.all(events.GradientEdited))


def _cleared_after_the_last_backward(record: StepRecord) -> Iterator[events.GradientCleared]:
    for event in reversed(record.events):
        if isinstance(event, events.Backward):
            return
        if isinstance(event, events.GradientCleared) and event.had_content:
            yield event
