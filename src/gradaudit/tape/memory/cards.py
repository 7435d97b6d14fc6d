"""Reads how much of an accelerator's memory is in use. It never changes the device's statistics."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    """An accelerator's memory in bytes, as this process has it."""

    size: int  # the most that its tensors may take
    used: int
    peak: int  # since the run last reset it, which may be a moment ago
    shares_the_host: bool = False


def read_card(device: torch.device) -> Card | None:
    """Return None for a device that does not tell."""
    if device.type in ("cpu", "meta"):
        return None
    readers: tuple[Callable[[Any, torch.device], Card], ...] = (_any_accelerator, _as_cuda_does)
    for read in (_metal,) if device.type == "mps" else readers:
        # torch.accelerator raises for an allocator that does not have its interface.
        with suppress(AttributeError, RuntimeError, KeyError):
            return read(torch.get_device_module(device), device)
    return None


def _any_accelerator(module: Any, device: torch.device) -> Card:
    free, total = torch.accelerator.get_memory_info(device)
    statistics = torch.accelerator.memory_stats(device)
    size = min(free + statistics["reserved_bytes.all.current"], _allowed(module, device, total))
    used, peak = (statistics[f"allocated_bytes.all.{name}"] for name in ("current", "peak"))
    return Card(size, used, peak)


def _as_cuda_does(module: Any, device: torch.device) -> Card:
    """Most backends have these functions in their own module, as ``torch.cuda`` has."""
    free, total = module.mem_get_info(device)
    size = min(free + module.memory_reserved(device), _allowed(module, device, total))
    return Card(size, module.memory_allocated(device), module.max_memory_allocated(device))


def _metal(module: Any, device: torch.device) -> Card:
    """MPS keeps no peak, and older versions of ``torch.accelerator`` cannot read it."""
    used = module.current_allocated_memory()
    size = _allowed(module, device, module.recommended_max_memory())
    return Card(size, used, used, shares_the_host=True)


def _allowed(module: Any, device: torch.device, total: int) -> int:
    """``torch.accelerator`` does not know of ``set_per_process_memory_fraction``."""
    with suppress(AttributeError, RuntimeError):
        return int(total * module.get_per_process_memory_fraction(device))
    return total
