"""A term counts in the loss that is logged, and no backward runs through it."""

from collections.abc import Iterator

from gradaudit.report.finding import Severity
from gradaudit.watching import events
from gradaudit.watching.fault import Fault
from gradaudit.watching.rules.protocol import Rule
from gradaudit.watching.step_record import StepRecord


class UntrainedTerm(Rule):
    covers = "terms that are only logged"

    def before_update(self, record: StepRecord) -> Iterator[Fault]:
        for term in record.all(events.TermLeftOut):
            yield Fault.of(
                term,
                "untrained-term",
                "a term of the logged loss depends on {weights}, and is never trained",
                "backward has run through only a part of this sum",
                "call backward() on the total",
                Severity.WARNING,
            )

    def at_end(self, record: StepRecord) -> Iterator[Fault]:
        return self.before_update(record)
