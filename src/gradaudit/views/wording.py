"""Phrases that every view of a report shares."""

import shlex
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gradaudit.report.command_line import HIDDEN
from gradaudit.report.finding import Box, Finding, Location, Severity
from gradaudit.report.home_folder import with_tilde
from gradaudit.report.report import Coverage, LedgerEntry, Movement, Refusal, Report, Run, Verdict

_MOST_BOXES_SHOWN = 3


def place(location: Location) -> str:
    path = Path(location.cell or location.file)
    if "site-packages" in path.parts:
        path = Path(*path.parts[path.parts.index("site-packages") + 1 :])
    else:
        with suppress(ValueError, OSError):  # it lies elsewhere, or the folder has been deleted
            # From a folder above the home folder, a relative path would spell the user's name.
            path = Path(with_tilde(str(path))).relative_to(with_tilde(str(Path.cwd())))
    named = location.function and not location.function.startswith("<")
    return f"{path}:{location.line}" + (f", in {location.function}()" if named else "")


def region(name: str, boxes: list[Box]) -> str:
    if not boxes or not boxes[0]:
        return name
    if len(boxes) <= _MOST_BOXES_SHOWN:
        return name + ", ".join(map(_slices, boxes))
    hull = tuple(
        (min(start for start, _ in spans), max(stop for _, stop in spans))
        for spans in zip(*boxes, strict=True)
    )
    return f"{name}{_slices(hull)}, in {len(boxes):,} patches"


def when(finding: Finding) -> str:
    parts = [] if finding.step is None else [f"step {finding.step:,}"]
    if finding.count > 1:
        parts[0:1] = [f"first at {parts[0]}"] if parts else []
        parts.append(f"seen {finding.count:,} times")
    return ", ".join(parts + ([] if finding.rank is None else [f"rank {finding.rank}"]))


def excerpt(location: Location) -> tuple[str, str, str]:
    """The source line without its indent: before, within and after the guilty expression."""
    source = location.source
    indent = len(source) - len(source.lstrip())
    start, stop = location.columns or (indent, len(source))
    return source[indent:start], source[start:stop], source[stop:]


def facts(finding: Finding, most_parameters: int) -> list[tuple[str, str]]:
    names = finding.parameters
    shown = [region(n, finding.regions.get(n, [])) for n in names[:most_parameters]]
    if len(names) > len(shown):
        shown.append(f"and {len(names) - len(shown):,} more tensors")
    heading = "elements" if finding.on_operator else "weights"
    rows = [("from", place(caller)) for caller in finding.callers]
    rows += [(heading if n == 0 else "", text) for n, text in enumerate(shown)]
    rows += [
        ("cause", finding.label if finding.location is None else ""),
        ("term", "" if finding.term in (None, "loss") else str(finding.term)),
        ("outputs", ", ".join(finding.outputs)),
        ("only", finding.condition),
        ("when", when(finding)),
        ("evidence", finding.evidence),
        ("note", finding.advice),
        ("reason", finding.reason or ""),
    ]
    return [(key, text) for key, text in rows if text]


def tally(report: Report) -> str:
    nouns = {Severity.ERROR: "error", Severity.WARNING: "warning"}
    parts = []
    for severity in Severity:
        count = sum(finding.severity is severity for finding in report.findings)
        noun = nouns[severity] + "s" * (count > 1) if severity in nouns else "intended"
        parts += [f"{count:,} {noun}"] if count else []
    parts += [f"{len(report.unchecked):,} not checked"] if report.unchecked else []
    if refused := len(report.refused):
        parts.append(f"{refused:,} step{'s' * (refused > 1)} refused")
    return ", ".join(parts) or "no findings"


def refusals(report: Report) -> list[tuple[str, str, str]]:
    """The steps, the outcome and the reason. Steps in a row with one story share a line."""
    rows = []
    for run in runs_of_refusals(report):
        rank = "" if run[0].rank is None else f"rank {run[0].rank}: "
        rows.append((steps_of(run), str(run[0].outcome), rank + run[0].reason))
    return rows


def steps_of(run: list[Refusal]) -> str:
    first, last = run[0].step, run[-1].step
    return f"steps {first:,} to {last:,}" if last > first else f"step {first:,}"


def runs_of_refusals(report: Report) -> list[list[Refusal]]:
    runs: list[list[Refusal]] = []
    for refusal in report.refused:
        if runs and replace(runs[-1][-1], step=runs[-1][-1].step + 1) == refusal:
            runs[-1].append(refusal)
        else:
            runs.append([refusal])
    return runs


def outcome_of_guard(report: Report) -> str:
    """Say what has become of a guarded run's errors, or nothing if there are none."""
    provenance = report.provenance
    if provenance is None or provenance.guard is None or report.verdict is not Verdict.MISMATCH:
        return ""
    if provenance.breach is not None:
        step = provenance.breach.step
        return f"An error at step {step:,} may have reached the weights, in spite of the guard."
    rest = ", but not everything could be judged" if report.unchecked else ""
    return f"The guard kept this from the weights{rest}."


def provenance_facts(report: Report) -> list[tuple[str, str]]:
    """Return what was in force during a run, what computed its loss, and what it loaded."""
    own = report.provenance
    if own is None:
        return []
    known = "" if own.known_mismatches else "; the list of known mismatches was off"
    rows = [
        ("mode", "a watch" if own.guard is None else f'a guard, with the action "{own.guard}"'),
        ("trusted", f"the intended marks of {', '.join(own.trust) or 'no module'}{known}"),
        *(("accepted", entry) for entry in own.accept),
        ("packages", ", ".join(f"{name} {version}" for name, version in own.packages.items())),
    ]
    for load in own.loads:
        repeats = f", the first of {load.count:,} times" if load.count > 1 else ""
        where = f" at {load.place}" if load.place else ""
        rows.append(("loaded", f"into {load.into}{where}, at step {load.step:,}{repeats}"))
    return rows


def steps_checked(coverage: Coverage) -> str:
    """Checks that saw equally many steps share a phrase, so that no count reads as faults."""
    groups: dict[int, list[str]] = {}
    for name, count in coverage.checks.items():
        groups.setdefault(count, []).append(name)
    phrases = [
        f"{', '.join(names)} on {count:,} step{'' if count == 1 else 's'}"
        for count, names in sorted(groups.items(), reverse=True)
        if count
    ]
    return "; ".join(phrases) or "none"


def what_ran(run: Run) -> str:
    ending = "ended by " + run.exception if run.exception else "finished"
    ending = ending if run.finished else "unfinished when last saved"
    command = " ".join(w if w.endswith(HIDDEN) else shlex.quote(w) for w in run.command)
    text = f"{command or 'Python'}, started {run.started}, {ending} {run.updated}"
    if not run.seconds:
        return text
    share = run.own_seconds / run.seconds
    return (
        f"{text}; gradaudit took {run.own_seconds:,.1f} of its {run.seconds:,.1f} s ({share:.0%})"
    )


def movers(entry: LedgerEntry) -> str:
    ranked = sorted(entry.parameters.items(), key=lambda item: -item[1])
    parts = [f"{name} {100 * share:.3g}%" for name, share in ranked[:2]]
    more = f" and {len(ranked) - 2:,} more" if len(ranked) > 2 else ""
    return (", ".join(parts) or "nothing") + more


def by_movement(report: Report) -> list[Movement]:
    return sorted(report.movement, key=lambda t: (t.status == "same", -(t.relative or 0)))


def movement_tally(report: Report) -> str:
    counts = Counter(tensor.status for tensor in by_movement(report))
    parts = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    return f"tensors, by change relative to their size: {parts}"


def rows_moved(tensor: Movement) -> str:
    if not tensor.rows_moved or not tensor.shape:
        return ""
    most = ", ".join(str(row) for row, _ in tensor.top_rows[:3])
    return f"{tensor.rows_moved:,} of {tensor.shape[0]:,} rows, most: {most}"


def _slices(box: Box) -> str:
    return "[" + ", ".join(f"{start}:{stop}" for start, stop in box) + "]"
