"""Micro-batches are thrown away: their gradient is cleared before any step has used it.

Many honest loops clear a gradient too. The fault is a backward that runs for nothing, step after
step, at the weights of the one that counts: the very same call, or one whose gradient no one reads.
"""

from collections.abc import Iterable, Iterator, Mapping

from gradaudit.numerics import thresholds
from gradaudit.report.finding import Severity
from gradaudit.watching import events
from gradaudit.watching.fault import Fault
from gradaudit.watching.rules.protocol import Context, Rule
from gradaudit.watching.step_record import StepRecord


class DiscardedBatch(Rule):
    covers = "micro-batches that are thrown away"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._counts: list[int] = []  # on the last checked steps
        self._is_read: dict[object, bool] = {}  # by site, as recorded steps have shown

    def before_update(self, record: StepRecord) -> Iterator[Fault]:
        lost = _thrown_away(record, self._is_read)
        earlier = self._counts[1 - thresholds.STEPS_THAT_MAKE_A_HABIT :]
        if not lost or earlier.count(len(lost)) + 1 < thresholds.STEPS_THAT_MAKE_A_HABIT:
            return
        backward, cleared = next(iter(lost.items()))
        summary = "micro-batches are thrown away: their gradient for {weights} is cleared unused"
        advice = "call zero_grad() once for each step, right after step()"
        fault = Fault.of(cleared, "discarded-batch", summary, "no step uses this gradient", advice)
        fault.origin = backward.origin
        fault.evidence = (
            f"of {len(record.all(events.Backward))} backward calls, {len(lost)} are lost"
        )
        yield fault

    def after_update(self, record: StepRecord) -> Iterable[Fault]:
        if any(backward.followed for backward in record.all(events.Backward)):
            for backward in record.all(events.Backward):
                if backward.cleared and backward.gradient_was_read is not None:
                    was_read = self._is_read.get(backward.site, False)
                    self._is_read[backward.site] = was_read or backward.gradient_was_read
            self._counts.append(len(_thrown_away(record, self._is_read)))
            del self._counts[: -thresholds.STEPS_THAT_MAKE_A_HABIT]
        return ()


def _thrown_away(
    record: StepRecord, is_read: Mapping[object, bool]
) -> dict[events.Backward, events.GradientCleared]:
    backwards = record.all(events.Backward)
    # After an exception the batch is tried again. An edit may have put the gradients back together.
    if any(backward.raised for backward in backwards) or record.all(events.GradientEdited):
        return {}
    lost, waiting = {}, []
    for event in record.events:
        if isinstance(event, events.Backward):
            waiting.append(event)
        elif isinstance(event, events.GradientCleared):
            if event.had_content:
                lost.update(dict.fromkeys(waiting, event))
            waiting = []
    if len(lost) < len(waiting) and all(a.elements > b.elements for a in lost for b in waiting):
        return {}  # the batch did not fit, and was begun again in more and smaller parts
    return {
        b: cleared
        for b, cleared in lost.items()
        if any(_is_wasted(b, kept, is_read) for kept in waiting)
    }


def _is_wasted(
    lost: events.Backward, kept: events.Backward, is_read: Mapping[object, bool]
) -> bool:
    """An attack on the input, or the first pass of SAM, has a use of its own."""
    if lost.served or not lost.followed or lost.feeds_inputs != kept.feeds_inputs:
        return False
    if any(finding.severity is Severity.ERROR for finding in lost.findings):
        return False  # the watch may have raised
    shared = lost.weights_sample.keys() & kept.weights_sample.keys()
    same_weights = all(lost.weights_sample[key] == kept.weights_sample[key] for key in shared)
    # K-FAC's extra backward, through the same forward, is read by hooks that we cannot hear.
    is_unread = not is_read.get(lost.site, True) and not lost.retained
    return same_weights and (lost.site == kept.site or is_unread)
