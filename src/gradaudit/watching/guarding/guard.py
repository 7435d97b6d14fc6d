"""Decides whether a step may move the weights. What could not be judged may not."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from gradaudit.numerics import thresholds
from gradaudit.report.report import Outcome, Refusal
from gradaudit.watching.events import Backward
from gradaudit.watching.guarding.running_statistics import RunningStatistics
from gradaudit.watching.options import Action
from gradaudit.watching.phase import Phase
from gradaudit.watching.rules.protocol import Context
from gradaudit.watching.step_record import StepRecord

_NO_BACKWARD = "a step whose gradients come from no backward that was observed"


class Objection(NamedTuple):
    reason: str
    is_error: bool  # else the step could not be judged


class Guard:
    def __init__(self, action: Action, context: Context) -> None:
        self.action = action
        self.must_stop = False  # at the next point where an exception can reach the user's loop
        self.statistics = RunningStatistics(context.inventory)
        self._context, self._log = context, context.log
        self._errors_seen = self._marks_seen = 0
        self._first_applied: int | None = None  # the first step that no optimizer was kept from
        self._last_held: int | None = None
        self._held_in_a_row: WeakKeyDictionary[Phase, int] = WeakKeyDictionary()

    @property
    def has_applied_a_step(self) -> bool:
        return self._first_applied is not None

    def lets_through(self, phase: Phase) -> bool:
        """The rules have judged the record, and the weights have not moved yet."""
        record, ranks = phase.record, self._context.ranks
        own = self._objection(record)
        self._errors_seen, self._marks_seen = self._log.errors, self._log.unchecked.marks
        objection: tuple[int | None, Objection] | None = None if own is None else (None, own)
        if ranks is not None and ranks.ballot is not None and ranks.size > 1:
            objection = ranks.ballot.vote(own, is_error=own is not None and own.is_error)
        if objection is None:
            return True
        rank, (reason, is_error) = objection
        held = self._held_in_a_row[phase] = self._held_in_a_row.get(phase, 0) + 1
        self.must_stop = is_error and self.action == "stop"
        if held >= thresholds.MOST_HELD_BACK_IN_A_ROW and not self.must_stop:
            self.must_stop, reason = True, f"{held} steps in a row were held back; {reason}"
        outcome: Outcome = "stopped" if self.must_stop else "skipped"
        self._log.refuse(Refusal(record.step, outcome, reason, rank))
        self._last_held = record.step
        if self._first_applied == record.step:
            self._first_applied = None
        self.statistics.restore_if_spoiled()
        return False

    def after_backward(self, backward: Backward) -> None:
        if backward.trimmed:
            reason = "; ".join(dict.fromkeys(backward.trimmed))
            self._log.refuse(Refusal(backward.step, "trimmed", reason, self._log.rank))

    def after_update(self, phase: Phase) -> None:
        """An error that shows only in the update cannot be held back, so the run must end."""
        record = phase.record
        if record.update is None or record.update.refused:
            return
        if not record.update.skipped:
            self._held_in_a_row[phase] = 0
            is_first = self._first_applied is None and record.step != self._last_held
            if is_first and not record.update.found_inf:  # a fused optimizer skips an overflow
                self._first_applied = record.step
        if record.has_error:
            self.must_stop, self._errors_seen = True, self._log.errors

    def at_end(self) -> None:
        self.must_stop = self.action == "stop" and self._log.errors > self._errors_seen

    def _objection(self, record: StepRecord) -> Objection | None:
        unchecked = self._log.unchecked
        if (error := record.error) is not None:
            return Objection(f"{error.rule}: {error.message}", is_error=True)
        if self.action == "stop" and self._log.errors > self._errors_seen:
            return Objection("an error was found since the last step", is_error=True)
        gradients = (parameter.gradient for parameter in record.parameters)
        if not record.applied and any(g is not None and g.any() for g in gradients):
            unchecked.mark(_NO_BACKWARD, record.step)
        doubts = [doubt for backward in record.applied for doubt in backward.doubts]
        if unchecked.marks > self._marks_seen:
            doubts.insert(0, f"not checked: {unchecked.latest}")
        return Objection(doubts[0], is_error=False) if doubts else None
