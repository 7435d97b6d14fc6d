"""How much of a difference rounding explains, estimated from the run itself."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.reductions import rows

_LOW_PRECISION_EPS = 1e-4  # between float32's epsilon and float16's
_ELEMENT_MARGIN = 12.0  # times its noise, for one element among millions to count
_FEWEST_FOR_TENSOR_TEST = 8  # fewer elements do not average out
_SMALLEST_JITTER = 1e-9  # float64 libraries use series that are good to about this


def eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def is_low_precision(rounding: float) -> bool:
    """Whether an epsilon is that of 16 bits or fewer."""
    return rounding > _LOW_PRECISION_EPS


def jitter_amplitude(rounding: float) -> float:
    """Kernels accumulate many float32 roundings, but round a 16-bit result only once."""
    if is_low_precision(rounding):
        return rounding / 2
    return max(thresholds.JITTER_ROUNDINGS * rounding, _SMALLEST_JITTER)


@dataclass
class Difference:
    """A difference, and how it stands against its noise."""

    size: float
    noise: float
    significant: Tensor | None  # a mask, or None if rounding explains it all

    @staticmethod
    def judge(samples: Sequence[Tensor]) -> "Difference":
        """``samples`` holds the difference at each of ``points()``."""
        spread = _Spread(samples) if samples[0].numel() else None
        if spread is None or not 0 < (scale := float(spread.scale)) < math.inf:
            return Difference(0.0, 0.0, None)
        size, noise = scale * float(spread.size), scale * float(spread.noise)
        if not spread.is_significant:
            return Difference(size, noise, None)
        margin = thresholds.TENSOR_MARGIN if spread.counts_as_a_whole else _ELEMENT_MARGIN
        mask, support = spread.magnitude > margin * spread.floor, spread.magnitude > 0
        if not mask.any() or mask.count_nonzero() > support.count_nonzero() / 2:
            mask = support
        return Difference(size, noise, mask)


def is_significant(samples: Sequence[Tensor]) -> Tensor | bool:
    """Ask only whether ``Difference.judge`` would find anything, without waiting for the device."""
    return _Spread(samples).is_significant if samples[0].numel() else False


class _Spread:
    """A difference and its noise, in units of its largest element. Nothing here is read.

    If that ``scale`` is 0 or not finite, all else is 0 or NaN, and nothing is significant.
    """

    def __init__(self, samples: Sequence[Tensor]) -> None:
        exact, *jittered = samples
        self.magnitude = magnitude = exact.abs()
        self.scale = scale = magnitude.max()
        magnitude /= scale
        variance = torch.zeros_like(magnitude)
        for sample in jittered:
            variance += (sample - exact).abs().div_(scale).square_()
        variance /= len(jittered)
        self.size, self.noise = magnitude.norm(), variance.sum().sqrt()
        # Three samples say little of one element, so each borrows from its row and column.
        table, overall = rows(variance), variance.mean()
        pooled = table.mean(1, keepdim=True) / overall * table.mean(0, keepdim=True)
        pooled.clamp_(min=overall).masked_fill_(~(overall > 0), 0.0)
        self.floor = torch.maximum(table, pooled, out=table).sqrt_().reshape(magnitude.shape)
        averages_out = exact.numel() >= _FEWEST_FOR_TENSOR_TEST
        self.counts_as_a_whole = (self.size > thresholds.TENSOR_MARGIN * self.noise) & averages_out
        has_outlier = (magnitude > _ELEMENT_MARGIN * self.floor).any()
        self.is_significant = self.counts_as_a_whole | has_outlier
