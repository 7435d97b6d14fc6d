"""How much more memory this process can take without harm to its own run or to other ranks."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from gradaudit.tape.memory.cards import read_card
from gradaudit.torch_api import distributed

_UNKNOWN_HOST_MEMORY = 8 * 2**30  # a small laptop's

_KIBI = 1024
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# The number of ranks on this host, as torchrun, Open MPI, MPICH and Slurm give it.
_RANKS_ON_HOST = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_NTASKS_PER_NODE",
)


class Room(NamedTuple):
    """Under one limit."""

    free: int
    below_peak: int  # what the process has used before and freed, and so will want again


def free_memory(device: torch.device) -> int:
    """What can be allocated at this moment."""
    return min(room.free for room in _rooms(device))


def spare_memory(device: torch.device) -> int:
    """What is still free when the run is back at its peak."""
    return min(room.free - room.below_peak for room in _rooms(device))


def resident_memory() -> int:
    return _sizes(_PROC / "self/status").get("VmRSS", 0)


def ranks_on_host() -> int:
    counts = [int(text) for name in _RANKS_ON_HOST if (text := os.getenv(name, "")).isdigit()]
    if not counts and distributed.is_initialized():
        # Spawned without a launcher: at most one for each accelerator, if there are any.
        ranks = torch.distributed.get_world_size()
        return min(ranks, torch.accelerator.device_count() or ranks)
    return max([*counts, 1])


def free_physical_memory() -> int:
    """This rank's share of what the host, and every cgroup around the process, has left."""
    available = _sizes(_PROC / "meminfo").get("MemAvailable") or _half_of_the_host()
    return min([available, *_free_in_cgroups()]) // ranks_on_host()


def address_limits() -> dict[str, int]:
    """Those of ``ulimit -v`` and ``ulimit -d``, each by the field that shows how much is used."""
    if sys.platform != "linux":
        return {}
    import resource

    kinds = {"VmSize": resource.RLIMIT_AS, "VmData": resource.RLIMIT_DATA}
    limits = {field: resource.getrlimit(kind)[0] for field, kind in kinds.items()}
    return {field: limit for field, limit in limits.items() if limit != resource.RLIM_INFINITY}


def _rooms(device: torch.device) -> Iterator[Room]:
    if (card := read_card(device)) is not None:
        yield Room(card.size - card.used, card.peak - card.used)
        if card.shares_the_host:
            yield Room(free_physical_memory(), 0)
        return
    status = _sizes(_PROC / "self/status")
    yield Room(free_physical_memory(), status.get("VmHWM", 0) - status.get("VmRSS", 0))
    below_peak = status.get("VmPeak", 0) - status.get("VmSize", 0)
    for field, limit in address_limits().items():
        yield Room(limit - status.get(field, 0), below_peak)


def _free_in_cgroups() -> Iterator[int]:
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # version 2
            root, limit, usage, prefix = _CGROUPS, "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            root, prefix = _CGROUPS / "memory", "total_"
            limit, usage = "memory.limit_in_bytes", "memory.usage_in_bytes"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (root / part for part in (own, *own.parents)):
            most, used = (_text(folder / name).strip() for name in (limit, usage))
            if most.isdigit() and used.isdigit():
                # Cached files count as used, and are dropped before anything is killed.
                sizes = _sizes(folder / "memory.stat")
                cached = sum(sizes.get(prefix + key, 0) for key in ("active_file", "inactive_file"))
                yield int(most) - int(used) + cached


def _half_of_the_host() -> int:
    with suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    return _UNKNOWN_HOST_MEMORY


def _sizes(path: Path) -> dict[str, int]:
    """In bytes, from lines such as ``VmRSS: 12 kB`` or ``active_file 4096``."""
    return {
        words[0].rstrip(":"): int(words[1]) * (_KIBI if words[-1] == "kB" else 1)
        for words in map(str.split, _text(path).splitlines())
        if len(words) > 1 and words[1].isdigit()
    }


def _text(path: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def is_kept_in_memory(folder: str) -> bool:
    """Whether files there take memory, as they do in a tmpfs."""
    mounts = [line for line in _text(_PROC / "self/mountinfo").splitlines() if " - tmpfs " in line]
    device = Path(folder).stat().st_dev
    return any(line.split()[2] == f"{os.major(device)}:{os.minor(device)}" for line in mounts)
