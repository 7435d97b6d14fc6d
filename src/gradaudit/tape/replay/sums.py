"""Adds up the gradients that a value gets from its consumers."""

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.tensors import is_large_on_host, is_plain


def add_part(parts: list[Tensor], gradient: Tensor, wider: Precision, is_literal: bool) -> None:
    """A long sum can stall or cancel, so it is kept wider. A short one may wait for ``total``."""
    may_wait = is_literal and len(parts) == 2 and _can_be_checked(*parts, gradient)
    if len(parts) >= 2 and not may_wait:
        parts[:] = [_wide_sum(parts, wider)]
    parts.append(gradient)


def total(parts: list[Tensor], wider: Precision) -> Tensor:
    if len(parts) == 3:
        narrow = _sum_unless_cancelled(*parts)
        return _wide_sum(parts, wider) if narrow is None else narrow
    return parts[0] if len(parts) == 1 else _sum(*parts)


def _can_be_checked(*parts: Tensor) -> bool:
    return all(
        part.dtype is torch.float32
        and part.shape == parts[0].shape
        and is_plain(part)
        and is_large_on_host(part)  # elsewhere the check would cost a read
        for part in parts
    )


def _sum_unless_cancelled(first: Tensor, second: Tensor, third: Tensor) -> Tensor | None:
    """In float32 it has autograd's bits, and takes half the time. Most residual layers have one.

    It loses a rounding of the partial sum, which must be small beside every row of the result.
    """
    partial = first + second
    result = partial + third
    largest = partial.abs_().amax(-1)
    typical = torch.abs(result, out=partial).mean(-1)
    is_sound = (largest <= thresholds.ROUNDINGS_OF_A_KERNEL * typical) & typical.isfinite()
    return result if is_sound.all() else None


def _wide_sum(parts: list[Tensor], wider: Precision) -> Tensor:
    result = wider.cast(parts[0])
    for part in parts[1:]:
        result = _sum(result, part)
    return result


def _sum(first: Tensor, second: Tensor) -> Tensor:
    if (
        first.dtype is torch.float64
        and second.dtype is torch.float32
        and first.shape == second.shape
    ):
        return second.double().add_(first)  # torch would make this copy too, and then another
    return first + second
