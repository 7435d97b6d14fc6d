"""Makes one report of those of a job's processes."""

import copy
from collections import Counter
from dataclasses import replace

from gradaudit.cli.process_reports import ProcessReport
from gradaudit.report.merging import absorb
from gradaudit.report.report import Coverage, Report, Run
from gradaudit.report.unchecked import UncheckedItem, UncheckedKind, as_item
from gradaudit.report.unmatched import keep_shared_notes
from gradaudit.watching.run_header import (
    NO_STEP_APPLIED,
    NOTHING_AUDITED,
    UNFINISHED,
    now,
    scope_of,
)

NOTHING_TRAINED = UncheckedItem(
    "everything: the script has not trained anything", UncheckedKind.NOT_AUDITED
)
_SAID_OF_A_PROCESS = {
    NOTHING_AUDITED: "no step was audited",
    NO_STEP_APPLIED: "the guard applied none of its steps",
}


def merge(processes: list[ProcessReport], unwatched: list[str], run: Run) -> Report:
    """``processes`` are those that have trained, and ``unwatched`` the items for those that may."""
    processes = sorted(processes, key=lambda each: each.rank or 0)
    merged = Report(coverage=_coverage(processes), run=replace(run, updated=now()))
    for each in processes:
        absorb(merged, _as_part_of_job(each, run, is_alone=len(processes) == 1))
        terms = {entry.term for entry in merged.ledger}
        merged.ledger += [entry for entry in each.report.ledger if entry.term not in terms]
    if len(processes) > 1:
        merged.coverage.notes.append(f"{len(processes)} processes have trained")
    merged.unchecked += _cut_short(processes, merged.unchecked) if run.finished else []
    merged.unchecked += unwatched
    if not processes and not unwatched:
        merged.unchecked.append(NOTHING_TRAINED)
    if not run.finished:
        merged.unchecked.append(UNFINISHED)
    keep_shared_notes(merged, [each.report for each in processes])
    return merged


def guard_failures(processes: list[ProcessReport], unwatched: list[str]) -> list[str]:
    """Say in which ways a guard has failed to guard a job that has ended."""
    failures = [f"it could not reach {item}" for item in unwatched]
    for each in processes:
        failures += each.guard_failures
        if each.report.refused and not each.has_applied_a_step and not each.was_stopped:
            where = "" if len(processes) == 1 else f" in {each.title}"
            failures.append(f"it applied no step{where}, and refused {len(each.report.refused):,}")
    if not failures and not any(p.has_applied_a_step or p.was_stopped for p in processes):
        failures.append("it applied no step: the job took none, or took them out of its sight")
    return list(dict.fromkeys(failures))


def _as_part_of_job(process: ProcessReport, job: Run, is_alone: bool) -> Report:
    """Its report, with what it says of "the run" said of the process."""
    report = copy.copy(process.report)
    report.unchecked = [item for item in report.unchecked if item != UNFINISHED]
    for item, why in _SAID_OF_A_PROCESS.items():
        if item in report.unchecked and not is_alone and process.rank is None:
            report.unchecked.remove(item)
            report.unchecked.append(UncheckedItem(f"{process.title}: {why}", item.kind))
    if report.run is not None and report.run.exception not in ("", job.exception):
        note = f"{process.title} was ended by {report.run.exception}"
        report.coverage = replace(report.coverage, notes=[*report.coverage.notes, note])
    return report


def _cut_short(processes: list[ProcessReport], listed: list[str]) -> list[str]:
    """An item for each process without a last report, unless its fellow ranks have given one."""
    missing = (item for item in map(as_item, listed) if item.kind is UncheckedKind.MISSING_RANKS)
    known = {rank for item in missing for rank in item.ranks}
    titles = [each.title for each in processes if not each.is_finished and each.rank not in known]
    why = "it was killed, or was still running when the job ended"
    kind = UncheckedKind.UNFINISHED
    return [UncheckedItem(f"the rest of {title}: {why}", kind) for title in dict.fromkeys(titles)]


def _coverage(processes: list[ProcessReport]) -> Coverage:
    """Ranks take their steps together, so the lowest counts for all. Separate runs add up."""
    lowest = min((each.rank for each in processes if each.rank is not None), default=None)
    counted = [each.report.coverage for each in processes if each.rank in (None, lowest)]
    checks: Counter[str] = Counter()
    for each in counted:
        checks.update(each.checks)
    steps = sum(each.steps or 0 for each in counted)
    largest = max(counted, key=lambda each: each.weights, default=Coverage())
    coverage = Coverage("", largest.parameters, largest.weights, [], steps, dict(checks))
    coverage.scope = scope_of(coverage)
    return coverage
