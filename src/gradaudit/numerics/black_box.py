"""Measures how a function's value really changes, against the gradient claimed for it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps, is_low_precision
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw, seed_of
from gradaudit.numerics.reductions import dot, finite, norm, sample
from gradaudit.numerics.tensors import dense
from gradaudit.report.failures import raise_if_out_of_memory

Direction = Sequence[Tensor | None]


class Outcome(Enum):
    AGREES = auto()
    DIFFERS = auto()
    UNRESOLVED = auto()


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
    moved: int

    @property
    def defect(self) -> float:
        return self.measured - self.predicted


@dataclass
class Measurement:
    outcome: Outcome
    predicted: float = 0.0
    measured: float = 0.0
    noise: float = 0.0


class BlackBox:
    """A function at one point, the gradient sent into it and the gradient that came out.

    ``function`` gets tensors in the given precision, and must not change them.
    """

    def __init__(
        self,
        function: Callable[[list[Tensor], Precision], list[Tensor]],
        inputs: Sequence[Tensor],
        recorded: Sequence[Tensor],
        grad_outputs: Sequence[Tensor | None],
        claimed: Sequence[Tensor | None],
        rounding: float,
        second_opinion: bool = False,
    ) -> None:
        self.inputs, self.claimed = [dense(tensor) for tensor in inputs], claimed
        self.rounding = rounding
        self.claim_error = 0.0  # the share by which rounded inputs change the claimed gradient
        self.confined = False  # whether moves keep clear of the usual ends of a domain
        self._function, self._recorded, self._grad_outputs = function, recorded, grad_outputs
        self._second_opinion = second_opinion
        self._bases: dict[Precision, list[Tensor] | None] = {}

    def aligned(self, index: int) -> Tensor | None:
        """The direction in which an input's claimed gradient predicts the most."""
        claimed = self.claimed[index]
        return None if claimed is None else finite(claimed).sgn() * self.scale(index)

    def random(self, index: int, seed: int) -> Tensor:
        return draw(self.inputs[index], seed_of(seed, index), True) * self.scale(index)

    def scale(self, index: int) -> Tensor:
        """How far each element may move at a step of 1."""
        tensor = Precision.SINGLE.cast(self.inputs[index])
        magnitude = finite(tensor).abs()
        sampled = sample(magnitude)
        typical = sampled[sampled > 0].median() if sampled.any() else magnitude.new_ones(())
        positive = not tensor.is_complex() and bool((tensor > 0).all())
        scale = (magnitude.minimum(typical) if positive else typical) * tensor.isfinite()
        if self.confined and not tensor.is_complex():
            for room in (tensor, 1 - tensor, 1 + tensor):
                scale = scale.minimum(room) if (room >= 0).all() else scale
        return scale

    def compare(self, direction: Direction, coherent: bool = False) -> Measurement:
        """``coherent`` says that the direction was chosen by the claim, so its rounding adds up."""
        usable = (p for p in reversed(Precision) if self._base(p) is not None)
        widest = next(usable, None)
        if widest is None:
            return Measurement(Outcome.UNRESOLVED)
        result = self._compare(direction, widest, coherent)
        if result.outcome is Outcome.AGREES and self._second_opinion and coherent and widest:
            # A wider dtype can restore a value that the recorded one erases.
            narrow = self._compare(direction, Precision.RECORDED, coherent)
            lost = abs(narrow.predicted) - abs(narrow.measured)
            if narrow.outcome is Outcome.DIFFERS and lost > thresholds.LOST_SHARE * abs(
                narrow.predicted
            ):
                return narrow
        return result

    def slope(self, direction: Direction, step: float, precision: Precision) -> Slope | None:
        base = self._base(precision)
        ends = [self._moved(direction, sign * step, precision) for sign in (1, -1)]
        try:
            ahead, behind = (self._function(end, precision) for end in ends)
        except Exception as error:  # the step left the function's domain
            raise_if_out_of_memory(error)
            return None
        if base is None or any(
            a.shape != b.shape for a, b in zip(ahead + behind, base * 2, strict=False)
        ):
            return None
        claims = [
            dot(claim, _wide(a) - _wide(b))
            for claim, a, b, d in zip(self.claimed, *ends, direction, strict=True)
            if claim is not None and d is not None
        ]
        coarsest = max(self.rounding, eps(torch.float32))
        changes, rounding, bend, moved = [], 0.0, 0.0, 0
        for gradient, y, a, b in zip(self._grad_outputs, base, ahead, behind, strict=False):
            if gradient is None:
                continue
            y, a, b = _wide(y), _wide(a), _wide(b)
            if ((a + b).isnan() & y.isfinite() & (gradient != 0)).any():
                return None
            changes.append(dot(gradient, a - b))
            size = torch.maximum(finite(a).abs(), finite(b).abs())
            rounding = math.hypot(
                rounding, min(_resolution(a), coarsest) * norm(dot(gradient.abs(), size))
            )
            bend += float(dot(gradient, a + b - 2 * y).abs().sum())
            moved += int(changes[-1].count_nonzero())
        products = claims + changes
        return Slope(
            step,
            sum(float(part.sum()) for part in claims) / (2 * step),
            sum(float(part.sum()) for part in changes) / (2 * step),
            rounding / (2 * step),
            math.hypot(*map(norm, products)) / (2 * step),
            sum(float(part.abs().sum()) for part in products) / (2 * step),
            bend / (2 * step),
            moved,
        )

    def _compare(self, direction: Direction, precision: Precision, coherent: bool) -> Measurement:
        steps = self._steps(precision)
        middle = self.slope(direction, steps[len(steps) // 2], precision)
        if middle is not None:
            allowed = self._claim_noise(middle, coherent) + middle.rounding
            if abs(middle.defect) <= allowed <= thresholds.USELESS_ERROR_SHARE * _signal(middle):
                return Measurement(Outcome.AGREES, middle.predicted, middle.measured, allowed)
        ladder = _smooth_part([self.slope(direction, step, precision) for step in steps])
        estimates = [_extrapolate(*ladder[n : n + 3]) for n in range(len(ladder) - 2)]
        if not estimates:
            return Measurement(Outcome.UNRESOLVED)
        uncertainty, defect, slope = min(estimates, key=lambda estimate: estimate[0])
        noise = thresholds.TENSOR_MARGIN * uncertainty + self._claim_noise(slope, coherent)
        outcome = Outcome.AGREES
        if abs(defect) > noise + _kink(ladder):
            outcome = Outcome.DIFFERS
        elif _signal(slope) and uncertainty > thresholds.USELESS_ERROR_SHARE * _signal(slope):
            outcome = Outcome.UNRESOLVED
        return Measurement(outcome, slope.predicted, slope.predicted + defect, noise)

    def _claim_noise(self, slope: Slope, coherent: bool) -> float:
        """The claimed gradient was itself computed in the recorded precision."""
        rounding = self.rounding
        relative = rounding
        if not is_low_precision(rounding):
            relative = max(thresholds.CLAIM_ROUNDINGS * rounding, thresholds.SMALLEST_CLAIM_ERROR)
        noise = max(relative, self.claim_error) * (
            abs(slope.predicted) + thresholds.TENSOR_MARGIN * slope.spread
        )
        return noise + (rounding * slope.gross if coherent else 0.0)

    def _steps(self, precision: Precision) -> list[float]:
        tensors = [*self.inputs, *(self._base(precision) or ())]
        real = [
            precision.dtype(t.dtype) for t in tensors if t.is_floating_point() or t.is_complex()
        ]
        coarsest = max(map(eps, real))
        if precision is not Precision.DOUBLE:
            coarsest = max(coarsest, self.rounding if not precision else 0.0)
        if is_low_precision(coarsest):
            return thresholds.STEPS_16_BITS
        if coarsest > thresholds.SINGLE_PRECISION_EPS:
            return thresholds.STEPS_32_BITS
        return thresholds.STEPS_64_BITS

    def _moved(self, direction: Direction, step: float, precision: Precision) -> list[Tensor]:
        return [
            x if d is None else (_wide(x) + step * _wide(d)).to(x.dtype)
            for x, d in zip(map(precision.cast, self.inputs), direction, strict=True)
        ]

    def _base(self, precision: Precision) -> list[Tensor] | None:
        """The function's value in a precision, if it has a kernel there that reproduces ours."""
        if precision not in self._bases:
            try:
                outputs = self._function([precision.cast(x) for x in self.inputs], precision)
                same = all(
                    gradient is None or _resembles(new, old, self.rounding)
                    for new, old, gradient in zip(
                        outputs, self._recorded, self._grad_outputs, strict=False
                    )
                )
            except Exception as error:
                raise_if_out_of_memory(error)
                same = False
            self._bases[precision] = outputs if same else None
        return self._bases[precision]


def _wide(tensor: Tensor) -> Tensor:
    return Precision.DOUBLE.cast(dense(tensor))


def _resembles(new: Tensor, old: Tensor, rounding: float) -> bool:
    error = norm(finite(_wide(new) - _wide(old)))
    same_holes = torch.equal(dense(new).isfinite(), dense(old).isfinite())
    return same_holes and error <= max(
        thresholds.JITTER_ROUNDINGS * rounding, thresholds.SMALLEST_RESEMBLANCE
    ) * norm(finite(_wide(old)))


def _resolution(values: Tensor) -> float:
    """The spacing of the narrowest dtype that holds these, since kernels may cast inside."""
    values = finite(values.real)
    fits = (
        d
        for d in (torch.bfloat16, torch.float16, torch.float32)
        if torch.equal(values.to(d).to(values.dtype), values)
    )
    return eps(next(fits, torch.float64))


def _signal(slope: Slope) -> float:
    return max(abs(slope.predicted), slope.spread)


def is_continuous(far: Slope, near: Slope) -> bool:
    """Jumps also average to a slope; but then fewer outputs move, and each to one side only."""
    return (
        near.moved >= thresholds.NEARLY_ALL * far.moved
        and near.bend < thresholds.MAJORITY * near.gross
    )


def _smooth_part(slopes: list[Slope | None]) -> list[Slope]:
    """Drop steps too small for a function of limited resolution, such as a solver, to answer."""
    ladder = [slope for slope in slopes if slope is not None]
    if len(ladder) >= 3 and is_continuous(ladder[0], ladder[2]):
        return [slope for slope in ladder if slope.moved >= thresholds.NEARLY_ALL * ladder[0].moved]
    return ladder


def _extrapolate(large: Slope, medium: Slope, small: Slope) -> tuple[float, float, Slope]:
    """The uncertainty and the value of the defect at a step of zero, by Richardson's method."""

    def limit(coarse: Slope, fine: Slope) -> float:
        ratio = (coarse.step / fine.step) ** 2
        return (ratio * fine.defect - coarse.defect) / (ratio - 1)

    defect = limit(large, medium)
    uncertainty = max(
        abs(defect - limit(medium, small)), abs(defect - medium.defect) / 2, medium.rounding
    )
    return uncertainty, defect, medium


def _kink(ladder: list[Slope]) -> float:
    """At a corner the one-sided slopes stay apart, and anything between them is a subgradient."""
    least, most = thresholds.STEADY_BEND
    steady = [
        fine.bend
        for coarse, fine in zip(ladder, ladder[1:], strict=False)
        if least * coarse.bend <= fine.bend <= most * coarse.bend
    ]
    return thresholds.KINK_MARGIN * min(steady) if len(steady) >= 2 else 0.0
