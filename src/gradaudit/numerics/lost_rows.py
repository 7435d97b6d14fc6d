"""Rows of a gradient that low precision has lost much of."""

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.reductions import norm_on_device, rows


def lost_rows(error: Tensor, true: Tensor) -> Tensor:
    """A flag for each row: whether the error is a large share of it."""
    size = _row_norms(true)
    typical = norm_on_device(size) / size.count_nonzero().clamp(min=1).sqrt()
    large_error = _row_norms(error) > thresholds.LOST_SHARE * size
    return large_error & (size > thresholds.SMALLEST_ROW_SHARE * typical)


def could_be_lost(error: Tensor, observed: Tensor | None) -> Tensor:
    """The part of ``lost_elements`` that needs no noise floor, as a flag for each row."""
    return lost_rows(error, _true_gradient(error, observed))


def lost_elements(samples: list[Tensor], observed: Tensor | None) -> Tensor | None:
    """The elements in lost rows, given the error at the recorded point and at jittered ones."""
    error, *jittered = samples
    noise = torch.stack([_row_norms(sample - error) for sample in jittered]).mean(0)
    lost = lost_rows(error, _true_gradient(error, observed))
    lost &= _row_norms(error) > thresholds.CLEAR_OF_NOISE * noise
    return (lost[:, None] & (rows(error) != 0)).reshape(error.shape) if lost.any() else None


def _true_gradient(error: Tensor, observed: Tensor | None) -> Tensor:
    return -error if observed is None else observed - error


def _row_norms(tensor: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows(tensor), dim=1)
    return norms
