"""The loss reads a copy of the weights that was made before they last moved."""

from collections.abc import Iterator

from gradaudit.live.fault import Fault
from gradaudit.report.finding import Severity
from gradaudit.watching.rules.rule import Result, Rule
from gradaudit.watching.step_record import StepRecord


class StaleWeights(Rule):
    covers = "old copies of weights"
    judges_updates_by_hand = True

    def before_step(self, record: StepRecord) -> Iterator[Result]:
        for backward in record.applied:
            if stale := backward.audit.stale:
                yield Fault(
                    "stale-weights",
                    Severity.ERROR,
                    "the loss is computed from an old copy of {weights}",
                    dict.fromkeys(stale),
                    next(iter(stale.values())),
                    "this reads a cast or a clone from before the last update",
                    "if an autocast block encloses the loop, enter it in each step instead",
                )
