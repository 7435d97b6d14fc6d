"""Each micro-batch takes its own mean, although their numbers of tokens differ."""

from collections.abc import Iterator

from gradaudit.numerics import thresholds
from gradaudit.report.finding import Severity
from gradaudit.watching import events
from gradaudit.watching.fault import Fault
from gradaudit.watching.rules.protocol import Rule
from gradaudit.watching.step_record import StepRecord


class UnevenMean(Rule):
    covers = "means over micro-batches"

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
            if _are_equal(counts) or not _are_equal(
                [abs(mean.share) for mean in means], exact=True
            ):
                continue
            yield Fault(
                "uneven-mean",
                Severity.WARNING,
                "micro-batches of different sizes count equally in the gradient of {weights}",
                record.reached,
                means[0].origin,
                "each micro-batch takes its own mean here",
                "sum each, and divide by the number of tokens in the whole step",
                f"they have {min(counts):,.6g} to {max(counts):,.6g} tokens or samples, so one may "
                f"weigh {max(counts) / min(counts):.3g} times as much as another",
            )


def _are_equal(numbers: list[float], exact: bool = False) -> bool:
    within = 1 + thresholds.INVISIBLE_SHARE if exact else thresholds.EQUAL_WITHIN
    return min(numbers) > 0 and max(numbers) <= within * min(numbers)
