"""Moves many small tensors between the host and a device in one copy.

A copy either way makes the host wait for all work on the device, however small it is.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from gradaudit.numerics.tensors import bytes_of, is_dense_block, is_plain

HOST = torch.device("cpu")


def moved_together(tensors: Iterable[Tensor], device: torch.device = HOST) -> list[Tensor]:
    """Return the tensors on this device. One that is there already is not copied."""
    moved = list(tensors)
    by_source: dict[torch.device, list[int]] = {}
    for position, tensor in enumerate(moved):
        if tensor.device == device:
            continue
        if is_plain(tensor) and tensor.numel():
            moved[position] = _as_block(tensor)
            by_source.setdefault(tensor.device, []).append(position)
        else:
            moved[position] = tensor.to(device)
    for positions in by_source.values():
        positions.sort(key=lambda position: -moved[position].itemsize)  # so that each is aligned
        blocks = [moved[position] for position in positions]
        joined = torch.cat([bytes_of(block) for block in blocks]).to(device)
        parts = joined.split([block.nbytes for block in blocks])
        for position, block, part in zip(positions, blocks, parts, strict=True):
            moved[position] = part.view(block.dtype).as_strided(block.shape, block.stride()).clone()
    return moved


def read_numbers(scalars: Iterable[Tensor]) -> list[float]:
    """Return the values of tensors of one element, with one wait for each device."""
    return [float(scalar) for scalar in moved_together(scalars)]


def _as_block(tensor: Tensor) -> Tensor:
    if is_dense_block(tensor):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
