"""Micro-batches are thrown away: their gradient is cleared before any step has used it.

Many honest loops clear a gradient too. The fault is a backward that runs for nothing, step after
step, at the weights of the one that counts: the very same call, or one whose gradient no one reads.
"""

from collections.abc import Iterable, Iterator

from gradaudit.numerics import thresholds
from gradaudit.watching import events
from gradaudit.watching.rules.rule import AuditRequest, Context, Result, Rule
from gradaudit.watching.step_record import Outcome, StepRecord

_MOST_AUDITS_REQUESTED = 12  # a loop may drop a bad batch now and then, for ever


class DiscardedBatch(Rule):
    covers = "micro-batches that are thrown away"
    also_reads_steps_with = (events.GradientCleared,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._counts: list[int] = []  # on the last audited steps
        self._is_read: dict[object, bool] = {}  # by site, as recorded steps have shown
        self._audits_requested = 0

    def before_step(self, record: StepRecord) -> Iterator[Result]:
        lost = self._thrown_away(record) if record.outcome is Outcome.APPLIED else {}
        earlier = self._counts[1 - thresholds.STEPS_THAT_MAKE_A_HABIT :]
        if not lost or earlier.count(len(lost)) + 1 < thresholds.STEPS_THAT_MAKE_A_HABIT:
            return
        backward, cleared = next(iter(lost.items()))
        summary = "micro-batches are thrown away: their gradient for {weights} is cleared unused"
        advice = "call zero_grad() once for each step, right after step()"
        fault = cleared.as_fault("discarded-batch", summary, "no step uses this gradient", advice)
        fault.origin = backward.origin
        fault.evidence = (
            f"of {len(record.all(events.Backward))} backward calls, {len(lost)} are lost"
        )
        yield fault

    def after_step(self, record: StepRecord) -> Iterable[Result]:
        backwards, fates = record.all(events.Backward), self.context.fates
        if any(backward.details is not None for backward in backwards):
            for backward in filter(fates.was_cleared, backwards):
                if (was_read := fates.was_read(backward)) is not None:
                    was_read_before = self._is_read.get(backward.site, False)
                    self._is_read[backward.site] = was_read or was_read_before
            self._counts.append(len(self._thrown_away(record)))
            del self._counts[: -thresholds.STEPS_THAT_MAKE_A_HABIT]
            is_suspect = bool(self._counts[-1]) and not (
                len(self._counts) > 2 and all(self._counts)
            )
        else:
            is_suspect = any(map(self._is_new_loss, backwards)) and bool(record.applied)
        if is_suspect and self._audits_requested < _MOST_AUDITS_REQUESTED:
            self._audits_requested += 1
            return [AuditRequest()]
        return ()

    def _is_new_loss(self, backward: events.Backward) -> bool:
        """Return whether its gradient was cleared, and no audited step has shown why."""
        return self.context.fates.was_discarded(backward) and backward.site not in self._is_read

    def _thrown_away(self, record: StepRecord) -> dict[events.Backward, events.GradientCleared]:
        """Return the backward calls that ran for nothing, each with what cleared its gradient."""
        # After an exception the batch is tried again. An edit may have joined the gradients again.
        has_raised = any(backward.raised for backward in record.all(events.Backward))
        if has_raised or record.all(events.GradientEdited):
            return {}
        lost, kept = {}, []
        for event in record.events:
            if isinstance(event, events.Backward):
                kept.append(event)
            elif isinstance(event, events.GradientCleared):
                if event.had_content:
                    lost.update(dict.fromkeys(kept, event))
                kept = []
        if len(lost) < len(kept) and all(_size(a) > _size(b) for a in lost for b in kept):
            return {}  # the batch did not fit, and was begun again in more and smaller parts
        return {
            backward: cleared
            for backward, cleared in lost.items()
            if any(self._is_wasted(backward, other) for other in kept)
        }

    def _is_wasted(self, lost: events.Backward, kept: events.Backward) -> bool:
        """Return whether it had no use of its own, as an attack or SAM's first pass has."""
        own, other = lost.details, kept.details or events.BackwardDetails()
        if own is None or own.feeds_inputs != other.feeds_inputs:
            return False
        if self.context.fates.came_to_a_step(lost) or lost.audit.errors:
            return False  # for an error, the watch may have raised
        same_weights = not any(lost.weights_differ(kept, key) for key in lost.reached)
        # K-FAC's extra backward, through the same forward, is read by hooks that we cannot see.
        is_unread = not self._is_read.get(lost.site, True) and not lost.retained
        return same_weights and (lost.site == kept.site or is_unread)


def _size(backward: events.Backward) -> int:
    return 0 if backward.details is None else backward.details.elements
