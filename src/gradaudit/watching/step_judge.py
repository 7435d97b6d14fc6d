"""Has the rules judge each step: at once, or once its fingerprints have come from the device."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

from gradaudit.numerics.joined_copies import Arrival
from gradaudit.numerics.readings import send_readings
from gradaudit.report.unchecked import UncheckedItem, item_for_failure
from gradaudit.watching.events import NotChecked
from gradaudit.watching.optimizers import WatchedOptimizer
from gradaudit.watching.peers import Peers
from gradaudit.watching.rules.rule import AuditRequest, Context, Result
from gradaudit.watching.rules.table import Moment, Rules
from gradaudit.watching.run_log import RunLog
from gradaudit.watching.step_record import Outcome, StepRecord
from gradaudit.watching.verdict import StepVerdict

_MOST_STEPS_WAITING = 64  # no device lags so far behind
_NO_BACKWARD = UncheckedItem("a step whose gradients come from no backward that was observed")


class StepJudge:
    """``request_audit`` is told of each optimizer whose next step a rule wants audited."""

    def __init__(
        self,
        context: Context,
        log: RunLog,
        request_audit: Callable[[WatchedOptimizer], None],
        is_guarded: bool,
    ) -> None:
        self._rules, self._log = Rules(context), log
        self._request_audit, self._is_guarded = request_audit, is_guarded
        self._waiting: deque[tuple[WatchedOptimizer, StepRecord, Arrival]] = deque()

    def before_step(
        self, optimizer: WatchedOptimizer, record: StepRecord, peers: Peers
    ) -> StepVerdict:
        """Return all that stands against a step: from the rules, the peers and its audits."""
        results = peers.compare(record, self._ask(optimizer, record, "before_step"))
        if record.gradients is not None and not record.is_by_hand:
            self._log.covered("gradient-changed", record.step)
        if record.weights_before is not None and record.earlier_steps:
            self._log.covered("weights-changed", record.step)
        is_vouched_for = self._is_guarded and record.outcome is Outcome.APPLIED
        if (
            is_vouched_for
            and not record.applied
            and record.gradients
            and record.gradients.numbers.any()
        ):
            results.append(_NO_BACKWARD)
        errors, doubts, _ = self._log.enter(results, record.step)
        doubts = (*doubts_among(record.events), *doubts)
        for backward in record.applied:
            if backward.audit.findings:
                errors = (*backward.audit.errors, *errors)
            doubts += backward.doubts
        return StepVerdict(errors, doubts)

    def after_step(self, optimizer: WatchedOptimizer, record: StepRecord) -> StepVerdict:
        self._log.timeline.add_step(record)
        return self._log.enter(self._ask(optimizer, record, "after_step"), record.step)

    def at_end(self, optimizer: WatchedOptimizer, record: StepRecord) -> None:
        self._log.enter(self._ask(optimizer, record.with_answers(), "at_end"), record.step)

    def judge_later(self, optimizer: WatchedOptimizer, record: StepRecord, peers: Peers) -> None:
        """Start the copy of a finished step's fingerprints, and judge the steps whose have come."""
        waiting = record.with_fields(optimizer=None)  # the user may drop it, for its memory
        self._waiting.append((optimizer, waiting, send_readings()))
        while self._waiting and (
            len(self._waiting) > _MOST_STEPS_WAITING or self._waiting[0][2].has_happened()
        ):
            self._judge_oldest(peers)

    def catch_up(self, peers: Peers) -> None:
        """Judge all steps that are waiting, so that the rules see every step in its order."""
        if self._waiting:
            send_readings().wait()
        while self._waiting:
            self._judge_oldest(peers)

    def _judge_oldest(self, peers: Peers) -> None:
        optimizer, record, _ = self._waiting.popleft()
        record = record.with_fields(optimizer=optimizer.get()).with_answers()
        self.before_step(optimizer, record, peers)
        self.after_step(optimizer, record)

    def _ask(self, optimizer: WatchedOptimizer, record: StepRecord, moment: Moment) -> list[Result]:
        """Return what the rules say. One that fails leaves an unchecked item, and no more."""
        results: list[Result] = []
        for rule in self._rules.for_record(record, moment):
            try:
                for result in getattr(rule, moment)(record):
                    results.append(result)
                    if isinstance(result, AuditRequest):
                        self._request_audit(optimizer)
            except Exception as error:
                results.append(item_for_failure(rule.covers, error))
        return results


def doubts_among(events: Iterable[object]) -> Sequence[str]:
    return [f"not checked: {event.item}" for event in events if isinstance(event, NotChecked)]
