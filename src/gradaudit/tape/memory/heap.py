"""Keeps glibc's heap from growing by all that passes through it.

A freed tensor's place cannot serve another of the same size until it merges with its neighbours,
since an aligned request asks for a little more. A tape's small records are such neighbours, and
stay. So a spilled tensor would leave a hole as large as itself.
"""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from gradaudit.tape.memory import spare

# Elsewhere libc_ver reads Python's executable, which Windows' app store does not allow.
_HAS_GLIBC = sys.platform == "linux" and platform.libc_ver()[0] == "glibc"
_LIBC = ctypes.CDLL(None) if _HAS_GLIBC else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Left alone, glibc raises the size from which it maps a block from the first to the second.
_FIRST_MAPPED_SIZE, _LAST_MAPPED_SIZE = 2**17, 2**25
_mapping: list[object] = []  # one entry for each recording that wants it


def return_holes() -> None:
    """Their pages go back to the system. Their addresses do not."""
    if _LIBC is not None:
        _LIBC.malloc_trim(0)


@cache
def reuse_freed_pages() -> None:
    """An audit frees and makes many tensors, and glibc would hand their pages back in between.

    It keeps twice the largest mapped block that was ever freed, up to 64 MB. So free one.
    """
    if _LIBC is not None and not spare.address_limits():
        torch.empty(_LAST_MAPPED_SIZE - _FIRST_MAPPED_SIZE, dtype=torch.uint8, device="cpu")


@contextmanager
def without_holes_in_addresses() -> Iterator[None]:
    """Under a limit on addresses, give each tensor a map of its own. That is slower."""
    is_tuned = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM")) for name in os.environ)
    is_tuned = is_tuned or "glibc.malloc" in os.getenv("GLIBC_TUNABLES", "")
    if _LIBC is None or is_tuned or not spare.address_limits():
        yield
        return
    _mapping.append(None)
    _map_from(_FIRST_MAPPED_SIZE)
    try:
        yield
    finally:
        _mapping.pop()
        if not _mapping:
            _map_from(_LAST_MAPPED_SIZE)


def _map_from(size: int) -> None:
    assert _LIBC is not None
    _LIBC.mallopt(_M_MMAP_THRESHOLD, size)
    _LIBC.mallopt(_M_TRIM_THRESHOLD, 2 * size)
