"""Whether one backward is audited, and the work that this takes before and after it runs."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from gradaudit.auditing.examination import Examination
from gradaudit.numerics import thresholds
from gradaudit.numerics.random_state import RandomState
from gradaudit.report.finding import Finding, Severity
from gradaudit.tape.record.builder import TapeBuilder
from gradaudit.torch_api import distributed, private
from gradaudit.watching.audits import arming
from gradaudit.watching.audits.across_ranks import AuditAcrossRanks
from gradaudit.watching.audits.live_recording import LiveRecording
from gradaudit.watching.audits.scalings import Scalings
from gradaudit.watching.audits.step_audit import restrict_to_its_optimizers
from gradaudit.watching.events import Backward
from gradaudit.watching.loop import Loop
from gradaudit.watching.phase import Phase
from gradaudit.watching.ranks.heartbeat import beating
from gradaudit.watching.ranks.lockstep import WHAT
from gradaudit.watching.tripwires.inspection import Inspection

_CANNOT_DROP = (
    'with sharded parameters or collectives in the loss, "drop" skips the whole step: a term that '
    "one rank cuts could leave the others waiting"
)


@dataclass
class BackwardCall:
    roots: Sequence[Tensor]
    seeds: Sequence[Tensor | None]
    inputs: Sequence[object] | None  # it leaves the rest of the graph unrun
    retained: bool

    def leaves(self) -> list[Tensor]:
        return private.leaves_behind([root.grad_fn for root in self.roots if root.grad_fn])


class BackwardAudit:
    def __init__(self, loop: Loop, backward: Backward, recording: LiveRecording | None) -> None:
        self.recording = recording
        self.inspection: Inspection | None = None  # it stays so only if the tripwires fail
        self._loop, self._backward = loop, backward
        self._marks = loop.log.unchecked.marks
        self._early_findings: list[Finding] = []

    def prepare(self, call: BackwardCall, stack: ExitStack) -> None:
        """Put hooks on the graph. ``stack`` takes them off again."""
        loop, inspection = self._loop, self.inspection
        if self.recording is not None:
            with loop.work.audit():
                self._end_tape(self.recording, call)
                if self.recording.has_missed_a_write():
                    self.recording, loop.compares_late = None, False
        if self.recording is not None and inspection is not None:
            with self._analysing():
                self._read_terms(self.recording, inspection)
        if inspection is not None and loop.tripwires.drops and not inspection.audited_early:
            with loop.work.checks():
                loop.tripwires.cut_what_was_not_audited(inspection)
            if inspection.taps:  # what is cut from the backward would still be on the tape
                self.recording = None
        if inspection is not None and inspection.taps:
            with loop.work.checks():
                for tap in inspection.taps.values():
                    tap.attach(inspection.graph, stack, loop.work.checks)
        if (recording := self.recording) is not None:
            with loop.work.audit():
                stack.enter_context(recording.backward())
                for compiled in recording.compiled_calls:
                    recording.safely(compiled.observe_backward, stack, recording.safely_unobserved)

    def beat_while_awaited(self, stack: ExitStack) -> None:
        """Other ranks wait for this audit if the loss holds collectives."""
        ranks, recording = self._loop.context.ranks, self.recording
        if ranks is not None and recording is not None and recording.tape.collectives:
            with self._loop.work.checks():
                stack.enter_context(beating(ranks.roll))

    def run_if_due(self, phases: list[Phase]) -> None:
        """The user's backward has run."""
        loop, backward, inspection = self._loop, self._backward, self.inspection
        for finding in self._early_findings:
            loop.log.add(finding, backward.step)
        if backward.for_unwatched:
            return
        if inspection is not None and inspection.audited_early and not inspection.kept_terms:
            backward.audited = True
        elif self.recording is not None:
            self._audit_if_due(self.recording, phases)

    def finish(self) -> None:
        """Arm the tripwires with what the audit has seen, or else enter what has tripped them."""
        loop, backward, inspection = self._loop, self._backward, self.inspection
        unchecked = loop.log.unchecked
        self._decline_what_was_expected()
        if unchecked.marks > self._marks:
            backward.doubts.append(f"not checked: {unchecked.latest}")
        if inspection is None or backward.for_unwatched:
            return
        if not (backward.reached or backward.audited or inspection.taps):
            return
        with loop.work.checks():
            if backward.audited or backward.audit_failed:
                has_error = any(f.severity is Severity.ERROR for f in backward.findings)
                is_clean = backward.audited and not has_error and not backward.doubts
                loop.tripwires.learn(inspection, is_clean)
            loop.tripwires.enter_trips(inspection, backward)
        if loop.guard is not None:
            loop.guard.after_backward(backward)

    def _end_tape(self, recording: LiveRecording, call: BackwardCall) -> None:
        if call.inputs is not None:
            tensors = [item for item in call.inputs if isinstance(item, Tensor)]
            if len(tensors) == len(call.inputs):  # else they are edges, from anywhere
                recording.restrict_to(map(self._loop.inventory.name_of, tensors))
        recording.end_at(call.roots, call.seeds)
        scale = self._backward.scale
        recording.tape.loss_scale = 1.0 if scale is None else float(scale)

    def _read_terms(self, recording: LiveRecording, inspection: Inspection) -> None:
        loop, tripwires = self._loop, self._loop.tripwires
        arming.tap_quiet_terms(inspection, recording, tripwires.wires, loop.log)
        if tripwires.drops and _is_spread_over_ranks(recording, loop):
            tripwires.drops = False
            loop.log.note(_CANNOT_DROP)
        if not tripwires.drops or inspection.recorded is None:
            return
        # Whether a term wakes is known only afterwards, which is too late to judge it.
        is_wired = any(not wire.fault for wire in inspection.wires.values())
        may_wake = is_wired and tripwires.waiting.awaits(self._backward.step)
        is_new = tripwires.has_new_graph(inspection)
        if is_new or may_wake or (self._is_scheduled([]) and self._has_room()):
            loop.auditor.kernels.begin_audit(trusts_earlier_ones=not (is_new or may_wake))
            self._audit_early(recording, inspection)

    def _audit_early(self, recording: LiveRecording, inspection: Inspection) -> None:
        loop = self._loop
        reached = [p for p in map(loop.inventory.get, inspection.graph.leaves) if p is not None]
        phases = loop.phases.reached_by(parameter.key for parameter in reached)
        with recording.restrictions_undone():
            restrict_to_its_optimizers(recording, phases, {parameter.name for parameter in reached})
            self._early_findings = arming.find_faulty_terms(
                inspection, loop.tripwires.wires, loop.log, loop.auditor
            )
        arming.leave_out_faulty_terms(inspection, recording)
        inspection.audited_early = True

    def _audit_if_due(self, recording: LiveRecording, phases: list[Phase]) -> None:
        loop, backward, inspection = self._loop, self._backward, self.inspection
        waiting, has_tripped = loop.tripwires.waiting, False
        if inspection is not None and backward.reached:
            with loop.work.checks():
                has_tripped = loop.tripwires.has_tripped(inspection)
        is_scheduled = self._is_scheduled(phases)
        is_due = is_scheduled and self._has_room()
        is_extra = not is_due and has_tripped and waiting.has_budget(backward.step)
        audited_early = inspection is not None and inspection.audited_early
        if is_due or is_extra or audited_early:
            if not audited_early:
                loop.auditor.kernels.begin_audit(trusts_earlier_ones=not has_tripped)
            self._audit(recording, phases)
            if is_extra and backward.audited:
                waiting.count_audit()
        elif is_scheduled:
            with self._analysing():
                loop.auditor.read_terms(recording, backward)

    def _audit(self, recording: LiveRecording, phases: list[Phase]) -> None:
        loop, backward = self._loop, self._backward
        with self._analysing():
            start = time.perf_counter()
            try:
                joined_midway = loop.recorder.joined_midway
                together = partial(self._audit_with_other_ranks, start)
                loop.auditor.audit(
                    recording, backward, phases, joined_midway, self.inspection, together
                )
            finally:
                if backward.audited or backward.audit_failed:
                    loop.audits.append(backward)
                # Recording slowed the user's own pass too, by about half of this.
                loop.schedule.spent((time.perf_counter() - start) / 2, on_audit=True)

    def _audit_with_other_ranks(
        self, start: float, examination: Examination, builder: TapeBuilder, scalings: Scalings
    ) -> None:
        loop, backward, ranks = self._loop, self._backward, self._loop.context.ranks
        if ranks is None:
            return
        with loop.log.unchecked.guard(WHAT, backward.step):
            audit = AuditAcrossRanks(examination, builder, scalings, ranks, loop.log.acceptance)
            backward.crossings = audit.crossings
            if audit.is_needed:
                # The others may have more to look into. For a tripped wire they may not come.
                is_expected = loop.guard is not None or self._is_on_all_ranks()
                grace = ranks.roll.patience if is_expected else thresholds.SHORT_PATIENCE_SECONDS
                audit.run(self._occasion, grace + time.perf_counter() - start)

    def _decline_what_was_expected(self) -> None:
        ranks, crossings = self._loop.context.ranks, self._backward.crossings
        if ranks is None or ranks.size == 1 or (crossings and crossings.true is not None):
            return
        if self._loop.plan.audit:
            with self._loop.work.checks():
                ranks.lockstep.decline(self._occasion)

    def _is_on_all_ranks(self) -> bool:
        loop, step = self._loop, self._backward.step
        is_first = any(phase.lacks_audit or phase.audits_owed for phase in loop.phases.active)
        return loop.sampled(step).audit or (is_first and any(map(loop.is_early, loop.phases)))

    @property
    def _occasion(self) -> str:
        return f"{self._backward.step}/{self._loop.backwards}"

    def _is_scheduled(self, phases: list[Phase]) -> bool:
        loop = self._loop
        return loop.phases.wishes(phases or None).audit or loop.sampled(self._backward.step).audit

    def _has_room(self) -> bool:
        loop = self._loop
        # The audit of a gradient that has been cleared again says nothing about the step.
        sites = [earlier.site for earlier in loop.audits if not earlier.discarded]
        return loop.schedule.every is not None or (
            sites.count(self._backward.site) < thresholds.AUDITS_PER_STEP
            and len(loop.audits) < thresholds.MOST_AUDITS_PER_STEP
        )

    @contextmanager
    def _analysing(self) -> Iterator[None]:
        devices = (parameter.tensor.device for parameter in self._loop.inventory.tracked)
        with (
            self._loop.work.audit(),
            private.analysing(),
            RandomState(devices).revisited(),
            self._loop.budget.workspace(),
        ):
            yield


def _is_spread_over_ranks(recording: LiveRecording, loop: Loop) -> bool:
    tape = recording.tape
    is_sharded = any(distributed.is_dtensor(p.tensor) for p in loop.inventory.tracked)
    return is_sharded or not tape.collectives.isdisjoint(tape.live)
