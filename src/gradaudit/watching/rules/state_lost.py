"""After a resume, the optimizer starts again from empty moments."""

from collections.abc import Iterator

from gradaudit.report.finding import Severity
from gradaudit.watching import events
from gradaudit.watching.fault import Fault
from gradaudit.watching.rules.protocol import Rule
from gradaudit.watching.step_record import StepRecord


class StateLost(Rule):
    covers = "the state of a resumed optimizer"
    reads_every_step = True

    def after_update(self, record: StepRecord) -> Iterator[Fault]:
        assert record.update is not None
        optimizer = record.update.optimizer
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
