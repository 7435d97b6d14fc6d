"""Each micro-batch takes its own mean, although their numbers of tokens differ."""

from collections.abc import Iterator

from gradaudit.numerics import thresholds
from gradaudit.numerics.means import count_equally_though_uneven
from gradaudit.report.finding import Severity
from gradaudit.watching import events
from gradaudit.watching.fault import Fault
from gradaudit.watching.rules.protocol import Rule
from gradaudit.watching.step_record import StepRecord


class UnevenMean(Rule):
    covers = "means over micro-batches"
    judges_partitioned_steps = True

    def before_update(self, record: StepRecord) -> Iterator[Fault]:
        by_term: dict[object, list[events.Mean]] = {}
        for backward in record.applied:
            for term, mean in backward.means.items():
                if mean.count:
                    # One helper may serve two losses, such as on real and on generated data.
                    callers = mean.origin.calls()[: thresholds.CALLERS_COMPARED]
                    by_term.setdefault((term, *callers), []).append(mean)
        for means in by_term.values():
            counts = [mean.count for mean in means]
            evidence = count_equally_though_uneven(counts, [mean.share for mean in means])
            if not evidence:
                continue
            yield Fault(
                "uneven-mean",
                Severity.WARNING,
                "micro-batches of different sizes count equally in the gradient of {weights}",
                record.reached,
                means[0].origin,
                "each micro-batch takes its own mean here",
                "sum each, and divide by the number of tokens in the whole step",
                evidence,
            )
