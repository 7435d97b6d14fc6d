"""Joins the reports of several processes."""

from gradaudit.report.finding import Finding, Severity
from gradaudit.report.report import Report


def absorb(report: Report, other: Report) -> None:
    """Add to ``report`` what another has found or vouches for, and it does not have yet."""
    known = {_identity(finding) for finding in report.findings}
    report.findings += [finding for finding in other.findings if _identity(finding) not in known]
    report.findings.sort(key=lambda finding: list(Severity).index(finding.severity))
    report.unchecked = list(dict.fromkeys(report.unchecked + other.unchecked))
    report.coverage.notes = list(dict.fromkeys(report.coverage.notes + other.coverage.notes))
    # Ranks refuse a step together, so each step is listed once.
    refused = {refusal.step: refusal for refusal in other.refused + report.refused}
    report.refused = [refused[step] for step in sorted(refused)]
    report.captures = list(dict.fromkeys(report.captures + other.captures))
    report.timeline = report.timeline or other.timeline
    ours, theirs = report.provenance, other.provenance
    report.provenance = ours.joined(theirs) if ours and theirs else ours or theirs


def _identity(finding: Finding) -> object:
    """Not the message, whose figures differ from one process to the next."""
    return finding.rule, finding.severity, finding.location, tuple(finding.parameters)
