"""What happens around each step of an optimizer: its record is completed, judged and closed."""

from collections.abc import Iterator

from gradaudit.numerics import thresholds
from gradaudit.report.errors import UsageError
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import private
from gradaudit.watching.events import Backward
from gradaudit.watching.fault import Fault
from gradaudit.watching.guarding.holding_back import discard_gradients
from gradaudit.watching.loop import Loop
from gradaudit.watching.observers.samples import sample_after, sample_before
from gradaudit.watching.phase import Phase
from gradaudit.watching.rules.protocol import Rule
from gradaudit.watching.step_record import StepRecord, Update

_STEPS_INSIDE_BACKWARD = (
    "a guard cannot judge an optimizer that steps inside backward, before all gradients are known; "
    "step after backward, or use watch"
)


class Updates:
    """``phase`` is always the outermost optimizer's. ``part`` may be one that steps inside it."""

    def __init__(self, loop: Loop) -> None:
        self.running_backward: Backward | None = None
        self._loop = loop
        self._within_backward: list[tuple[Phase, StepRecord]] = []

    @property
    def stepped_in_backward(self) -> list[Phase]:
        return [phase for phase, _ in self._within_backward]

    def is_empty(self, phase: Phase) -> bool:
        """A step without any gradient, as by which a checkpoint library creates the state."""
        phases = self._loop.phases
        if self.running_backward or phase.record.applied or phases.by_hand in phases.active:
            return False
        return not any(g is not None and g.any() for g in (p.gradient for p in phase.parameters))

    def begin(self, phase: Phase, part: Phase, stock: type | None) -> None:
        """The gradients are final, and weights are about to move."""
        loop, record = self._loop, phase.record
        observers, optimizer = loop.observers, part.optimizer
        assert optimizer is not None
        if record.update is None:
            self._pause_recording(phase)
        with loop.work.checks():
            update = record.update or self._open(phase)
            update.found_inf = getattr(optimizer, "found_inf", update.found_inf)
            update.unscales_itself |= getattr(optimizer, "grad_scale", None) is not None
            if record.checked and update.found_inf is not None:
                update.skipped = bool(update.found_inf)
            if self.running_backward is None:
                observers.gradients.before_update(phase, part.parameters)
            changes = observers.state.edits(part), observers.checkpoints.missing_state(part)
            record.events.extend(change for change in changes if change is not None)
            if record.checked and not update.skipped:
                # A kernel's fault is there on every step, so a few repeats are enough to find it.
                is_early = phase.updates < thresholds.FIRST_REPEATED_UPDATES
                sample_before(
                    update, optimizer, part.parameters, stock, is_early or loop.plan.audit
                )
            self._judge(phase, record, before=True)
            loop.log.has_fresh_error |= record.has_error
        loop.give_way()

    def is_refused(self, phase: Phase) -> bool:
        """Ask the guard, once the record has been judged. A failure here must not go unseen."""
        loop, guard, update = self._loop, self._loop.guard, phase.record.update
        if guard is None:
            return False
        if self.running_backward is not None:
            raise UsageError(_STEPS_INSIDE_BACKWARD)
        if update is None:  # the checks have failed before they could open it
            update = phase.record.update = Update(phase.optimizer, Origin.here())
        with private.unobserved():
            if (update.found_inf is not None and update.found_inf) or guard.lets_through(phase):
                return False
        update.refused = update.skipped = True
        phase.record.wants_audit = True
        if guard.must_stop or phase.optimizer is None:
            discard_gradients([p.tensor for p in phase.parameters], phase.optimizer is None)
            loop.observers.gradients.used(phase, phase.parameters)
        return True

    def end_part(self, phase: Phase, part: Phase) -> None:
        """A stock step inside another has ended. Its changes to weights and gradients stand."""
        with self._loop.work.checks():
            observers = self._loop.observers
            if phase.record.update is not None:
                sample_after(phase.record.update)
            observers.gradients.used(phase, part.parameters)
            if observers.following:
                observers.weights.remember(part.parameters)

    def end(self, phase: Phase, parts: list[Phase]) -> None:
        loop, record = self._loop, phase.record
        with loop.work.checks():
            try:
                if record.update is not None:
                    sample_after(record.update)
                    loop.observers.gradients.used(phase, phase.parameters)
                    self._judge(phase, record, before=False)
                    if loop.guard is not None:
                        loop.guard.after_update(phase)
            finally:
                self._close(phase)
        if self.running_backward is None:
            loop.decide_plan()
        if loop.observers.following:
            with loop.work.checks():
                loop.observers.weights.remember(phase.parameters)
                loop.observers.gradients.remember_used(phase.parameters)
                for part in (phase, *parts):
                    loop.observers.state.remember(part)
        self._begin_next_step()

    def begin_partitioned(self, phase: Phase) -> None:
        self._pause_recording(phase)
        with self._loop.work.checks():
            self._open(phase)

    def end_partitioned(self, phase: Phase, skipped: bool) -> None:
        """Only now has every partition been seen."""
        loop, record = self._loop, phase.record
        with loop.work.checks():
            try:
                assert record.update is not None
                record.update.skipped = skipped
                self._judge(phase, record, before=True)
                self._judge(phase, record, before=False)
            finally:
                self._close(phase)
        loop.plan_again()
        self._begin_next_step()

    def skipped(self, phase: Phase) -> None:
        """A gradient scaler has not called the optimizer at all."""
        self._pause_recording(phase)
        with self._loop.work.checks():
            self._open(phase).skipped = True
            if self._loop.observers.following:
                self._loop.observers.settle_weights_and_state(phase)
        self.end(phase, [])
        self._loop.listen()

    def abandon(self, phase: Phase) -> None:
        """An exception has ended the step, perhaps halfway."""
        with self._loop.work.checks():
            self._close(phase)
            self._loop.observers.weights.drop_copies(phase.parameters)
            self._loop.observers.state.drop(phase)

    def by_hand(self, backward: Backward) -> None:
        """Without an optimizer, each backward counts as a step."""
        loop, phase = self._loop, self._loop.phases.by_hand
        record, backward.is_by_hand = phase.record, True
        with loop.work.checks():
            record.update = Update(None, backward.origin)
            record.step, record.checked = backward.step, loop.plan.check
            self._judge(phase, record, before=True)
        self.is_refused(phase)
        with loop.work.checks():
            try:
                self._judge(phase, record, before=False)
                if loop.guard is not None:
                    loop.guard.after_update(phase)
            finally:
                self._close(phase)
        loop.decide_plan()
        self._begin_next_step()

    def after_backward(self, backward: Backward) -> None:
        """Only now is it known whether the steps inside it have had their audit."""
        within, self._within_backward = self._within_backward, []
        for phase, record in within:
            phase.pay_debts(record)

    def _pause_recording(self, phase: Phase) -> None:
        recorder = self._loop.recorder
        keeps_tape = recorder.graph_left and self._loop.phases.others_wait(phase)
        recorder.before_update(phase.parameters, keeps_tape)

    def _open(self, phase: Phase) -> Update:
        loop, record = self._loop, phase.record
        record.update = Update(phase.optimizer, Origin.here(), phase.made_at)
        if not (phase.updates or loop.backwards or self.running_backward) and loop.phases.steps:
            # Made after the backward that it steps with, as Pyro does for each parameter.
            phase.last_step = min(phase.last_step, loop.phases.latest_step - 1)
        record.step = loop.phases.step_of(phase)
        changed = loop.phases.update_parameters(phase)
        if (backward := self.running_backward) is not None:
            backward.reached |= {p.key for p in phase.parameters if p.tensor.grad is not None}
            backward.step = record.step
            record.events.append(backward)
            for parameter in record.reached:
                parameter.ever_reached = True
        is_unusual = changed or not (record.applied or loop.plan.check)
        if is_unusual and loop.schedule.allows_extra(record.step):
            until = record.step + thresholds.STEPS_OF_PATIENCE
            phase.owe(1 + loop.plan.audit, thresholds.CHECKS_AFTER_A_CHANGE + 1, until)
        record.checked = loop.plan.check
        is_sampled = loop.sampled(record.step).check
        record.on_all_ranks = loop.is_early(phase) or phase.was_refused or is_sampled
        record.subject = list(loop.phases).index(phase)
        record.findings += loop.auditor.before_update(phase, record.step)
        record.events.extend(loop.observers.logged_sums.left_out(phase))
        return record.update

    def _judge(self, phase: Phase, record: StepRecord, before: bool) -> None:
        def ask(rule: Rule) -> Iterator[Fault]:
            yield from rule.before_update(record) if before else rule.after_update(record)

        assert record.update is not None
        all_apply = record.checked and not record.update.skipped
        rules = (rule for rule in phase.rules if all_apply or rule.reads_every_step)
        self._loop.judge(rules, record, ask)

    def _close(self, phase: Phase) -> None:
        loop = self._loop
        record = phase.close_record()
        loop.phases.count_step(phase)
        loop.backwards, loop.audits = 0, []
        loop.observers.gradient_reads.forget()
        if phase.optimizer is not None and record.update is not None:
            update = record.update
            by_scaler, phase.was_refused = update.skipped and not update.refused, update.refused
            for backward in record.applied:
                backward.served = True
                backward.overflowed = by_scaler if update.found_inf is None else update.found_inf
            phase.first_origin = phase.first_origin or record.update.origin
            for parameter in phase.parameters:
                has_gradient = parameter.is_partitioned or parameter.tensor.grad is not None
                parameter.ever_stepped |= has_gradient
        if self.running_backward is None:
            phase.pay_debts(record)
        else:
            self._within_backward.append((phase, record))
        if record.wants_audit or (loop.auditor.wants_another and not phase.audits_owed):
            phase.owe(1, 1, phase.awake_until)

    def _begin_next_step(self) -> None:
        if not private.in_backward():
            self._loop.observers.logged_sums.begin_step(self._loop.plan.audit)
