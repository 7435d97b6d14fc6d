"""Reads a ladder of central differences: their limit, their uncertainty and any corner."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from gradaudit.numerics import thresholds

_STEADY_BEND = (0.75, 1.3)  # a corner's bend keeps its size from step to step; a curve's halves
_NEAR_KINK_SHARE = 0.02  # of all products: few elements lie within one small step of a corner
_KINK_MARGIN = 1.5  # times the bend, to cover every subgradient


@dataclass
class Slope:
    """Central differences at one step."""

    step: float
    predicted: float
    measured: float
    rounding: float  # what the outputs' rounding can do to the measurement
    spread: float  # the 2-norm of the products that make up the two slopes
    gross: float  # and their 1-norm
    bend: float  # how far the one-sided slopes part
    clear_bend: float  # the same, less what rounding adds up to over many outputs
    moved: int  # how many outputs changed

    @property
    def defect(self) -> float:
        return self.measured - self.predicted

    @property
    def signal(self) -> float:
        return max(abs(self.predicted), self.spread)


class Limit(NamedTuple):
    """The defect at a step of zero, from three steps around ``slope``."""

    uncertainty: float
    defect: float
    slope: Slope
    near_corners: float  # what elements within a step of a corner can add to the defect

    def defect_at(self, step: float) -> float:
        """What a smooth function without noise would show at a nearby step."""
        return self.defect + (self.slope.defect - self.defect) * (step / self.slope.step) ** 2


def is_continuous(far: Slope, near: Slope) -> bool:
    """Jumps also average to a slope; but then fewer outputs move, and each to one side only."""
    all_move = near.moved >= thresholds.NEARLY_ALL * far.moved
    return all_move and near.bend < thresholds.MAJORITY * near.gross


def smooth_part(slopes: list[Slope | None]) -> list[Slope]:
    """Drop steps too small for a function of limited resolution, such as a solver, to answer."""
    ladder = [slope for slope in slopes if slope is not None]
    if len(ladder) >= 3 and is_continuous(ladder[0], ladder[2]):
        return [slope for slope in ladder if slope.moved >= thresholds.NEARLY_ALL * ladder[0].moved]
    return ladder


def best_limit(ladder: list[Slope]) -> Limit | None:
    limits = [_extrapolate(*ladder[n : n + 3]) for n in range(len(ladder) - 2)]
    # Large steps can agree with each other and still be too large, as for a sort of close values.
    credible = [limit for limit in limits[:-1] if not _is_refuted(limit, ladder[-2:])]
    return min(credible + limits[-1:], key=lambda limit: limit.uncertainty, default=None)


def _is_refuted(limit: Limit, finest: list[Slope]) -> bool:
    """Whether most of a defect is clearly gone at the finest steps."""
    return all(
        abs(slope.defect) + thresholds.TENSOR_MARGIN * slope.rounding
        < thresholds.EXPLAINED_SHARE * abs(limit.defect)
        for slope in finest
    )


def kink_allowance(ladder: list[Slope]) -> float:
    """At a corner the one-sided slopes stay apart, and anything between them is a subgradient."""
    least, most = _STEADY_BEND
    steady = [
        fine.bend
        for coarse, fine in pairwise(ladder)
        if least * coarse.bend <= fine.bend <= most * coarse.bend
    ]
    return _KINK_MARGIN * min(steady) if len(steady) >= 2 else 0.0


def _extrapolate(large: Slope, medium: Slope, small: Slope) -> Limit:
    """By Richardson's method, with the disagreement of two such estimates as the uncertainty."""

    def limit(coarse: Slope, fine: Slope) -> float:
        ratio = (coarse.step / fine.step) ** 2
        return (ratio * fine.defect - coarse.defect) / (ratio - 1)

    defect = limit(large, medium)
    uncertainty = max(
        abs(defect - limit(medium, small)), abs(defect - medium.defect) / 2, medium.rounding
    )
    corners = max(_bend_that_stays(large, medium), _bend_that_stays(medium, small))
    corners = min(_KINK_MARGIN * corners, _NEAR_KINK_SHARE * medium.gross)
    return Limit(uncertainty, defect, medium, corners)


def _bend_that_stays(coarse: Slope, fine: Slope) -> float:
    """A curve's bend shrinks with the step. What does not comes from a corner."""
    ratio = fine.step / coarse.step
    return max(fine.clear_bend - ratio * coarse.clear_bend, 0.0) / (1 - ratio)
