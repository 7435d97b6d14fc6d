"""Holds the gradient that some ranks step with against the sum of what they delivered."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from gradaudit.distributed.replicas import Copies, Group, Vector, size
from gradaudit.distributed.statement import Statement
from gradaudit.numerics import thresholds


@dataclass(eq=False)
class Sum:
    """One parameter on ranks that step alike. If all is well, ``result = factor * total``."""

    copies: Copies
    group: Group
    result: Vector
    total: Vector
    allowed: float  # what rounding may have done to the total

    @property
    def factor(self) -> float | None:
        """None where the total is lost in its own rounding, or clipping has bent the result."""
        if size(self.total) <= self.allowed or self.is_cut:
            return None
        return float(self.result @ self.total / (self.total @ self.total))

    @property
    def is_cut(self) -> bool:
        return any(self.copies.entries[rank].is_cut for rank in self.group)

    def fits(self, factor: float) -> bool:
        if self.is_cut:
            return True
        return factor > 0 and size(self.result - factor * self.total) <= factor * self.allowed

    def describe(self, factor: float) -> str:
        off = size(self.result - factor * self.total) / (factor * size(self.total) or 1.0)
        return f"that of {self.copies.name} is off by {off:.2g} times its norm"


def sum_of(
    copies: Copies, group: Group, statements: Mapping[int, Statement], after_edits: bool
) -> Sum:
    """Return the job's gradient that is held against what the ranks delivered.

    Without edits, what backward left is exact, and the rest is each rank's own business.
    """
    entries = [copies.entries[rank] for rank in group]
    result = copies.after[group[0]]
    if after_edits:
        known = entries[0].clipped_by / statements[group[0]].loss_scale
        result = copies.final[group[0]] / (known or 1.0)
    total = np.sum([copies.delivered[rank] for rank in group], axis=0)
    allowed = sum(copies.tolerance * entry.gross + entry.underflow for entry in entries)
    return Sum(copies, group, result, total, allowed)


def usual_factor(sums: list[Sum]) -> float:
    """Return the factor that most parameters share, or else that of an average."""
    factors = [each.factor for each in sums if each.factor is not None and each.fits(each.factor)]
    return median_low(factors) if factors else 1 / len(sums[0].group)


def weigh_ranks(sums: list[Sum]) -> bool:
    """Use positive weights for the ranks if those explain all, as a count of tokens would."""
    group, usable = sums[0].group, [each for each in sums if each.factor is not None]
    equations = len(usable) * thresholds.SKETCH_SIZE
    if len(group) < 2 or equations < thresholds.DOMINANCE * len(group):
        return False
    parts = {each: np.array([each.copies.delivered[rank] for rank in group]).T for each in sums}
    matrix = np.concatenate([parts[each] / each.allowed for each in usable])
    results = np.concatenate([each.result / each.allowed for each in usable])
    weights = np.linalg.lstsq(matrix, results, rcond=None)[0]
    if weights.min() <= thresholds.RANKS_AGREE_WITHIN * weights.max():
        return False
    if any(size(s.result - parts[s] @ weights) > weights.max() * s.allowed for s in usable):
        return False
    for each in sums:
        each.total = parts[each] @ weights / weights.max()
    return True
