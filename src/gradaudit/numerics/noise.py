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
        exact, *jittered = samples
        magnitude = exact.abs()
        scale = float(magnitude.max()) if exact.numel() else 0.0
        if not 0 < scale < math.inf:
            return Difference(0.0, 0.0, None)
        magnitude /= scale
        variance = torch.zeros_like(magnitude)
        for sample in jittered:
            variance += (sample - exact).abs().div_(scale).square_()
        variance /= len(jittered)
        size, noise = float(magnitude.norm()), math.sqrt(variance.sum())
        # Three samples say little of one element, so each borrows from its row and column.
        table, overall = rows(variance), float(variance.mean())
        if overall > 0:
            pooled = table.mean(1, keepdim=True) / overall * table.mean(0, keepdim=True)
            torch.maximum(table, pooled.clamp_(min=overall), out=table)
        floor = table.sqrt_().reshape(magnitude.shape)
        mask = magnitude > _ELEMENT_MARGIN * floor
        overall_counts = (
            exact.numel() >= _FEWEST_FOR_TENSOR_TEST and size > thresholds.TENSOR_MARGIN * noise
        )
        if overall_counts or mask.any():
            mask = magnitude > thresholds.TENSOR_MARGIN * floor if overall_counts else mask
            support = magnitude > 0
            if not mask.any() or mask.count_nonzero() > support.count_nonzero() / 2:
                mask = support
            return Difference(size * scale, noise * scale, mask)
        return Difference(size * scale, noise * scale, None)
