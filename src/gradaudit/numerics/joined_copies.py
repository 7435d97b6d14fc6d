"""Moves many small tensors between the host and a device in one copy.

A copy either way makes the host wait for all work on the device, however small it is.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from gradaudit.numerics.tensors import bytes_of, is_dense_block, is_plain

HOST = torch.device("cpu")


class Arrival:
    """Tells when the copies that each device has queued so far have reached the host."""

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self._events = []
        for device in devices:
            event = torch.Event(device)
            event.record(torch.accelerator.current_stream(device))
            self._events.append(event)

    def has_happened(self) -> bool:
        return all(event.query() for event in self._events)

    def wait(self) -> None:
        if not self.has_happened():
            for event in self._events:
                event.synchronize()


def moved_together(tensors: Iterable[Tensor], device: torch.device = HOST) -> list[Tensor]:
    """Return the tensors on this device. One that is there already is not copied."""
    given = list(tensors)
    moved = _views_of_joined_copies(given, device, non_blocking=False)
    return [new if new is old else new.clone() for new, old in zip(moved, given, strict=True)]


def sent_to_host(tensors: Iterable[Tensor]) -> tuple[list[Tensor], Arrival]:
    """Start the copy and return at once. Nothing may read the results before their arrival."""
    given = list(tensors)
    on_host = _views_of_joined_copies(given, HOST, non_blocking=True)
    return on_host, Arrival({tensor.device for tensor in given} - {HOST})


def _views_of_joined_copies(
    tensors: list[Tensor], device: torch.device, non_blocking: bool
) -> list[Tensor]:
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
        joined = torch.cat([bytes_of(block) for block in blocks])
        parts = joined.to(device, non_blocking=non_blocking).split([b.nbytes for b in blocks])
        for position, block, part in zip(positions, blocks, parts, strict=True):
            moved[position] = part.view(block.dtype).as_strided(block.shape, block.stride())
    return moved


def read_numbers(scalars: Iterable[Tensor]) -> list[float]:
    """Return the values of tensors of one element, with one wait for each device."""
    return [float(scalar) for scalar in moved_together(scalars)]


def _as_block(tensor: Tensor) -> Tensor:
    if is_dense_block(tensor):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
