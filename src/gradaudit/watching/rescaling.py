"""Tells clipping and unscaling from other edits of a gradient."""

from collections.abc import Collection, Iterator, Mapping
from statistics import median

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.reductions import sample
from gradaudit.numerics.tensors import same_bits


def beyond_rescaling(
    pairs: Mapping[str, tuple[Tensor, Tensor]], clipped: Collection[str]
) -> Iterator[tuple[str, Tensor]]:
    """For gradients as produced and as they are now: the elements that neither explains."""
    changed = {name for name, pair in pairs.items() if not same_bits(*pair)}
    if not changed:
        return
    factors = {
        name: _factor(*pair) if name in changed else 1.0
        for name, pair in pairs.items()
        if pair[0].any()
    }
    unclipped = [k for name, k in factors.items() if name not in clipped]
    # Unscaling and hand-written norm clipping multiply all gradients alike.
    shared = median(unclipped) if unclipped else 1.0
    shared = 1.0 if 1.0 in unclipped and unclipped.count(1.0) * 2 >= len(unclipped) else shared
    # Value clipping cuts them all at one height.
    height = max((float(g.abs().max()) for _, g in pairs.values() if g.numel()), default=0.0)
    for name, (produced, gradient) in pairs.items():
        factor = factors.get(name, 1.0) if name in clipped else shared
        if name in changed or factor != 1.0:
            yield name, _unexplained(produced, gradient, factor, height)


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
