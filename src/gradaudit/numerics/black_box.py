"""Measures how a function's value really changes, against the gradient claimed for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps, is_low_precision
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.reductions import dot, finite, norm, rms, sample
from gradaudit.numerics.resolution import coarser_resolution
from gradaudit.numerics.sampling import Direction, Function, Sampler, Sides
from gradaudit.numerics.slopes import Limit, Slope, best_limit, kink_allowance, smooth_part
from gradaudit.numerics.tensors import dense, like_layout

# Relative steps, largest first. Each ladder runs from where curvature shows to where rounding does.
_STEPS_16_BITS = [2.0**-n for n in range(2, 7)]
_STEPS_32_BITS = [2.0**-n for n in range(3, 17, 2)]
_STEPS_64_BITS = [1.6e-3 * 4.0**-n for n in range(8)]
_NEARBY_STEPS = (0.71, 0.87, 1.13, 1.31)  # irregular, so that each rounds differently
_SMALLEST_CLAIM_ERROR = 1e-7  # float64 backwards often hold float32 constants

# Elements below this share of the largest, like far covariances, do not set the size of a move:
# the large elements would absorb it.
_NEGLIGIBLE_SHARE = 1e-6


class Outcome(Enum):
    """In the order of how much they say."""

    DIFFERS = auto()
    AGREES = auto()
    UNRESOLVED = auto()


@dataclass
class Measurement:
    outcome: Outcome
    predicted: float = 0.0
    measured: float = 0.0
    noise: float = 0.0
    spread: float = 0.0  # the size of a change that does not cancel by chance
    step: float = 0.0  # of the ladder, where one was used

    @property
    def relative_error(self) -> float | None:
        """None if nothing was measured to compare with."""
        if abs(self.measured) <= self.noise:
            return None
        return abs(self.predicted - self.measured) / max(abs(self.measured), self.spread / 2)


@dataclass(frozen=True)
class Probe:
    direction: Direction
    coherent: bool = False  # it was chosen by the claim, so the claim's rounding adds up
    local: bool = False  # it moves only a few elements


@dataclass(frozen=True)
class _Arithmetic:
    """The precision in which the function is called, and how fine its results really are."""

    precision: Precision
    resolution: float
    measured: bool = False  # then its backward is taken to be no finer


class BlackBox:
    """A function at one point, the gradient sent into it and the gradient that came out.

    A ``kernel`` computes out of sight, so its dtype does not say how fine it is.
    """

    def __init__(
        self,
        function: Function,
        inputs: Sequence[Tensor],
        recorded: Sequence[Tensor],
        grad_outputs: Sequence[Tensor | None],
        claimed: Sequence[Tensor | None],
        rounding: float,
        kernel: bool = False,
    ) -> None:
        self.sampler = Sampler(function, inputs, recorded, grad_outputs, rounding, kernel)
        self.inputs, self.claimed = [dense(tensor) for tensor in inputs], claimed
        self.rounding, self.kernel = rounding, kernel
        self.claim_error = 0.0  # the share by which rounded inputs change the claimed gradient
        self.confined = False  # whether moves keep clear of the usual ends of a domain
        self._measured: dict[Precision, _Arithmetic] = {}

    def scale(self, index: int) -> Tensor:
        """How far each element may move at a step of 1."""
        tensor = Precision.SINGLE.cast(self.inputs[index])
        magnitude = finite(tensor).abs()
        sampled = sample(magnitude)
        typical = magnitude.new_ones(())
        if sampled.any():
            # Beside a mask of -1e38 every number is negligible, so the largest counts as 1 at most.
            typical = sampled[sampled > _NEGLIGIBLE_SHARE * sampled.max().clamp(max=1)].median()
        positive = not tensor.is_complex() and bool((tensor > 0).all())
        scale = (magnitude.minimum(typical) if positive else typical) * tensor.isfinite()
        if self.confined and not tensor.is_complex():
            for room in (tensor, 1 - tensor, 1 + tensor):
                scale = scale.minimum(room) if (room >= 0).all() else scale
        return dense(like_layout(scale, self.sampler.inputs[index]))  # only stored entries move

    def compare(self, probe: Probe) -> Measurement:
        widest = self.sampler.widest_precision()
        if widest is None:
            return Measurement(Outcome.UNRESOLVED)
        result = self._at_real_resolution(probe, widest)
        asks_again = self.kernel and probe.coherent and not probe.local
        if result.outcome is Outcome.AGREES and asks_again and widest is not Precision.RECORDED:
            # A wider dtype can restore a value that the recorded one erases.
            narrow = self._at_real_resolution(probe, Precision.RECORDED)
            if narrow.outcome is Outcome.DIFFERS and self._is_erased(narrow, probe, widest):
                return narrow
        return result

    def slope(self, direction: Direction, step: float, precision: Precision) -> Slope | None:
        return self._slope(Probe(direction), step, self._as_declared(precision))

    def usual_step(self, precision: Precision) -> float:
        steps = self.steps(precision)
        return steps[len(steps) // 2]

    def steps(self, precision: Precision) -> list[float]:
        return _steps(self._as_declared(precision).resolution)

    def _is_erased(self, narrow: Measurement, probe: Probe, widest: Precision) -> bool:
        """Whether the recorded dtype loses a change that a wider one shows at the same step."""
        wide = self.slope(probe.direction, narrow.step, widest)
        shown = min(abs(narrow.predicted), abs(wide.measured) if wide else math.inf)
        return abs(narrow.measured) < (1 - thresholds.LOST_SHARE) * shown

    def _as_declared(self, precision: Precision) -> _Arithmetic:
        resolution = self.sampler.coarsest_eps(precision)
        if precision is Precision.RECORDED:
            resolution = max(resolution, self.rounding)
        return _Arithmetic(precision, resolution)

    def _at_real_resolution(self, probe: Probe, precision: Precision) -> Measurement:
        """Try one step first. Only a kernel that fails it has its resolution measured."""
        arithmetic = self._as_declared(precision)
        if probe.local:  # a few elements say too little of it
            arithmetic = self._measured.get(precision, arithmetic)
        while (result := self._at_one_step(probe, arithmetic)) is None:
            # Little is lost by judging at float32. But 16 bits are a last resort, since densely
            # spaced corners look just as coarse, and only the finer steps get between them.
            if not _is_double(arithmetic):
                result = self._on_ladder(probe, arithmetic)
                if result.outcome is Outcome.AGREES:
                    return result
            coarser = self._coarser(probe, arithmetic)
            if coarser is None:
                return result or self._on_ladder(probe, arithmetic)
            arithmetic = self._measured[precision] = coarser
        return result

    def _coarser(self, probe: Probe, arithmetic: _Arithmetic) -> _Arithmetic | None:
        if not self.kernel:
            return None
        precision, assumed = arithmetic.precision, arithmetic.resolution
        found = coarser_resolution(self.sampler, probe.direction, precision, assumed, self.rounding)
        return None if found is None else _Arithmetic(precision, found, measured=True)

    def _at_one_step(self, probe: Probe, arithmetic: _Arithmetic) -> Measurement | None:
        steps = _steps(arithmetic.resolution)
        slope = self._slope(probe, steps[len(steps) // 2], arithmetic)
        if slope is None:
            return None
        claim_noise = self._claim_noise(slope, probe, arithmetic)
        if _is_double(arithmetic) and slope.rounding > claim_noise:
            return None  # the outputs are coarser than float64, so this step is too small for them
        allowed = claim_noise + slope.rounding
        if abs(slope.defect) <= allowed <= thresholds.USELESS_ERROR_SHARE * slope.signal:
            return Measurement(
                Outcome.AGREES, slope.predicted, slope.measured, allowed, slope.spread
            )
        return None

    def _on_ladder(self, probe: Probe, arithmetic: _Arithmetic) -> Measurement:
        steps = _steps(arithmetic.resolution)
        ladder = smooth_part([self._slope(probe, step, arithmetic) for step in steps])
        limit = best_limit(ladder)
        if limit is None:
            return Measurement(Outcome.UNRESOLVED)
        slope, uncertainty = limit.slope, limit.uncertainty
        claim_noise = self._claim_noise(slope, probe, arithmetic)
        # Among a few elements, one that crosses a corner does not average out.
        corners = max(
            kink_allowance(ladder), limit.near_corners, slope.bend if probe.local else 0.0
        )
        excess = abs(limit.defect) - claim_noise - corners
        if excess > thresholds.TENSOR_MARGIN * uncertainty:
            uncertainty = max(uncertainty, self._scatter(probe, limit, arithmetic))
        outcome = Outcome.AGREES
        if excess > thresholds.TENSOR_MARGIN * uncertainty:
            outcome = Outcome.DIFFERS
        elif slope.signal and uncertainty > thresholds.USELESS_ERROR_SHARE * slope.signal:
            outcome = Outcome.UNRESOLVED
        noise = thresholds.TENSOR_MARGIN * uncertainty + claim_noise
        measured = slope.predicted + limit.defect
        return Measurement(outcome, slope.predicted, measured, noise, slope.spread, slope.step)

    def _scatter(self, probe: Probe, limit: Limit, arithmetic: _Arithmetic) -> float:
        """The noise at steps near the best one. Three steps may have agreed by chance."""
        steps = [factor * limit.slope.step for factor in _NEARBY_STEPS]
        slopes = filter(None, (self._slope(probe, step, arithmetic) for step in steps))
        gaps = [slope.defect - limit.defect_at(slope.step) for slope in slopes]
        return math.hypot(*gaps) / math.sqrt(len(gaps) or 1)

    def _slope(self, probe: Probe, step: float, arithmetic: _Arithmetic) -> Slope | None:
        found = self.sampler.sample(probe.direction, step, arithmetic.precision)
        if found is None:
            return None
        moved = [
            (claim, move)
            for claim, move in zip(self.claimed, found.moves, strict=True)
            if claim is not None and move is not None
        ]
        claims = [dot(claim, move) for claim, move in moved]
        changes = [dot(output.gradient, output.change) for output in found.outputs]
        spreads = list(map(norm, claims + changes))
        if probe.local:  # a small element of a gradient has the rounding of its large neighbours
            spreads += [rms(finite(claim)) * norm(move) for claim, move in moved]
        roundings = [self._rounding(output, probe, arithmetic) for output in found.outputs]
        bends = [dot(o.gradient, o.ahead + o.behind - 2 * o.centre).abs() for o in found.outputs]
        clear_bends = [
            _beyond_rounding(bend, output, arithmetic)
            for bend, output in zip(bends, found.outputs, strict=True)
        ]
        return Slope(
            step,
            predicted=_total(claims) / (2 * step),
            measured=_total(changes) / (2 * step),
            rounding=math.hypot(*roundings) / (2 * step),
            spread=math.hypot(*spreads) / (2 * step),
            gross=_total([part.abs() for part in claims + changes]) / (2 * step),
            bend=_total(bends) / (2 * step),
            clear_bend=_total(clear_bends) / (2 * step),
            moved=sum(int(change.count_nonzero()) for change in changes),
        )

    def _rounding(self, output: Sides, probe: Probe, arithmetic: _Arithmetic) -> float:
        """What the rounding of one output can do to the weighted sum of its changes."""
        resolution = min(_narrowest_eps(output.ahead), max(self.rounding, eps(torch.float32)))
        if arithmetic.measured:
            resolution = max(resolution, arithmetic.resolution)
        errors = dot(output.gradient.abs(), output.size)
        if probe.local and errors.numel():  # one more may have been about to change
            return resolution * (norm(errors * (output.change != 0)) + float(errors.max()))
        return resolution * norm(errors)

    def _claim_noise(self, slope: Slope, probe: Probe, arithmetic: _Arithmetic) -> float:
        """The claimed gradient was itself computed in the recorded precision."""
        rounding = max(self.rounding, arithmetic.resolution if arithmetic.measured else 0.0)
        relative = rounding
        if not is_low_precision(rounding):
            relative = max(thresholds.CLAIM_ROUNDINGS * rounding, _SMALLEST_CLAIM_ERROR)
        exposure = abs(slope.predicted) + thresholds.TENSOR_MARGIN * slope.spread
        noise = max(relative, self.claim_error) * exposure
        return noise + (rounding * slope.gross if probe.coherent else 0.0)


def _is_double(arithmetic: _Arithmetic) -> bool:
    return arithmetic.resolution < thresholds.SINGLE_PRECISION_EPS


def _steps(resolution: float) -> list[float]:
    if is_low_precision(resolution):
        return _STEPS_16_BITS
    if resolution > thresholds.SINGLE_PRECISION_EPS:
        return _STEPS_32_BITS
    return _STEPS_64_BITS


def _beyond_rounding(bend: Tensor, output: Sides, arithmetic: _Arithmetic) -> Tensor:
    if bend.numel() == 1:
        return bend
    rounding = 2 * arithmetic.resolution * dot(output.gradient.abs(), output.size)
    return (bend - rounding).clamp(min=0)


def _total(parts: list[Tensor]) -> float:
    return sum(float(part.sum()) for part in parts)


def _narrowest_eps(values: Tensor) -> float:
    """The spacing of the narrowest dtype that holds these, since kernels may cast inside."""
    values = finite(values.real)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        if torch.equal(values.to(dtype).to(values.dtype), values):
            return eps(dtype)
    return eps(torch.float64)
