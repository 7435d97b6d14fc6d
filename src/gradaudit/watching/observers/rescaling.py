"""Tells hand-written clipping and unscaling from other edits of a gradient."""

from collections.abc import Mapping
from statistics import median
from typing import TypeVar

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.joined_copies import moved_together, read_numbers
from gradaudit.numerics.noise import eps
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.reductions import sample
from gradaudit.tape.flags import select
from gradaudit.tape.memory.handles import StoredTensor

K = TypeVar("K")


def beyond_rescaling(
    pairs: Mapping[K, tuple[StoredTensor, Tensor]],
) -> tuple[float, dict[K, Tensor]]:
    """Compare gradients as they were and as they are.

    Return the one factor that they all got, and the elements that neither it nor a cut at one
    height explains.
    """
    changed = set(select(pairs, lambda key: pairs[key][0].differs_from(pairs[key][1])))
    if not changed:
        return 1.0, {}
    with_content = select(pairs, lambda key: pairs[key][0].load())
    factors = _factors([pairs[key] for key in with_content if key in changed])
    factors += [1.0] * (len(with_content) - len(factors))
    # Unscaling and hand-written norm clipping multiply all gradients alike.
    shared = 1.0 if 2 * factors.count(1.0) >= len(factors) else median(factors)

    def unexplained(key: K, height: float = 0.0) -> Tensor:
        return _unexplained(pairs[key][0].load(), pairs[key][1], shared, height)

    suspects = select((key for key in pairs if key in changed or shared != 1.0), unexplained)
    if not suspects:
        return shared, {}
    # Hand-written value clipping cuts them all at one height.
    height = max(read_numbers(g.abs().max() for _, g in pairs.values() if g.numel()))
    edited = select(suspects, lambda key: unexplained(key, height))
    return shared, {key: unexplained(key, height) for key in edited}


def _factors(pairs: list[tuple[StoredTensor, Tensor]]) -> list[float]:
    # A sample is a view, which would keep a spilled gradient in memory.
    samples = moved_together(sample(t).clone() for old, new in pairs for t in (old.load(), new))
    return list(map(_factor, pairs, samples[::2], samples[1::2]))


def _factor(pair: tuple[StoredTensor, Tensor], before: Tensor, after: Tensor) -> float:
    """The ratio that most elements share; the smaller ones, since value clipping cuts the large.

    ``before`` and ``after`` are samples of the pair.
    """
    if not before.any():
        produced = pair[0].load()
        before, after = (tensor[produced != 0] for tensor in (produced, pair[1]))
    before, after = Precision.SINGLE.cast(before), Precision.SINGLE.cast(after)
    usable = before != 0
    uncut = usable & (after.abs() < after.abs().max()) & (after != 0)
    usable = uncut if uncut.any() else usable
    return float((after[usable] / before[usable]).real.median())


def _unexplained(produced: Tensor, gradient: Tensor, factor: float, height: float) -> Tensor:
    expected = Precision.SINGLE.cast(produced) * (factor if factor > 0 else 1.0)
    rounding = thresholds.ROUNDINGS_OF_A_SUM * eps(gradient.dtype)
    allowed = rounding * expected.abs() + torch.finfo(gradient.dtype).tiny
    mask = ~((gradient - expected).abs() <= allowed)
    if height and not gradient.is_complex():
        cut = (gradient - expected.clamp(-height, height)).abs() <= allowed
        mask &= ~cut
    return mask
