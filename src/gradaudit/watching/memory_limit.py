"""How much memory a watch may take."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

from gradaudit.numerics import thresholds

_KIBI = 1024


def default_limit(devices: Iterable[torch.device]) -> int:
    """A third of what is free: the analysis needs room beside the tape."""
    gpus = {device for device in devices if device.type == "cuda"}
    free = [
        torch.cuda.mem_get_info(gpu)[0]
        + torch.cuda.memory_reserved(gpu)
        - torch.cuda.memory_allocated(gpu)
        for gpu in gpus
    ]
    return (min(free) if free else _free_host_memory()) // thresholds.FREE_MEMORY_PARTS


def _free_host_memory() -> int:
    with suppress(OSError, StopIteration):
        lines = Path("/proc/meminfo").read_text().splitlines()
        return _KIBI * int(next(line for line in lines if "MemAvailable" in line).split()[1])
    with suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    return thresholds.UNKNOWN_HOST_MEMORY
