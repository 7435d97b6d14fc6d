"""Each micro-batch takes its own mean, although their numbers of tokens differ."""

from collections.abc import Iterator

from gradaudit.live.fault import Fault
from gradaudit.live.term_values import Mean
from gradaudit.numerics.means import count_equally_though_uneven
from gradaudit.report.finding import Severity
from gradaudit.watching.rules.rule import Result, Rule
from gradaudit.watching.step_record import StepRecord

_CALLERS_COMPARED = 3  # further out, a trainer may reach its last micro-batch by another way


class UnevenMean(Rule):
    covers = "means over micro-batches"
    judges_partitioned_steps = True

    def before_step(self, record: StepRecord) -> Iterator[Result]:
        by_term: dict[object, list[Mean]] = {}
        for backward in record.applied:
            for term, mean in backward.means.items():
                if mean.count:
                    # One helper may serve two losses, such as on real and on generated data.
                    callers = mean.origin.calls()[:_CALLERS_COMPARED]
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
