"""Compares the first steps of two programs, from what their runs have stored."""

import shutil
from collections.abc import Callable
from functools import cached_property
from itertools import count
from math import prod
from pathlib import Path

from gradaudit.comparing.gaps import are_same_weights
from gradaudit.comparing.launch import Launch, ProgramError
from gradaudit.comparing.measurement import ROLES, gaps_between, measure_noise
from gradaudit.comparing.names import partners
from gradaudit.comparing.sample import Jitter, Key, Quantity, Sample
from gradaudit.comparing.step_files import RecordedRun
from gradaudit.comparing.step_findings import StepComparison
from gradaudit.comparing.verdict import judge, mark_unpaired
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.finding import some_of
from gradaudit.report.report import Coverage, Report
from gradaudit.report.unchecked import UncheckedError

_MOST_ROUNDS = 4  # of other rounding; each starts both programs once

Start = Callable[[Launch], None]
"""Runs a program until it has stored its steps. It raises ``ProgramError`` if that fails."""


class ProgramSide:
    def __init__(self, start: Start, first: Launch) -> None:
        self._start, self._first = start, first
        self._numbers = count(1)
        self._last_folder: Path | None = None
        start(first)
        self.recorded = RecordedRun(first.folder)

    @cached_property
    def plain(self) -> Sample:
        return self.recorded.as_sample()

    @cached_property
    def eager(self) -> Sample:
        return self._again(None)[0] if self.plain.has_compiled_code else self.plain

    @property
    def traced(self) -> Sample:
        sample: Sample = vars(self).get("eager", self.plain)
        return sample

    def run(self, jitter: Jitter | None) -> Sample:
        if self._last_folder is not None:
            shutil.rmtree(self._last_folder, ignore_errors=True)
        sample, self._last_folder = self._again(jitter)
        return sample

    def _again(self, jitter: Jitter | None) -> tuple[Sample, Path]:
        first = self._first
        folder = first.folder.with_name(f"{first.folder.name}-{next(self._numbers)}")
        plain_jitter = None if jitter is None else (jitter.seed, jitter.sign)
        try:
            self._start(
                Launch(folder, first.steps, first.leader or first.folder, True, plain_jitter)
            )
        except ProgramError as error:
            raise UncheckedError(
                f"on a further run {error}: {' '.join(error.output[-1:])}"
            ) from None
        recorded = RecordedRun(folder)
        if recorded.steps < self.recorded.steps:
            raise UncheckedError(f"a further run of it ended early: {_why_no_steps(recorded)}")
        return recorded.as_sample(), folder


def compare_programs(starts: tuple[Start, Start], steps: int, folder: Path) -> Report:
    """Run the reference and the candidate, and again if rounding may explain a difference."""
    acceptance, report = Acceptance(), Report(coverage=Coverage("no step of two programs"))
    sides: list[ProgramSide] = []
    for role, start in zip(ROLES, starts, strict=True):
        leader = folder / ROLES[0] if sides else None
        sides.append(side := ProgramSide(start, Launch(folder / role, steps, leader)))
        if not side.recorded.steps or len(side.recorded.records) < side.recorded.records[0].ranks:
            why = _why_no_steps(side.recorded)
            report.unchecked.append(f"everything: no step of the {role} was seen, since {why}")
            return report
    reference, candidate = sides
    theirs, ours = reference.recorded, candidate.recorded
    names = _paired_names(theirs, ours, _comparable_steps(theirs, ours, steps, report), report)
    if (name := _first_unequal_weight(theirs, ours, names[0] if names else [])) is not None:
        report.unchecked.append(
            f"everything: the programs start from different weights in {name}; give both the same "
            "seed before they build the model, or load the same checkpoint"
        )
    elif any(names):
        known = {n: shape for step in range(len(names)) for n, shape in theirs.names(step).items()}
        shapes = {name: known[name] for own in names for name in own}
        scope = f"{len(names)} step{'s' * (len(names) > 1)} of two programs"
        weights = sum(map(prod, shapes.values()))
        report.coverage = Coverage(scope, len(shapes), weights, report.coverage.notes)
        measurement = gaps_between(reference, candidate, _keys(theirs, ours, names))
        _measure_and_judge(StepComparison(measurement, theirs, ours, acceptance, report))
    acceptance.note_unmatched(report)
    return report


def _measure_and_judge(steps: StepComparison) -> None:
    measurement = steps.measurement
    steps.allow_for_weights()
    steps.set_aside_split_losses()
    measure_noise(measurement, _MOST_ROUNDS)
    if measurement.obstacle is None:
        steps.judge_edits()
    judge(measurement, steps.acceptance, steps.report)
    if measurement.obstacle is None:
        steps.judge_updates()
        steps.judge_split_losses()


def _why_no_steps(run: RecordedRun) -> str:
    if obstacle := next(filter(None, (record.obstacle for record in run.records)), None):
        return obstacle
    if run.records and len(run.records) < run.records[0].ranks:
        return "not all of its ranks have stepped on this machine"
    return "it ended before an optimizer of torch's had stepped"


def _comparable_steps(theirs: RecordedRun, ours: RecordedRun, wanted: int, report: Report) -> int:
    steps = min(theirs.steps, ours.steps)
    for step in range(steps):
        if theirs.entries(step)[0].overflows != ours.entries(step)[0].overflows:
            report.unchecked.append(
                f"step {step} and later: a gradient scaler has skipped a batch on one side alone; "
                "start it at a lower scale"
            )
            return step
    if theirs.steps != ours.steps:
        role = ROLES[theirs.steps > ours.steps]
        report.unchecked.append(f"step {steps} and later: the {role} ended before it")
    elif steps < wanted:
        report.coverage.notes.append(f"both programs ended before step {steps}")
    return steps


def _paired_names(
    theirs: RecordedRun, ours: RecordedRun, steps: int, report: Report
) -> list[list[str]]:
    """Return the parameters that both sides have stepped, for each step."""
    paired, only_theirs, only_ours = [], set[str](), set[str]()
    for step in range(steps):
        their_shapes, our_shapes = theirs.names(step), ours.names(step)
        paired.append(
            [name for name, shape in their_shapes.items() if our_shapes.get(name) == shape]
        )
        only_theirs |= their_shapes.keys() - paired[-1]
        only_ours |= our_shapes.keys() - paired[-1]
    mark_unpaired(sorted(only_theirs), sorted(only_ours), report)
    if idle := [name for run in (theirs, ours) for name in run.records[0].never_stepped]:
        report.unchecked.append(
            f"{some_of(idle)}: their optimizer had not stepped yet; add --steps"
        )
    return paired


def _first_unequal_weight(theirs: RecordedRun, ours: RecordedRun, names: list[str]) -> str | None:
    for name in names:
        for key in _distinct_replicas(theirs, ours, Key(Quantity.WEIGHT, 0, name)):
            if not are_same_weights(theirs[key], ours[key]):
                return name
    their_frozen, our_frozen = theirs.records[0].frozen, ours.records[0].frozen
    for own, name in partners(their_frozen, our_frozen).items():
        pair = their_frozen[name], our_frozen[own]
        if pair[0].shape == pair[1].shape and not are_same_weights(*pair):
            return name
    return None


def _keys(theirs: RecordedRun, ours: RecordedRun, names: list[list[str]]) -> list[Key]:
    keys = []
    for step, own in enumerate(names):
        numbers = (Key(quantity, step) for quantity in (Quantity.LOSS, Quantity.NORM))
        keys += [key for key in numbers if key in theirs and key in ours]
        quantities = [Quantity.GRADIENT, Quantity.UPDATE, *([Quantity.WEIGHT] if step else [])]
        for quantity in quantities:
            for name in own:
                keys += _distinct_replicas(theirs, ours, Key(quantity, step, name))
    return keys


def _distinct_replicas(theirs: RecordedRun, ours: RecordedRun, key: Key) -> list[Key]:
    """Return a key for each pair of copies that is not like another. Ranks may disagree."""
    distinct: dict[object, Key] = {}
    for replica in range(max(len(theirs.replicas(key)), len(ours.replicas(key)), 1)):
        own = key._replace(replica=replica)
        files = tuple(tuple(piece.file for piece in run.pieces(own)) for run in (theirs, ours))
        distinct.setdefault(files, own)
    return list(distinct.values())
