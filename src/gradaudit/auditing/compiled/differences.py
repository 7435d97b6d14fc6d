"""Holds the gradient of compiled code against central differences of that code itself.

A compiler draws other random numbers than eager code does from one seed, so the two cannot be
compared. But under a fixed seed compiled code is an ordinary function of its weights. It runs only
in its own dtype, so each step is chosen from the measured noise of its value.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

import torch
from torch import Tensor

from gradaudit.auditing.compiled.program import CallError, Mode, Move, Program, Result, jittered
from gradaudit.auditing.compiled.rounding import MARGIN, minus
from gradaudit.numerics import thresholds
from gradaudit.numerics.black_box import Outcome
from gradaudit.numerics.noise import eps
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.reductions import dot, finite, norm, rms
from gradaudit.numerics.tensors import is_plain
from gradaudit.report.unchecked import UncheckedError

_NOISE_SAMPLES = 8  # fewer would often give half of the true scatter
_FINEST_SHARE = 5e-5  # of the predicted change: the first step is sized to resolve this much
_LONGEST_MOVE = 0.25  # of a tensor's RMS, for the element that moves most
_SHRINK = 2.5  # from step to step. The defect that a curve causes shrinks as much or more
_MOST_STEPS = 14  # enough to get from the finest share down to the noise
_STEADY_SHARE = 0.25  # a wrong gradient is off by the same share at two steps, within this
_CLAIM_ROUNDINGS = 2  # a 16-bit gradient is itself off by about this many
_CONTROL_MARGIN = 3.0  # times the largest defect of eager code: other draws can double a defect
_NEARBY_POINTS = 2  # a fault must show at these too. A near kink or an unlucky mask does not
_NEARBY_SHARE = 2.0**-6  # of each weight: far beyond the finest steps, and still the same model
# A step is repeated at these multiples of its length, so that a 16-bit loss rounds differently.
_LENGTHS = (1.0, 0.8, 1.2, 0.9, 1.1, 0.7, 1.3, 0.85, 1.15, 0.75, 1.25, 0.95)
_VISIBLE_SHARE = 0.05  # tensors are measured in groups until this much of one tensor would show
_MOST_GROUPS = 8  # each costs four calls or more


@dataclass
class Measurement:
    outcome: Outcome
    defect: float = math.inf  # the measured change less the predicted one, as a share of that
    precision: float = math.inf  # the least share that would have shown
    towards_guide: bool = False
    rung: int = 0  # how often the step had been shrunk


@dataclass
class Defect:
    """A gradient that is not the derivative of the compiled code."""

    names: list[str]
    share: float
    noise: float


@dataclass
class _Guide:
    """The gradient of the other form, under other draws, and the norm of each one's rounding."""

    gradients: Mapping[str, Tensor]
    noise: Mapping[str, float]


def find_defect(
    program: Program, compiled: Result, eager: Result, noise: Mapping[str, float]
) -> Defect | None:
    """Judge the compiled gradient of some weights, given how far rounding moves that of each.

    Raises ``UncheckedError`` if differences cannot tell.
    """
    names = list(noise)
    if not all(is_plain(program.weights[name]) for name in names):
        raise UncheckedError(
            f"{program.subject}: it draws random numbers, and a weight is not dense"
        )
    ours = _Points(program, Mode.COMPILED, compiled, _Guide(eager.gradients, noise))
    control = _Points(program, Mode.EAGER, eager, _Guide(compiled.gradients, noise))
    for group in _suspects(ours.first, names):
        found = ours.persisting(group)
        if found and _is_the_compilers(found, control, group):
            narrowed = ours.first.differing_groups(group) if len(group) > 1 else []
            shown = [ours.first.measure(part) for part in narrowed] or found[1:]
            worst = max(shown, key=lambda one: abs(one.defect))
            blamed = [name for part in narrowed for name in part] or group
            return Defect(blamed, abs(worst.defect), worst.precision)
    return None


def _suspects(point: "_Point", names: list[str]) -> Iterator[list[str]]:
    """All tensors if they disagree together; then groups, in which one is less diluted."""
    whole = point.measure(names)
    if whole.outcome is not Outcome.AGREES:
        yield names
    hides_a_tensor = len(names) * max(whole.precision, abs(whole.defect)) > _VISIBLE_SHARE
    if len(names) > 1 and hides_a_tensor:
        yield from point.differing_groups(names)


def _is_the_compilers(found: list[Measurement], eager: "_Points", names: Sequence[str]) -> bool:
    """Whether eager code is clearly nearer to its own differences, at steps of the same length.

    Jumps, and kinks that lie closer together than the steps, spoil the differences of both alike.
    """
    controls = [
        abs(point.at_the_step_of(one, names).defect) for point in eager for one in found[1:]
    ]
    ours, theirs = [abs(one.defect) for one in found], _CONTROL_MARGIN * max(controls)
    if all(one.outcome is Outcome.DIFFERS for one in found[1:]) and min(ours) > theirs:
        return True
    if median(ours) <= min(theirs, thresholds.USELESS_ERROR_SHARE):
        return False
    raise UncheckedError(
        f"{eager.program.subject}: it draws random numbers, and is too rough or too coarsely "
        "rounded to be measured by differences"
    )


class _Points:
    """The weights as they are, then some points nearby, each with its own draws and gradient."""

    def __init__(self, program: Program, mode: Mode, own: Result, guide: _Guide) -> None:
        self.program, self._mode, self._guide = program, mode, guide
        self.first = _Point(program, mode, own, guide)

    def __iter__(self) -> Iterator["_Point"]:
        yield self.first
        for seed in range(_NEARBY_POINTS):
            centre = jittered(_NEARBY_SHARE, -1 - seed)
            own = self.program.run(self._mode, centre, seed)
            yield _Point(self.program, self._mode, own, self._guide, centre, seed)

    def persisting(self, names: Sequence[str]) -> list[Measurement]:
        """The measurements at all points, or none if the gradient is right at one of them."""
        found = []
        for point in self:
            found.append(point.measure(names))
            if found[-1].outcome is Outcome.AGREES:
                return []
        return found


class _Point:
    """A claimed gradient at one point."""

    def __init__(
        self,
        program: Program,
        mode: Mode,
        claim: Result,
        guide: _Guide,
        centre: Move | None = None,
        seed: int | None = None,
    ) -> None:
        self._program, self._mode, self._claim, self._guide = program, mode, claim, guide
        self._centre, self._seed, self._calls = centre, seed, 0
        self._steps: dict[Hashable, dict[str, tuple[float, float]]] = {}
        self._measured: dict[Hashable, Measurement] = {}

    def differing_groups(self, names: Sequence[str]) -> list[list[str]]:
        size = math.ceil(len(names) / _MOST_GROUPS)
        groups = [list(names[start : start + size]) for start in range(0, len(names), size)]
        return [group for group in groups if self.measure(group).outcome is Outcome.DIFFERS]

    def measure(self, names: Sequence[str]) -> Measurement:
        """The worse of two directions: the claim's own, and that in which it leaves the guide.

        The first shows a wrong size. The second shows a part that is missing or foreign.
        """
        found = [self._along(names, towards_guide=False)]
        if found[0].outcome is not Outcome.DIFFERS:
            found.append(self._along(names, towards_guide=True))
        order = [Outcome.AGREES, Outcome.UNRESOLVED, Outcome.DIFFERS]
        return max(found, key=lambda one: (order.index(one.outcome), abs(one.defect)))

    def at_the_step_of(self, other: Measurement, names: Sequence[str]) -> Measurement:
        return self._step(names, other.towards_guide, other.rung)

    def _along(self, names: Sequence[str], towards_guide: bool) -> Measurement:
        """Shrink the step until the change is as predicted, or is lost in the noise."""
        change = sum(change for _, change in self._first_steps(names, towards_guide).values())
        ladder: list[Measurement] = []
        for rung in range(_MOST_STEPS):
            visible = thresholds.USELESS_ERROR_SHARE * change / _SHRINK**rung
            if rung and self._tolerance(len(_LENGTHS)) > visible:
                break
            if math.isfinite((step := self._step(names, towards_guide, rung)).defect):
                ladder.append(step)
                if step.outcome is Outcome.AGREES or _is_steady(ladder[-3:], 3):
                    break
        if (steady := _steady_defect(ladder)) is not None:
            return replace(steady, outcome=Outcome.DIFFERS)
        return ladder[-1] if ladder else Measurement(Outcome.UNRESOLVED)

    def _first_steps(
        self, names: Sequence[str], towards_guide: bool
    ) -> dict[str, tuple[float, float]]:
        finest = max(_FINEST_SHARE, _CLAIM_ROUNDINGS * self._program.rounding)
        wanted = self._tolerance(1) / finest / len(names)
        key = *names, towards_guide
        if key not in self._steps:
            self._steps[key] = {n: self._first_step(n, towards_guide, wanted) for n in names}
        return self._steps[key]

    def _direction(self, name: str, towards_guide: bool) -> Tensor:
        claim = self._claim.gradients[name]
        if towards_guide:
            return minus(self._guide.gradients[name], claim)
        return finite(Precision.SINGLE.cast(claim))

    def _first_step(self, name: str, towards_guide: bool, wanted: float) -> tuple[float, float]:
        """A multiple of the direction, and the change that either gradient predicts for it."""
        direction = self._direction(name, towards_guide)
        if not direction.any():
            return 0.0, 0.0
        gradients = self._claim.gradients[name], self._guide.gradients[name], direction
        slope = 2 * max(abs(float(dot(gradient, direction).sum())) for gradient in gradients)
        scale = max(rms(finite(self._program.weights[name])), thresholds.SMALLEST_WEIGHT_SCALE)
        longest = _LONGEST_MOVE * scale / float(direction.abs().max())
        # Unequal shares keep the errors of two tensors from cancelling.
        share = abs(float(draw(direction.new_empty(()), sum(name.encode()), away_from_zero=True)))
        length = min(longest, share * wanted / slope) if slope else longest
        return length, length * slope

    def _step(self, names: Sequence[str], towards_guide: bool, rung: int) -> Measurement:
        key = *names, towards_guide, rung
        if key not in self._measured:
            steps, factor = self._first_steps(names, towards_guide), _SHRINK**-rung
            lengths = {name: factor * length for name, (length, _) in steps.items()}
            change = factor * sum(change for _, change in steps.values())
            found = self._difference(lengths, towards_guide, change)
            self._measured[key] = replace(found, towards_guide=towards_guide, rung=rung)
        return self._measured[key]

    def _difference(
        self, lengths: Mapping[str, float], towards_guide: bool, change: float
    ) -> Measurement:
        """One central difference, repeated while a large defect may hide in its noise."""
        if not change:
            return Measurement(Outcome.AGREES, 0.0, 0.0)
        # Both directions hold the claim's own rounding, which therefore adds up in the prediction.
        bias = sum(2 * length * self._guide.noise[name] ** 2 for name, length in lengths.items())
        claim_error = _CLAIM_ROUNDINGS * self._program.rounding + bias / change
        total = 0.0
        for repeats, factor in enumerate(_LENGTHS, 1):
            for sign in (1, -1):
                moves = {name: sign * factor * length for name, length in lengths.items()}
                if (surprise := self._surprise(moves, towards_guide)) is None:
                    return Measurement(Outcome.UNRESOLVED)
                total += sign * surprise
            predicted = change * sum(_LENGTHS[:repeats]) / repeats
            share = total / repeats / predicted
            precision = self._tolerance(repeats) / predicted + claim_error
            is_small = abs(share) <= max(precision / 2, _VISIBLE_SHARE)
            if is_small or abs(share) > 2 * precision:
                break
        outcome = Outcome.AGREES if abs(share) <= precision else Outcome.UNRESOLVED
        return Measurement(outcome, share, precision)

    def _tolerance(self, repeats: int) -> float:
        return MARGIN * self._noise * math.sqrt(2 / repeats)

    @cached_property
    def _noise(self) -> float:
        """How much the weighted sum of the outputs scatters under moves of one rounding."""
        samples = [self._surprise({}, False) for _ in range(_NOISE_SAMPLES)]
        known = [sample for sample in samples if sample is not None]
        if len(known) < 2:
            raise UncheckedError(f"{self._program.subject}: it cannot be run at moved weights")
        mean = sum(known) / len(known)
        scatter = math.hypot(*(sample - mean for sample in known)) / math.sqrt(len(known) - 1)
        values = self._claim.values
        last_digits = [
            eps(values[name].dtype) / 2 * norm(dot(gradient, values[name]))
            for name, gradient in self._program.grad_outputs.items()
        ]
        return max(scatter, math.hypot(*last_digits) / 2, torch.finfo(torch.float32).tiny)

    def _surprise(self, lengths: Mapping[str, float], towards_guide: bool) -> float | None:
        """The change of the weighted outputs less the predicted one. None outside the domain.

        Each call is also jittered afresh. So a move of less than one rounding counts on average,
        and repeats have independent noise.
        """
        self._calls += 1
        jitter, predicted = jittered(self._program.rounding, self._calls), []

        def move(name: str, weight: Tensor) -> Tensor:
            start = weight if self._centre is None else self._centre(name, weight).to(weight.dtype)
            moved = jitter(name, start)
            if lengths.get(name):
                moved = moved + lengths[name] * self._direction(name, towards_guide)
            moved = moved.to(weight.dtype)
            if name in self._claim.gradients:
                predicted.append(dot(self._claim.gradients[name], minus(moved, start)).sum())
            return moved

        try:
            values = self._program.run(self._mode, move, self._seed, backward=False).values
        except CallError:
            return None
        changes = []
        for name, gradient in self._program.grad_outputs.items():
            new, old = values.get(name), self._claim.values[name]
            if new is None or new.shape != old.shape or (old.isfinite() & ~new.isfinite()).any():
                return None
            changes.append(dot(gradient, minus(new, old)).sum())
        return math.fsum(map(float, changes)) - math.fsum(map(float, predicted))


def _is_steady(steps: Sequence[Measurement], count: int) -> bool:
    """Whether there are that many steps, and all miss the prediction by about the same share."""
    return len(steps) == count and all(
        step.outcome is not Outcome.AGREES
        and abs(step.defect - steps[0].defect) <= _STEADY_SHARE * abs(steps[0].defect)
        for step in steps
    )


def _steady_defect(ladder: list[Measurement]) -> Measurement | None:
    """The second of two steps with the same defect, if no finer step refutes it."""
    for n in range(1, len(ladder)):
        defect = ladder[n].defect
        if _is_steady(ladder[n - 1 : n + 1], 2) and all(
            abs(finer.defect - defect) <= finer.precision + _STEADY_SHARE * abs(defect)
            for finer in ladder[n + 1 :]
        ):
            return ladder[n]
    return None
