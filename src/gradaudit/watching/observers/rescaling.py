"""Tells hand-written clipping and unscaling from other edits of a gradient."""

from collections.abc import Mapping
from statistics import median
from typing import TypeVar

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.reductions import sample
from gradaudit.tape.memory.handles import StoredTensor

K = TypeVar("K")


def beyond_rescaling(
    pairs: Mapping[K, tuple[StoredTensor, Tensor]],
) -> tuple[float, dict[K, Tensor]]:
    """For gradients as they were and as they are: the one factor that they all got, and the
    elements that neither it nor a cut at one height explains.
    """
    changed = {key for key, (produced, gradient) in pairs.items() if not produced.matches(gradient)}
    if not changed:
        return 1.0, {}
    factors = [
        _factor(produced, gradient) if key in changed else 1.0
        for key, (stored, gradient) in pairs.items()
        if (produced := stored.load()).any()
    ]
    # Unscaling and hand-written norm clipping multiply all gradients alike.
    shared = 1.0 if 2 * factors.count(1.0) >= len(factors) else median(factors)
    # Hand-written value clipping cuts them all at one height.
    height = max((float(g.abs().max()) for _, g in pairs.values() if g.numel()), default=0.0)
    masks = (
        (key, _unexplained(stored.load(), gradient, shared, height))
        for key, (stored, gradient) in pairs.items()
        if key in changed or shared != 1.0
    )
    return shared, {key: mask for key, mask in masks if mask.any()}


def _factor(produced: Tensor, gradient: Tensor) -> float:
    """The ratio that most elements share; the smaller ones, since value clipping cuts the large."""
    before, after = (Precision.SINGLE.cast(sample(t)) for t in (produced, gradient))
    if not before.any():
        before, after = (Precision.SINGLE.cast(t[produced != 0]) for t in (produced, gradient))
    usable = before != 0
    uncut = usable & (after.abs() < after.abs().max()) & (after != 0)
    usable = uncut if uncut.any() else usable
    return float((after[usable] / before[usable]).real.median())


def _unexplained(produced: Tensor, gradient: Tensor, factor: float, height: float) -> Tensor:
    expected = Precision.SINGLE.cast(produced) * (factor if factor > 0 else 1.0)
    rounding = thresholds.ROUNDINGS_OF_A_SUM * eps(gradient.dtype)
    allowed = rounding * expected.abs() + torch.finfo(gradient.dtype).tiny
    mask = ~((gradient - expected).abs() <= allowed)
    if height and mask.any() and not gradient.is_complex():
        cut = (gradient - expected.clamp(-height, height)).abs() <= allowed
        mask &= ~cut
    return mask
