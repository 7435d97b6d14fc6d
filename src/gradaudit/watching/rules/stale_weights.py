"""The loss reads a copy of the weights that was made before they last moved."""

from collections.abc import Iterator

from gradaudit.report.finding import Severity
from gradaudit.watching.fault import Fault
from gradaudit.watching.rules.protocol import Rule
from gradaudit.watching.step_record import StepRecord


class StaleWeights(Rule):
    covers = "old copies of weights"
    judges_updates_by_hand = True

    def before_update(self, record: StepRecord) -> Iterator[Fault]:
        for backward in record.applied:
            if backward.stale:
                yield Fault(
                    "stale-weights",
                    Severity.ERROR,
                    "the loss is computed from an old copy of {weights}",
                    dict.fromkeys(backward.stale),
                    next(iter(backward.stale.values())),
                    "this reads a cast or a clone from before the last update",
                    "if an autocast block encloses the loop, enter it in each step instead",
                )
