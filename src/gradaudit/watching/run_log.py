"""Collects what the checks say, and keeps its size flat however long the run."""

import copy
from collections import Counter

from gradaudit.numerics import thresholds
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.intent import current_mark
from gradaudit.report.report import Coverage, LedgerEntry, Refusal, Report
from gradaudit.report.unchecked import Unchecked
from gradaudit.tape.origin import Origin
from gradaudit.watching.fault import Fault
from gradaudit.watching.run_header import NOTHING_AUDITED, scope_of

CHECKS = (
    "audit",
    "new-graph",
    "waking-term",
    "idle-rows",
    "gradient-changed",
    "weights-changed",
    "non-finite",
    "never-trained",
    "lost-update",
    "wrong-update",
)
_MOST_NOTES = 100
_OVERRIDDEN = {("trimmed", "skipped"), ("trimmed", "stopped"), ("skipped", "stopped")}


class RunLog:
    def __init__(self, acceptance: Acceptance) -> None:
        self.acceptance = acceptance
        self.rank: int | None = None
        self.fresh: list[Finding] = []  # not yet announced
        self.has_fresh_error = False  # a repeat counts too
        self.errors = 0  # how many were ever added
        self.unchecked = Unchecked()
        self.refused: dict[int, Refusal] = {}  # by step
        self._findings: dict[object, list[Finding]] = {}
        self._notes: dict[str, None] = {}
        self._covered: Counter[str] = Counter(dict.fromkeys(CHECKS, 0))
        self._last_covered: dict[str, int] = {}

    @property
    def audited_steps(self) -> int:
        return self._covered["audit"]

    @property
    def distinct_findings(self) -> int:
        return sum(map(len, self._findings.values()))

    def observe(self, fault: Fault, step: int) -> Finding:
        """Add what a rule has found, as intended if a mark or an accept entry excuses it."""
        finding, origin = fault.as_finding(), fault.origin or Origin(())
        mark = fault.mark or origin.mark or current_mark()
        is_line_unseen = fault.origin is None and fault.label  # a label stands under a line
        self.acceptance.apply(finding, None if is_line_unseen else origin.scopes(), mark)
        self.add(finding, step if fault.step is None else fault.step, fault.summary)
        return finding

    def add(self, finding: Finding, step: int, kind: str = "") -> None:
        """``kind`` tells apart the faults of one rule. Only some steps give those a line."""
        if finding.severity is Severity.ERROR:
            self.has_fresh_error, self.errors = True, self.errors + 1
        known = self._findings.setdefault((finding.rule, finding.severity, kind), [])
        first = next((f for f in known if str(f.location) == str(finding.location)), None)
        if first is None and kind:
            first = next((f for f in known if None in (f.location, finding.location)), None)
        if first is None:
            finding.step, finding.last_step, finding.rank = step, step, self.rank
            known.append(finding)
            self.fresh.append(finding)
        else:
            _merge(first, finding, step)

    def refuse(self, refusal: Refusal) -> None:
        """Several optimizers share a step. Holding back says more than trimming."""
        earlier = self.refused.get(refusal.step)
        if earlier is None and len(self.refused) >= thresholds.MOST_REFUSALS_LISTED:
            self.note(f"only the first {len(self.refused):,} refused steps are listed")
        elif earlier is None or (earlier.outcome, refusal.outcome) in _OVERRIDDEN:
            self.refused[refusal.step] = refusal

    def note(self, text: str) -> None:
        if len(self._notes) < _MOST_NOTES:
            self._notes[text] = None

    def covered(self, check: str, step: int) -> None:
        if step > self._last_covered.get(check, -1):
            self._covered[check] += 1
            self._last_covered[check] = step

    def report(
        self, steps: int, sizes: list[int], ledger: list[LedgerEntry], unaudited: dict[str, int]
    ) -> Report:
        """``unaudited`` holds the items that an audit may yet take back, with their steps."""
        where = "" if self.rank is None else f"rank {self.rank}, "
        unchecked = [
            item if step is None else f"{item} ({where}first at step {step})"
            for item, step in [*self.unchecked.first_steps.items(), *unaudited.items()]
        ]
        if not self.audited_steps:
            unchecked.append(NOTHING_AUDITED)
        coverage = Coverage("", len(sizes), sum(sizes), [*self._notes], steps, dict(self._covered))
        coverage.scope = scope_of(coverage)
        findings = [finding for known in self._findings.values() for finding in known]
        findings.sort(key=lambda finding: list(Severity).index(finding.severity))
        report = copy.deepcopy(Report(findings, unchecked, coverage, ledger))
        report.refused = list(self.refused.values())
        return report


def _merge(first: Finding, repeat: Finding, step: int) -> None:
    if first.last_step is None or step > first.last_step:
        first.count, first.last_step = first.count + 1, step
    first.term_is_zero &= repeat.term_is_zero
    if first.location is None and repeat.location is not None:
        first.location, first.callers, first.label = repeat.location, repeat.callers, repeat.label
    for name in repeat.parameters:
        if name not in first.parameters:
            first.parameters.append(name)
            first.regions[name] = repeat.regions.get(name, [])
