"""The step moves a parameter that is frozen, and that no backward has reached."""

from collections.abc import Iterator

from gradaudit.live.fault import Fault
from gradaudit.numerics.tensors import same_bits
from gradaudit.report.finding import Severity
from gradaudit.watching import events
from gradaudit.watching.rules.rule import Result, Rule
from gradaudit.watching.step_record import StepRecord


class FrozenMoved(Rule):
    covers = "frozen parameters"

    def after_step(self, record: StepRecord) -> Iterator[Result]:
        reached = record.reached
        if not reached or record.all(events.GradientEdited):
            return  # master weights need not require the gradient that they are handed
        moved = [
            parameter
            for parameter, taken in record.samples.items()
            if not parameter.tensor.requires_grad
            and parameter not in reached
            and taken.new_weight is not None
            and not same_bits(taken.weight, taken.new_weight)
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
