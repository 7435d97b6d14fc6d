"""The order of events in a watched run, and what happens when our own work fails.

Hooks call ``backward``, ``before_step`` and ``after_step``. A stock optimizer, a closure, a
scaler's skip, DeepSpeed and an update by hand all come down to those three.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradaudit.auditing.kernels import Kernels
from gradaudit.live.audit import Auditor, AuditResult
from gradaudit.live.backward_hook import BackwardCall
from gradaudit.live.compiled_call import kind_of_call
from gradaudit.live.inventory import Inventory
from gradaudit.live.own_work import OwnWork, Work
from gradaudit.live.recorder import Recorder
from gradaudit.live.recording import REPLAYED_STEPS, LiveRecording
from gradaudit.numerics import thresholds
from gradaudit.report.errors import UsageError
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.report import Refusal, Report
from gradaudit.report.unchecked import UncheckedItem, item_for_failure
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import private
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.torch_api.data_parallel import UNSEEN_REPLICAS, has_replicas_in_threads
from gradaudit.torch_api.optimizers import fires_hooks, steps_taken, was_loaded
from gradaudit.torch_api.scalers import loss_scale_in
from gradaudit.watching.backward_audit import BackwardAuditor, Conclusion, RunningBackward
from gradaudit.watching.events import NOT_AUDITED, Backward, GradientFates, NotChecked
from gradaudit.watching.finiteness import Finiteness
from gradaudit.watching.holding_back import RunningStatistics, discard_gradients
from gradaudit.watching.ledger import Ledger
from gradaudit.watching.observers.observers import Observers, Update
from gradaudit.watching.optimizers import Optimizers, Reach, WatchedOptimizer
from gradaudit.watching.options import Action
from gradaudit.watching.peers import Peers
from gradaudit.watching.rules.rule import AuditRequest, Context, Result
from gradaudit.watching.rules.table import Moment, Rules
from gradaudit.watching.run_log import RunLog
from gradaudit.watching.scheduler import Plan, Reason, Scheduler
from gradaudit.watching.step_record import Outcome, StepRecord
from gradaudit.watching.tripwires.tripwires import Tripwires
from gradaudit.watching.verdict import APPLY, Decision, StepVerdict, decide, decide_afterwards

_STEPS_INSIDE_BACKWARD = (
    "a guard cannot judge an optimizer that steps inside backward, before all gradients are known; "
    "step after backward, or use watch"
)
_NO_BACKWARD = UncheckedItem("a step whose gradients come from no backward that was observed")
_FROM_COMPILED_CODE = AuditResult(
    has_failed=True, unchecked=("a backward that is called from compiled code",)
)


class Monitor:
    """``action`` is a guard's, and None in a watch. ``raises`` is set if an error ends the run."""

    def __init__(
        self,
        inventory: Inventory,
        log: RunLog,
        every: int | None = None,
        max_memory: int | None = None,
        action: Action | None = None,
        raises: bool = False,
    ) -> None:
        self.inventory, self.log, self.action = inventory, log, action
        self.peers, self.plan = Peers(), Plan()
        self.earlier_steps = 0  # where a resume counts on from, if its optimizer does not count
        self.work = OwnWork(self._handle_failure)
        self.recorder = Recorder(self.work, self._new_recording)
        self.budget = budget = MemoryBudget(max_memory, self._is_recording_operators)
        self._fates = fates = GradientFates()
        self.scheduler = scheduler = Scheduler(every, fates, is_guarded=action is not None)
        self.optimizers = optimizers = Optimizers(inventory, scheduler, log, self._optimizer_died)
        self.observers = Observers(inventory, optimizers, fates, log, budget, self.work)
        self._rules = Rules(Context(inventory, fates, raises or action is not None))
        self._tripwires = Tripwires(log, action, scheduler, fates)
        self._auditor = Auditor(inventory, log.acceptance, Kernels(reuses_results=every != 1))
        self._audits = BackwardAuditor(
            self._auditor, self._tripwires, scheduler, optimizers, inventory, self.work, budget
        )
        self._ledger = Ledger(fates)
        self._statistics = RunningStatistics(inventory)
        self._running: RunningBackward | None = None
        self._open_steps = 0  # of optimizers, which may call each other
        self._requests: list[tuple[Reason, WatchedOptimizer]] = []  # for when those have ended
        self._dead: list[WatchedOptimizer] = []

    # A backward

    def backward(self, call: BackwardCall, run: Callable[[], None]) -> Decision:
        """Observe the user's backward, which ``run`` runs. By hand, it also counts as a step."""
        recording = self.recorder.recording
        if recording is not None:
            self.recorder.stop()
            recording = None if recording.is_passive else recording
        step = self.optimizers.earliest_step(self.optimizers.active)
        known = Backward(Origin.here(), step, retained=call.retained)
        graph = self.work.check(Graph.behind, call.roots) or Graph([])
        running = RunningBackward(
            call, graph, known, self.peers, recording, self.recorder.began_midway
        )
        if self.recorder.in_compiled_code and self.plan.audit:
            running.recording, running.early_audit = None, _FROM_COMPILED_CODE
        with ExitStack() as until_audited:
            try:
                with ExitStack() as hooks:
                    scale = self.peers.before_backward(
                        graph, running.recording, hooks, until_audited
                    )
                    self.work.check(self._before_backward, running, scale)
                    if self.action is not None and has_replicas_in_threads(graph.nodes):
                        self._refuse_replicas(graph)
                    self._audits.prepare(running, hooks)
                    self._running = running
                    run()
            except BaseException:
                self._after_backward(running, raised=True)
                raise
            return self._after_backward(running, raised=False)

    def inner_backward(self, call: BackwardCall) -> None:
        """Inspect a backward that runs inside the user's, as that of a reentrant checkpoint."""

        def inspect(running: RunningBackward) -> None:
            graph = Graph.behind(root for root in call.roots if hasattr(root, "grad_fn"))
            self.peers.before_inner_backward(graph)
            if running.inspection is not None:
                self._tripwires.inspect_inner(running.inspection, graph)

        if self._running is not None and not self.work.is_running:
            self.work.check(inspect, self._running)

    def _before_backward(self, running: RunningBackward, scale: Tensor | None) -> None:
        call, graph = running.call, running.graph
        running.parameters, details = self.observers.before_backward(graph, running.recording)
        running.known = Backward(
            running.known.origin,
            running.known.step,
            Finiteness(call.roots),
            loss_scale_in(graph) if scale is None else scale,
            retained=call.retained,
            seeded=any(seed is not None for seed in call.seeds),
            details=details,
        )
        running.inspection = self._tripwires.inspect(graph, running.known.scale)

    def _refuse_replicas(self, graph: Graph) -> None:
        """Raise if DataParallel's replicas train our weights: a guard could only skip each step."""
        if any(map(self.inventory.get, graph.leaves)):
            self.log.unchecked.mark(UNSEEN_REPLICAS)
            raise UsageError(f"a guard cannot judge {UNSEEN_REPLICAS}")

    def _after_backward(self, running: RunningBackward, raised: bool) -> Decision:
        self._running, optimizers = None, self.optimizers
        if raised:
            running.recording = None
        reach = self.work.check(self._reach_of, running, raised) or Reach()
        step = optimizers.earliest_step(reach.optimizers or optimizers.active)
        step = optimizers.latest_step if running.steps_inside else step
        audit, doubts = Conclusion() if raised else self._audits.conclude(running, reach, step)
        doubts += tuple(f"not checked: {item}" for item in audit.unchecked)
        backward = replace(
            running.known,
            step=step,
            reached=reach.keys,
            optimizers=frozenset([optimizer.number for optimizer in reach.optimizers]),
            is_by_hand=optimizers.by_hand in reach.optimizers,
            raised=raised,
            audit=audit,
            doubts=doubts,
        )
        completed = self.work.check(self._complete, running, reach, backward)
        backward = completed or replace(backward, details=None)  # a failure has cost the copies
        self.scheduler.backward_ended(backward)
        for optimizer, was_checked in running.steps_inside:
            self._fates.note_step([backward], overflowed=False)
            self._count_audits(optimizer, was_checked, [backward])
        if not running.steps_inside:
            for optimizer in optimizers.active if raised else reach.optimizers:
                optimizer.events.append(backward)
        if not self._open_steps or running.recording is not None:
            may_be_reused = running.recording is not None and not backward.is_by_hand
            self.recorder.after_backward(backward.retained, may_be_reused)
        decision = APPLY
        if backward.is_by_hand:
            decision = self.whole_step(optimizers.by_hand, Outcome.APPLIED)
        elif running.steps_inside or self.scheduler.has_too_many_backwards:
            self.make_plan()
        self.follow_plan()
        return decision

    def _reach_of(self, running: RunningBackward, raised: bool) -> Reach:
        reached = self.observers.reached(running.parameters)
        if running.steps_inside:
            stepped = [optimizer for optimizer, _ in running.steps_inside]
            return Reach(reached, frozenset().union(*(each.keys for each in stepped)), stepped)
        hidden = self.peers.reach_of(running.graph, reached)
        return hidden or self.optimizers.reach_of(running.graph, reached, raised)

    def _complete(self, running: RunningBackward, reach: Reach, backward: Backward) -> Backward:
        """Add what the tripwires and the observers say, and tell them all of the finished event."""
        audit, inspection, recording = backward.audit, running.inspection, running.recording
        if audit is not NOT_AUDITED:
            self.log.enter_audit(audit, backward.step)
        trips = []
        is_ours = reach.keys or audit.is_complete or (inspection is not None and inspection.taps)
        if inspection is not None and is_ours and not (backward.raised or reach.is_unwatched):
            trips = self._tripwires.conclude(inspection, backward)
        view = None if recording is None or recording.failure else recording.view
        if trips or backward.details is not None:
            backward = replace(
                backward,
                doubts=(*backward.doubts, *(trip.description for trip in trips if trip.holds_back)),
                details=self.observers.details_of(backward, reach, view, self.peers.grad_is_own),
            )
        for trip in trips:
            self._tripwires.waiting.add(trip, backward)
        if audit.terms:
            self._ledger.add(backward)
        self.observers.after_backward(backward, reach, view, self.peers.grad_is_own)
        self.peers.after_backward(backward, reach.parameters)
        return backward

    # A step

    def before_step(
        self,
        optimizer: WatchedOptimizer,
        update: Update | None = None,
        expected: Outcome = Outcome.APPLIED,
    ) -> Decision:
        """Judge a step whose gradients are final, and decide whether it may move the weights.

        ``update`` is given if an optimizer is about to read ``.grad``. One that calls others asks
        again for each of them, within the same step.
        """
        if optimizer.record is None:
            self.pause_recording(optimizer)
            self._open_steps += 1
            optimizer.record = optimizer.new_record(self.optimizers.latest_step + 1)
            verdict = self.work.check(self._open_and_judge, optimizer, update, expected)
        else:
            verdict = self.work.check(self._judge_before, optimizer, update)
        if verdict is None:  # our own work has failed, and has left an event that says so
            verdict = StepVerdict(doubts=(*_items_in(optimizer.events),))
        self.log.has_unannounced_error |= bool(verdict.errors)
        if self.budget.is_on_a_card:
            self.work.check(self.budget.give_way)
        return APPLY if self.action is None else self._decide(optimizer, verdict)

    def after_step(self, optimizer: WatchedOptimizer, outcome: Outcome) -> Decision:
        """Judge what a step has done, close it, and plan the next. ``follow_plan`` comes later."""
        assert optimizer.record is not None
        verdict = None
        if outcome is Outcome.APPLIED:  # a scaler or a guard may have decided otherwise
            outcome = optimizer.record.outcome
        if self.recorder.recording is not None and self._running is None:
            self.recorder.stop()
        try:
            if outcome is not Outcome.RAISED:
                verdict = self.work.check(self._judge_after, optimizer, outcome)
        finally:
            record, optimizer.record = optimizer.update_record(), None
            optimizer.events.clear()
            self._open_steps -= 1
            self.work.check(self._close, optimizer, record, outcome)
        if self._running is None:
            self.make_plan()
        if self.plan.check:
            self.work.check(self.observers.after_step, optimizer, outcome, self.plan.audit)
        if verdict is None or outcome is Outcome.REFUSED:
            return APPLY
        return self.decide_afterwards(verdict)

    def whole_step(self, optimizer: WatchedOptimizer, outcome: Outcome) -> Decision:
        """Judge a step whose update cannot be observed: by hand, skipped, or already taken."""
        try:
            before = self.before_step(optimizer, None, outcome)
        except BaseException:
            self.after_step(optimizer, Outcome.RAISED)
            raise
        after = self.after_step(optimizer, Outcome.APPLIED)
        return after if before is APPLY else before

    def is_empty_step(self, optimizer: WatchedOptimizer) -> bool:
        """Return whether it has no gradient at all, as when a library only creates the state."""
        if self.scheduler.backwards or self._running or self.optimizers.by_hand.parameters:
            return False
        has_backward = StepRecord(optimizer.parameters, optimizer.events).applied
        return not has_backward and self.work.check(_has_gradient, optimizer) is False

    def decide_afterwards(self, verdict: StepVerdict) -> Decision:
        """Decide whether errors that have shown too late for any refusal must end the run."""
        if not self.log.has_unanswered_error:
            return APPLY
        self.log.has_unanswered_error = False
        return decide_afterwards(verdict._replace(has_other_error=True), self.action)

    def pause_recording(self, optimizer: WatchedOptimizer) -> None:
        """Stop recording for a step. The tape is kept if another optimizer has yet to use it."""
        if self.recorder.recording is not None:
            keeps_tape = self.recorder.is_kept and self.optimizers.others_may_step(optimizer)
            self.recorder.before_step(optimizer.parameters, keeps_tape)

    def record_writes(self) -> None:
        """On an audited step, note the lines that write to tensors within an optimizer's step."""
        if self.plan.audit and self._running is None:
            self.recorder.start(writes_only=True)

    def _open_and_judge(
        self, optimizer: WatchedOptimizer, update: Update | None, expected: Outcome
    ) -> StepVerdict:
        optimizers, scheduler, is_checked = self.optimizers, self.scheduler, self.plan.check
        if not (optimizer.steps or scheduler.backwards or self._running) and optimizers.steps:
            # Made after the backward that it steps with, as Pyro does for each parameter.
            optimizer.last_step = min(optimizer.last_step, optimizers.latest_step - 1)
        step = optimizers.step_of(optimizer)
        has_changed = not optimizer.is_by_hand and optimizers.update_parameters(optimizer)
        if self._running is not None:
            self._step_inside_backward(self._running, optimizer, step)
        optimizer.record = optimizer.new_record(
            step,
            optimizer=optimizer.get(),
            place=-1 if optimizer.is_by_hand else optimizers.watched.index(optimizer),
            origin=Origin.here(),
            outcome=expected,
            is_checked=is_checked,
            is_routine=is_checked
            and not optimizer.is_by_hand
            and self._is_routine(optimizer, step),
        )
        late = () if optimizer.is_by_hand else self._give_up_waiting(optimizer.keys, step)
        verdict = self._judge_before(optimizer, update)
        if has_changed or not (is_checked or optimizer.record.applied):
            self._requests.append((Reason.CHANGE, optimizer))
        return verdict._replace(errors=verdict.errors + late) if late else verdict

    def _step_inside_backward(
        self, running: RunningBackward, optimizer: WatchedOptimizer, step: int
    ) -> None:
        """Give an optimizer that steps from a hook what is known of the backward so far."""
        reached = [p for p in optimizer.parameters if p.tensor.grad is not None]
        for parameter in reached:
            parameter.ever_reached = True
        keys = frozenset(parameter.key for parameter in reached)
        optimizer.events.append(replace(running.known, step=step, reached=keys))
        running.steps_inside = [*running.steps_inside, (optimizer, self.plan.check)]

    def _is_routine(self, optimizer: WatchedOptimizer, step: int) -> bool:
        is_first = self.optimizers.is_in_first_steps(optimizer)
        return is_first or optimizer.refused_in_a_row > 0 or self.scheduler.sampled(step).check

    def _judge_before(self, optimizer: WatchedOptimizer, update: Update | None) -> StepVerdict:
        record = self.observers.before_step(optimizer, update, self.plan.audit)
        results = self.peers.compare(record, self._ask_rules(optimizer, record, "before_step"))
        is_guarded = self.action is not None and record.outcome is Outcome.APPLIED
        if is_guarded and not record.applied and _has_gradient(optimizer):
            results.append(_NO_BACKWARD)
        errors, doubts, _ = self.log.enter(results, record.step)
        doubts = (*_items_in(record.events), *doubts)
        for backward in record.applied:
            if backward.audit.findings:
                errors = (*backward.audit.errors, *errors)
            doubts += backward.doubts
        return StepVerdict(errors, doubts)

    def _decide(self, optimizer: WatchedOptimizer, verdict: StepVerdict) -> Decision:
        """Take a guard's decision. A failure here is raised, since it must not let a step pass."""
        record = optimizer.record
        assert record is not None
        if self._running is not None:
            raise UsageError(_STEPS_INSIDE_BACKWARD)
        if record.outcome is Outcome.REFUSED:
            return Decision("skip")
        if record.outcome is Outcome.OVERFLOWED and record.found_inf is None:
            return APPLY  # the scaler has not called the optimizer
        with private.unobserved():
            verdict = verdict._replace(has_other_error=self.log.has_unanswered_error)
            decision = self.peers.vote(decide(verdict, self.action, optimizer.refused_in_a_row))
            # A fused optimizer skips an overflow by itself. To ask it means a wait for the device.
            if decision.kind != "apply" and record.found_inf:
                return APPLY
            self.log.has_unanswered_error = False
            if decision.kind != "apply":
                self._refuse(optimizer, record, decision)
        return decision

    def _refuse(self, optimizer: WatchedOptimizer, record: StepRecord, decision: Decision) -> None:
        optimizer.update_record(outcome=Outcome.REFUSED)
        optimizer.refused_in_a_row += 1
        self._requests.append((Reason.FOLLOW_UP, optimizer))
        refusal = Refusal(record.step, "skipped", decision.reason, decision.rank)
        self.log.refuse(replace(refusal, outcome="stopped") if decision.kind == "stop" else refusal)
        self._statistics.restore_if_non_finite()
        if decision.kind == "stop" or optimizer.is_by_hand:
            discard_gradients([p.tensor for p in optimizer.parameters], optimizer.is_by_hand)
            self.observers.gradients.mark_used(optimizer, optimizer.parameters)

    def _judge_after(self, optimizer: WatchedOptimizer, outcome: Outcome) -> StepVerdict:
        record = self.observers.after_update(optimizer)
        if self.action is not None and outcome is Outcome.APPLIED:
            optimizer.refused_in_a_row = 0
            if self.log.first_applied is None and not record.found_inf:
                self.log.note_first_applied(record.step)
        return self.log.enter(self._ask_rules(optimizer, record, "after_step"), record.step)

    def _close(self, optimizer: WatchedOptimizer, record: StepRecord, outcome: Outcome) -> None:
        self.optimizers.count_step(optimizer)
        if not optimizer.is_by_hand:
            found_inf = record.found_inf
            overflowed = outcome is Outcome.OVERFLOWED if found_inf is None else found_inf
            self._fates.note_step(record.applied, overflowed)
            optimizer.first_origin = optimizer.first_origin or record.origin
            for parameter in optimizer.parameters:
                if not parameter.ever_stepped:
                    has_gradient = parameter.tensor.grad is not None
                    parameter.ever_stepped = has_gradient or parameter.is_partitioned
        is_counted = optimizer.lacks_audit or self.scheduler.requested([optimizer]).check
        if self._running is None and is_counted:
            # L-BFGS clears the gradient of its first closure call, the one that is audited.
            discarded = filter(self._fates.was_discarded, record.all(Backward))
            self._count_audits(optimizer, record.is_checked, [*record.applied, *discarded])
        if self._auditor.rollouts.is_waiting:
            self._requests.append((Reason.FOLLOW_UP, optimizer))

    def _count_audits(
        self, optimizer: WatchedOptimizer, was_checked: bool, backwards: list[Backward]
    ) -> None:
        optimizer.lacks_audit &= not any(backward.audit.is_complete for backward in backwards)
        self.scheduler.consume(optimizer, was_checked, backwards)

    def _ask_rules(
        self, optimizer: WatchedOptimizer, record: StepRecord, moment: Moment
    ) -> list[Result]:
        """Return what the rules say. One that fails leaves an unchecked item, and no more."""
        results: list[Result] = []
        for rule in self._rules.for_record(record, moment):
            try:
                for result in getattr(rule, moment)(record):
                    results.append(result)
                    if isinstance(result, AuditRequest):
                        self._requests.append((Reason.FOLLOW_UP, optimizer))
            except Exception as error:
                results.append(item_for_failure(rule.covers, error))
        return results

    def _give_up_waiting(self, keys: frozenset[int] | None, step: float) -> tuple[Finding, ...]:
        """Enter the deferred findings that can wait no longer, and return their errors."""
        caches, rollouts = self._auditor.caches, self._auditor.rollouts
        if not (caches.is_waiting or rollouts.is_waiting):
            return ()
        late = caches.give_up(keys) + rollouts.give_up(step - thresholds.STEPS_OF_PATIENCE)
        for finding, its_step in late:
            self.log.add(finding, its_step)
        return tuple(finding for finding, _ in late if finding.severity is Severity.ERROR)

    # Between steps

    def make_plan(self) -> None:
        """Ask the scheduler what to do on the next forward, and turn the copies on or off."""
        self.work.check(self._make_plan)

    def follow_plan(self) -> None:
        """Start or end the recording. The user's own code is next."""
        if self._open_steps or private.in_backward():
            return
        if self.plan.audit and not self.inventory.has_lazy_parameters:
            self.observers.logged_sums.start()
            self.recorder.start()
        elif self.recorder.recording is not None:
            self.recorder.discard()
        else:
            self.recorder.began_midway = True
        if self.budget.is_on_a_card:
            self.work.check(self.budget.give_way)

    def plan_again(self) -> None:
        self.make_plan()
        self.follow_plan()

    def observe(self, action: Callable[..., object], *args: object) -> None:
        """Call a method of an observer that has work only on a checked step."""
        if self.observers.keeps_copies:
            self.work.check(action, *args)

    def optimizer_made(self, optimizer: Optimizer) -> None:
        """Plan for a new optimizer, whose first forward is about to come."""
        self.work.check(self._add_new_optimizer, optimizer)
        if self.inventory.open_ended and not self.recorder.is_kept and not self._open_steps:
            self.recorder.discard()  # its tape does not know the new parameters for weights
        self.plan_again()

    def state_loaded(self, optimizer: Optimizer) -> None:
        """Count on from the step of the checkpoint that an optimizer has been given."""

        def resume() -> None:
            if (watched := self.optimizers.find(optimizer)) is not None:
                self.observers.state_loaded(watched)
                if any(optimizer.state.values()):
                    self.optimizers.resume_at(steps_taken(optimizer) or self.earlier_steps)

        self.work.check(resume)
        if not self.optimizers.steps:
            self.plan_again()

    def enter_compiled(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        is_training = torch.is_grad_enabled() and not self._open_steps
        self.observers.compiled_code_begins()
        kind = self.work.check(kind_of_call, function, args, kwargs) if is_training else None
        is_new = kind is not None and self.scheduler.grant_recording(kind)
        if is_new and self.recorder.recording is None and not self.inventory.has_lazy_parameters:
            self.recorder.start()
        self.recorder.enter_compiled(function, args, kwargs)
        if self.budget.is_on_a_card:
            self.work.check(self.budget.give_way)

    def error_raised(self) -> None:
        """Audit the next step, since the caller may catch the error and go on."""
        self.scheduler.start_step_again()
        for optimizer in self.optimizers.watched:
            optimizer.was_interrupted = True
        for optimizer in self.optimizers.active:
            self.scheduler.request(Reason.RAISED_ERROR, optimizer)
        self.plan_again()

    def _make_plan(self) -> None:
        if self._dead:
            self._end_dead_optimizers(is_the_end=False)
        self.peers = self.peers.refreshed()
        while self._requests and not self._open_steps:
            self.scheduler.request(*self._requests.pop())
        seconds, self.work.seconds = self.work.seconds, dict.fromkeys(Work, 0.0)
        steps = set(map(self.optimizers.step_of, self.optimizers.active))
        self.plan = self.scheduler.plan(steps, (seconds[Work.CHECKS], seconds[Work.AUDIT]))
        # An ordinary step keeps no copies, and should not pay for a mode.
        self.work.workspace = self.budget.workspace if self.plan.check else nullcontext
        if self.plan.check or self.observers.keeps_copies:
            self.observers.keep_copies(self.plan.check)
        if self.action is not None and not self.scheduler.backwards:
            self._statistics.remember(looks_for_modules=self.plan.check)

    def _add_new_optimizer(self, optimizer: Optimizer) -> None:
        if (watched := self.optimizers.add(optimizer)) is not None:
            watched.made_at = Origin.here()

    def _new_recording(self) -> LiveRecording:
        self.observers.recording_begins()
        recording = self.peers.new_recording(self.inventory.name_of, self.budget, self.observers)
        recording.compares_late = self._audits.compares_late
        return recording

    def _is_recording_operators(self) -> bool:
        is_paused = self.recorder.in_compiled_code or self._open_steps
        return self.recorder.recording is not None and not is_paused

    # Failures, and what cannot be observed

    def mark_unchecked(self, item: str, step: int | None = None) -> None:
        """List an item, and keep a guard from vouching for each optimizer's next step."""
        self.log.unchecked.mark(item, step)
        for optimizer in (*self.optimizers.watched, self.optimizers.by_hand):
            optimizer.events.append(NotChecked(item))

    def start_afresh(self) -> None:
        """Forget all copies and events, after something was not followed to its end.

        Stale ones would accuse an honest step.
        """
        self.observers.forget_all()
        for optimizer in self.optimizers.watched:
            optimizer.events.clear()

    def met_cuda_graph(self) -> None:
        """Give up on the copies: a graph's replays will move weights without calling any hook."""
        self.observers.give_up()
        self.start_afresh()
        self.mark_unchecked(REPLAYED_STEPS)

    def _handle_failure(self, work: Work, error: BaseException) -> None:
        """Turn an exception from our own work into an unchecked item, so that the run goes on."""
        if work is Work.CHECKS:
            self.start_afresh()
        if not isinstance(error, Exception):
            raise error
        step = self.optimizers.earliest_step(self.optimizers.active)
        self.mark_unchecked(item_for_failure(work.value, error), step)

    # The beginning and the end

    def begin(self, first_step: int = 0, first_optimizer: Optimizer | None = None) -> None:
        """Find the optimizers, and plan the first step. ``first_step`` is that of a resumed run."""
        self.work.check(self._find_optimizers, first_step, first_optimizer)
        self.plan_again()

    def finish(self) -> None:
        """Enter the deferred findings, and ask the rules for their last word."""
        self.recorder.discard()
        self.work.check(self._give_up_waiting, None, math.inf)
        self._dead = [*self.optimizers.watched, self.optimizers.by_hand]
        self.work.check(self._end_dead_optimizers, True)
        self.detach()

    def detach(self) -> None:
        """Take the modes and the module hook off again, and free the copies."""
        self.recorder.discard()
        self.plan = Plan()
        self.observers.keep_copies(False)
        self.observers.forget_all()

    def report(self) -> Report:
        sizes, pending = list(self.inventory.sizes.values()), self.pending_items()
        return self.log.report(self.optimizers.steps, sizes, self._ledger.entries, pending)

    def pending_items(self) -> list[UncheckedItem]:
        """Return the unchecked items that an audit may yet take back."""
        return self._tripwires.waiting.unaudited()

    def _find_optimizers(self, first_step: int, first_optimizer: Optimizer | None) -> None:
        inventory, optimizers = self.inventory, self.optimizers
        self.peers = self.peers.refreshed()
        if first_optimizer is not None and fires_hooks(first_optimizer):
            self._add_new_optimizer(first_optimizer)
        for optimizer in filter(fires_hooks, inventory.given_optimizers):
            optimizers.add(optimizer)
        if not optimizers.watched and not inventory.open_ended:
            optimizers.search()
            if not optimizers.watched:
                optimizers.request_first_steps(optimizers.by_hand)
        loaded = [o for each in optimizers.watched if (o := each.get()) and was_loaded(o)]
        counts = [steps_taken(o) or self.earlier_steps for o in loaded if any(o.state.values())]
        optimizers.resume_at(first_step or max(counts, default=0))

    def _optimizer_died(self, optimizer: WatchedOptimizer) -> None:
        """Let go of its parameters at once if we can: the user may need the memory."""
        if optimizer in self.optimizers.watched:
            self._dead.append(optimizer)
            if self.work.is_users_turn() and not self.recorder.in_compiled_code:
                self.work.check(self._end_dead_optimizers, False)

    def _end_dead_optimizers(self, is_the_end: bool) -> None:
        self.inventory.refresh()
        while self._dead:
            optimizer = self._dead.pop(0)
            step = self.optimizers.step_of(optimizer)
            items = self.observers.optimizer_ended(optimizer)
            record = optimizer.new_record(step, is_the_end=is_the_end)
            self.log.enter([*items, *self._ask_rules(optimizer, record, "at_end")], step)
            if optimizer.lacks_audit and optimizer.first_origin and self.log.audited_steps:
                where = optimizer.first_origin.at_line()
                self.log.unchecked.mark(f"the steps of {optimizer.title}{where}: none was audited")
            self.optimizers.remove(optimizer)
            optimizer.events.clear()
            optimizer.hold([])


def _has_gradient(optimizer: WatchedOptimizer) -> bool:
    gradients = (parameter.gradient for parameter in optimizer.parameters)
    return any(gradient is not None and bool(gradient.any()) for gradient in gradients)


def _items_in(events: Iterable[object]) -> Sequence[str]:
    return [f"not checked: {event.item}" for event in events if isinstance(event, NotChecked)]
