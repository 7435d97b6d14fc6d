"""What a watch has found and covered so far, and what the user has yet to be told."""

import copy
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace

from gradaudit.live.audit import AuditResult
from gradaudit.live.fault import Fault
from gradaudit.live.finding_log import FindingLog
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.provenance import Load
from gradaudit.report.report import Capture, LedgerEntry, Refusal, Report
from gradaudit.report.unchecked import UncheckedItem
from gradaudit.tape.origin import Origin
from gradaudit.watching.breaches import Breaches
from gradaudit.watching.refusal_notices import RefusalNotices
from gradaudit.watching.rules.rule import Covered, Note, Result
from gradaudit.watching.run_header import NOTHING_AUDITED, scope_of
from gradaudit.watching.timeline import TimelineLog
from gradaudit.watching.verdict import StepVerdict

CHECKS = (
    "audit",
    "second-call",
    "loss-head",
    "spot-check",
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
_MOST_REFUSALS_LISTED = 10_000
_MOST_REPEATS_REMEMBERED = 256
_OVERRIDDEN = {("trimmed", "skipped"), ("trimmed", "stopped"), ("skipped", "stopped")}


class RunLog(FindingLog):
    def __init__(self, acceptance: Acceptance) -> None:
        super().__init__(acceptance)
        self.unannounced: list[Finding] = []
        self.has_unannounced_error = False  # a repeat counts too
        self.has_unanswered_error = False  # since a guard's last decision
        self.refused: dict[int, Refusal] = {}  # by step
        self.notices, self.breaches, self.timeline = RefusalNotices(), Breaches(), TimelineLog()
        self.errors: list[Finding] = []  # the distinct ones, in the order in which they came
        self.captures: list[Capture] = []
        self.loads: dict[tuple[str, str], Load] = {}
        self.first_applied: int | None = None  # the first step that no optimizer was kept from
        self._last_refused: int | None = None
        self._covered: Counter[str] = Counter(dict.fromkeys(CHECKS, 0))
        self._last_covered: dict[str, int] = {}
        self._repeats: dict[Hashable, Finding] = {}

    @property
    def audited_steps(self) -> int:
        return self._covered["audit"]

    def add(self, finding: Finding, step: int, kind: str = "") -> bool:
        is_new = super().add(finding, step, kind)
        if finding.severity is Severity.ERROR:
            self.has_unannounced_error = self.has_unanswered_error = True
            self.breaches.found(finding, step)
            self.errors += [finding] if is_new else []
        self.unannounced += [finding] if is_new else []
        return is_new

    def enter(self, results: Iterable[Result], step: int) -> StepVerdict:
        """Enter what rules have said of a step, and return what that holds against it."""
        errors, doubts = [], []
        for result in results:
            if isinstance(result, Covered):
                self.covered(result.check, step)
            elif isinstance(result, Note):
                self.note(result.text)
            elif isinstance(result, UncheckedItem):
                self.unchecked.mark(result, step)
                doubts.append(f"not checked: {result}")
            elif isinstance(result, Fault):
                finding = self._finding_for(result)
                self.add(finding, step if result.step is None else result.step, result.summary)
                errors += [finding] if finding.severity is Severity.ERROR else []
        return StepVerdict(tuple(errors), tuple(doubts))

    def _finding_for(self, fault: Fault) -> Finding:
        """A fault may come on every step, and to outline its weights takes a pass over them."""
        origin, names = fault.origin or Origin(()), tuple(p.name for p in fault.parameters)
        key = fault.summary, fault.severity, origin.instruction(), fault.mark or origin.mark, names
        if key not in self._repeats:
            if len(self._repeats) >= _MOST_REPEATS_REMEMBERED:
                self._repeats.clear()
            self._repeats[key] = fault.as_finding(self.acceptance)
        return self._repeats[key]

    def enter_audit(self, audit: AuditResult, step: int) -> None:
        own = [(finding, step) for finding in (*audit.cut_findings, *audit.findings)]
        for finding, its_step in (*audit.other_findings, *own):
            self.add(finding, its_step)
        self.breaches.kept_out(audit.cut_findings, step)
        if audit.errors and audit.faulty_since is not None:
            self.breaches.found(audit.errors[0], audit.faulty_since)
        if "audit" in audit.checks:
            self.timeline.add_audit(step)
        for item in audit.unchecked:
            self.unchecked.mark(item, step)
        for text in audit.notes:
            self.note(text)
        for check in audit.checks:
            self.covered(check, step)

    def covered(self, check: str, step: int) -> None:
        if step > self._last_covered.get(check, -1):
            self._covered[check] += 1
            self._last_covered[check] = step

    def refuse(self, refusal: Refusal) -> None:
        """List a refusal. Where optimizers share a step, holding back says more than trimming."""
        earlier = self.refused.get(refusal.step)
        is_news = earlier is None or (earlier.outcome, refusal.outcome) in _OVERRIDDEN
        if is_news and refusal.rank == self.rank:  # one rank speaks for all
            self.notices.add(refusal)
        if earlier is None and len(self.refused) >= _MOST_REFUSALS_LISTED:
            self.note(f"only the first {len(self.refused):,} refused steps are listed")
        elif is_news:
            self.refused[refusal.step] = refusal
        if refusal.outcome != "trimmed":
            self._last_refused = refusal.step
            self.first_applied = None if self.first_applied == refusal.step else self.first_applied

    def note_load(self, target: object, step: int) -> None:
        """Count a call of ``load_state_dict`` on a module or an optimizer."""
        key = type(target).__name__, Origin.here().at_line().removeprefix(" at ")
        first = self.loads.get(key) or Load(*key, step, count=0)
        self.loads[key] = replace(first, count=first.count + 1)

    def note_first_applied(self, step: int) -> None:
        if step != self._last_refused:
            self.first_applied = step

    def report(
        self, steps: int, sizes: list[int], ledger: list[LedgerEntry], pending: list[UncheckedItem]
    ) -> Report:
        """``pending`` are the unchecked items that an audit may yet take back."""
        report = self.report_on(sizes)
        items = (*self.unchecked.items, *pending)
        report.unchecked = [item.with_its_place(self.rank) for item in items]
        report.unchecked += [] if self.audited_steps else [NOTHING_AUDITED]
        report.coverage.steps, report.coverage.checks = steps, dict(self._covered)
        report.coverage.scope = scope_of(report.coverage)
        report.ledger, report.refused = copy.deepcopy(ledger), list(self.refused.values())
        report.timeline, report.captures = self.timeline.as_timeline(), [*self.captures]
        return report
