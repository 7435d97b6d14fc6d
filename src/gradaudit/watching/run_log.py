"""Collects what the checks say, and keeps its size flat however long the run."""

import copy
from collections import Counter

from gradaudit.report.acceptance import Acceptance
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.intent import current_reason
from gradaudit.report.report import Coverage, LedgerEntry, Report
from gradaudit.report.unchecked import Unchecked

CHECKS = (
    "audit",
    "idle-rows",
    "gradient-changed",
    "weights-changed",
    "non-finite",
    "never-trained",
    "lost-update",
)
_MOST_NOTES = 100


class RunLog:
    def __init__(self, acceptance: Acceptance) -> None:
        self.acceptance = acceptance
        self.rank: int | None = None
        self.fresh: list[Finding] = []  # not yet announced
        self._findings: dict[object, Finding] = {}
        self.unchecked = Unchecked()
        self._notes: dict[str, None] = {}
        self._covered: Counter[str] = Counter(dict.fromkeys(CHECKS, 0))
        self._last_covered: dict[str, int] = {}

    def observe(self, finding: Finding, step: int, kind: str = "") -> None:
        """Add a finding of a cheap check, unless an accept entry or ``intended`` excuses it."""
        reason = current_reason() or self.acceptance.reason(finding.rule, (), finding.parameters)
        if reason is not None:
            finding.severity, finding.reason = Severity.INTENDED, reason
        self.add(finding, step, kind)

    def add(self, finding: Finding, step: int, kind: str = "") -> None:
        """``kind`` tells apart the findings of one rule that have no line."""
        key = (finding.rule, finding.severity, kind, str(finding.location))
        first = self._findings.setdefault(key, finding)
        if first is finding:
            finding.step, finding.last_step, finding.rank = step, step, self.rank
            self.fresh.append(finding)
            return
        first.count += step != first.last_step
        first.last_step = step
        for name in finding.parameters:
            if name not in first.parameters:
                first.parameters.append(name)
                first.regions[name] = finding.regions.get(name, [])

    def note(self, text: str) -> None:
        if len(self._notes) < _MOST_NOTES:
            self._notes[text] = None

    def covered(self, check: str, step: int) -> None:
        if step > self._last_covered.get(check, -1):
            self._covered[check] += 1
            self._last_covered[check] = step

    def report(self, steps: int, sizes: list[int], ledger: list[LedgerEntry]) -> Report:
        where = "" if self.rank is None else f"rank {self.rank}, "
        unchecked = [
            item if step is None else f"{item} ({where}first at step {step})"
            for item, step in self.unchecked.first_steps.items()
        ]
        if not self._covered["audit"]:
            unchecked.append("everything: no step was audited")
        scope = (
            f"{self._covered['audit']:,} audited of {max(steps, self._covered['audit']):,} steps"
        )
        coverage = Coverage(
            scope, len(sizes), sum(sizes), [*self._notes], steps, dict(self._covered)
        )
        findings = sorted(self._findings.values(), key=lambda f: list(Severity).index(f.severity))
        return copy.deepcopy(Report(findings, unchecked, coverage, ledger))
