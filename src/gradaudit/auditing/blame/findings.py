"""Turns causes into findings: merged by line, traced to their weights, and accepted or not."""

from collections.abc import Sequence

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.blame.cause import ERASED, Cause, by_line
from gradaudit.auditing.blame.effects import trace
from gradaudit.auditing.terms import term_of
from gradaudit.numerics import thresholds
from gradaudit.numerics.affected_weights import AffectedWeights
from gradaudit.report.acceptance import IF_DELIBERATE, Acceptance
from gradaudit.report.finding import Finding, percent
from gradaudit.tape.origin import Origin

_ZERO_TERM = "this term is exactly 0.0, yet it moves {weights}"


def findings_for(
    causes: list[Cause], analysis: Analysis, acceptance: Acceptance
) -> dict[Cause, Finding]:
    untraced = _by_line([cause for cause in causes if cause.affected is None], acceptance)
    affected_by = _trace_what_can_be(untraced, analysis, acceptance)
    for cause in causes:
        if cause.affected is not None:
            affected_by[cause] = cause.affected.with_weights_for(analysis.stand_ins)
    findings: dict[Cause, Finding] = {}
    for cause, affected in affected_by.items():
        finding = _finding(cause, affected, analysis)
        finding.reason, origin = cause.reason, cause.origin or Origin(())
        acceptance.apply(finding, origin.scopes(), origin.mark)
        findings[cause] = finding
    # That a term is too small to see adds nothing once its fault is named.
    explained = {f.term for f in findings.values() if f.rule != "silent-term"}
    return {c: f for c, f in findings.items() if f.rule != "silent-term" or f.term not in explained}


def _by_line(causes: list[Cause], acceptance: Acceptance) -> list[Cause]:
    """Merge the causes on each line, but keep known mismatches apart from the others.

    One line of the user's can both call a listed function of torch and have a fault of its own.
    """
    groups: dict[str | None, list[Cause]] = {}
    for cause in causes:
        scopes = cause.origin.scopes() if cause.origin else ()
        groups.setdefault(acceptance.known_reason(cause.rule, scopes), []).append(cause)
    return [cause for group in groups.values() for cause in by_line(group)]


def _trace_what_can_be(
    causes: list[Cause], analysis: Analysis, acceptance: Acceptance
) -> dict[Cause, AffectedWeights]:
    """Trace the causes together, since they may undo each other. If that fails, each alone."""
    if not causes:
        return {}
    with analysis.unchecked.guard("the weights that suspected faults reach"):
        return _trace_with_acceptance(causes, analysis, acceptance)
    affected_by = {}
    for cause in causes:
        where = cause.origin.at_line() if cause.origin else ""
        with analysis.unchecked.guard(f"a suspected {cause.rule}{where}"):
            affected_by.update(trace([cause], causes, analysis))
    return affected_by


def _trace_with_acceptance(
    causes: list[Cause], analysis: Analysis, acceptance: Acceptance
) -> dict[Cause, AffectedWeights]:
    for cause in causes:
        cause.reason = _reason(cause, [], acceptance)
    affected_by = trace(causes, causes, analysis)
    newly_accepted = False
    for cause, affected in affected_by.items():
        if cause.reason is None:
            cause.reason = _reason(cause, list(affected.regions), acceptance)
            newly_accepted = newly_accepted or cause.reason is not None
    if newly_accepted and len(causes) > 1:  # what is accepted changes where the other faults lead
        return trace(causes, causes, analysis)
    return affected_by


def _reason(cause: Cause, parameters: Sequence[str], acceptance: Acceptance) -> str | None:
    origin = cause.origin or Origin(())
    return acceptance.reason(cause.rule, origin.scopes(), parameters, origin.mark)


def _relative_error(cause: Cause, affected: AffectedWeights) -> float | None:
    """None where there is no true gradient to compare with: all of it is false."""
    if not cause.exact:
        return cause.relative_error
    if (
        affected.true <= thresholds.TENSOR_MARGIN * affected.noise
        or cause.rule == "phantom-gradient"
    ):
        return None
    return affected.error / affected.true


def _finding(cause: Cause, affected: AffectedWeights, analysis: Analysis) -> Finding:
    title, summary, is_zero = cause.term, cause.summary, False
    with analysis.unchecked.guard("the terms of the loss"):
        term = term_of(cause.all_ops(), analysis.terms)
        title = term.title if term else title
        if term and term.value == 0 and analysis.trial is None:
            is_zero = term.has_weight  # a warm-up from weight 0 makes any term 0.0
            summary = _ZERO_TERM if cause.summary == ERASED else summary
    locations = cause.origin.locations() if cause.origin else []
    on_operator = analysis.trial is not None
    loss, noun = ("the output", "input element") if on_operator else ("the loss", "weight")
    summary = summary.replace("{loss}", loss)
    finding = affected.finding(cause.rule, cause.severity, summary, locations, noun)
    finding.on_operator = on_operator
    finding.term, finding.label, finding.advice = title, cause.label, cause.advice
    finding.evidence, finding.term_is_zero = cause.evidence, is_zero
    if is_zero:
        finding.advice = finding.advice.removesuffix(IF_DELIBERATE)
    if cause.affected is not None:
        return finding
    finding.relative_error = _relative_error(cause, affected)
    if finding.relative_error:
        finding.message += f" (off by {percent(finding.relative_error)})"
    if cause.evidence:
        finding.error, finding.noise = cause.size, cause.noise
    else:
        finding.evidence = (
            f"their gradient is off by {affected.error:.1e} (noise {affected.noise:.0e})"
        )
    return finding
