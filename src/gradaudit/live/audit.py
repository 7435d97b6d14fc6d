"""The audit of one backward of someone else's code, from its tape alone."""

import math
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.checks.non_finite import check_non_finite
from gradaudit.auditing.compiled.comparison import RULE as COMPILER_CHANGED
from gradaudit.auditing.examination import CHECKS, Check, Examination, examine
from gradaudit.auditing.first_non_finite import first_non_finite
from gradaudit.auditing.kernels import Kernels, why_not_called_again
from gradaudit.live.cached_gradients import CachedGradients, cut_leaves
from gradaudit.live.compiled_audit import audit_compiled_calls
from gradaudit.live.dormant_breaks import dormant_breaks
from gradaudit.live.inventory import Inventory
from gradaudit.live.recording import LiveRecording
from gradaudit.live.returned_numbers import ReturnedNumbers
from gradaudit.live.rollouts import Rollouts
from gradaudit.live.term_values import TermValue, values_and_shares
from gradaudit.live.tracked import Tracked
from gradaudit.numerics.random_state import RandomState
from gradaudit.numerics.reductions import is_non_finite
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.finding import Finding, Severity
from gradaudit.tape.flags import has_non_finite, select
from gradaudit.tape.graph import Kind, Op, Value, is_compiled
from gradaudit.tape.operators import GATHERS, PRODUCTS
from gradaudit.tape.origin import Origin, installed_packages_in
from gradaudit.tape.record.view import TapeView
from gradaudit.tape.replay.forward import contents
from gradaudit.torch_api import private

IN_PARTS = "a backward in several parts was held against the whole derivative"


@dataclass(frozen=True)
class AuditResult:
    """What the audit of one backward has shown. The default is that of no audit."""

    is_complete: bool = False
    has_failed: bool = False  # to try again on the next step would not help
    findings: tuple[Finding, ...] = ()
    # Those that do not concern this backward's gradient, each with the step that it does concern.
    other_findings: tuple[tuple[Finding, int], ...] = ()
    cut_findings: tuple[Finding, ...] = ()  # in terms that a guard has cut from this backward
    faulty_since: int | None = None  # an earlier step, if it took several to tell
    unchecked: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()  # that ran, by their names in a report
    terms: tuple[TermValue, ...] = ()
    non_finite_source: tuple[Origin | None, str] | None = None  # its line, and what it did
    stale: Mapping[Tracked, Origin] = field(default_factory=dict)  # where an old copy was read
    read_whole: frozenset[str] = frozenset()  # tables that more than their own lookup reads
    has_closed_gate: bool = False  # a factor of zero hides a detached path
    is_undecided: bool = False  # on a detached path that may be stored data
    awaits_a_term: bool = False  # that is made outside torch, and that another step may clear
    sound_functions: frozenset[Hashable] = frozenset()  # right, and without a word to other ranks

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is Severity.ERROR]

    def joined(self, part: "AuditResult") -> "AuditResult":
        """Return it with the results of an audit of some part of the same backward."""
        lists = ("findings", "other_findings", "cut_findings", "unchecked", "notes", "checks")
        both: dict[str, Any] = {name: getattr(self, name) + getattr(part, name) for name in lists}
        both["faulty_since"] = part.faulty_since if self.faulty_since is None else self.faulty_since
        both["awaits_a_term"] = self.awaits_a_term or part.awaits_a_term
        both["non_finite_source"] = self.non_finite_source or part.non_finite_source
        return replace(self, **both)


@dataclass
class AuditTask:
    """What only the caller knows of a backward. Subclasses also revise the findings."""

    step: int
    # The weights that the loss is meant to move, besides those that it reaches. None means all.
    meant: Collection[str] | None = None
    # The weights whose optimizer ignores a gradient's scale. With None the terms are left out.
    adaptive: Collection[str] | None = None
    skips_overflows: bool = False  # as a gradient scaler does
    looks_ahead: bool = False  # also report what would be a phantom if it had a gradient
    warns_of_gates: bool = False  # and what would be detached if its factor were not zero
    checks: Mapping[Check, str] = field(default_factory=CHECKS.copy)
    stand_ins: Mapping[str, Mapping[str, torch.Size]] = field(default_factory=dict)

    def review(self, examination: Examination, view: TapeView) -> None:
        """Revise the findings, before any of them is deferred."""

    def conclude(self, examination: Examination, view: TapeView, undecided: list[Op]) -> None:
        """Revise the findings that are left. The ``undecided`` breaks may be stored data."""


class Auditor:
    """Audits one backward after another, and keeps the findings that a later one must settle.

    ``in_a_test`` the data may require a gradient.
    """

    def __init__(
        self,
        inventory: Inventory,
        acceptance: Acceptance,
        kernels: Kernels,
        in_a_test: bool = False,
    ) -> None:
        self.kernels, self.caches = kernels, CachedGradients()
        self.rollouts = Rollouts(leaves_may_be_inputs=in_a_test)
        self.numbers = ReturnedNumbers(acceptance)
        self.acceptance, self._inventory = acceptance, inventory
        self.packages: set[str] = set()  # whose code has been on an audited tape

    def audit_backward(self, recording: LiveRecording, task: AuditTask) -> AuditResult:
        """Audit the backward that has just run through the recording's view."""
        if recording.failure is not None:
            raise recording.failure
        assert recording.view is not None
        view = recording.view
        self.packages |= installed_packages_in(op.origin for op in view.tape.ops)
        if task.meant is not None:
            # A critic's loss depends on the generator's weights, but is not meant to move them.
            reached = {n for n, w in view.tape.weights.items() if w.stored_grad is not None}
            view = recording.own(view.restricted_to({*task.meant, *reached}))
        view.tape.store.budget.require_room_to_work()
        analysis = Analysis(view.tape, kernels=self.kernels, looks_ahead=task.looks_ahead)
        analysis.stand_ins = task.stand_ins
        is_finite, source = _find_non_finite(analysis)
        if not math.isfinite(view.tape.total) or (task.skips_overflows and not is_finite):
            return AuditResult(non_finite_source=source)

        unchecked, measurements = analysis.unchecked, self.kernels.measurements
        numbers = partial(self.numbers.check, view, task.step, recording.is_replay)
        checks: dict[Check, str] = {**task.checks, numbers: "numbers that leave torch"}
        examination = examine(analysis, self.acceptance, checks)
        sound_functions = _sound_functions(examination)
        task.review(examination, view)
        settled: list[tuple[Finding, int]] = []
        undecided: list[Op] = []
        with unchecked.guard("detached paths"):
            settled = self.rollouts.decide(view, task.step)
            self.caches.defer(examination, view, recording, self._inventory.by_name, task.step)
            undecided = self.rollouts.defer(examination, view, task.step)
        task.conclude(examination, view, undecided)

        findings, notes, ran = list(examination.findings), [], ["audit"]
        dormant: list[Finding] = []
        with unchecked.guard("detached paths"):
            dormant = dormant_breaks(view, analysis, self.acceptance) if task.warns_of_gates else []
        known = {finding.location for finding in findings}
        findings += [finding for finding in dormant if finding.location not in known]
        compiled = audit_compiled_calls(
            recording.compiled_calls, view, analysis, self._inventory, self.acceptance
        )
        with unchecked.guard("compiled code"), closing(compiled):
            for eager, mismatch, own_notes, was_compared in compiled:
                findings += [] if mismatch is None else [mismatch.as_finding(self.acceptance)]
                findings += eager.findings
                notes += own_notes
                ran += [COMPILER_CHANGED] if was_compared else []
                for item in eager.unchecked:
                    unchecked.mark(item)
        terms: tuple[TermValue, ...] = ()
        if task.adaptive is not None:
            with unchecked.guard("the terms of the loss"):
                terms = values_and_shares(analysis, task.adaptive)
        ran += ["kernels"] if self.kernels.measurements > measurements else []
        return AuditResult(
            is_complete=True,
            findings=tuple(findings),
            other_findings=tuple(settled),
            faulty_since=self.numbers.used_since,
            unchecked=tuple(unchecked.items),
            notes=(*notes, *recording.notes),
            checks=tuple(ran),
            terms=terms,
            has_closed_gate=bool(dormant),
            is_undecided=bool(undecided),
            awaits_a_term=self.numbers.terms.awaits_return,
            sound_functions=sound_functions,
            non_finite_source=source,
            read_whole=frozenset(n for n, w in view.tape.weights.items() if _is_read_whole(w)),
        )

    def may_be_honest(self, finding: Finding, examination: Examination, view: TapeView) -> bool:
        """Return whether a later backward may yet explain a detached path."""
        in_parts = finding.rule == "detached" and bool(cut_leaves(view))
        return in_parts or self.rollouts.may_be_data(finding, examination)


@contextmanager
def analysing(devices: Iterator[torch.device]) -> Iterator[None]:
    """Surround an audit: turn autocast and gradients off, and put the generators back after it."""
    with private.analysing(), RandomState(devices).revisited():
        yield


def find_non_finite(recording: LiveRecording) -> tuple[Origin | None, str] | None:
    """Return the line at which a recorded backward's NaN or infinity begins, and a label for it."""
    recording.raise_if_failed()
    assert recording.view is not None
    return _find_non_finite(Analysis(recording.view.tape))[1]


def _find_non_finite(analysis: Analysis) -> tuple[bool, tuple[Origin | None, str] | None]:
    """Return whether the loss and the gradients are finite, and if not, where that began."""
    tape = analysis.tape
    if not math.isfinite(tape.total):
        spoiled = (root for root in tape.seeds if is_non_finite(contents(root)))
        return False, next((first_non_finite(root, tape) for root in spoiled), None)
    if not select(tape.weights.values(), lambda weight: has_non_finite(weight.observed_grad)):
        return True, None
    cause = next(check_non_finite(analysis))
    return False, (cause.origin, cause.label)


def _sound_functions(examination: Examination) -> frozenset[Hashable]:
    """Return the identities of the Functions that a check of one call could judge alone."""
    tape = examination.analysis.tape
    causes = (*examination.by_cause, *examination.for_the_job)
    blamed = {op for cause in causes for op in cause.all_ops()}
    sound: dict[Hashable, bool] = {}
    for call in tape.function_calls:
        has_gradient = any(value.stored_grad is not None for value in call.inputs)
        if call.rerun_forward is not None and has_gradient and not call.recomputes:
            is_sound = blamed.isdisjoint(call.ops) and why_not_called_again(call, tape) is None
            identity = call.rerun_forward.identity
            sound[identity] = is_sound and sound.get(identity, True)
    return frozenset(identity for identity, is_sound in sound.items() if is_sound)


def _is_read_whole(weight: Value) -> bool:
    """Return whether something besides a module's own lookup applies a table to the data."""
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
