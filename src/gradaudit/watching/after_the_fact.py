"""Audits a backward that was not recorded, by making the calls that led to it again.

A watch replays only the loss head, since a forward may have side effects. A guard also calls the
models, in place of holding back a step that it has not seen. What the replay gives is held against
the real loss and gradients, and counts for nothing if it differs.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from gradaudit.auditing.checks.breaks import check_breaks
from gradaudit.auditing.checks.gradients import check_gradients
from gradaudit.auditing.checks.operators import check_operators
from gradaudit.auditing.checks.phantom import check_phantoms
from gradaudit.auditing.compiled.program import coarsest_rounding
from gradaudit.auditing.examination import CHECKS, Check
from gradaudit.live.audit import Auditor, AuditResult, AuditTask, analysing, find_non_finite
from gradaudit.live.backward_hook import BackwardCall
from gradaudit.live.calls.noted_call import Forward
from gradaudit.live.calls.recorded_replay import recorded_replay, refusing_collectives
from gradaudit.live.calls.replay import HeadReplay, SecondCall
from gradaudit.live.inventory import Inventory
from gradaudit.live.own_work import OwnWork
from gradaudit.live.recording import LiveRecording
from gradaudit.live.tracked import shapes_of
from gradaudit.numerics import thresholds
from gradaudit.numerics.fingerprints import Fingerprints
from gradaudit.numerics.noise import eps
from gradaudit.numerics.reductions import finite
from gradaudit.report.failures import logger
from gradaudit.report.unchecked import UncheckedError, item_for_failure
from gradaudit.tape.graph import Tape
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.origin import Origin, mark_audit_boundary
from gradaudit.torch_api import compiler, private
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.torch_api.interrupts import call_interruptibly
from gradaudit.torch_api.training_hooks import substituted
from gradaudit.watching.backward_audit import BackwardAuditor, Conclusion, RunningBackward, meant_by
from gradaudit.watching.events import NOT_AUDITED
from gradaudit.watching.observers.observers import Observers
from gradaudit.watching.optimizers import Optimizers, Reach
from gradaudit.watching.peers import Peers
from gradaudit.watching.scheduler import Scheduler
from gradaudit.watching.tripwires.tripwires import Inspection, Tripwires

mark_audit_boundary(__name__)

LOSS_HEAD, SECOND_CALL = "loss-head", "second-call"

# The others judge Functions, or a gradient's size at the weights, of which the head has neither.
_HEAD_CHECKS: dict[Check, str] = {
    c: CHECKS[c] for c in (check_gradients, check_operators, check_breaks, check_phantoms)
}
_LOOSEST_MATCH = 0.02  # of a second call with the first, however coarse their dtypes
_OTHER_LOSS = "it gives another loss when it is called again"
_OTHER_GRADIENTS = "it gives other gradients when it is called again"
_HELD_ELSEWHERE = "it reads weights that its modules do not hold, which other ranks would notice"


class AfterTheFact:
    def __init__(
        self,
        audits: BackwardAuditor,
        auditor: Auditor,
        tripwires: Tripwires,
        scheduler: Scheduler,
        optimizers: Optimizers,
        observers: Observers,
        inventory: Inventory,
        work: OwnWork,
        budget: MemoryBudget,
        is_guarded: bool,
    ) -> None:
        self._audits, self._auditor, self._tripwires = audits, auditor, tripwires
        self._scheduler, self._optimizers, self._observers = scheduler, optimizers, observers
        self._inventory, self._work, self._budget = inventory, work, budget
        self._is_guarded = is_guarded

    def before_backward(self, running: RunningBackward) -> None:
        """Audit a new loss head while the models' outputs are still there.

        Under "drop" the models are called again now, while a faulty term can still be cut.
        """
        inspection, tripwires = running.inspection, self._tripwires
        is_new = inspection is not None and running.recording is None and inspection.is_new
        if inspection is not None and is_new and self._expected_reach(running).keys:
            if not (tripwires.has_new_graph(inspection) and self._may_call_again(running)):
                self._audit_head(running, inspection)
            elif tripwires.drops:
                self.call_again(running)
                self._work.check(tripwires.attach_wires, inspection)
            else:
                return  # the head is needed if the second call should fail
        if not running.call.retained:
            running.forward.release_outputs()

    def after_backward(self, running: RunningBackward, reach: Reach, own: Conclusion) -> Conclusion:
        """Return the backward's conclusion. ``own`` is that of its recording, if it had one."""
        inspection = running.inspection
        if (
            inspection is None
            or own.audit.is_complete
            or own.audit.has_failed
            or own.audit.non_finite_source
        ):
            return own
        if (
            reach.keys
            and self._may_call_again(running)
            and self._work.check(self._tripwires.has_tripped, inspection)
        ):
            self.call_again(running, reach)
        if running.second_call is not None and running.peers.grad_is_own:
            self._work.check(self._require_same_gradients, running, reach)
        if running.second_call is not None:
            audit, doubts = running.second_call
            findings = (*own.audit.other_findings, *audit.other_findings)
            cut = (*own.audit.cut_findings, *audit.cut_findings)
            return Conclusion(replace(audit, other_findings=findings, cut_findings=cut), doubts)
        if running.obstacle and running.head_audit is None and inspection.is_new:
            self._audit_head(running, inspection)
        return (
            own
            if running.head_audit is None
            else own._replace(audit=own.audit.joined(running.head_audit))
        )

    def call_again(self, running: RunningBackward, reach: Reach | None = None) -> None:
        """Audit a second call, unless one has been tried. A failure is kept as an ``obstacle``."""
        if running.second_call is None and self._may_call_again(running):
            self._work.audit(self._try_second_call, running, reach or self._expected_reach(running))

    def trace_non_finite(self, running: RunningBackward) -> tuple[Origin | None, str] | None:
        """Call the models again for a step that is an error already, and find where NaN begins."""

        def trace() -> tuple[Origin | None, str] | None:
            try:
                with self._second_call(running) as (twin, recording):
                    with ExitStack() as hooks:
                        recording.end_for(twin.call.roots, twin.call.seeds, twin.call.inputs)
                        recording.observe_backward(hooks)
                        _run_backward(twin.call)
                    with analysing(iter(())):
                        return find_non_finite(recording)
            except Exception as error:
                logger.debug("could not trace a NaN: %s", item_for_failure("a second call", error))
                return None

        return None if running.peers.why_no_second_call() else self._work.audit(trace)

    def _may_call_again(self, running: RunningBackward) -> bool:
        if not self._is_guarded or running.steps_inside:
            return False
        running.obstacle = running.obstacle or running.peers.why_no_second_call()
        return running.obstacle is None

    def _expected_reach(self, running: RunningBackward) -> Reach:
        return self._work.check(self._optimizers.reach_expected, running.graph) or Reach()

    # A second call

    def _try_second_call(self, running: RunningBackward, reach: Reach) -> None:
        try:
            with self._second_call(running) as (twin, recording):
                running.second_call = self._audit_twin(twin, recording, running, reach)
        except Exception as error:
            running.obstacle = str(item_for_failure("its second call", error))

    def _audit_twin(
        self,
        twin: RunningBackward,
        recording: LiveRecording,
        running: RunningBackward,
        reach: Reach,
    ) -> Conclusion:
        with private.unobserved():
            twin.inspection = self._tripwires.inspect_second_call(twin.graph, twin.known.scale)
        with ExitStack() as hooks:
            self._audits.prepare(twin, hooks)
            _run_backward(twin.call)
        recording.raise_if_failed()
        assert recording.view is not None
        audit, doubts = self._audits.conclude(twin, reach, running.known.step)
        with private.unobserved():
            is_clean = audit.is_complete and not (audit.errors or audit.unchecked or doubts)
            self._tripwires.arm_wires(twin.inspection, is_clean)
            weights, by_name = recording.view.tape.weights.items(), self._inventory.by_name
            gradients = ((n, w.observed_grad) for n, w in weights if n in by_name)
            delivered = Fingerprints((by_name[n].key, g) for n, g in gradients if g is not None)
            running.delivered_again = delivered, _tolerance(recording.view.tape)
        return Conclusion(replace(audit, checks=(*audit.checks, SECOND_CALL)), doubts)

    @contextmanager
    def _second_call(
        self, running: RunningBackward
    ) -> Iterator[tuple[RunningBackward, LiveRecording]]:
        """Yield the twin of a backward, whose forward has run again. Undo it all afterwards."""
        with ExitStack() as stack:
            stand_ins = {} if running.peers.grad_is_own else self._stand_ins(running.forward, stack)
            replay = SecondCall(running.forward, self._inventory, stand_ins)
            stack.enter_context(self._observers.buffers.as_before_the_forward())
            recording, roots = stack.enter_context(recorded_replay(replay, self._budget))
            _require_same_loss(roots, running.call.roots, recording.tape)
            graph, inputs = Graph.behind(roots), running.call.inputs
            if stand_ins and any(map(self._inventory.get, graph.leaves)):
                raise UncheckedError(_HELD_ELSEWHERE)
            inputs = inputs and [replay.stand_in_for(leaf) for leaf in inputs]
            call = BackwardCall(roots, running.call.seeds, inputs, retained=False)
            twin = RunningBackward(
                call, graph, running.forward, running.known, Peers(), recording, False
            )
            twin.is_second_call = True
            yield twin, recording

    def _stand_ins(self, forward: Forward, stack: ExitStack) -> dict[int, Tensor]:
        """Give the models other parameters on the same memory, which have no hooks of DDP's."""
        trained = (p for p in self._inventory.tracked if p.tensor.requires_grad)
        stand_ins: dict[int, Tensor] = {p.key: private.twin_of_parameter(p.tensor) for p in trained}
        stack.enter_context(compiler.without_ddp())
        for model in {*self._inventory.models, *forward.modules}:
            own = {
                n: stand_ins[id(p)]
                for n, p in nn.Module.named_parameters(model)
                if id(p) in stand_ins
            }
            stack.enter_context(substituted(model, own))
        return stand_ins

    def _require_same_gradients(self, running: RunningBackward, reach: Reach) -> None:
        assert running.delivered_again is not None
        again, tolerance = running.delivered_again
        added = (
            (p.key, self._observers.gradients.added_by_last_backward(p)) for p in reach.parameters
        )
        real = Fingerprints((key, gradient) for key, gradient in added if gradient is not None)
        sizes = {key: float(np.linalg.norm(real.of(key))) for key in real.keys}
        floor = thresholds.SMALLEST_ROW_SHARE * max(sizes.values(), default=0.0)
        for key, size in sizes.items():
            gap = np.linalg.norm(real.of(key) - again.of(key)) if key in again else size
            if gap > tolerance * max(size, floor):
                running.second_call, running.obstacle = None, _OTHER_GRADIENTS

    # The loss head alone

    def _audit_head(self, running: RunningBackward, inspection: Inspection) -> None:
        is_known_inside = self._work.check(self._tripwires.knows_interiors, inspection)
        if (inspection.new_calls or is_known_inside) and self._scheduler.grant_audit_of_head():
            reach = self._expected_reach(running)
            running.head_audit = self._work.audit(self._try_head, running, inspection, reach)

    def _try_head(
        self, running: RunningBackward, inspection: Inspection, reach: Reach
    ) -> AuditResult:
        """Return what it finds. What it cannot judge is left to the tripwires, for a recording."""
        try:
            audit, is_whole = self._replay_head(running, inspection, reach)
        except Exception as error:
            logger.debug("could not replay a loss head: %s", item_for_failure("its replay", error))
            audit, is_whole = NOT_AUDITED, False
        is_judged = is_whole and audit.is_complete and not audit.unchecked
        self._tripwires.learn_from_head(inspection, audit, is_judged, running.known)
        checks = (LOSS_HEAD,) if is_judged else ()
        return replace(audit, is_complete=False, unchecked=(), notes=(), checks=checks)

    def _replay_head(
        self, running: RunningBackward, inspection: Inspection, reach: Reach
    ) -> tuple[AuditResult, bool]:
        meant = meant_by(reach.optimizers)
        names = meant and meant | {parameter.name for parameter in reach.parameters}
        with private.unobserved():
            replay = HeadReplay(running.forward, self._inventory, names)
        with recorded_replay(replay, self._budget) as (recording, roots):
            _require_same_loss(roots, running.call.roots, recording.tape)
            seeds = [*running.call.seeds, *replay.inner_seeds()]
            call = BackwardCall([*roots, *replay.inner_roots], seeds, None, retained=False)
            recording.end_for(call.roots, call.seeds, None)
            recording.raise_if_failed()
            assert recording.view is not None
            tape = recording.view.tape
            tape.total = sum(float(root.detach().real.sum()) for root in roots)
            tape.loss_scale = running.known.loss_scale
            with ExitStack() as hooks:
                recording.observe_backward(hooks)
                _run_backward(call)
            task = AuditTask(running.known.step, skips_overflows=True, warns_of_gates=True)
            task.checks = _HEAD_CHECKS
            task.stand_ins = {name: shapes_of(own) for name, own in replay.stand_ins.items()}
            with analysing(root.device for root in roots), self._budget.workspace():
                audit = self._auditor.audit_backward(recording, task)
        return audit, not replay.leaves_out_a_part_of(inspection.new_calls.values())


def _run_backward(call: BackwardCall) -> None:
    pairs = [(r, seed) for r, seed in zip(call.roots, call.seeds, strict=True) if r.requires_grad]
    if pairs:
        roots, seeds = zip(*pairs, strict=True)
        with refusing_collectives():
            call_interruptibly(torch.autograd.backward, roots, seeds, inputs=call.inputs)


def _tolerance(tape: Tape) -> float:
    rounding = thresholds.ROUNDINGS_OF_A_KERNEL * coarsest_rounding(tape)
    return max(rounding, thresholds.SAME_GRADIENT_WITHIN)


def _require_same_loss(again: Sequence[Tensor], real: Sequence[Tensor], tape: Tape) -> None:
    """A device need not repeat itself bit for bit."""
    with private.unobserved():
        coarsest = max(eps(v.dtype) for op in tape.ops for v in op.outputs if v.continuous)
        share = min(thresholds.CLAIM_ROUNDINGS * coarsest, _LOOSEST_MATCH)
        for second, first in zip(again, real, strict=True):
            slack = share * float(finite(first.abs()).max()) if first.numel() else 0.0
            if second.shape != first.shape or not second.allclose(
                first, 0.0, slack, equal_nan=True
            ):
                raise UncheckedError(_OTHER_LOSS)
