"""The audit of one backward call of a running loop, from its tape alone."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.checks.non_finite import check_non_finite
from gradaudit.auditing.examination import Examination, examine
from gradaudit.auditing.first_non_finite import first_non_finite
from gradaudit.auditing.kernels import Kernels
from gradaudit.auditing.terms import split
from gradaudit.numerics import thresholds
from gradaudit.numerics.reductions import is_non_finite
from gradaudit.report.finding import Finding, Severity
from gradaudit.tape.flags import has_non_finite, select
from gradaudit.tape.graph import Kind, Op, Value, is_compiled
from gradaudit.tape.operators import GATHERS, PRODUCTS
from gradaudit.tape.record.builder import TapeBuilder
from gradaudit.tape.replay.forward import contents
from gradaudit.watching.audits.cached_gradients import CachedGradients, cut_leaves
from gradaudit.watching.audits.compiled_code import audit_compiled_calls
from gradaudit.watching.audits.ledger import Ledger
from gradaudit.watching.audits.live_recording import LiveRecording
from gradaudit.watching.audits.means import means_of
from gradaudit.watching.audits.returned_numbers import returned_numbers
from gradaudit.watching.audits.rollouts import Rollouts
from gradaudit.watching.audits.scalings import Scalings, take_scalings
from gradaudit.watching.audits.stale_copies import stale_copies
from gradaudit.watching.events import Backward
from gradaudit.watching.inventory import Inventory
from gradaudit.watching.phase import Phase
from gradaudit.watching.run_log import RunLog
from gradaudit.watching.tripwires.inspection import Inspection

_UNDECIDED = "a term of zero that is made from a detached copy, which may be stored data"


class StepAuditor:
    def __init__(self, inventory: Inventory, log: RunLog) -> None:
        self.ledger, self.kernels = Ledger(), Kernels()
        self._inventory, self._log = inventory, log
        self._rollouts, self._caches = Rollouts(), CachedGradients()

    @property
    def wants_another(self) -> bool:
        """Whether a finding waits for what the next step's tape will show."""
        return self._rollouts.waiting

    def may_be_honest(
        self, finding: Finding, examination: Examination, builder: TapeBuilder
    ) -> bool:
        """Whether a later backward may yet explain a detached path."""
        in_parts = finding.rule == "detached" and bool(cut_leaves(builder))
        return in_parts or self._rollouts.may_be_data(finding, examination)

    def read_terms(self, recording: LiveRecording, backward: Backward) -> None:
        """What is quick to read from a tape, for a backward that is not audited."""
        if recording.failure is None and math.isfinite(recording.tape.total):
            terms = split(recording.tape)
            backward.means = means_of(terms)
            self.ledger.add_values(backward, terms)

    def audit(
        self,
        recording: LiveRecording,
        backward: Backward,
        phases: Sequence[Phase],
        joined_midway: bool,
        inspection: Inspection | None,
        with_other_ranks: Callable[[Examination, TapeBuilder, Scalings], None],
    ) -> None:
        """``phases`` are those that it sent gradient to."""
        tape, log, step = recording.tape, self._log, backward.step
        if recording.failure is not None:
            backward.audit_failed = True
            raise recording.failure
        backward.stale = stale_copies(recording.builder, self._inventory)
        backward.audit_failed = bool(backward.stale)
        uses_weights = any(op.outputs and op.outputs[0].name for op in tape.live)
        if backward.stale or (joined_midway if tape.unrecorded else not uses_weights):
            return
        reached = {name for name, w in tape.weights.items() if w.stored_grad is not None}
        restrict_to_its_optimizers(recording, phases, reached)
        backward.audit_failed = True  # until it is through
        tape.store.budget.require_room_to_work()
        analysis = Analysis(tape, kernels=self.kernels, looks_ahead=True)
        if self._is_beyond_auditing(analysis, backward):
            backward.audit_failed = False
            return
        measurements = self.kernels.measurements
        examination = examine(analysis, log.acceptance)
        if inspection is not None:
            _leave_dormant_terms_to_their_wires(examination, inspection)
        undecided = self._hold_back_early_verdicts(examination, recording, step)
        if inspection is not None and _feed_empty_terms(undecided, inspection):
            backward.doubts.append(_UNDECIDED)
        scalings: Scalings = {}
        with log.unchecked.guard("factors for the number of ranks", step):
            scalings = take_scalings(examination, phases, self._inventory)
        self._enter(examination, backward)
        with_other_ranks(examination, recording.builder, scalings)
        calls = audit_compiled_calls(recording, analysis, self._inventory, log, backward)
        with log.unchecked.guard("compiled code", step), closing(calls):
            for eager in calls:
                self._enter(eager, backward)
        if recording.left_out_no_grad_work:
            log.note("an encoder's inference on nested tensors was not recorded")
        if recording.dropped_no_grad_work:
            log.note(
                "long work without gradients before a loss, such as evaluation, was not recorded"
            )
        with log.unchecked.guard("the terms of the loss", step):
            backward.means = means_of(analysis.terms)
            self.ledger.record(backward, analysis, _adaptive(phases))
        for parameter in backward.idle_rows:
            if parameter.name in tape.weights:
                backward.read_whole[parameter.name] = _is_read_whole(tape.weights[parameter.name])
        backward.audited, backward.audit_failed = True, False
        log.covered("audit", step)
        if self.kernels.measurements > measurements:
            log.covered("kernels", step)

    def after_backward(self, backward: Backward) -> None:
        if self._caches.delivered():
            backward.audited = True
            self._log.note("a backward in several parts was held against the whole derivative")

    def before_update(self, phase: Phase, step: int) -> list[Finding]:
        """Enter the findings that can wait no longer."""
        late = self._caches.give_up(phase.keys)
        late += self._rollouts.give_up(step - thresholds.STEPS_OF_PATIENCE)
        return self._enter_late(late)

    def finish(self) -> None:
        self._enter_late(self._caches.give_up() + self._rollouts.give_up(math.inf))

    def _is_beyond_auditing(self, analysis: Analysis, backward: Backward) -> bool:
        """Trace a NaN. Whether it is a fault depends on whether a step applies it."""
        tape = analysis.tape
        if not math.isfinite(tape.total):
            spoiled = (root for root in tape.seeds if is_non_finite(contents(root)))
            backward.non_finite_source = next(map(first_non_finite, spoiled), None)
            return True
        if not select(tape.weights.values(), lambda weight: has_non_finite(weight.observed_grad)):
            return False
        cause = next(check_non_finite(analysis))
        backward.non_finite_source = cause.origin, cause.label
        return backward.scale is not None  # the scaler will skip this step

    def _hold_back_early_verdicts(
        self, examination: Examination, recording: LiveRecording, step: int
    ) -> list[Op]:
        """Return the breaks that only the next step can tell from stored data."""
        examination.findings = [f for f in examination.findings if f.rule != "non-finite"]
        with self._log.unchecked.guard("detached paths", step):
            self._enter_late(self._rollouts.decide(recording.builder, step))
            self._caches.hold_back(examination, recording, self._inventory.by_name, step)
            return self._rollouts.hold_back(examination, recording.builder, step)
        return []

    def _enter_late(self, late: list[tuple[Finding, int]]) -> list[Finding]:
        for finding, step in late:
            self._log.add(finding, step)
        return [finding for finding, _ in late]

    def _enter(self, examination: Examination, backward: Backward) -> None:
        log, step = self._log, backward.step
        backward.findings += examination.findings
        for finding in examination.findings:
            log.add(finding, step)
        for item in examination.unchecked:
            log.unchecked.mark(item, step)
        if not examination.analysis.tape.escapes:
            return
        log.note("values read out with .item() or NumPy were taken to be for logging")
        with log.unchecked.guard("numbers that leave torch", step):
            for item in returned_numbers(examination.analysis):
                log.unchecked.mark(item, step)


def _leave_dormant_terms_to_their_wires(examination: Examination, inspection: Inspection) -> None:
    """Elsewhere, as inside a layer or compiled code, nothing would tell when one wakes."""
    terms = inspection.recorded
    for cause, finding in examination.by_cause.items():
        if terms is None or not cause.dormant or finding.severity is not Severity.ERROR:
            continue
        guilty = terms.terms_of(cause.all_ops())
        if guilty is not None and guilty <= set(terms.quiet):
            finding.severity = Severity.WARNING
            inspection.dormant |= guilty


def _feed_empty_terms(ops: list[Op], inspection: Inspection) -> bool:
    """A rollout is taken for data while it waits. A term of zero that it makes is not."""
    terms = inspection.recorded
    owners = [] if terms is None else [terms.terms_of([op]) for op in ops]
    return any(terms is not None and fed and terms.are_empty(fed) for fed in owners)


def restrict_to_its_optimizers(
    recording: LiveRecording, phases: Iterable[Phase], reached: set[str]
) -> None:
    """A critic's loss depends on the generator's weights, but is not meant to move them."""
    weights = recording.tape.weights
    meant = {p.name for phase in phases if phase.optimizer is not None for p in phase.parameters}
    if meant and weights.keys() - meant - reached:
        recording.restrict_to(meant | reached)
        recording.tape.link()


def _adaptive(phases: Iterable[Phase]) -> set[str]:
    """The parameters whose optimizer ignores a gradient's scale."""
    chosen = (phase for phase in phases if phase.optimizer and "eps" in phase.optimizer.defaults)
    return {parameter.name for phase in chosen for parameter in phase.parameters}


def _is_read_whole(weight: Value) -> bool:
    """Whether something besides the module's own lookup applies the table to the data."""
    pending, lookups = [weight], 0
    while pending:
        for op in pending.pop().consumers:
            traits = op.traits
            if traits.name in PRODUCTS or is_compiled(op):
                return True
            lookups += traits.name in GATHERS and not op.origin.outside("torch.nn.modules.sparse")
            if op.kind in (Kind.VIEW, Kind.ENTER) or traits.name in ("_to_copy", "div"):
                pending += op.outputs
    return lookups > 0
