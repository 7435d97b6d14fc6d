"""Fits weight decay to the idle rows of a table, and finds the rows that it does not explain."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gradaudit.diffing.files import Stored, paired_rows

# Saving rounds each side once, and the fitted factor inherits some of that.
_ROUNDINGS = 1.5
# Training rounds on every step. How much that adds up to is read from the quieter idle rows.
_TIMES_TYPICAL = 4.0
_MOST_DRIFT = {False: 0.02, True: 0.1}  # by whether a checkpoint has 16 bits or fewer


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
    table = torch.zeros(5, len(idle), dtype=torch.float64, device="cpu")
    inner, old_size, new_size, deviation, distance = table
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
    quiet = deviation[idle].nan_to_num(1.0).kthvalue(max(1, int(idle.sum()) // 4)).values
    drift = _TIMES_TYPICAL * float(quiet)
    allowance = max(_ROUNDINGS * rounding, 16 * min(rounding, torch.finfo(torch.float32).eps))
    if drift <= _MOST_DRIFT[rounding > 1e-4]:
        allowance = max(allowance, drift)
    likeness = float((inner / (old_size * new_size))[idle].nanmedian().nan_to_num(1.0))
    shrinking = float((new_size < old_size)[idle].double().mean())
    return DecayFit(factor, allowance, deviation, distance, likeness, shrinking)
