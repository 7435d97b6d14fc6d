"""How much memory a watch may take."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

from gradaudit.numerics import thresholds
from gradaudit.report.errors import UsageError

_KILO, _KIBI = 1000, 1024


def parse_size(size: object) -> int | None:
    """Bytes, from a number or from text such as "4GB" or "512 MiB"."""
    if size is None:
        return None
    match = re.fullmatch(r"(\d[\d.e+]*)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    with suppress(ValueError, OverflowError):
        if match:
            unit = (_KIBI if match[3] else _KILO) ** (" kmgt".index(match[2] or " "))
            if (count := int(float(match[1]) * unit)) > 0:
                return count
    raise UsageError(f'max_memory must be a number of bytes or a size such as "4GB", not {size!r}')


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
