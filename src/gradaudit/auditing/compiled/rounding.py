"""Tells what differs between two results from what the program's own rounding explains."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import hypot, inf, sqrt
from typing import Literal

import torch
from torch import Tensor

from gradaudit.auditing.compiled.program import CallError, Mode, Program, Result
from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps, jitter_amplitude
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.reductions import dot, finite, norm

# Times the largest change that rounding was seen to make: a few samples do not show its extremes.
MARGIN = 4.0
# Jittered calls come in opposite pairs, so that a ReLU within one rounding of zero flips in one.
_FIRST_SAMPLES, _MOST_SAMPLES = 2, 10

Part = Literal["values", "gradients"]
_PARTS: tuple[Part, Part] = "values", "gradients"


@dataclass(frozen=True)
class Distance:
    """The norm of a difference, and of its part along the expected tensor.

    A wrong scale lies all along that tensor, where scattered rounding errors nearly cancel.
    """

    whole: float = 0.0
    along: float = 0.0

    @staticmethod
    def of(difference: Tensor, expected: Tensor) -> "Distance":
        whole = norm(difference)
        size = size_of(expected) if whole else 0.0
        along = abs(float(dot(difference, _computable(expected)).sum())) / size if size else 0.0
        return Distance(whole, along)

    def or_more(self, other: "Distance") -> "Distance":
        return Distance(max(self.whole, other.whole), max(self.along, other.along))


@dataclass
class Gap:
    """How far a tensor is from its counterpart, and how far rounding alone moves it."""

    distance: Distance
    difference: Tensor | None  # None if one is missing, has another shape or is not finite
    expected: float  # the counterpart's norm
    noise: Distance = Distance()

    @property
    def is_beyond_noise(self) -> bool:
        found, noise = self.distance, self.noise
        return found.whole > MARGIN * noise.whole or found.along > MARGIN * noise.along


class Rounding:
    """Measures the noise of the eager program, only once and only if something differs."""

    def __init__(self, program: Program, eager: Result) -> None:
        self._program, self._eager = program, eager
        self._samples = 0
        self._noise: dict[tuple[Part, str], Distance] = {}

    def gaps(
        self, part: Part, ours: Result, theirs: Result, thorough: bool = True
    ) -> dict[str, Gap]:
        """The tensors that differ beyond rounding. Only a ``thorough`` answer may accuse."""
        tensors, others = getattr(ours, part), getattr(theirs, part)
        names = others | tensors if part == "values" else tensors  # a watch judges some gradients
        found = {name: self._gap(tensors.get(name), others.get(name)) for name in names}
        for name, floor in self._floors(part, others).items():
            if name in found:
                found[name].noise = Distance(floor / MARGIN, floor / MARGIN)
        found = {name: gap for name, gap in found.items() if gap.is_beyond_noise}
        for samples in (_FIRST_SAMPLES, _MOST_SAMPLES) if thorough else (_FIRST_SAMPLES,):
            if any(gap.difference is not None for gap in found.values()):
                self._sample(samples)
            for name, gap in found.items():
                gap.noise = gap.noise.or_more(self._noise.get((part, name), Distance()))
            found = {name: gap for name, gap in found.items() if gap.is_beyond_noise}
        if thorough and theirs is self._eager:
            found = {n: g for n, g in found.items() if not self._is_eagers_own(part, n, g, ours)}
        return found

    @cached_property
    def wide(self) -> Result | None:
        """The eager result in a wider dtype, if the program runs in one."""
        with suppress(CallError):
            return self._program.run(Mode.WIDE)
        return None

    def _gap(self, ours: Tensor | None, theirs: Tensor | None) -> Gap:
        if ours is None or theirs is None or ours.shape != theirs.shape:
            return Gap(Distance(inf), None, 0.0)
        is_spoiled = (~ours.isfinite() & theirs.isfinite()).any()
        # A random mask of infinities lies elsewhere under other draws.
        if is_spoiled and (theirs.isfinite().all() or not self._program.draws_when_compiled):
            return Gap(Distance(inf), None, 0.0)
        difference = minus(ours, theirs)
        return Gap(Distance.of(difference, theirs), difference, size_of(theirs))

    def _floors(self, part: Part, tensors: Mapping[str, Tensor]) -> dict[str, float]:
        """What needs no measuring: a result's own rounding, and that of a long float32 sum."""
        rounding = min(self._program.rounding, eps(torch.float32))
        long_sum = thresholds.FAR_ABOVE_ROUNDING * rounding
        sizes = {n: size_of(t) for n, t in tensors.items() if _is_continuous(t)}
        floors = {n: max(long_sum, 2 * eps(tensors[n].dtype)) * size for n, size in sizes.items()}
        if part == "values":
            return floors
        count = sum(tensor.numel() for tensor in tensors.values())
        residue = residue_of_an_element(rounding, hypot(*sizes.values()), count)
        return {n: max(size, residue * sqrt(tensors[n].numel())) for n, size in floors.items()}

    def _sample(self, samples: int) -> None:
        amplitude = 2 * jitter_amplitude(self._program.rounding)
        while self._samples < samples:
            seed, is_opposite = divmod(self._samples, 2)
            self._samples += 1
            with suppress(CallError):  # the move left the program's domain
                self._add(
                    self._program.run_jittered(-amplitude if is_opposite else amplitude, seed)
                )

    def _add(self, sample: Result) -> None:
        for part in _PARTS:
            for name, tensor in getattr(sample, part).items():
                eager = getattr(self._eager, part).get(name)
                if eager is not None and eager.shape == tensor.shape:
                    known = self._noise.get((part, name), Distance())
                    self._noise[part, name] = known.or_more(_distance(tensor, eager))

    def _is_eagers_own(self, part: Part, name: str, gap: Gap, ours: Result) -> bool:
        """Whether eager code's own error explains the gap: no jitter shows an absorbed addend."""
        if gap.difference is None or self.wide is None:
            return False
        wide = getattr(self.wide, part).get(name)
        if wide is None or wide.shape != gap.difference.shape:
            return False
        if self._program.draws_anywhere:  # a wider dtype may draw other numbers
            return norm(minus(getattr(ours, part)[name], wide)) < gap.distance.whole / 2
        gap.noise = gap.noise.or_more(_distance(wide, getattr(self._eager, part)[name]))
        return not gap.is_beyond_noise


def residue_of_an_element(rounding: float, size: float, elements: int) -> float:
    """What may be left where a gradient cancels exactly in other code, given the whole's norm."""
    return MARGIN * rounding * size / sqrt(max(elements, 1))


def minus(first: Tensor, second: Tensor) -> Tensor:
    """The difference, with zero where either is not finite."""
    return finite(_computable(first) - _computable(second))


def size_of(tensor: Tensor) -> float:
    """The norm of its finite elements."""
    return norm(finite(_computable(tensor)))


def _distance(tensor: Tensor, expected: Tensor) -> Distance:
    return Distance.of(minus(tensor, expected), expected)


def _is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _computable(tensor: Tensor) -> Tensor:
    return Precision.SINGLE.cast(tensor) if _is_continuous(tensor) else tensor.float()
