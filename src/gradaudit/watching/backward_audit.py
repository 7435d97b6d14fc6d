"""The tripwires and the audit of one backward: what comes before it runs, and what comes after."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from gradaudit.auditing.examination import Examination
from gradaudit.auditing.terms import split
from gradaudit.live.audit import IN_PARTS, Auditor, AuditResult, AuditTask, analysing
from gradaudit.live.backward_hook import BackwardCall
from gradaudit.live.calls.noted_call import Forward
from gradaudit.live.inventory import Inventory
from gradaudit.live.own_work import OwnWork
from gradaudit.live.recording import LiveRecording
from gradaudit.live.term_values import values_of
from gradaudit.live.tracked import Tracked
from gradaudit.numerics.fingerprints import Fingerprints
from gradaudit.numerics.tensors import same_bits
from gradaudit.tape.graph import Op
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.origin import Origin
from gradaudit.tape.record.view import TapeView
from gradaudit.torch_api.autograd_graph import NO_GRAPH, Graph
from gradaudit.torch_api.optimizers import ignores_scale
from gradaudit.watching.events import NOT_AUDITED, Backward
from gradaudit.watching.optimizers import Optimizers, Reach, WatchedOptimizer
from gradaudit.watching.peers import Peers
from gradaudit.watching.scheduler import Scheduler
from gradaudit.watching.tripwires.tripwires import Inspection, Tripwires

T = TypeVar("T")
_COPIES = ("ToCopyBackward", "CloneBackward")
_MAY_BE_DATA = "a term of zero that is made from a detached copy, which may be stored data"


@dataclass(eq=False)
class RunningBackward:
    """The monitor's working notes on the backward that is under way. Rules never see them."""

    call: BackwardCall
    graph: Graph
    forward: Forward
    known: Backward  # as far as it is known before it runs
    peers: Peers
    recording: LiveRecording | None
    began_midway: bool  # the recording
    parameters: Sequence[Tracked] = ()  # whose gradients are observed
    inspection: Inspection | None = None  # it stays None only if the tripwires fail
    early_audit: AuditResult = NOT_AUDITED
    has_new_function_call: bool = False  # on its tape
    # If it was not recorded:
    head_audit: AuditResult | None = None
    second_call: "Conclusion | None" = None
    delivered_again: tuple[Fingerprints, float] | None = None  # by that, with their tolerance
    obstacle: str | None = None  # to a second call
    is_second_call: bool = False
    # The optimizers that have stepped inside it, each with whether ranks compared that step.
    steps_inside: Sequence[tuple[WatchedOptimizer, bool]] = ()

    def without_graph(self) -> "RunningBackward":
        """Return only what a second call needs, which keeps no activation alive."""
        call = self.call._replace(roots=[root.detach() for root in self.call.roots])
        return RunningBackward(call, NO_GRAPH, self.forward, self.known, self.peers, None, False)


class Conclusion(NamedTuple):
    audit: AuditResult = NOT_AUDITED
    doubts: tuple[str, ...] = ()  # beyond the audit's unchecked items


@dataclass(kw_only=True)
class _Task(AuditTask):
    running: RunningBackward
    optimizers: Sequence[WatchedOptimizer]
    has_undecided_term: bool = False

    def review(self, examination: Examination, view: TapeView) -> None:
        # Whether a NaN is a fault depends on whether a step applies it, which a rule decides.
        examination.findings = [f for f in examination.findings if f.rule != "non-finite"]
        if self.running.inspection is not None:
            self.running.inspection.leave_dormant_terms_to_wires(examination)

    def conclude(self, examination: Examination, view: TapeView, undecided: list[Op]) -> None:
        inspection = self.running.inspection
        self.has_undecided_term = inspection is not None and inspection.feed_empty_terms(undecided)
        self.running.peers.join_audit(examination, view, self.optimizers, self.step)


class BackwardAuditor:
    def __init__(
        self,
        auditor: Auditor,
        tripwires: Tripwires,
        scheduler: Scheduler,
        optimizers: Optimizers,
        inventory: Inventory,
        work: OwnWork,
        budget: MemoryBudget,
    ) -> None:
        self.compares_late = True  # until a recording has missed a write that way
        self._auditor, self._tripwires, self._scheduler = auditor, tripwires, scheduler
        self._optimizers, self._inventory = optimizers, inventory
        self._work, self._budget = work, budget

    def prepare(
        self,
        running: RunningBackward,
        hooks: ExitStack,
        audit_now: Callable[[], None] = lambda: None,
    ) -> None:
        """Put hooks on the graph, to measure or cut terms and to keep gradients.

        ``audit_now`` is called from within the backward, before a term that has woken is cut.
        """
        inspection = running.inspection
        if running.recording is not None:
            self._work.audit(self._end_tape, running, running.recording)
        if running.recording is not None and inspection is not None:
            self._analyse(self._read_terms, running, running.recording, inspection)
        if (
            inspection is not None
            and self._tripwires.drops
            and not (inspection.audited_early or running.second_call or running.is_second_call)
        ):
            self._work.check(self._tripwires.cut_what_is_not_audited, inspection, audit_now)
            if inspection.taps:  # what is cut from the backward would still be on the tape
                running.recording = None
        if inspection is not None and inspection.taps:
            for tap in inspection.taps.values():
                self._work.check(tap.attach, inspection.graph, hooks, self._work)
        if running.recording is not None:
            self._work.audit(running.recording.observe_backward, hooks)

    def conclude(self, running: RunningBackward, reach: Reach, step: int) -> Conclusion:
        """Audit the backward that has just run, if it was recorded and the scheduler says so."""
        inspection, early = running.inspection, running.early_audit
        audit, doubts = Conclusion(early)
        if reach.is_unwatched:
            return Conclusion(early)
        if inspection is not None and inspection.audited_early and not inspection.kept_terms:
            audit = replace(early, is_complete=True)
        elif running.recording is not None:
            audit, doubts = self._audit_if_due(running, running.recording, reach, step)
            audit = replace(audit, cut_findings=early.cut_findings)
        caches = self._auditor.caches
        if caches.is_waiting and self._work.check(caches.drop_delivered):
            audit = replace(audit, is_complete=True, notes=(*audit.notes, IN_PARTS))
        return Conclusion(audit, doubts)

    def _end_tape(self, running: RunningBackward, recording: LiveRecording) -> None:
        call, recording.tape.loss_scale = running.call, running.known.loss_scale
        recording.end_for(call.roots, call.seeds, call.inputs)
        if recording.has_missed_a_write():
            running.recording, self.compares_late = None, False

    def _read_terms(
        self, running: RunningBackward, recording: LiveRecording, inspection: Inspection
    ) -> None:
        """Tap the quiet terms. Under "drop", audit now, while a faulty one can still be cut."""
        tripwires, view, step = self._tripwires, recording.view, running.known.step
        if recording.failure is not None or view is None or not math.isfinite(view.tape.total):
            return
        tripwires.tap_quiet_terms(inspection, view)
        if tripwires.drops and (reason := running.peers.why_terms_cannot_be_cut(view)):
            tripwires.stop_dropping(reason)
        if not tripwires.drops:
            return
        # Whether a term wakes is known only afterwards, which is too late to judge it.
        is_wired = any(not wire.fault for wire in inspection.wires.values())
        may_wake = is_wired and self._scheduler.awaits_a_trip(step)
        is_new = (
            may_wake or inspection.is_new or running.is_second_call or running.has_new_function_call
        )
        if not self._scheduler.grant_audit(step, (), running.known.site, is_new):
            return
        self._auditor.kernels.begin_audit(trusts_earlier_ones=not is_new)
        reached = [p for p in map(self._inventory.get, running.graph.leaves) if p is not None]
        meant = meant_by(self._optimizers.holding([parameter.key for parameter in reached]))
        names = view.tape.weights if meant is None else {*meant, *(p.name for p in reached)}
        own = recording.own(view.derive({name: name for name in names}))
        findings = tripwires.cut_faulty_terms(inspection, own, self._auditor)
        running.early_audit = AuditResult(cut_findings=tuple(findings))
        inspection.leave_out_faulty_terms(recording)
        inspection.audited_early = True

    def _audit_if_due(
        self, running: RunningBackward, recording: LiveRecording, reach: Reach, step: int
    ) -> Conclusion:
        inspection, scheduler = running.inspection, self._scheduler
        if inspection is None or not inspection.audited_early:
            has_tripped = (
                running.is_second_call
                or running.has_new_function_call
                or bool(
                    inspection
                    and reach.keys
                    and self._work.check(self._tripwires.has_tripped, inspection)
                )
            )
            if not scheduler.grant_audit(step, reach.optimizers, running.known.site, has_tripped):
                is_scheduled = scheduler.is_scheduled(step, reach.optimizers)
                terms = self._analyse(_terms_alone, recording) if is_scheduled else None
                return Conclusion(terms or NOT_AUDITED)
            self._auditor.kernels.begin_audit(trusts_earlier_ones=not has_tripped)
        start = time.perf_counter()
        conclusion = self._analyse(self._audit, running, recording, reach, step)
        # Recording slowed the user's own pass too, by about half of this.
        self._work.count_as_audit((time.perf_counter() - start) / 2)
        return conclusion or Conclusion(AuditResult(has_failed=True))

    def _audit(
        self, running: RunningBackward, recording: LiveRecording, reach: Reach, step: int
    ) -> Conclusion:
        if recording.failure is None and (view := recording.view) is not None:
            if stale := _stale_copies(view, self._inventory):
                return Conclusion(AuditResult(has_failed=True, stale=stale))
            uses_weights = any(op.outputs and op.outputs[0].name for op in view.tape.live)
            if running.began_midway if view.tape.unrecorded else not uses_weights:
                return Conclusion()
        task = _Task(
            step,
            meant=meant_by(reach.optimizers),
            adaptive=_adaptive(reach.optimizers),
            skips_overflows=running.known.scale is not None,
            looks_ahead=True,
            warns_of_gates=True,
            running=running,
            optimizers=reach.optimizers,
        )
        audit = self._auditor.audit_backward(recording, task)
        return Conclusion(audit, (_MAY_BE_DATA,) if task.has_undecided_term else ())

    def _analyse(self, action: Callable[..., T], *args: Any) -> T | None:
        def analyse() -> T:
            devices = (parameter.tensor.device for parameter in self._inventory.tracked)
            with analysing(devices), self._budget.workspace():
                return action(*args)

        return self._work.audit(analyse)


def _terms_alone(recording: LiveRecording) -> AuditResult:
    """Read what is quick to read from a tape, for a micro-batch that is not audited."""
    view = recording.view
    if recording.failure is not None or view is None or not math.isfinite(view.tape.total):
        return NOT_AUDITED
    return AuditResult(terms=values_of(split(view.tape)))


def meant_by(optimizers: Sequence[WatchedOptimizer]) -> set[str] | None:
    """Name the weights that these optimizers train. By hand, any weight may be meant."""
    return {
        p.name
        for each in optimizers
        if not each.is_by_hand
        for p in (*each.parameters, *each.masters)
    } or None


def _adaptive(optimizers: Sequence[WatchedOptimizer]) -> set[str]:
    """Name the parameters whose optimizer ignores a gradient's scale."""
    chosen = (each for each in optimizers if (o := each.get()) and ignores_scale(o))
    return {parameter.name for each in chosen for parameter in (*each.parameters, *each.masters)}


def _stale_copies(view: TapeView, inventory: Inventory) -> dict[Tracked, Origin]:
    """Find the weights whose copy the loss reads although they have moved, each with that line."""
    stale = {}
    differentiated = view.tape.differentiated() if view.older_nodes else set()
    for value, node in view.older_nodes.items():
        readers = [op for op in value.consumers if not differentiated.isdisjoint(op.outputs)]
        if value not in differentiated or not readers or not node.name().startswith(_COPIES):
            continue
        source: Tensor | None = getattr(node.next_functions[0][0], "variable", None)
        parameter = None if source is None else inventory.get(source)
        if parameter is None or value.stored is None or parameter.weight.shape != value.shape:
            continue
        if not same_bits(value.recorded, parameter.weight.to(value.device, value.dtype)):
            stale[parameter] = readers[0].origin
    return stale
