"""Puts one tape before all the witnesses, and turns what they find into findings."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from gradaudit.auditing.blame.cause import Cause, by_line
from gradaudit.auditing.blame.effects import trace
from gradaudit.auditing.blame.suspects import explain
from gradaudit.auditing.checks.breaks import break_causes
from gradaudit.auditing.checks.functions import FunctionJudge, RerunFunction
from gradaudit.auditing.checks.non_finite import source_of
from gradaudit.auditing.checks.phantom import phantom_causes
from gradaudit.auditing.measurement import UnmeasurableError, measure_operator, needs_measuring
from gradaudit.auditing.rederive import Rederivation, rederive
from gradaudit.auditing.terms import Term, silent_terms, split, term_of
from gradaudit.numerics.affected_weights import AffectedWeights
from gradaudit.numerics.reductions import is_non_finite
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.finding import Finding, Severity
from gradaudit.tape.graph import Kind, Op, Tape, Value, differentiating_call
from gradaudit.tape.origin import Origin
from gradaudit.tape.replay.backward import grad_sources, up_to_observed_grads


@dataclass
class Examination:
    """``rerun_function`` and ``outside`` call the user's code again, so a watch has neither."""

    tape: Tape
    acceptance: Acceptance
    rerun_function: RerunFunction | None = None
    outside: Callable[["Examination"], list[Cause]] | None = None
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)
    gradients: dict[Value, Tensor] = field(default_factory=dict)

    def run(self) -> "Examination":
        self.terms = split(self.tape)
        found = rederive(self.tape)
        self.gradients = found.gradients
        causes, diverging = self._backward_causes(found)
        for op in self.tape.live:
            if needs_measuring(op, found):
                causes += self._attempt(partial(measure_operator, op, found))
        causes += break_causes(found, diverging)
        causes += phantom_causes(found, diverging)
        causes += self.outside(self) if self.outside else []
        self._report(by_line(causes))
        self._report_non_finite(found)
        explained = {finding.term for finding in self.findings}
        for finding, origin in silent_terms(self.terms, self.tape):
            if finding.term not in explained:
                self.add(finding, origin)
        if self.tape.unrecorded:
            self.mark_unchecked(
                f"the gradient of {', '.join(sorted(self.tape.unrecorded)[:3])}: part of its graph "
                "was built before the recording began, in another thread or from earlier weights"
            )
        return self

    def add(self, finding: Finding, origin: Origin | None) -> None:
        reason = self._reason(finding.rule, origin, finding.parameters)
        if reason is not None:
            finding.severity, finding.reason = Severity.INTENDED, reason
        self.findings.append(finding)

    def mark_unchecked(self, item: str) -> None:
        if item not in self.unchecked:
            self.unchecked.append(item)

    def _attempt(self, judge: Callable[[], Cause | None]) -> list[Cause]:
        try:
            cause = judge()
        except UnmeasurableError as error:
            self.mark_unchecked(str(error))
            return []
        return [] if cause is None else [cause]

    def _backward_causes(self, found: Rederivation) -> tuple[list[Cause], set[Value]]:
        """Also the values past which only the observed gradient can be trusted."""
        causes: list[Cause] = []
        diverging = {value for value in found.unknown if value.grad_observed}
        for call in self.tape.function_calls:
            wrong = self._attempt(FunctionJudge(call, found, self.rerun_function).cause)
            causes += wrong
            diverging.update(call.inputs if wrong or call.opaque else ())
        for value in found.suspects:
            if value.op is not None and value.op.kind is Kind.ENTER:
                continue
            cause = explain(value, found)
            if cause is not None and self._used_in_black_box(value):
                self.mark_unchecked(
                    f"the gradient of {value.name or 'a tensor'} that a checkpoint or Function "
                    "uses out of the tape's sight; use_reentrant=False lets it be checked"
                )
            elif cause is not None:
                causes.append(cause)
                diverging.update([value] if cause.rule != "precision-loss" else [])
        return causes, diverging

    def _used_in_black_box(self, value: Value) -> bool:
        ops = [op for op in up_to_observed_grads(grad_sources(value)) if op.kind is not Kind.ENTER]
        function_calls = map(differentiating_call, ops)
        return any(call is not None and call.opaque for call in function_calls)

    def _reason(self, rule: str, origin: Origin | None, parameters: list[str]) -> str | None:
        if origin is not None and origin.reason is not None:
            return origin.reason
        return self.acceptance.reason(rule, origin.modules() if origin else (), parameters)

    def _report(self, causes: list[Cause]) -> None:
        for cause in causes:
            cause.reason = self._reason(cause.rule, cause.origin, [])
        affected_by = trace(causes, self.tape)
        by_name = {
            cause: reason
            for cause, affected in affected_by.items()
            if cause.reason is None
            and (reason := self._reason(cause.rule, cause.origin, list(affected.regions)))
        }
        if by_name and len(causes) > 1:  # what is accepted changes where the other faults lead
            for cause, reason in by_name.items():
                cause.reason = reason
            affected_by = trace(causes, self.tape)
        for cause, affected in affected_by.items():
            self.add(self._finding(cause, affected), cause.origin)

    def _finding(self, cause: Cause, affected: AffectedWeights) -> Finding:
        term, summary = term_of(cause.all_ops(), self.terms), cause.summary
        if cause.rule == "phantom-gradient" and not cause.advice and term and term.value == 0:
            summary = "this term is exactly 0.0, yet it moves {weights}"
        finding = affected.finding(cause.rule, cause.severity, summary, cause.origin)
        finding.term = term.title if term else None
        finding.label, finding.advice = cause.label, cause.advice
        if cause.evidence:
            finding.evidence, finding.error, finding.noise = cause.evidence, cause.size, cause.noise
        else:
            finding.evidence = (
                f"their gradient is off by {affected.error:.1e} (noise {affected.noise:.0e})"
            )
        return finding

    def _report_non_finite(self, found: Rederivation) -> None:
        sources: dict[object, tuple[Origin | None, str, list[Op], AffectedWeights]] = {}
        for name, weight in self.tape.weights.items():
            if weight.observed_grad is not None and is_non_finite(weight.observed_grad):
                origin, label, ops = source_of(weight, found)
                key = origin.line() if origin else None
                affected = sources.setdefault(key, (origin, label, ops, AffectedWeights()))[3]
                affected.add(name, ~weight.observed_grad.isfinite())
        for origin, label, ops, affected in sources.values():
            summary = "the loss is finite, yet the gradient of {weights} is NaN or infinite"
            finding = affected.finding("non-finite", Severity.ERROR, summary, origin)
            term = term_of(ops, self.terms)
            finding.term, finding.label = term.title if term else None, label
            self.add(finding, origin)
