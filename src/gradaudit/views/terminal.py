"""A report in the manner of a compiler's diagnostics."""

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from gradaudit.report.finding import Finding, Location, Severity
from gradaudit.report.printable import printable
from gradaudit.report.report import Report, Verdict
from gradaudit.views import wording

_COLOURS = {
    Severity.ERROR: "bold red",
    Severity.WARNING: "bold yellow",
    Severity.INTENDED: "bold cyan",
    Verdict.MISMATCH: "bold red",
    Verdict.INCONCLUSIVE: "bold yellow",
    Verdict.CONSISTENT: "bold green",
}
_MOST_PARAMETERS_SHOWN = 5
_MOST_TERMS_SHOWN = 12


def show(report: Report, console: Console) -> None:
    console.print(render(report), soft_wrap=True)


def plain_text(report: Report) -> str:
    return render(report).plain


def render(report: Report) -> Text:
    outcome = wording.outcome_of_guard(report)
    sections = [Text(outcome, "bold")] if outcome else []
    sections += [render_finding(finding) for finding in report.findings]
    sections += [_refused(report)] if report.refused else []
    sections += [_ledger(report)] if len(report.ledger) > 1 else []
    sections += [_movement(report)] if report.movement else []
    closing = [Text.assemble(("not checked: ", "yellow"), printable(i)) for i in report.unchecked]
    closing += [Text(f"note: {printable(note)}", "dim") for note in report.coverage.notes]
    closing += [Text(printable(f"captured: {c.path} ({c.reason})")) for c in report.captures]
    if report.coverage.checks:
        checks = wording.steps_checked(report.coverage)
        closing.append(Text(printable(f"checks that ran: {checks}"), "dim"))
    if report.run is not None:
        closing.append(Text(printable(f"run: {wording.what_ran(report.run)}"), "dim"))
    verdict = (f"{report.verdict}", _COLOURS[report.verdict])
    summary = printable(f": {wording.tally(report)} ({report.coverage})")
    closing.append(Text.assemble(verdict, summary))
    return Text("\n\n").join([*sections, Text("\n").join(closing)])


def render_finding(finding: Finding) -> Text:
    colour = _COLOURS[finding.severity]
    heading = (printable(f"{finding.severity}[{finding.rule}]"), colour)
    lines = [Text.assemble(heading, (f": {printable(finding.message)}", "bold"))]
    if finding.location is not None:
        lines += _excerpt(finding.location, finding.label, colour)
    rows = wording.facts(finding, _MOST_PARAMETERS_SHOWN)
    rows.append(("help", "" if finding.reason else f"gradaudit explain {finding.rule}"))
    lines += [Text.assemble((f"  {key:<10}", "dim"), printable(text)) for key, text in rows if text]
    return Text("\n").join(lines)


def _refused(report: Report) -> Text:
    rows = wording.refusals(report)
    # The last row is the one that says why a run was stopped.
    shown = rows if len(rows) <= _MOST_TERMS_SHOWN else [*rows[: _MOST_TERMS_SHOWN - 1], rows[-1]]
    lines = [Text(printable(f"  {steps} {outcome}: {why}")) for steps, outcome, why in shown]
    if len(shown) < len(rows):
        lines.insert(-1, Text(f"  and {len(rows) - len(shown):,} more such lines", "dim"))
    return Text("\n").join([Text("refused by the guard", "bold"), *lines])


def _ledger(report: Report) -> Text:
    lines = [Text("ledger: each term's last value, and what it moves", "bold")]
    for entry in report.ledger[:_MOST_TERMS_SHOWN]:
        value = f"{entry.values[-1]:.4g}" if entry.values else ""
        row = f"  {entry.term:<24}{value:>11}   {wording.movers(entry)}"
        lines.append(Text(printable(row)))
    return Text("\n").join([*lines, *_left_out(len(report.ledger), "terms")])


def _movement(report: Report) -> Text:
    changed = [tensor for tensor in wording.by_movement(report) if tensor.status != "same"]
    lines = [Text(wording.movement_tally(report), "bold")]
    shown = changed[:_MOST_TERMS_SHOWN]
    width = max((len(printable(tensor.name)) for tensor in shown), default=0)
    for tensor in shown:
        size = tensor.status if tensor.relative is None else f"{tensor.relative:.1e}"
        row = f"  {printable(tensor.name):<{width}}  {size:>8}  {wording.rows_moved(tensor)}"
        lines.append(Text(printable(row.rstrip())))
    return Text("\n").join([*lines, *_left_out(len(changed), "tensors that differ")])


def _left_out(count: int, what: str) -> list[Text]:
    if count <= _MOST_TERMS_SHOWN:
        return []
    text = f"  {_MOST_TERMS_SHOWN} of {count:,} {what} are shown; --html and --json list all"
    return [Text(text, "dim")]


def _excerpt(location: Location, label: str, colour: str) -> list[Text]:
    lines = [Text.assemble(("  --> ", "blue"), printable(wording.place(location)))]
    parts = [printable(part) for part in wording.excerpt(location)]
    before, marked, _ = map(cell_len, parts)
    if location.source:
        lines.append(Text.assemble(("   |   ", "blue"), *parts))
    underline = f"{' ' * before}{'^' * marked} {printable(label)}".rstrip()
    return [*lines, Text.assemble(("   |   ", "blue"), (underline, colour))]
