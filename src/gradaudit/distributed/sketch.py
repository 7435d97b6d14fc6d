"""A few random projections that stand for a tensor. They are linear, and the same on every rank.

A part is projected where it lies in the whole, so the sketches of shards add up to the whole's.
"""

import math

import torch
from torch import Tensor

from gradaudit.live.tracked import local
from gradaudit.numerics import thresholds
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.reductions import sample
from gradaudit.numerics.tensors import dense
from gradaudit.torch_api import distributed


def sketch(part: Tensor, offsets: tuple[int, ...], whole_shape: tuple[int, ...]) -> Tensor:
    """Project a part at random, to about the same norm, on the host and in float64."""
    size, part = thresholds.SKETCH_SIZE, dense(part)
    total = torch.zeros(size, dtype=torch.float64, device="cpu")
    if part.is_complex():
        part = torch.view_as_real(part.resolve_conj())
        offsets, whole_shape = (*offsets, 0), (*whole_shape, 2)
    while part.dim() < 2:
        part, offsets, whole_shape = part[..., None], (*offsets, 0), (*whole_shape, 1)
    if not part.numel():
        return total
    signs = [
        _signs(length, dimension, part.device)[start : start + own]
        for dimension, (start, own, length) in enumerate(
            zip(offsets, part.shape, whole_shape, strict=True)
        )
    ]
    rows_at_once = thresholds.CHECKSUM_CHUNK // part[0].numel() + 1
    for rows, row_signs in zip(part.split(rows_at_once), signs[0].split(rows_at_once), strict=True):
        wide = Precision.DOUBLE.cast(rows)
        projected = wide @ signs[-1].to(wide.dtype)
        for inner_signs in (*reversed(signs[1:-1]), row_signs):
            projected = (projected * inner_signs).sum(-2)
        total += projected.cpu()
    return total / math.sqrt(size)


def sketch_of(tensor: Tensor, rank: int) -> tuple[Tensor, distributed.Part]:
    part = distributed.part_of(tensor, rank)
    return part.share * sketch(local(tensor), part.offsets, tensor.shape), part


def narrowest_dtype(gradient: Tensor) -> set[torch.dtype]:
    """Find the narrow dtype that a gradient still fits, as after a compressed all-reduce."""
    some = sample(gradient)
    if some.is_complex() or not some.any():
        return set()
    # Dividing by a number of ranks that is no power of two would hide it, so DDP divides first.
    narrow = (
        d for d in (torch.bfloat16, torch.float16) if (some.to(d).to(some.dtype) == some).all()
    )
    return {next(narrow, gradient.dtype)}


def _signs(length: int, dimension: int, device: torch.device) -> Tensor:
    shape = torch.empty((), device=device).expand(length, thresholds.SKETCH_SIZE)
    return draw(shape, dimension, away_from_zero=True).sign()
