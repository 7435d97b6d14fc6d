"""A few numbers that stand in for a copy of a tensor, to tell later whether it has changed."""

from functools import lru_cache

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.tensors import held_tensors, is_plain


def row_checksums(tensor: Tensor) -> Tensor:
    """For each slice of the first dimension, a seeded random projection of its bits.

    A plain sum or XOR of the bits would miss an even number of flipped signs. Integers make the
    result the same on any device and in any order of summation.
    """
    count = len(tensor) if tensor.dim() > 1 else 1
    if held := held_tensors(tensor):  # which of its rows they stand for is not known
        sums = [row_checksums(part).sum(dtype=torch.int32) for part in held.values()]
        return torch.stack(sums).sum(dtype=torch.int32).repeat(count)
    if not is_plain(tensor) or not tensor.numel():
        return torch.zeros(count, dtype=torch.int32, device="cpu")
    table = tensor.resolve_conj().resolve_neg().flatten().contiguous()
    table = table.view(torch.uint8 if table.itemsize == 1 else torch.int16).view(count, -1)
    multipliers = _multipliers(table.shape[1], table.device)
    rows_at_once = max(thresholds.CHECKSUM_CHUNK // table.shape[1], 1)
    parts = table.split(rows_at_once) if count > rows_at_once else [table]
    sums = [part.int().mul_(multipliers).sum(1, dtype=torch.int32) for part in parts]
    return (torch.cat(sums) if len(sums) > 1 else sums[0]).cpu()


def checksum(tensor: Tensor) -> int:
    return hash((tuple(tensor.shape), row_checksums(tensor).numpy().tobytes()))


@lru_cache(maxsize=thresholds.WIDTHS_REMEMBERED)
def _multipliers(width: int, device: torch.device) -> Tensor:
    """Odd, so that no change of a single word is lost when the sum wraps around."""
    return draw(torch.empty(width, dtype=torch.uint8, device=device), seed=0).view(torch.int32) | 1
