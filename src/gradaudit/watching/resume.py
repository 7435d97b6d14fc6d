"""Joins the report of a resumed run to that of the run before it."""

import copy
from dataclasses import replace

from gradaudit.report.finding import Finding, Severity
from gradaudit.report.provenance import Breach, Moment, Provenance, Snapshot
from gradaudit.report.report import LedgerEntry, Report
from gradaudit.watching.run_header import NO_STEP_APPLIED, NOTHING_AUDITED, UNFINISHED, scope_of


def continue_from(earlier: Report | None, report: Report, first_step: int) -> None:
    """Put into ``report`` what the earlier run found in the steps that the checkpoint holds."""
    if earlier is None:
        report.coverage.notes.append(f"this report begins at step {first_step:,}, after a resume")
        return
    earlier, coverage = copy.deepcopy(earlier), report.coverage
    kept = [finding for finding in earlier.findings if (finding.step or 0) < first_step]
    coverage.notes.append(f"the steps before {first_step:,} are from the report of an earlier run")
    if len(kept) < len(earlier.findings):
        coverage.notes.append("that run also had findings in steps that the resume has taken back")
    for finding in kept:
        for repeat in [
            later for later in report.findings if _identity(later) == _identity(finding)
        ]:
            report.findings.remove(repeat)
            finding.count, finding.last_step = finding.count + repeat.count, repeat.last_step
    report.findings = sorted(kept + report.findings, key=lambda f: list(Severity).index(f.severity))
    for name, steps in earlier.coverage.checks.items():
        coverage.checks[name] = coverage.checks.get(name, 0) + min(steps, first_step)
    coverage.steps = min(earlier.coverage.steps or 0, first_step) + (coverage.steps or 0)
    coverage.scope = scope_of(coverage)
    outdated = UNFINISHED, NOTHING_AUDITED, NO_STEP_APPLIED
    inherited = [item for item in earlier.unchecked if item not in outdated]
    report.unchecked = list(dict.fromkeys(inherited + report.unchecked))
    report.refused[:0] = [refusal for refusal in earlier.refused if refusal.step < first_step]
    report.ledger = _joined(earlier.ledger, report.ledger, first_step)
    report.captures[:0] = earlier.captures
    if earlier.timeline is not None and report.timeline is not None:
        report.timeline.losses[:0] = [p for p in earlier.timeline.losses if p[0] < first_step]
        report.timeline.audits[:0] = [step for step in earlier.timeline.audits if step < first_step]
    if report.provenance is not None:
        report.provenance = _continued(earlier, report.provenance, first_step)


def _continued(earlier: Report, later: Provenance, first_step: int) -> Provenance:
    """Vouch for both runs. A history goes back only through weights that both have hashed."""
    before = earlier.provenance or Provenance()
    errors = [f for f in earlier.findings if f.severity is Severity.ERROR]
    if earlier.provenance is None and errors:  # it is from before reports said what a guard kept
        before.breach = Breach(min(error.step or 0 for error in errors), errors[0].message)
    if before.breach is not None and before.breach.step >= first_step:
        before.breach = None
    for history in later.weights:
        start, *rest = history.snapshots
        if leading := _leading_to(start, before):
            gap = leading[-1].gap
            history.snapshots = leading + [replace(each, gap=gap or each.gap) for each in rest]
    return later.joined(replace(before, guard=later.guard, weights=[]))


def _leading_to(start: Snapshot, earlier: Provenance) -> list[Snapshot]:
    """Return an earlier run's snapshots, up to the one that this run has started from."""
    for history in earlier.weights:
        for place, snapshot in enumerate(history.snapshots):
            if start.digests and set(start.digests) <= set(snapshot.digests):
                moment: Moment = "checkpoint" if place else "start"
                return [*history.snapshots[:place], replace(snapshot, moment=moment)]
    return []


def _identity(finding: Finding) -> object:
    """Identify a finding without its message, whose figures differ from one audit to the next."""
    place = (finding.location, finding.label) if finding.location else finding.message
    return finding.rule, finding.severity, place


def _joined(
    earlier: list[LedgerEntry], later: list[LedgerEntry], first_step: int
) -> list[LedgerEntry]:
    entries = {entry.term: entry for entry in earlier}
    for entry in earlier:
        kept = sum(step < first_step for step in entry.steps)
        del entry.steps[kept:], entry.values[kept:], entry.shares[kept:]
    for entry in later:
        if (old := entries.get(entry.term)) is not None:
            entry.steps[:0], entry.values[:0], entry.shares[:0] = old.steps, old.values, old.shares
        entries[entry.term] = entry
    return list(entries.values())
