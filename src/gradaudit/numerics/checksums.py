"""A few numbers that stand in for a copy of a tensor, to tell later whether it has changed."""

from collections.abc import Iterable
from functools import lru_cache

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.joined_copies import moved_together
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.tensors import held_tensors, is_plain

_WIDTHS_REMEMBERED = 16  # of rows, each with its checksum's multipliers; a model has a handful


def row_checksums(tensor: Tensor) -> Tensor:
    """For each slice of the first dimension, a seeded random projection of its bits.

    A plain sum or XOR of the bits would miss an even number of flipped signs. Integers make the
    result the same on any device and in any order of summation. It stays on the tensor's device.
    """
    count = len(tensor) if tensor.dim() > 1 else 1
    if held := held_tensors(tensor):  # which of its rows they stand for is not known
        sums = [row_checksums(p).sum(dtype=torch.int32).to(tensor.device) for p in held.values()]
        return torch.stack(sums).sum(dtype=torch.int32).repeat(count)
    if not is_plain(tensor) or not tensor.numel():
        return torch.zeros(count, dtype=torch.int32, device="cpu")
    table = tensor.resolve_conj().resolve_neg().flatten().contiguous()
    table = table.view(torch.uint8 if table.itemsize == 1 else torch.int16).view(count, -1)
    multipliers = _multipliers(table.shape[1], table.device)
    rows_at_once = max(thresholds.CHECKSUM_CHUNK // table.shape[1], 1)
    parts = table.split(rows_at_once) if count > rows_at_once else [table]
    sums = [part.int().mul_(multipliers).sum(1, dtype=torch.int32) for part in parts]
    return torch.cat(sums) if len(sums) > 1 else sums[0]


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Return one number for each tensor, with one wait for each device."""
    shapes, rows = [], []
    for tensor in tensors:
        shapes.append(tuple(tensor.shape))
        rows.append(row_checksums(tensor))
    pairs = zip(shapes, moved_together(rows), strict=True)
    return [hash((shape, sums.numpy().tobytes())) for shape, sums in pairs]


@lru_cache(maxsize=_WIDTHS_REMEMBERED)
def _multipliers(width: int, device: torch.device) -> Tensor:
    """Odd, so that no change of a single word is lost when the sum wraps around."""
    return draw(torch.empty(width, dtype=torch.uint8, device=device), seed=0).view(torch.int32) | 1
