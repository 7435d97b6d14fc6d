"""A report in the manner of a compiler's diagnostics."""

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from gradaudit.findings.finding import Finding, Location, Severity
from gradaudit.findings.report import Report, Verdict
from gradaudit.views import wording
from gradaudit.views.wording import printable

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
    sections = [render_finding(finding) for finding in report.findings]
    sections += [_ledger(report)] if len(report.ledger) > 1 else []
    closing = [Text.assemble(("not checked: ", "yellow"), printable(i)) for i in report.unchecked]
    closing += [Text(f"note: {printable(note)}", "dim") for note in report.coverage.notes]
    if report.coverage.checks:
        counts = ", ".join(f"{name} {n:,}" for name, n in report.coverage.checks.items())
        closing.append(Text(printable(f"steps covered: {counts}"), "dim"))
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
    names = finding.parameters
    shown = [wording.region(n, finding.regions.get(n, [])) for n in names[:_MOST_PARAMETERS_SHOWN]]
    if len(names) > len(shown):
        shown.append(f"and {len(names) - len(shown):,} more tensors")
    rows = [("from", wording.place(caller)) for caller in finding.callers[:2]]
    rows += [("weights" if n == 0 else "", text) for n, text in enumerate(shown)]
    rows += [
        ("cause", finding.label if finding.location is None else ""),
        ("term", "" if finding.term in (None, "loss") else str(finding.term)),
        ("when", wording.when(finding)),
        ("evidence", finding.evidence),
        ("note", finding.advice),
        ("reason", finding.reason or ""),
        ("help", "" if finding.reason else f"gradaudit explain {finding.rule}"),
    ]
    lines += [Text.assemble((f"  {key:<10}", "dim"), printable(text)) for key, text in rows if text]
    return Text("\n").join(lines)


def _ledger(report: Report) -> Text:
    lines = [Text("ledger: each term's last value, and what it moves", "bold")]
    for entry in report.ledger[:_MOST_TERMS_SHOWN]:
        value = f"{entry.values[-1]:.4g}" if entry.values else ""
        row = f"  {entry.term:<24}{value:>11}   {wording.movers(entry)}"
        lines.append(Text(printable(row)))
    return Text("\n").join(lines)


def _excerpt(location: Location, label: str, colour: str) -> list[Text]:
    lines = [Text.assemble(("  --> ", "blue"), printable(wording.place(location)))]
    source = location.source
    indent = len(source) - len(source.lstrip())
    start, stop = location.columns or (indent, len(source))
    before, marked = (cell_len(printable(s)) for s in (source[indent:start], source[start:stop]))
    if source:
        lines.append(Text.assemble(("   |   ", "blue"), printable(source[indent:])))
    underline = f"{' ' * before}{'^' * marked} {printable(label)}".rstrip()
    return [*lines, Text.assemble(("   |   ", "blue"), (underline, colour))]
