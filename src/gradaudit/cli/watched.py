"""A script under a watch. Its standard output stays its own."""

import sys

from rich.console import Console

from gradaudit.cli.outcome import Outputs
from gradaudit.cli.script import Script
from gradaudit.report.finding import Finding
from gradaudit.report.report import Report
from gradaudit.views import terminal, wording
from gradaudit.watching.inventory import Inventory
from gradaudit.watching.session import Watch


def run_watched(
    script: Script, outputs: Outputs, every: int | None, max_memory: str | None
) -> tuple[Report, int]:
    watch = Watch(Inventory(None, None), every, _announce, outputs.save, max_memory, None)
    with watch:
        status = script.run()
        watch.failed = status != 0
    if not watch.rank:
        terminal.show(watch.report, Console(stderr=True, highlight=False))
    return watch.report, status


def _announce(finding: Finding) -> None:
    heading = f"{finding.severity}[{finding.rule}] at {wording.when(finding)}"
    print(wording.printable(f"gradaudit: {heading}: {finding.message}"), file=sys.stderr)
