"""A script under a watch. Its standard output stays its own."""

import os
from contextlib import nullcontext, suppress
from io import StringIO
from typing import TYPE_CHECKING, Any

from rich.console import Console

from gradaudit.cli.first_sign import FirstSign
from gradaudit.cli.outcome import Outputs
from gradaudit.cli.script import Ending, Script
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.finding import Finding
from gradaudit.report.report import InconsistentGradientError, Report
from gradaudit.report.sizes import parse_size
from gradaudit.report.standard_error import tell
from gradaudit.report.unchecked import Unchecked
from gradaudit.views import terminal, wording
from gradaudit.watching.options import parse_action, require_valid_every
from gradaudit.watching.report_files import ReportFiles
from gradaudit.watching.run_header import UNFINISHED, launched_rank, new_run, now

if TYPE_CHECKING:
    from gradaudit.watching.session import Watch


class WatchedScript:
    """The watch begins when the script makes its first optimizer, or after its first backward."""

    def __init__(
        self,
        script: Script,
        outputs: Outputs,
        every: int | None,
        max_memory: str | None,
        guard: str | None,
        trust: list[str] | None,
    ) -> None:
        require_valid_every(every)
        self.files = ReportFiles(outputs.json, outputs.html)
        self._script, self._every, self._max_memory = script, every, parse_size(max_memory)
        self._action = None if guard is None else parse_action(guard)
        self._acceptance = Acceptance(None, trust, trusts_packages=guard is None)
        self._run = new_run(script.command)
        self._console = Console(stderr=True, highlight=False)
        self._watch: Watch | None = None
        self._unchecked = Unchecked()
        self._process = os.getpid()

    @property
    def was_stopped(self) -> bool:
        """Even if the script has caught the guard's exception."""
        return self._watch is not None and self._watch._has_stopped

    def run(self) -> tuple[Report | None, Ending]:
        """There is no report in a process that the script has forked."""
        self.files.save(self._report_without_watch(), launched_rank())
        with FirstSign(self._start):
            ending = self._script.run()
        if os.getpid() != self._process:
            return None, ending
        failure = type(ending.error) if ending.error is not None and ending.failed else None
        if self._watch is not None:
            with suppress(InconsistentGradientError):  # a guard's, for an error that shows last
                self._watch.__exit__(failure)
            report, rank = self._watch.report, self._watch.rank
        else:
            self._run.finished, self._run.exception = True, failure.__name__ if failure else ""
            report, rank = self._report_without_watch(), launched_rank()
            self.files.save(report, rank)
        if not rank:
            self._show(report)
        return report, ending

    def _start(self, optimizer: Any) -> None:
        if os.getpid() != self._process:
            return
        # A guard that cannot begin must not let the script train unguarded.
        with nullcontext() if self._action else self._unchecked.guard("the whole run"):
            from gradaudit.tape.origin import mark_audit_boundary
            from gradaudit.watching.inventory import Inventory
            from gradaudit.watching.session import Watch

            mark_audit_boundary(Script.__module__)
            options = self._every, _announce, self.files, self._max_memory, self._acceptance
            watch = Watch(Inventory(None, None), *options, self._action, self._run)
            self._watch = watch._start(0, optimizer)

    def _report_without_watch(self) -> Report:
        unchecked = self._unchecked.items or ["everything: the script has not trained anything"]
        report = Report(unchecked=unchecked, run=self._run)
        report.coverage.scope, report.coverage.steps = "0 audited of 0 steps", 0
        report.unchecked += [] if self._run.finished else [UNFINISHED]
        self._run.updated = now()
        return report

    def _show(self, report: Report) -> None:
        text, colours = StringIO(), self._console.color_system is not None
        terminal.show(report, Console(file=text, force_terminal=colours, highlight=False))
        tell(text.getvalue())


def _announce(finding: Finding) -> None:
    heading = f"{finding.severity}[{finding.rule}] at {wording.when(finding)}"
    tell(wording.printable(f"gradaudit: {heading}: {finding.message}") + "\n")
