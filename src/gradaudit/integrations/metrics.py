"""What a logger gets of a watch's report: numbers under tags, and the text of new findings."""

import re
import textwrap
from collections import Counter
from dataclasses import dataclass

from gradaudit.live.inventory import unique_name
from gradaudit.report.finding import Severity
from gradaudit.report.report import Report
from gradaudit.watching.run_header import UNFINISHED

FINDINGS_TAG = "gradaudit/findings"
# Every logger takes these characters. A slash would begin a group of charts.
_NOT_FOR_A_TAG = re.compile(r"[^A-Za-z0-9_.-]+")
_LONGEST_NAME = 100


@dataclass
class Metrics:
    scalars: dict[str, float]
    text: str = ""  # Markdown


class MetricsWriter:
    """Remembers what has been written, so that each finding and each point is written once."""

    def __init__(self, first_step: int) -> None:
        self.counts: dict[str, float] = {}
        self._first_step = first_step
        self._tags: dict[str, str] = {}  # of terms
        self._last_points: dict[str, int] = {}
        self._shown: set[object] = set()

    def news(self, report: Report) -> Metrics:
        self.counts = _counts(report)
        return Metrics(self.counts | self._new_points(report), self._new_text(report))

    def _new_points(self, report: Report) -> dict[str, float]:
        points = {}
        for entry in report.ledger:
            last_written = self._last_points.get(entry.term, self._first_step - 1)
            if entry.steps and entry.steps[-1] > last_written:
                self._last_points[entry.term], tag = entry.steps[-1], self._tag_of(entry.term)
                points[f"gradaudit/terms/{tag}"] = entry.values[-1]
                points[f"gradaudit/shares/{tag}"] = entry.shares[-1]
        return points

    def _tag_of(self, term: str) -> str:
        if term not in self._tags:
            name = _NOT_FOR_A_TAG.sub("_", term)[:_LONGEST_NAME].strip("._") or "term"
            self._tags[term] = unique_name(name, set(self._tags.values()))
        return self._tags[term].replace("#", "-")

    def _new_text(self, report: Report) -> str:
        """An indented block is the one form in which Markdown leaves any text as it is."""
        findings = {(f.rule, f.severity, f.location, f.step): f for f in report.findings}
        new = [str(finding) for key, finding in findings.items() if key not in self._shown]
        self._shown.update(findings)
        return textwrap.indent("\n\n".join(new), " " * 4)


def _counts(report: Report) -> dict[str, float]:
    severities = Counter(finding.severity for finding in report.findings)
    rules = Counter(f.rule for f in report.findings if f.severity is not Severity.INTENDED)
    return {
        "gradaudit/errors": severities[Severity.ERROR],
        "gradaudit/warnings": severities[Severity.WARNING],
        "gradaudit/intended": severities[Severity.INTENDED],
        "gradaudit/unchecked": sum(item != UNFINISHED for item in report.unchecked),
        "gradaudit/audited_steps": report.coverage.checks.get("audit", 0),
        "gradaudit/refused_steps": len(report.refused),
        **{f"gradaudit/rules/{rule}": count for rule, count in rules.items()},
    }
