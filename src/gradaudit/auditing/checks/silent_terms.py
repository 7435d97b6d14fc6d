"""Terms too small to see in the total that still dominate the gradient of some weights."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.blame.cause import Cause
from gradaudit.auditing.saturation import is_saturated_term
from gradaudit.auditing.terms import Term, sum_of_magnitudes
from gradaudit.numerics import thresholds
from gradaudit.numerics.affected_weights import AffectedWeights
from gradaudit.numerics.noise import eps
from gradaudit.numerics.reductions import norm
from gradaudit.report.finding import Severity

_DOMINATED_BY_CHANCE = 0.05  # the share of weights at which any term outweighs the others
_ALONE_BY_CHANCE = 1e-4  # the share at which the others are no more than its rounding

_SUMMARY = "a term too small to see in the total dominates the gradient of {weights}"


def check_silent_terms(analysis: Analysis) -> Iterator[Cause]:
    if len(analysis.terms) < 2:
        return
    total = abs(sum(term.value for term in analysis.terms))
    rounding = eps(next(iter(analysis.tape.seeds)).dtype) / 2
    visible = total * max(thresholds.INVISIBLE_SHARE, rounding)
    faint = [term for term in analysis.terms if term.has_weight and _is_faint(term, visible)]
    for term in faint[: thresholds.MOST_TERMS]:
        affected = _dominated_weights(term, analysis)
        if affected.regions and not is_saturated_term(term, visible, analysis):
            yield Cause(
                "silent-term",
                term.origin,
                _SUMMARY,
                severity=Severity.WARNING,
                evidence=f"the term is {term.value:.1e} in a total of {total:.4g}",
                affected=affected,
                term=term.name,
            )
    if len(faint) > thresholds.MOST_TERMS:
        analysis.unchecked.mark(
            f"silent-term: only {thresholds.MOST_TERMS} of the {len(faint):,} terms that are too "
            "small to see were weighed"
        )


def _is_faint(term: Term, visible: float) -> bool:
    """A mean of centred advantages is about zero, but only because large addends cancel."""
    if abs(term.value) >= visible:
        return False
    return sum(abs(k) * sum_of_magnitudes(part) for part, k in term.parts.items()) < visible


def _dominated_weights(term: Term, analysis: Analysis) -> AffectedWeights:
    affected = AffectedWeights()
    for name, gradient in term.gradients(analysis.black_boxes):
        whole = analysis.tape.weights[name].observed_grad
        if whole is not None and (mask := _dominated(gradient, whole)).any():
            affected.add(name, mask, gradient, norm(gradient * mask))
    return affected


def _dominated(gradient: Tensor, whole: Tensor) -> Tensor:
    own, rest = gradient.abs(), (whole - gradient).abs()
    reached = own.count_nonzero()
    mask = own > thresholds.DOMINANCE * rest
    if mask.count_nonzero() >= _DOMINATED_BY_CHANCE * reached:
        return mask
    # Among many weights, a few get almost nothing from the other terms by chance.
    rounding = thresholds.ROUNDINGS_OF_A_SUM * eps(whole.dtype)
    alone = rest < own * max(rounding, thresholds.INVISIBLE_SHARE)
    if alone.count_nonzero() >= _ALONE_BY_CHANCE * reached:
        return alone
    return torch.zeros_like(mask)
