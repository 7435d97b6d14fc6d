"""The gradient at the step is not what backward produced for it."""

from collections.abc import Iterator

from gradaudit.report.finding import Severity
from gradaudit.watching import events
from gradaudit.watching.fault import Fault
from gradaudit.watching.rules.protocol import Rule
from gradaudit.watching.step_record import StepRecord

_KEPT = "zero_grad() is missing: the gradient of an earlier step joins this one, for {weights}"
_LEFT_OVER = "gradients left by another optimizer's loss join this step, for {weights}"
_CLEARED = "the gradient of {weights} was cleared between backward and the step"


class GradientChanged(Rule):
    covers = "gradients between backward and step"
    judges_updates_by_hand = True

    def before_update(self, record: StepRecord) -> Iterator[Fault]:
        log = self.context.log
        if record.all(events.GradientAssigned):
            log.unchecked.mark("a step with gradients that no backward() left there", record.step)
        has_optimizer = record.update is not None and record.update.optimizer is not None
        if has_optimizer and any(backward.followed for backward in record.all(events.Backward)):
            log.covered("gradient-changed", record.step)
        for kept in record.all(events.GradientKept):
            yield Fault("gradient-changed", Severity.ERROR, _KEPT, kept.parameters)
        for left in record.all(events.GradientLeftOver):
            advice = "call zero_grad() just before this optimizer's own backward"
            yield Fault.of(left, "gradient-changed", _LEFT_OVER, "this backward left them", advice)
        for cleared in _cleared_after_the_last_backward(record):
            advice = "call zero_grad() before backward or after the step"
            yield Fault.of(cleared, "gradient-changed", _CLEARED, "this clears it", advice)
        if self.context.ranks is None:  # else an edit may be an average, written by hand
            for edit in record.all(events.GradientEdited):
                yield Fault.of_gradient_edit(edit)


def _cleared_after_the_last_backward(record: StepRecord) -> Iterator[events.GradientCleared]:
    for event in reversed(record.events):
        if isinstance(event, events.Backward):
            return
        if isinstance(event, events.GradientCleared) and event.had_content:
            yield event
