"""Fits weight decay to the idle rows of a table, and finds the rows that it does not explain."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gradaudit.diffing.stored import Stored, paired_rows
from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import is_low_precision

_SAVED_ROUNDINGS = 1.5  # saving rounds each side once, and the fitted decay inherits some of that
# Training rounds on every step. How much that adds up to is read from the quieter idle rows.
_QUIET_QUANTILE = 0.25
_MOST_DRIFT_16_BITS, _MOST_DRIFT = 0.1, 0.02  # more than this is training, not rounding


@dataclass
class DecayFit:
    factor: float
    allowance: float  # relative to each element
    deviation: Tensor  # each row's largest relative distance from the fit
    distance: Tensor  # and the norm of that distance
    likeness: float  # the typical cosine between an idle row and its old self
    shrinking: float  # the share of idle rows that got shorter

    @property
    def unexplained(self) -> Tensor:
        return ~(self.deviation <= self.allowance)


def fit_decay(before: Stored, after: Stored, idle: Tensor) -> DecayFit:
    # Allocated once: small results kept between large chunks would pin the chunks' memory.
    inner = torch.zeros(len(idle), dtype=torch.float64, device="cpu")
    old_size, new_size, deviation, distance = (inner.clone() for _ in range(4))
    for start, old, new in paired_rows(before, after):
        rows, old, new = slice(start, start + len(old)), old.double(), new.double()
        inner[rows] = (old * new).sum(1)
        old_size[rows], new_size[rows] = old.norm(dim=1), new.norm(dim=1)
    # The median, so that the rows in question cannot pull the fit toward themselves.
    factor = float((inner / old_size.square())[idle].nanmedian().nan_to_num(1.0).clamp(0.0, 1.0))
    infos = [torch.finfo(t.dtype) for t in (before, after)]
    rounding, smallest = max(i.eps for i in infos), max(i.tiny for i in infos)
    for start, old, new in paired_rows(before, after):
        rows, gap = slice(start, start + len(old)), (new - factor * old).abs()
        size = torch.maximum(new.abs(), factor * old.abs()).clamp(min=smallest)
        deviation[rows], distance[rows] = (gap / size).amax(1), gap.norm(dim=1)
    quiet = (
        deviation[idle]
        .nan_to_num(1.0)
        .kthvalue(max(1, int(_QUIET_QUANTILE * int(idle.sum()))))
        .values
    )
    drift = thresholds.TENSOR_MARGIN * float(quiet)
    allowance = max(
        _SAVED_ROUNDINGS * rounding,
        thresholds.ROUNDINGS_OF_A_KERNEL * min(rounding, torch.finfo(torch.float32).eps),
    )
    if drift <= (_MOST_DRIFT_16_BITS if is_low_precision(rounding) else _MOST_DRIFT):
        allowance = max(allowance, drift)
    likeness = float((inner / (old_size * new_size))[idle].nanmedian().nan_to_num(1.0))
    shrinking = float((new_size < old_size)[idle].double().mean())
    return DecayFit(factor, allowance, deviation, distance, likeness, shrinking)
