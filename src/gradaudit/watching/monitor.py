"""The order of events in a watched run, and what happens when our own work fails.

Hooks call ``backward``, ``before_step`` and ``after_step``. A stock optimizer, a closure, a
scaler's skip, DeepSpeed and an update by hand all come down to those three.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradaudit.auditing.kernels import Kernels
from gradaudit.live.audit import Auditor, AuditResult
from gradaudit.live.backward_hook import BackwardCall
from gradaudit.live.calls.call_log import CallLog
from gradaudit.live.calls.noted_call import Forward, NotedCall
from gradaudit.live.compiled_call import kind_of_call
from gradaudit.live.function_checks import FunctionChecks
from gradaudit.live.gradient_hooks import GradientHooks
from gradaudit.live.inventory import Inventory
from gradaudit.live.own_work import OwnWork, Work
from gradaudit.live.recorder import Recorder
from gradaudit.live.recording import REPLAYED_STEPS, LiveRecording
from gradaudit.live.tracked import gradient_prints, weight_prints
from gradaudit.numerics import thresholds
from gradaudit.numerics.fingerprints import Fingerprints
from gradaudit.numerics.readings import Reading
from gradaudit.report.errors import UsageError
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.provenance import Moment
from gradaudit.report.report import Refusal, Report
from gradaudit.report.unchecked import UncheckedItem, item_for_failure
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import private
from gradaudit.torch_api.autograd_graph import NO_GRAPH, Graph
from gradaudit.torch_api.data_parallel import UNSEEN_REPLICAS, has_replicas_in_threads
from gradaudit.torch_api.optimizers import fires_hooks, steps_taken
from gradaudit.torch_api.scalers import loss_scale_in
from gradaudit.watching.after_the_fact import AfterTheFact
from gradaudit.watching.backward_audit import BackwardAuditor, Conclusion, RunningBackward
from gradaudit.watching.capture.capturer import Capturer
from gradaudit.watching.events import NOT_AUDITED, Backward, GradientFates, NotChecked
from gradaudit.watching.holding_back import discard_gradients
from gradaudit.watching.ledger import Ledger
from gradaudit.watching.observers.observers import Observers, Update
from gradaudit.watching.optimizers import Optimizers, Reach, WatchedOptimizer
from gradaudit.watching.options import Action
from gradaudit.watching.packages import versions_of
from gradaudit.watching.peers import Peers
from gradaudit.watching.rules.rule import Context
from gradaudit.watching.run_log import RunLog
from gradaudit.watching.scheduler import Plan, Reason, Scheduler
from gradaudit.watching.snapshots import Snapshots
from gradaudit.watching.step_judge import StepJudge, doubts_among
from gradaudit.watching.step_record import Outcome, StepRecord
from gradaudit.watching.tripwires.tripwires import Tripwires
from gradaudit.watching.verdict import APPLY, Decision, StepVerdict, decide, decide_afterwards

_STEPS_INSIDE_BACKWARD = (
    "a guard cannot judge an optimizer that steps inside backward, before all gradients are known; "
    "step after backward, or use watch"
)
_MOST_REPEATABLE = 8  # micro-batches, whose inputs are kept until their step
_MOST_TRACES_IN_A_WATCH = 3  # once its weights are NaN, every step is
_FROM_COMPILED_CODE = AuditResult(
    has_failed=True, unchecked=("a backward that is called from compiled code",)
)


class Monitor:
    """``action`` is a guard's, and None in a watch. ``raises`` is set if an error ends the run.

    ``capture`` is the folder for bad steps. With ``hashes`` it takes digests of the weights.
    """

    def __init__(
        self,
        inventory: Inventory,
        log: RunLog,
        every: int | None = None,
        max_memory: int | None = None,
        action: Action | None = None,
        raises: bool = False,
        capture: Path | None = None,
        hashes: bool = False,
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
        self.observers = observers = Observers(inventory, optimizers, fates, log, budget, self.work)
        is_guarded, work = action is not None, self.work
        self._functions = FunctionChecks(
            inventory, log.acceptance, work, budget, self._is_recording
        )
        seen = inventory, optimizers, observers
        self.capturer = None if capture is None else Capturer(capture, *seen, log)
        self.snapshots = Snapshots(*seen, work) if hashes else None
        is_repeated = is_guarded or capture is not None
        self.calls = CallLog(
            work, observers, self._functions, self.recorder.sit_out_evaluation, is_repeated
        )
        self.calls.on_model_call = self._before_model_call if capture or hashes else None
        observers.calls = self.calls
        self.gradient_hooks = GradientHooks(work)
        self._judge = StepJudge(Context(inventory, fates), log, self._request_audit, is_guarded)
        self._tripwires = Tripwires(log, action, scheduler, fates)
        self._auditor = Auditor(inventory, log.acceptance, Kernels(reuses_results=every != 1))
        shared = self._auditor, self._tripwires, scheduler, optimizers
        self._audits = BackwardAuditor(*shared, inventory, work, budget)
        self._after_the_fact = AfterTheFact(
            self._audits, *shared, observers, inventory, work, budget, is_guarded
        )
        self._ledger = Ledger(fates)
        self._waits_for_devices = raises or is_repeated
        self._running: RunningBackward | None = None
        # The last backward calls, while a NaN in their step could be traced by a second call.
        self._repeatable: deque[tuple[Backward, RunningBackward]] = deque(maxlen=_MOST_REPEATABLE)
        self._traces_left = math.inf if is_guarded else _MOST_TRACES_IN_A_WATCH
        self._open_steps = 0  # of optimizers, which may call each other
        self._requests: list[tuple[Reason, WatchedOptimizer]] = []  # for when those have ended
        self._dead: list[WatchedOptimizer] = []

    # A forward and its backward

    def _before_model_call(self, call: NotedCall, args: Any, kwargs: Any) -> None:
        if self.snapshots is not None and call.module is not None:
            self.snapshots.before_call(call.module)
        if self.capturer is not None:
            self.capturer.before_call(call, args, kwargs)

    def backward(self, call: BackwardCall, run: Callable[[], None]) -> Decision:
        """Observe the user's backward, which ``run`` runs. By hand, it also counts as a step."""
        self.take_modes_off()
        step = self.optimizers.earliest_step(self.optimizers.active)
        known = Backward(Origin.here(), step, retained=call.retained)
        graph, forward = self.work.check(self._behind, call.roots) or (NO_GRAPH, Forward([], {}))
        recorder = self.recorder
        running = RunningBackward(
            call, graph, forward, known, self.peers, recorder.recording, recorder.began_midway
        )
        if recorder.in_compiled_code and self.plan.audit:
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
                    self._prepare_audits(running, hooks)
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

    def _behind(self, roots: Sequence[Tensor]) -> tuple[Graph, Forward]:
        return Graph.behind(roots), self.calls.forward_behind(roots)

    def _before_backward(self, running: RunningBackward, scale: Tensor | None) -> None:
        call, graph, known = running.call, running.graph, running.known
        factor = loss_scale_in(graph) if scale is None else scale
        reading = None if factor is None else Reading(factor)
        inspection = self._tripwires.inspect(graph, running.forward, reading, known.origin)
        if inspection.is_new or self.plan.audit:
            self.optimizers.track_parameters_of(graph)
        running.parameters, details = self.observers.before_backward(graph, running.recording)
        running.known = Backward(
            known.origin,
            known.step,
            Fingerprints(enumerate(call.roots)),
            scale=reading,
            retained=call.retained,
            seeded=any(seed is not None for seed in call.seeds),
            is_new=inspection.is_new,
            details=details,
        )
        running.inspection = inspection
        if self.capturer is not None:
            self.capturer.before_backward(running.forward, call.roots)

    def _prepare_audits(self, running: RunningBackward, hooks: ExitStack) -> None:
        running.has_new_function_call = (
            running.recording is not None and self._functions.has_new_kind_on_tape
        )
        self._after_the_fact.before_backward(running)
        self._audits.prepare(running, hooks, partial(self._after_the_fact.call_again, running))
        self._functions.observe_backward(hooks)
        if running.inspection is not None:
            self.gradient_hooks.observe(
                hooks, running.inspection.hooks, self._tripwires.calls.cleared
            )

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
        audit, doubts = Conclusion() if raised else self._conclude_audits(running, reach, step)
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
        backward = completed or replace(backward, details=None)  # a failure has cost them
        self.scheduler.backward_ended(backward)
        self.work.check(self._release_forward, running, backward)
        for optimizer, was_compared in running.steps_inside:
            self._fates.note_step([backward], overflowed=False)
            self._count_audits(optimizer, was_compared, [backward])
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

    def _conclude_audits(self, running: RunningBackward, reach: Reach, step: int) -> Conclusion:
        conclusion = self._audits.conclude(running, reach, step)
        audit, doubts = self._after_the_fact.after_backward(running, reach, conclusion)
        if running.inspection is not None and running.inspection.faulty_terms:
            self._functions.drop_waiting()  # what has been cut would be blamed again
        for checked_call in self._functions.conclude(audit, learns_from_errors=self.action is None):
            audit = audit.joined(checked_call)
        if audit.awaits_a_term:
            self.scheduler.request_return_of(self._auditor.numbers.terms, step)
        # A recording sees what a loss head cannot, such as a tensor that comes back from NumPy.
        if running.head_audit is not None or (
            audit.checks and self._auditor.numbers.needs_another_step
        ):
            for optimizer in reach.optimizers:
                self._request_audit(optimizer)
        return Conclusion(audit, doubts)

    def _release_forward(self, running: RunningBackward, backward: Backward) -> None:
        """Let go of what the backward's calls hold, but keep the arguments to trace a NaN."""
        if not backward.retained:
            running.forward.release_outputs()
            running.forward.spend()
        self.calls.forget_reads()
        self._functions.choose_a_call(
            self.scheduler.has_time_for_spot_check(self._functions.seconds)
        )
        is_known_in_time = self._waits_for_devices or all(
            root.is_cpu for root in running.call.roots
        )
        if self._traces_left and is_known_in_time and backward.reached and not backward.raised:
            self._repeatable.append((backward, running.without_graph()))

    def _reach_of(self, running: RunningBackward, raised: bool) -> Reach:
        if self.plan.audit or running.known.is_new:
            self.inventory.refresh()  # only now has FSDP put its sharded parameters back
        reached = self.observers.reached(running.parameters, running.graph, running.call.inputs)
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
        if doubts := [trip.description for trip in trips if trip.holds_back]:
            if running.obstacle:
                why = f"it could not be audited after the fact: {running.obstacle}"
                doubts = [f"{doubt}; {why}" for doubt in doubts]
            backward = replace(backward, doubts=(*backward.doubts, *doubts))
        backward = self.observers.completed(backward, reach, view)
        for trip in trips:
            self._tripwires.waiting.add(trip, backward)
        if audit.terms:
            self._ledger.add(backward)
        self.observers.after_backward(backward, reach, view, self.peers.grad_is_own)
        self.peers.after_backward(backward, reach.parameters)
        if self.capturer is not None:
            self.capturer.after_backward(backward, reach.parameters)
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
        is_first = optimizer.record is None
        if is_first:
            self.pause_recording(optimizer)
            self._open_steps += 1
            optimizer.record = optimizer.new_record(self.optimizers.latest_step + 1)
        late_errors = self.work.check(
            self._observe_step, optimizer, update, expected if is_first else None
        )
        verdict = None if late_errors is None else StepVerdict()
        if late_errors is not None and not optimizer.is_judged_late:
            self._trace_non_finite(optimizer)
            verdict = self.work.check(
                self._judge.before_step, optimizer, optimizer.record, self.peers
            )
        if verdict is None:  # our own work has failed, and has left an event that says so
            verdict = StepVerdict(doubts=(*doubts_among(optimizer.events),))
        if late_errors:
            verdict = verdict._replace(errors=verdict.errors + late_errors)
        self.log.has_unannounced_error |= bool(verdict.errors)
        if is_first:
            self._keep_state_before_update(optimizer)
        if self.budget.is_on_a_card:
            self.work.check(self.budget.give_way)
        return APPLY if self.action is None else self._decide(optimizer, verdict)

    def after_step(self, optimizer: WatchedOptimizer, outcome: Outcome) -> Decision:
        """Judge what a step has done, close it, and plan the next. ``follow_plan`` comes later."""
        assert optimizer.record is not None
        verdict = None
        if outcome is Outcome.APPLIED:  # a scaler or a guard may have decided otherwise
            outcome = optimizer.record.outcome
        if self._running is None:
            self.take_modes_off()
        try:
            if outcome is Outcome.RAISED:
                self.observers.forget_weights_and_state(optimizer)
            else:
                verdict = self.work.check(self._judge_after, optimizer, outcome)
        finally:
            record, optimizer.record = optimizer.update_record(), None
            optimizer.events.clear()
            self._open_steps -= 1
            self.work.check(self._close, optimizer, record, outcome)
        if self._running is None:
            self._functions.drop_waiting()
            self.make_plan()
        if self.plan.audit and outcome is not Outcome.RAISED:
            self.work.check(self.observers.after_step, optimizer)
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

    def take_modes_off(self) -> None:
        """Stop recording and noting, and keep what there is. ``follow_plan`` starts them again."""
        if self.recorder.recording is not None:
            self.recorder.stop()
        self.calls.turn_off()

    def pause_recording(self, optimizer: WatchedOptimizer) -> None:
        """Stop recording for a step. The tape is kept if another optimizer has yet to use it."""
        if self.recorder.recording is not None:
            keeps_tape = self.recorder.is_kept and self.optimizers.others_may_step(optimizer)
            self.recorder.before_step(optimizer.parameters, keeps_tape)
        if not private.in_backward():
            self.calls.turn_off()

    def note_writes(self) -> None:
        """Note the lines that write to tensors within an optimizer's own code."""
        if self._running is None:
            self.calls.turn_on()

    def _keep_state_before_update(self, optimizer: WatchedOptimizer) -> None:
        """Hash a model that is about to move for the first time, and capture a bad step."""
        if self.snapshots is not None and (optimizer.is_by_hand or not optimizer.steps):
            self.work.check(self.snapshots.before_update, optimizer)
        if self.capturer is not None:
            self.work.check(self.capturer.before_update, optimizer.record, self.peers)

    def _observe_step(
        self, optimizer: WatchedOptimizer, update: Update | None, expected: Outcome | None
    ) -> tuple[Finding, ...]:
        """Bring the record up to date. Return the deferred errors that can wait no longer."""
        late: tuple[Finding, ...] = ()
        has_changed = expected is not None and self._open(optimizer, expected)
        record = self.observers.before_step(optimizer, update)
        if expected is not None and not optimizer.is_by_hand:
            late = self._give_up_waiting(optimizer.keys, record.step)
        if has_changed or (expected is not None and not (self.plan.audit or record.applied)):
            self._requests.append((Reason.CHANGE, optimizer))
        if not optimizer.is_judged_late:
            self._judge.catch_up(self.peers)
            optimizer.record = record.with_answers()
        return late

    def _open(self, optimizer: WatchedOptimizer, expected: Outcome) -> bool:
        """Begin the step's record. Return whether the optimizer's parameters have changed."""
        optimizers, plan = self.optimizers, self.plan
        if not (optimizer.steps or self.scheduler.backwards or self._running) and optimizers.steps:
            # Made after the backward that it steps with, as Pyro does for each parameter.
            optimizer.last_step = min(optimizer.last_step, optimizers.latest_step - 1)
        step = optimizers.step_of(optimizer)
        has_changed = not optimizer.is_by_hand and optimizers.update_parameters(optimizer)
        if self._running is not None:
            self._step_inside_backward(self._running, optimizer, step)
        is_audited = plan.audit or any(
            isinstance(e, Backward) and (e.is_new or e.audit.is_complete) for e in optimizer.events
        )
        is_compared = plan.compare and not self.peers.grad_is_own
        is_urgent = is_audited or is_compared or self._waits_for_devices
        optimizer.is_judged_late = optimizer.is_on_a_device and not is_urgent
        optimizer.record = optimizer.new_record(
            step,
            optimizer=optimizer.get(),
            place=-1 if optimizer.is_by_hand else optimizers.watched.index(optimizer),
            origin=Origin.here(),
            outcome=expected,
            is_audited=is_audited,
            is_compared=plan.compare,
            is_routine=is_compared
            and not optimizer.is_by_hand
            and self._is_routine(optimizer, step),
        )
        return has_changed

    def _trace_non_finite(self, optimizer: WatchedOptimizer) -> None:
        """Find where a NaN has begun, by a second call, while the weights are still unharmed."""
        record = optimizer.record
        assert record is not None
        if not self._repeatable or record.outcome is not Outcome.APPLIED or private.in_backward():
            return
        has_nan = self.work.check(lambda: record.has_non_finite_gradient)
        if not has_nan or record.source_of_non_finite:
            return
        own = [
            (backward, running)
            for backward, running in self._repeatable
            if backward in record.applied
        ]
        with_bad_loss = [pair for pair in own if pair[0].loss and pair[0].loss.non_finite()]
        self._traces_left -= 1
        sources = (
            self._after_the_fact.trace_non_finite(running) for _, running in with_bad_loss or own
        )
        optimizer.record = record.with_fields(traced_non_finite=next(filter(None, sources), None))

    def _step_inside_backward(
        self, running: RunningBackward, optimizer: WatchedOptimizer, step: int
    ) -> None:
        """Give an optimizer that steps from a hook what is known of the backward so far."""
        reached = [p for p in optimizer.parameters if p.tensor.grad is not None]
        for parameter in reached:
            parameter.ever_reached = True
        keys = frozenset(parameter.key for parameter in reached)
        optimizer.events.append(replace(running.known, step=step, reached=keys))
        running.steps_inside = [*running.steps_inside, (optimizer, self.plan.compare)]

    def _is_routine(self, optimizer: WatchedOptimizer, step: int) -> bool:
        is_first = self.optimizers.is_in_first_steps(optimizer)
        return is_first or optimizer.refused_in_a_row > 0 or self.scheduler.sampled(step).compare

    def _decide(self, optimizer: WatchedOptimizer, verdict: StepVerdict) -> Decision:
        """Take a guard's decision. A failure here is raised, since it must not let a step pass."""
        record = optimizer.record
        assert record is not None
        if self._running is not None:
            raise UsageError(_STEPS_INSIDE_BACKWARD)
        if record.outcome is Outcome.REFUSED:
            return Decision("skip")
        is_skipped = record.outcome is Outcome.OVERFLOWED
        if is_skipped and record.found_inf is None and not _names_no_weight(verdict):
            return APPLY  # the scaler has not called the optimizer
        with private.unobserved():
            verdict = verdict._replace(has_other_error=self.log.has_unanswered_error)
            decision = self.peers.vote(decide(verdict, self.action, optimizer.refused_in_a_row))
            if is_skipped and not _names_no_weight(verdict):
                return APPLY  # a fused optimizer skips an overflow by itself
            self.log.has_unanswered_error = False
            if decision.kind != "apply":
                self._refuse(optimizer, record, decision)
                self.log.breaches.kept_out(verdict.errors, record.step)
        return decision

    def _refuse(self, optimizer: WatchedOptimizer, record: StepRecord, decision: Decision) -> None:
        optimizer.update_record(outcome=Outcome.REFUSED)
        optimizer.refused_in_a_row += 1
        self._request_audit(optimizer)
        refusal = Refusal(record.step, "skipped", decision.reason, decision.rank)
        self.log.refuse(replace(refusal, outcome="stopped") if decision.kind == "stop" else refusal)
        self.observers.buffers.restore_if_non_finite()
        if decision.kind == "stop" or optimizer.is_by_hand:
            discard_gradients([p.tensor for p in optimizer.parameters], optimizer.is_by_hand)
            self.observers.gradients.mark_used(optimizer, optimizer.parameters)

    def _judge_after(self, optimizer: WatchedOptimizer, outcome: Outcome) -> StepVerdict:
        record = self.observers.after_update(optimizer, outcome)
        if optimizer.is_judged_late:
            self._judge.judge_later(optimizer, record, self.peers)
            return StepVerdict()
        record = optimizer.record = record.with_answers()
        if self.action is not None and outcome is Outcome.APPLIED:
            optimizer.refused_in_a_row = 0
            if self.log.first_applied is None:
                self.log.note_first_applied(record.step)
        return self._judge.after_step(optimizer, record)

    def _close(self, optimizer: WatchedOptimizer, record: StepRecord, outcome: Outcome) -> None:
        self.optimizers.count_step(optimizer)
        self.calls.forget_work_without_gradients()
        if self._repeatable:
            # An optimizer that shares a backward with this one would now see other weights.
            self._repeatable.clear()
        if not optimizer.is_by_hand:
            found_inf = record.found_inf
            overflowed = outcome is Outcome.OVERFLOWED if found_inf is None else found_inf
            self._fates.note_step(record.applied, overflowed)
            optimizer.first_origin = optimizer.first_origin or record.origin
            for parameter in optimizer.parameters:
                if not parameter.ever_stepped:
                    has_gradient = parameter.tensor.grad is not None
                    parameter.ever_stepped = has_gradient or parameter.is_partitioned
        is_counted = optimizer.lacks_audit or self.scheduler.requested([optimizer]).compare
        if self._running is None and is_counted:
            # L-BFGS clears the gradient of its first closure call, the one that is audited.
            discarded = filter(self._fates.was_discarded, record.all(Backward))
            self._count_audits(optimizer, record.is_compared, [*record.applied, *discarded])
        if self._auditor.rollouts.is_waiting:
            self._request_audit(optimizer)

    def _count_audits(
        self, optimizer: WatchedOptimizer, was_compared: bool, backwards: list[Backward]
    ) -> None:
        optimizer.lacks_audit &= not any(backward.audit.is_complete for backward in backwards)
        self.scheduler.consume(optimizer, was_compared, backwards)

    def _request_audit(self, optimizer: WatchedOptimizer) -> None:
        self._requests.append((Reason.FOLLOW_UP, optimizer))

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
        """Ask the scheduler what to do on the next forward."""
        self.work.check(self._make_plan)

    def follow_plan(self) -> None:
        """Start or end the recording. The user's own code is next."""
        if self._open_steps or private.in_backward():
            return
        self.calls.turn_on()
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
                self.log.note_load(optimizer, self.optimizers.latest_step + 1)
                self.observers.state_loaded(watched)
                if any(optimizer.state.values()):
                    self.optimizers.resume_at(steps_taken(optimizer) or self.earlier_steps)

        self.work.check(resume)
        if not self.optimizers.steps:
            self.plan_again()

    def weights_loaded(self, module: nn.Module) -> None:
        self.observers.weights_loaded(module)
        self.log.note_load(module, self.optimizers.latest_step + 1)
        if self.snapshots is not None:
            self.snapshots.weights_loaded(module, Origin.here().at_line())

    def state_saved(self, optimizer: Optimizer) -> None:
        self.observers.state_saved(optimizer)
        if self.snapshots is not None and not self._open_steps:
            self.snapshots.state_saved()

    def take_snapshot(self, moment: Moment) -> None:
        if self.snapshots is not None:
            self.work.check(self.snapshots.take, moment)

    def enter_compiled(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        is_training = torch.is_grad_enabled() and not self._open_steps
        self.observers.compiled_code_begins()
        kind = self.work.check(kind_of_call, function, args, kwargs) if is_training else None
        is_new = kind is not None and self.scheduler.grant_recording(kind)
        if is_new and self.recorder.recording is None and not self.inventory.has_lazy_parameters:
            self.recorder.start()
        self.calls.open_compiled(function, args, kwargs)
        self.recorder.enter_compiled(function, args, kwargs)
        self.calls.enter_compiled()
        if self.budget.is_on_a_card:
            self.work.check(self.budget.give_way)

    def error_raised(self) -> None:
        """Audit the next step, since the caller may catch the error and go on."""
        self._capture_without_update()
        self.scheduler.start_step_again()
        for optimizer in self.optimizers.watched:
            optimizer.was_interrupted = True
        for optimizer in self.optimizers.active:
            self.scheduler.request(Reason.RAISED_ERROR, optimizer)
        self.plan_again()

    def _capture_without_update(self) -> None:
        if self.capturer is not None:
            self.work.check(self.capturer.without_update)

    def _make_plan(self) -> None:
        if self._dead:
            self._end_dead_optimizers(is_the_end=False)
        self.peers = self.peers.refreshed()
        while self._requests and not self._open_steps:
            self.scheduler.request(*self._requests.pop())
        audit_seconds, self.work.audit_seconds = self.work.audit_seconds, 0.0
        steps = set(map(self.optimizers.step_of, self.optimizers.active))
        self.plan = self.scheduler.plan(steps, audit_seconds)
        if self.plan.audit or self.observers.is_audited:
            # An ordinary step keeps nothing large, and should not pay for a mode.
            self.work.workspace = self.budget.workspace if self.plan.audit else None
            self.observers.plan(self.plan.audit)
        is_before_forward = not self.scheduler.backwards
        if self.action is not None and is_before_forward and self.observers.buffers.names:
            self.observers.buffers.remember()

    def _add_new_optimizer(self, optimizer: Optimizer) -> None:
        if (watched := self.optimizers.add(optimizer)) is not None:
            watched.made_at = Origin.here()

    def _new_recording(self) -> LiveRecording:
        self.observers.recording_begins()
        recording = self.peers.new_recording(self.inventory.name_of, self.budget, self.observers)
        recording.compares_late = self._audits.compares_late
        return recording

    def _is_recording(self) -> bool:
        return self.recorder.recording is not None and self.recorder.recording.started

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
        """Forget all fingerprints and events, after something was not followed to its end.

        Stale ones would accuse an honest step.
        """
        self.observers.forget_all()
        for optimizer in self.optimizers.watched:
            optimizer.events.clear()

    def met_cuda_graph(self) -> None:
        """Stop following weights, since a graph's replays move them without calling any hook."""
        self.observers.weights.has_given_up = True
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
        self.calls.turn_off()
        self.work.check(self._give_up_waiting, None, math.inf)
        self.take_snapshot("end")
        self._dead = [*self.optimizers.watched, self.optimizers.by_hand]
        self.work.check(self._end_dead_optimizers, True)
        self.detach()

    def detach(self) -> None:
        """Take the modes and the module hooks off again, and free what was kept."""
        self.recorder.discard()
        self.calls.close()
        self._functions.drop_waiting()
        self._repeatable.clear()
        self.plan = Plan()
        self.observers.plan(is_audited=False)
        self.observers.forget_all()

    def report(self) -> Report:
        sizes, pending = list(self.inventory.sizes.values()), self.pending_items()
        report = self.log.report(self.optimizers.steps, sizes, self._ledger.entries, pending)
        report.provenance = replace(
            self.log.acceptance.as_provenance(),
            guard=self.action,
            packages=versions_of(self._auditor.packages),
            loads=[*self.log.loads.values()],
            breach=self.log.breaches.first,
            weights=[] if self.snapshots is None else self.snapshots.histories(self.peers.job),
        )
        return report

    def pending_items(self) -> list[UncheckedItem]:
        """Return the unchecked items that an audit may yet take back."""
        return [*self._tripwires.waiting.unaudited(), *self._auditor.numbers.terms.unsettled()]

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
        used = optimizers.with_state_from_elsewhere()
        counts = [steps_taken(optimizer) or self.earlier_steps for optimizer in used]
        optimizers.resume_at(first_step or max(counts, default=0))

    def _optimizer_died(self, optimizer: WatchedOptimizer) -> None:
        """Let go of its parameters at once if we can: the user may need the memory."""
        if optimizer in self.optimizers.watched:
            self._dead.append(optimizer)
            if self.work.is_users_turn() and not self.recorder.in_compiled_code:
                self.work.check(self._end_dead_optimizers, False)

    def _end_dead_optimizers(self, is_the_end: bool) -> None:
        self.inventory.refresh()
        self._judge.catch_up(self.peers)
        while self._dead:
            optimizer = self._dead.pop(0)
            step = self.optimizers.step_of(optimizer)
            items = self.observers.optimizer_ended(optimizer)
            self.log.enter(items, step)
            trained = [parameter for parameter in optimizer.parameters if parameter.ever_stepped]
            prints = {
                "gradients": gradient_prints(optimizer.parameters),
                "weights_after": weight_prints(trained),
            }
            self._judge.at_end(
                optimizer, optimizer.new_record(step, is_the_end=is_the_end, **prints)
            )
            if is_the_end:
                self._capture_without_update()
            if optimizer.lacks_audit and optimizer.first_origin and self.log.audited_steps:
                where = optimizer.first_origin.at_line()
                self.log.unchecked.mark(f"the steps of {optimizer.title}{where}: none was audited")
            self.optimizers.remove(optimizer)
            optimizer.events.clear()
            optimizer.hold([])


def _names_no_weight(verdict: StepVerdict) -> bool:
    """Return whether it has an error that skipping the update does not undo, as in a buffer."""
    return any(not error.parameters for error in verdict.errors)


def _has_gradient(optimizer: WatchedOptimizer) -> bool:
    gradients = (parameter.gradient for parameter in optimizer.parameters)
    return any(gradient is not None and bool(gradient.any()) for gradient in gradients)
