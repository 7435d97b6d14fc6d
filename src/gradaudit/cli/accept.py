"""The command that turns a report's findings into accept entries."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from gradaudit.cli.outcome import clear_errors
from gradaudit.report.entries import Entry, entries_of
from gradaudit.report.errors import UsageError
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.new_entries import entry_for, is_covered, why_refused
from gradaudit.report.printable import printable
from gradaudit.report.report import Report
from gradaudit.report.settings import read_settings
from gradaudit.report.settings_edit import add_entries
from gradaudit.views import wording


def accept(
    file: Annotated[Path, typer.Argument(metavar="REPORT.json", help="A report saved by --json.")],
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why the findings are deliberate.")],
) -> None:
    """Accept a report's errors and warnings as deliberate, with entries in pyproject.toml."""
    with clear_errors():
        _require_text(reason)
        report, settings = Report.load(file), read_settings(Path.cwd())
        findings = [f for f in report.findings if f.severity is not Severity.INTENDED]
        old, is_new_file = entries_of(settings), not settings.path.exists()
        added: list[Entry] = []
        lines: list[str] = []
        refusals: list[str] = []
        for finding in findings:
            if any(is_covered(finding, entry) for entry in old):
                lines += [*_heading(finding), "  already accepted"]
            elif (why := why_refused(finding)) is not None:
                refusals += [*_heading(finding), f"  not accepted: {why}"]
            else:
                entry = entry_for(finding, reason, settings.folder)
                added += [] if entry in added else [entry]
                lines += [*_heading(finding), f"  accepted: {_reach(entry)}"]
        if added:
            add_entries(settings, added)
            count = "1 entry" if len(added) == 1 else f"{len(added):,} entries"
            lines.append(f"added {count} to {'the new file ' * is_new_file}{settings.path}")
        else:
            lines.append(f"nothing to add: {wording.tally(report)}")
        lines += [f"not checked, which no entry changes: {item}" for item in report.unchecked]
        print(*map(printable, lines), sep="\n")
    for line in refusals:
        print(printable(line), file=sys.stderr)
    raise typer.Exit(1 if refusals else 0)


def _require_text(reason: str) -> None:
    if not reason.strip():
        raise UsageError("--reason must say why the findings are deliberate")
    try:
        reason.encode()
    except UnicodeError:
        raise UsageError("--reason is not valid text in this terminal's encoding") from None


def _heading(finding: Finding) -> list[str]:
    """Enough to see whether a real fault is being accepted along with the deliberate ones."""
    heading, location = f"{finding.severity}[{finding.rule}]", finding.location
    if location is None:
        return [f"{heading}: {finding.message}"]
    return [f"{heading} at {wording.place(location)}", f"  | {location.source.strip()}"]


def _reach(entry: Entry) -> str:
    if entry.function is None:
        first, *others = entry.parameters
        return f"this rule for {first}" + (f" and {len(others):,} more" if others else "")
    if entry.function == "<module>":
        return f"this rule anywhere at the top level of {entry.module}; a function would narrow it"
    return f"this rule in {entry.function} of {entry.module}"
