"""Collects findings, notes and unchecked items, and keeps its size flat however long the run."""

import copy

from gradaudit.report.acceptance import Acceptance
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.report import Coverage, Report
from gradaudit.report.unchecked import Unchecked

_MOST_NOTES = 100


class FindingLog:
    def __init__(self, acceptance: Acceptance) -> None:
        self.acceptance = acceptance
        self.rank: int | None = None
        self.unchecked = Unchecked()
        self._findings: dict[object, list[Finding]] = {}
        self._notes: dict[str, None] = {}

    @property
    def findings(self) -> list[Finding]:
        """The distinct findings, errors first."""
        findings = [finding for known in self._findings.values() for finding in known]
        return sorted(findings, key=lambda finding: list(Severity).index(finding.severity))

    def add(self, finding: Finding, step: int, kind: str = "") -> bool:
        """Add a finding or count its repeat. Return whether it is new.

        ``kind`` tells apart the faults of one loop rule, since only some steps give those a line.
        """
        known = self._findings.setdefault((finding.rule, finding.severity, kind), [])
        first = next((f for f in known if str(f.location) == str(finding.location)), None)
        if first is None and kind:
            first = next((f for f in known if None in (f.location, finding.location)), None)
        if first is not None:
            _count_repeat(first, finding, step)
            return False
        finding.step, finding.last_step, finding.rank = step, step, self.rank
        known.append(finding)
        return True

    def note(self, text: str) -> bool:
        """Add a note, and return whether it is new."""
        is_new = text not in self._notes and len(self._notes) < _MOST_NOTES
        if is_new:
            self._notes[text] = None
        return is_new

    def report_on(self, sizes: list[int]) -> Report:
        """Return a copy of all that was collected, for parameters of these sizes."""
        coverage = Coverage("", len(sizes), sum(sizes), [*self._notes])
        return Report(copy.deepcopy(self.findings), [*self.unchecked.items], coverage)


def _count_repeat(first: Finding, repeat: Finding, step: int) -> None:
    if first.last_step is None or step > first.last_step:
        first.count, first.last_step = first.count + 1, step
    first.term_is_zero &= repeat.term_is_zero
    if first.location is None and repeat.location is not None:
        first.location, first.callers, first.label = repeat.location, repeat.callers, repeat.label
    for name in repeat.parameters:
        if name not in first.parameters:
            first.parameters.append(name)
            first.regions[name] = repeat.regions.get(name, [])
