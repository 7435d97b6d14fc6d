"""Holds the step against the derivative of the job's loss, where ranks depend on each other.

Each rank has derived ``true``, the gradient of the sum of all ranks' losses at its own copy of a
parameter. Summed over the copies, that must be the step's gradient times one share for all
parameters: one over the number of ranks for the mean loss, or one for their sum.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import median_low

import numpy as np

from gradaudit.distributed.replicas import Group, Vector, size, vector
from gradaudit.distributed.statement import Problem, ProblemKind, Statement
from gradaudit.distributed.sums import Sum
from gradaudit.numerics import thresholds


class _Claim:
    def __init__(self, each: Sum, group: Group, factor: float) -> None:
        entries = [each.copies.entries[rank] for rank in group]
        self.applied: Vector = factor * np.sum([vector(e.audited) for e in entries], axis=0)
        self.true: Vector = np.sum([vector(e.true) for e in entries], axis=0)
        self.is_scaled = any(entry.is_scaled for entry in entries)
        self._rounding = factor * each.allowed * len(group) / len(each.group)
        self._noise = thresholds.TENSOR_MARGIN * sum(entry.noise for entry in entries)

    @property
    def share(self) -> float | None:
        if size(self.true) <= self._noise or not size(self.true):
            return None
        return float(self.applied @ self.true / (self.true @ self.true))

    def holds(self, share: float) -> bool:
        return size(self.applied - share * self.true) <= self._rounding + share * self._noise


def against_the_derivative(
    factors: Mapping[Sum, float], statements: Mapping[int, Statement], is_rescaled: bool
) -> Iterator[tuple[Group, Problem]]:
    """``is_rescaled`` says that the factors may hold one by hand, such as that of a clipping."""
    claims = {each: _Claim(each, each.group, factor) for each, factor in factors.items()}
    shares = _right_shares(factors, statements)
    # A factor in backward must not pass for one of the loop's.
    plain = (claim for claim in claims.values() if not claim.is_scaled)
    measured = [share for claim in plain if (share := claim.share) is not None]
    if is_rescaled and measured and not _are_plain_sums_or_means(factors):
        shares = [median_low(measured)]
    share = max(shares, key=lambda share: sum(claim.holds(share) for claim in claims.values()))
    for each, claim in claims.items():
        if claim.holds(share) or _holds_for_each_alone(each, factors[each], share):
            continue
        name, own = each.copies.name, claim.share
        if own is not None and own > 0 and claim.holds(own):
            evidence = f"that of {name} is {own / share:.3g} times the derivative"
        else:
            off = size(claim.applied - share * claim.true) / (share * size(claim.true) or 1.0)
            evidence = f"that of {name} is off by {off:.2g} times the derivative's norm"
        ratio = share / (
            factors[each] * (1 if each.group in each.copies.reduced else len(each.group))
        )
        yield (
            each.group,
            Problem(ProblemKind.NOT_THE_DERIVATIVE, [name], evidence, right_ratio=ratio),
        )


def _holds_for_each_alone(each: Sum, factor: float, share: float) -> bool:
    """Return whether each rank's gradient is right, taken as that of a parameter of its own.

    Shards get equal gradients too, as when each rank adds a bias of its own before a sum.
    """
    if each.group in each.copies.reduced or each.copies.declared:
        return False
    alone = (_Claim(each, (rank,), factor * len(each.group)) for rank in each.group)
    return all(claim.holds(share) for claim in alone)


def _right_shares(factors: Mapping[Sum, float], statements: Mapping[int, Statement]) -> list[float]:
    """Return the factors by which a right gradient may differ from the sum, the mean's first.

    A sum is right only among ranks whose gradients the loop sums.
    """
    ranks = len(statements)
    with_one_loss = max(Counter(statement.loss for statement in statements.values()).values())
    reduced = [factor for each, factor in factors.items() if each.group in each.copies.reduced]
    averaged_over = {max(round(1 / factor), 1) for factor in reduced}
    counts = {ranks} | {count * with_one_loss for count in averaged_over or {1}}
    counts |= averaged_over & {1}
    shares = [1 / count for count in sorted(counts, reverse=True) if count <= ranks]
    # A loop may make up for a gather without gradients by multiplying its loss by the ranks.
    multipliers = next(iter(statements.values())).multipliers
    made_up_for = [m for m in multipliers if m == round(m) and 1 < m <= ranks]
    return shares + [share / multiplier for share in shares for multiplier in made_up_for]


def _are_plain_sums_or_means(factors: Mapping[Sum, float]) -> bool:
    def is_plain(each: Sum, factor: float) -> bool:
        return any(abs(factor * n - 1) <= each.copies.tolerance for n in (1, len(each.group)))

    plain = sum(is_plain(each, factor) for each, factor in factors.items())
    return plain > thresholds.MAJORITY * len(factors)
