"""Sums and norms that survive NaN, overflow and low precision."""

import math

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.tensors import dense, is_large_on_host, is_plain, stored_entries


def finite(tensor: Tensor) -> Tensor:
    """The tensor with zero for whatever is not a number."""
    if tensor.is_floating_point() and is_plain(tensor) and not is_large_on_host(tensor):
        return tensor.nan_to_num(0, 0, 0)  # which needs no read
    return tensor if tensor.sum().isfinite() else torch.where(tensor.isfinite(), tensor, 0)


def norm(tensor: Tensor | None) -> float:
    """The 2-norm, safe from underflow and overflow."""
    return 0.0 if tensor is None else math.prod(map(float, _factors_of_norm(tensor)))


def norm_on_device(tensor: Tensor) -> Tensor:
    """The same norm as a tensor, so that the host need not wait for it."""
    return torch.mul(*_factors_of_norm(tensor))


def _factors_of_norm(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the largest magnitude, and the norm in units of that."""
    magnitude = Precision.SINGLE.cast(dense(tensor)).abs()
    largest = magnitude.max() if tensor.numel() else magnitude.sum()
    return largest, (magnitude / largest).norm().nan_to_num(1.0)  # NaN if that is 0 or not finite


def rms(tensor: Tensor) -> float:
    """The root mean square; 0 if it is not finite."""
    return float(rms_on_device(tensor))


def rms_on_device(tensor: Tensor) -> Tensor:
    size: Tensor = torch.linalg.vector_norm(Precision.SINGLE.cast(tensor))
    return size.nan_to_num(0, 0, 0) / math.sqrt(max(tensor.numel(), 1))


def moved_by_a_share(
    tensor: Tensor, direction: Tensor, share: float, out: Tensor | None = None
) -> Tensor:
    """Of its root mean square, or of a least scale. It is dense, and takes no read."""
    entries, least = Precision.SINGLE.cast(stored_entries(tensor)), thresholds.SMALLEST_WEIGHT_SCALE
    root = math.sqrt(max(entries.numel(), 1))
    size = torch.linalg.vector_norm(entries).nan_to_num_(0, 0, 0).clamp_(min=least * root)
    start = entries if entries is tensor else Precision.SINGLE.cast(dense(tensor))
    if is_large_on_host(tensor):
        return torch.add(start, direction, alpha=share / root * float(size), out=out)
    return torch.addcmul(start, direction, size, value=share / root, out=out)


def dot(first: Tensor, second: Tensor) -> Tensor:
    """The terms of a real inner product, in double precision."""
    first, second = Precision.DOUBLE.cast(dense(first)), Precision.DOUBLE.cast(dense(second))
    return finite((first.conj() * second).real)


def rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)


def is_non_finite(gradient: Tensor | None) -> bool:
    return gradient is not None and not gradient.sum().isfinite() and not gradient.isfinite().all()


def mostly(flags: Tensor) -> bool:
    """Whether most of these are true."""
    return int(flags.count_nonzero()) > thresholds.MAJORITY * flags.numel()


def sample(tensor: Tensor) -> Tensor:
    """Evenly spaced elements: all of a small tensor, and a fixed number of a large one."""
    return tensor.flatten()[:: tensor.numel() // thresholds.SAMPLED_ELEMENTS + 1]
