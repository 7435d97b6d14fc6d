"""Measures whether a kernel is as fine as its dtype. Many accept float64 and compute in float32."""

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps, is_low_precision
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.sampling import Direction, Sample, Sampler
from gradaudit.numerics.tensors import dense

_RESPONSE_STEP = 2.0**-3  # any dtype resolves it, so it shows which outputs follow an input at all
# A step that only a kernel of this width resolves. Then larger steps, each with how well its slope
# must agree: at these, a narrower dtype turns the function into a staircase.
_LINEARITY_64_BITS = (2.0**-30, {2.0**-14: 1e-3, 2.0**-8: 0.05})
_LINEARITY_32_BITS = (2.0**-14, {2.0**-8: 0.05})


def coarser_resolution(
    sampler: Sampler, direction: Direction, precision: Precision, assumed: float, recorded: float
) -> float | None:
    """The epsilon of the next narrower dtype, if the outputs do not resolve the ``assumed`` one.

    ``recorded`` is the epsilon that the user chose. A kernel may be coarser than that only in the
    way that floating point is; a fixed grid is a quantiser, whose derivative is zero.
    """
    if is_low_precision(assumed):
        return None
    from_double = assumed < thresholds.SINGLE_PRECISION_EPS
    coarser = eps(torch.float32 if from_double else torch.bfloat16)
    fine_step, larger = _LINEARITY_64_BITS if from_double else _LINEARITY_32_BITS
    far = sampler.sample(direction, _RESPONSE_STEP, precision)
    fine = sampler.sample(direction, fine_step, precision)
    if far is None or fine is None:
        return None
    responds = _flat([(o.ahead != o.centre) & (o.behind != o.centre) for o in far.outputs])
    sizes = _flat([output.size for output in fine.outputs])
    rounding = thresholds.ROUNDINGS_OF_A_KERNEL * assumed * sizes / fine_step
    linear = torch.ones_like(responds)
    for step, share in larger.items():
        found = sampler.sample(direction, step, precision)
        if found is None:
            return None
        slope = _changes(found) / step
        gap = (_changes(fine) / fine_step - slope).abs()
        linear &= (slope != 0) & (gap <= share * slope.abs() + rounding)
    if _nearly_all(linear[responds]):
        return None
    if coarser > recorded and not _answers_relative_steps(sampler, direction, precision, responds):
        return None
    return coarser


def _answers_relative_steps(
    sampler: Sampler, direction: Direction, precision: Precision, responds: Tensor
) -> bool:
    """Floating point resolves a given share of any number, however small. A grid does not."""
    relative = [
        None if part is None else part.sgn() * dense(tensor).abs()
        for part, tensor in zip(direction, sampler.inputs, strict=True)
    ]
    found = sampler.sample(relative, eps(torch.bfloat16), precision)
    return found is not None and _nearly_all(_changes(found)[responds] != 0)


def _changes(sample: Sample) -> Tensor:
    return _flat([output.change for output in sample.outputs])


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _nearly_all(flags: Tensor) -> bool:
    return int(flags.count_nonzero()) >= thresholds.NEARLY_ALL * flags.numel()
