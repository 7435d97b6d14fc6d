"""The page's timeline, as data that its template can place. Positions run from 0 to 100."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from gradaudit.report.report import Report
from gradaudit.views import wording

_MOST_FINDINGS = 20
_NARROWEST_MARK = 0.5
_WIDEST_LINEAR_RANGE = 20


class Mark(NamedTuple):
    left: float
    width: float
    title: str


class Lane(NamedTuple):
    name: str
    tone: str  # a class of the page's style
    marks: list[Mark]


def last_step(report: Report) -> int:
    steps = [finding.last_step or finding.step or 0 for finding in report.findings]
    steps += [step for entry in report.ledger for step in entry.steps]
    steps += [step for step, _ in report.timeline.losses] if report.timeline else []
    steps += [refusal.step for refusal in report.refused]
    return max((report.coverage.steps or 1) - 1, *steps, 1)


def finite_losses(report: Report) -> tuple[list[int], list[float]]:
    points = report.timeline.losses if report.timeline else []
    finite = [(step, loss) for step, loss in points if loss is not None]
    return [step for step, _ in finite], [loss for _, loss in finite]


def needs_log_scale(losses: list[float]) -> bool:
    """Return whether one spike would press the rest of the curve flat."""
    return 0 < _WIDEST_LINEAR_RANGE * min(losses) < max(losses)


def heights(losses: list[float]) -> list[float]:
    return list(map(math.log, losses)) if needs_log_scale(losses) else losses


def lanes(report: Report) -> list[Lane]:
    """Return the rows beneath the loss. One without a mark is left out."""
    last = last_step(report)

    def lane(name: str, tone: str, stretches: Iterable[tuple[int, int, str]]) -> Lane:
        scale = (100 - _NARROWEST_MARK) / last
        marks = [
            Mark(round(scale * first, 2), round(scale * (end - first) + _NARROWEST_MARK, 2), title)
            for first, end, title in stretches
        ]
        return Lane(name, tone, marks)

    def at(steps: Iterable[int]) -> list[tuple[int, int, str]]:
        return [(step, step, f"step {step:,}") for step in steps]

    losses, audits = (
        (report.timeline.losses, report.timeline.audits) if report.timeline else ([], [])
    )
    timed = [(f.step, f) for f in report.findings if f.step is not None][:_MOST_FINDINGS]
    refusals = [
        (run[0].step, run[-1].step, f"{wording.steps_of(run)} {run[0].outcome}")
        for run in wording.runs_of_refusals(report)
    ]
    captures = [(each.step, each.step, each.path) for each in report.captures]
    rows = [
        lane("loss not finite", "error", at(step for step, loss in losses if loss is None)),
        lane("audits", "consistent", at(audits)),
        *(lane(f.rule, f.severity, [(n, f.last_step or n, wording.when(f))]) for n, f in timed),
        lane("refused", "warning", refusals),
        lane("captured", "intended", captures),
    ]
    return [row for row in rows if row.marks]
