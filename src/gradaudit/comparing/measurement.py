"""Runs both sides with other rounding, for as long as that may yet explain their differences."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch

from gradaudit.auditing.compiled.rounding import MARGIN, residue_of_an_element
from gradaudit.auditing.progress import show_progress
from gradaudit.comparing.gaps import Gap, Gaps, Totals, share
from gradaudit.comparing.sample import Jitter, Key, Quantity, Sample, Step
from gradaudit.numerics.noise import eps, jitter_amplitude
from gradaudit.report.finding import percent
from gradaudit.report.unchecked import UncheckedError

ROLES = "reference", "candidate"
FROM_THE_FORWARD = Quantity.LOSS, Quantity.GRADIENT, Quantity.NORM
# A ReLU within a rounding of zero shows in few samples. But it cannot make a gap this large.
_BEYOND_ANY_KINK, _TIMES_THE_LIMIT = 0.05, 10.0
# More noise than either of these may be no rounding at all, so the side is run once more.
_USUAL_NOISE, _USUAL_GROWTH = 0.05, 100.0
_WIDEST_USEFUL_LIMIT = 0.5  # of the whole gradient


class Side(Protocol):
    @property
    def plain(self) -> Sample:
        """The result of the code as it is written."""

    @property
    def eager(self) -> Sample:
        """The same without compiling, which is the form whose rounding can be measured."""

    @property
    def traced(self) -> Sample:
        """The one of those two that has seen the most modules, without a further run."""

    def run(self, jitter: Jitter | None) -> Sample:
        """Run it again, eagerly. The result's tensors last until the next such run.

        It raises ``UncheckedError`` if the code fails this way.
        """


@dataclass
class Measurement:
    sides: tuple[Side, Side]
    gaps: Gaps[Key]
    jittered: tuple[list[Sample], list[Sample]] = field(default_factory=lambda: ([], []))
    rounding: float = 0.0  # of the coarsest arithmetic on either side
    obstacle: str | None = None  # why no difference can be judged, as an unchecked item

    @property
    def plain(self) -> tuple[Sample, Sample]:
        return self.sides[0].plain, self.sides[1].plain

    @property
    def steps(self) -> list[Step]:
        return sorted({key.step for key in self.gaps.by_key}, key=lambda step: step or 0)

    def of(self, quantity: Quantity, step: Step) -> dict[Key, Gap]:
        pairs = self.gaps.by_key.items()
        return {key: gap for key, gap in pairs if (key.quantity, key.step) == (quantity, step)}

    def totals(self, quantity: Quantity, step: Step) -> Totals:
        return Totals.of(self.of(quantity, step).values())

    @property
    def resolution(self) -> float:
        """The share of the whole gradient beyond which a difference is sure to have shown."""
        totals = [self.totals(Quantity.GRADIENT, step) for step in self.steps]
        return max((each.limit / each.size for each in totals if each.size), default=0.0)


def gaps_between(reference: Side, candidate: Side, keys: Collection[Key]) -> Measurement:
    measurement = Measurement(
        (reference, candidate), Gaps(reference.plain.tensors, candidate.plain.tensors, keys)
    )
    for step in measurement.steps:
        _allow_residues(measurement.of(Quantity.GRADIENT, step).values())
    return measurement


def measure_noise(measurement: Measurement, rounds: int, is_in_lockstep: bool = False) -> None:
    """Add noise to the gaps. Ranks in lockstep must all make the same calls, so none is spared."""
    failures: dict[int, str] = {}
    for turn in range(rounds):
        is_settled = not measurement.gaps.differing() or (turn and _is_beyond_doubt(measurement))
        if is_settled and not is_in_lockstep:
            break
        show_progress("measuring the rounding noise")
        seed, is_opposite = divmod(turn, 2)
        for number in range(len(ROLES)):
            try:
                _add_sample(measurement, number, Jitter(seed, -1 if is_opposite else 1))
            except UncheckedError as error:
                failures[number] = str(error)
    for number, why in failures.items():
        if not measurement.jittered[number] and measurement.gaps.differing():
            measurement.obstacle = f"the differences: the {ROLES[number]}'s noise is unknown; {why}"
    if measurement.obstacle is None and any(measurement.jittered):
        measurement.obstacle = _unrepeatable_side(measurement, is_in_lockstep)


def too_noisy(measurement: Measurement) -> str | None:
    """Return an unchecked item if even a large difference would not have shown."""
    if measurement.resolution <= _WIDEST_USEFUL_LIMIT:
        return None
    return (
        f"differences below {percent(measurement.resolution)} of the gradient: rounding alone "
        "moves it too far; compare in a wider dtype"
    )


def _add_sample(measurement: Measurement, number: int, jitter: Jitter) -> None:
    side = measurement.sides[number]
    baseline = side.eager
    sample = side.run(jitter)
    measurement.gaps.add_noise(number, baseline.tensors, sample.tensors)
    calls = {} if jitter.seed else sample.calls  # they take memory, and only help to place a cause
    measurement.jittered[number].append(replace(sample, tensors={}, calls=calls))
    measurement.rounding = max(measurement.rounding, sample.rounding)
    for key, gap in measurement.gaps.by_key.items():
        if key.quantity in FROM_THE_FORWARD and sample.rounding:
            gap.allow_for(sample.rounding)


def _allow_residues(gaps: Collection[Gap]) -> None:
    elements = sum(gap.elements for gap in gaps)
    residue = residue_of_an_element(eps(torch.float32), Totals.of(gaps).size, elements)
    for gap in gaps:
        gap.allow(*[residue * math.sqrt(gap.elements)] * 2)


def _is_beyond_doubt(measurement: Measurement) -> bool:
    """Return whether more samples could change nothing that is reported."""
    differing = {(key.quantity, key.step) for key in measurement.gaps.differing()}
    for step in measurement.steps:
        if any((quantity, step) in differing for quantity in FROM_THE_FORWARD):
            # Where the gradient agrees, the loss or the norm is all that can be reported.
            own = [q for q in (Quantity.GRADIENT, *FROM_THE_FORWARD) if (q, step) in differing]
            totals = measurement.totals(own[0], step)
            is_smooth = all(samples and samples[0].is_smooth for samples in measurement.jittered)
            by_a_kink = 0.0 if is_smooth else _BEYOND_ANY_KINK * totals.size
            return totals.error > max(by_a_kink, _TIMES_THE_LIMIT * totals.limit)
    return all(measurement.jittered)  # an update has no kinks, since both get the same gradient


def _unrepeatable_side(measurement: Measurement, is_in_lockstep: bool) -> str | None:
    """Return an unchecked item if what was taken for noise is there without any jitter."""
    usual = min(_USUAL_NOISE, _USUAL_GROWTH * jitter_amplitude(measurement.rounding))
    keys = [key for key in measurement.gaps.by_key if key.quantity is Quantity.GRADIENT]
    gaps, found = [measurement.gaps.by_key[key] for key in keys], None
    for number, side in enumerate(measurement.sides):
        noise = math.hypot(*(gap.noise[number].whole for gap in gaps))
        is_unusual = share(noise, Totals.of(gaps).size) > usual
        if not (is_unusual or is_in_lockstep):
            continue
        try:
            baseline, again = side.eager.tensors, side.run(None).tensors
        except UncheckedError as error:
            return f"the differences: the {ROLES[number]} cannot be run again; {error}"
        both = [key for key in keys if key in again and key in baseline]
        repeat = Totals.of(Gaps(baseline, again, both).by_key.values())
        if is_unusual and MARGIN * repeat.error > noise:
            found = found or (
                f"the differences: the {ROLES[number]} does not repeat itself, and its gradient "
                f"changes by {percent(share(repeat.error, repeat.size))} from run to run; seed "
                "torch, NumPy and Python, and use the same batch each time"
            )
    return found
