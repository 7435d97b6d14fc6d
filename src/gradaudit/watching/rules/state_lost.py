"""After a resume, the optimizer starts again from empty moments."""

from collections.abc import Iterator

from gradaudit.live.fault import Fault
from gradaudit.report.finding import Severity
from gradaudit.watching import events
from gradaudit.watching.rules.rule import Result, Rule
from gradaudit.watching.step_record import StepRecord


class StateLost(Rule):
    covers = "the state of a resumed optimizer"
    also_reads_steps_with = (events.StateMissing,)

    def after_step(self, record: StepRecord) -> Iterator[Result]:
        optimizer = record.optimizer
        for missing in record.all(events.StateMissing):
            # Only the step shows whether this optimizer keeps any state for them.
            lost = [p for p in missing.parameters if optimizer and optimizer.state.get(p.tensor)]
            if lost:
                yield Fault(
                    "state-lost",
                    Severity.WARNING,
                    "the optimizer's state for {weights} is lost: it starts again from nothing",
                    dict.fromkeys(lost),
                    missing.origin,
                    "after this load, the next step finds no state for them",
                )
