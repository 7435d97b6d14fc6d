"""A term counts in the loss that is logged, and no backward runs through it."""

from collections.abc import Iterator

from gradaudit.report.finding import Severity
from gradaudit.watching import events
from gradaudit.watching.rules.rule import Result, Rule
from gradaudit.watching.step_record import StepRecord


class UntrainedTerm(Rule):
    covers = "terms that are only logged"

    def before_step(self, record: StepRecord) -> Iterator[Result]:
        for term in record.all(events.TermLeftOut):
            yield term.as_fault(
                "untrained-term",
                "a term of the logged loss depends on {weights}, and is never trained",
                "backward has run through only a part of this sum",
                "call backward() on the total",
                Severity.WARNING,
            )

    def at_end(self, record: StepRecord) -> Iterator[Result]:
        return self.before_step(record)
