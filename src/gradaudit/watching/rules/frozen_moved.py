"""The step moves a parameter that is frozen, and that no backward has reached."""

from collections.abc import Iterator

from gradaudit.live.fault import Fault
from gradaudit.report.finding import Severity
from gradaudit.watching import events
from gradaudit.watching.rules.rule import Result, Rule, Steps
from gradaudit.watching.step_record import StepRecord


class FrozenMoved(Rule):
    covers = "frozen parameters"
    reads = Steps.APPLIED

    def after_step(self, record: StepRecord) -> Iterator[Result]:
        before, after, gradients = record.weights_before, record.weights_after, record.gradients
        frozen = [
            parameter for parameter in record.parameters if not parameter.tensor.requires_grad
        ]
        if not frozen or before is None or after is None or gradients is None:
            return
        reached = record.reached
        if not reached or record.all(events.GradientEdited):
            return  # they need not require a gradient that they are handed
        moved = [
            parameter
            for parameter in frozen
            if parameter not in reached
            and all(parameter.key in prints for prints in (gradients, before, after))
            and before.of(parameter.key).tobytes() != after.of(parameter.key).tobytes()
        ]
        if moved:
            yield Fault(
                "frozen-moved",
                Severity.WARNING,
                "{weights} are frozen, yet the optimizer moves them",
                dict.fromkeys(moved),
                record.origin,
                "it steps every parameter that has a .grad, even one of zeros",
                "set their .grad to None when you freeze them",
            )
