"""One gradient is applied twice: by a second step, or to a parameter that is listed twice."""

from collections import Counter
from collections.abc import Iterator

from gradaudit.live.fault import Fault
from gradaudit.report.finding import Severity
from gradaudit.torch_api.optimizers import parameters_of
from gradaudit.watching import events
from gradaudit.watching.rules.rule import Result, Rule
from gradaudit.watching.step_record import Outcome, StepRecord


class RepeatedUpdate(Rule):
    covers = "repeated updates"
    also_reads_steps_with = (events.GradientReused,)

    def before_step(self, record: StepRecord) -> Iterator[Result]:
        if record.outcome is not Outcome.APPLIED:
            return
        for reused in record.all(events.GradientReused):
            summary = "the gradient of {weights} is applied a second time"
            label = "a step has used this gradient, and no backward has added to it since"
            yield Fault(
                "repeated-update", Severity.ERROR, summary, reused.parameters, record.origin, label
            )
        listings = Counter(map(id, parameters_of(record.optimizer) if record.optimizer else ()))
        twice = [p for p in record.parameters if listings[p.key] > 1 and p.tensor.grad is not None]
        if twice:
            yield Fault(
                "repeated-update",
                Severity.ERROR,
                "the optimizer lists {weights} twice, and updates them twice in each step",
                dict.fromkeys(twice),
                record.origin,
                advice="list each parameter once, as with list(dict.fromkeys(parameters))",
            )
