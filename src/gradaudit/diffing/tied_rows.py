"""Finds idle rows of a tied table that moved unlike all the others.

The output layer moves every row, but only along the hidden states that it has seen. So the idle
rows' changes lie near one small subspace, and a row that was written to lies far from it.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradaudit.diffing.stored import Stored, paired_rows

FEWEST_IDLE_ROWS = 256
_HIGHEST_RANK, _ELEMENTS_FOR_A_RANK = 64, 4
_ROWS_IN_A_FIT = 512
# Honest residuals reach a few times their median. The quantile allows for a longer tail.
_TIMES_THE_MEDIAN, _TIMES_THE_TAIL, _TAIL = 10.0, 4.0, 0.99


@dataclass
class TiedFit:
    residual: Tensor  # the norm of what the others do not explain of each row's change
    unexplained: Tensor  # a flag for each row
    limit: float  # for the residual of a typical row
    row_size: float  # the norm of one


def fit_tied_rows(before: Stored, after: Stored, idle: Tensor, decay: float) -> TiedFit:
    """Each row is held against a fit to rows of the other parity, so that none explains itself."""
    bases = [_directions(changes) for changes in _sampled_changes(before, after, idle, decay)]
    residual = torch.zeros(len(idle), dtype=torch.float32, device="cpu")
    size, moved = residual.clone(), residual.clone()
    for start, old, new in paired_rows(before, after):
        change = _change(old, new, decay)
        size[start : start + len(old)] = old.norm(dim=1).nan_to_num(0, 0, 0)
        moved[start : start + len(old)] = change.norm(dim=1)
        for first in range(2):
            own, basis = change[first::2], bases[1 - (start + first) % 2]
            left = (own - own @ basis.T @ basis).norm(dim=1)
            residual[start + first : start + len(old) : 2] = left
    ordered = residual[idle].sort().values
    median, tail = float(ordered[len(ordered) // 2]), float(ordered[int(_TAIL * len(ordered))])
    limit = max(_TIMES_THE_MEDIAN * median, _TIMES_THE_TAIL * tail)
    if tail > _TIMES_THE_TAIL * median:
        # As under SGD, where a likely token moves far more than most, but no more than a used one.
        limit = max(limit, 2 * float(moved.masked_fill(idle, 0).max()))
    rounding = 2 * max(torch.finfo(table.dtype).eps for table in (before, after))
    unexplained = idle & (residual > (rounding * size).clamp(min=limit))
    row_size = float(size[idle].median())
    return TiedFit(residual, unexplained, max(limit, rounding * row_size), row_size)


def _change(old: Tensor, new: Tensor, decay: float) -> Tensor:
    return (new - decay * old).float().nan_to_num(0, 0, 0)


def _sampled_changes(before: Stored, after: Stored, idle: Tensor, decay: float) -> list[Tensor]:
    """Return the changes of evenly spaced idle rows: of even ones, and of odd ones."""
    rows, chosen = idle.nonzero().flatten(), []
    for parity in range(2):
        own = rows[rows % 2 == parity]
        chosen.append(own[:: max(math.ceil(len(own) / _ROWS_IN_A_FIT), 1)])
    width = after.shape[1]
    samples = [torch.zeros(len(own), width, dtype=torch.float32, device="cpu") for own in chosen]
    for start, old, new in paired_rows(before, after):
        for own, sample in zip(chosen, samples, strict=True):
            inside = (own >= start) & (own < start + len(old))
            sample[inside] = _change(old[own[inside] - start], new[own[inside] - start], decay)
    return samples


def _directions(changes: Tensor) -> Tensor:
    """Return the main directions of these changes, as rows. A large change counts as any other."""
    rank = min(_HIGHEST_RANK, min(changes.shape) // _ELEMENTS_FOR_A_RANK)
    units = torch.nn.functional.normalize(changes, dim=1, eps=torch.finfo(changes.dtype).tiny)
    directions: Tensor = torch.linalg.svd(units, full_matrices=False).Vh
    return directions[:rank]
