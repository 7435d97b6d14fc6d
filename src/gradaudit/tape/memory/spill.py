"""A temporary file for the tensors that do not fit in memory.

They derive from training data. So the file has no name, and goes with the process however that
ends. It is read and written, not mapped: a map would take address space and count as resident.
"""

import os
import shutil
import tempfile
import threading
import weakref
from collections import defaultdict
from contextlib import suppress
from typing import IO

import torch
from torch import Tensor

from gradaudit.numerics.tensors import memory_of
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.memory import spare

_SPILLED_SHARE_OF_DISK = 0.5  # of its free space


class DiskFullError(UncheckedError):
    def __init__(self, why: object) -> None:
        super().__init__(
            f"what did not fit in memory: it cannot be written to the temporary folder ({why}); "
            "raise max_memory, or set TMPDIR to a disk with room"
        )


class SpillFile:
    """It lives as long as any of its extents does."""

    def __init__(self) -> None:
        try:
            folder = tempfile.gettempdir()
            self._room = _room_in(folder)
            self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        except OSError as error:
            raise DiskFullError(error.strerror) from error
        self._end = 0
        self._gaps: defaultdict[int, list[int]] = defaultdict(list)  # their offsets, by size
        self._lock = threading.Lock()  # each device's backward runs on a thread of its own
        weakref.finalize(self, _close, self._file, os.getpid()).atexit = False

    @property
    def size(self) -> int:
        return self._end

    def write(self, data: Tensor) -> "Extent":
        """``data`` holds bytes on the host."""
        memory = memory_of(data)
        with self._lock:
            extent = Extent(self, self._place_for(len(memory)), len(memory))
            try:
                self._file.seek(extent.offset)
                while memory:
                    memory = memory[self._file.write(memory) :]
            except OSError as error:
                raise DiskFullError(error.strerror) from error
        return extent

    def read(self, offset: int, size: int) -> Tensor:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        memory = memory_of(data)
        with self._lock:
            self._file.seek(offset)
            while memory:
                if not (count := self._file.readinto(memory)):
                    raise OSError("the temporary file has been cut short")
                memory = memory[count:]
        return data

    def give_back(self, offset: int, size: int) -> None:
        self._gaps[size].append(offset)  # a model has few sizes, so gaps are soon filled

    def _place_for(self, size: int) -> int:
        if self._gaps[size]:
            return self._gaps[size].pop()
        if self._end + size > self._room:
            raise DiskFullError("the rest of its space is left to the run")
        self._end += size
        return self._end - size


class Extent:
    """One tensor's bytes in the file."""

    __slots__ = ("_file", "_size", "offset")

    def __init__(self, file: SpillFile, offset: int, size: int) -> None:
        self._file, self.offset, self._size = file, offset, size

    def read(self, start: int, stop: int) -> Tensor:
        return self._file.read(self.offset + start, stop - start)

    def __del__(self) -> None:
        self._file.give_back(self.offset, self._size)


def _room_in(folder: str) -> int:
    """A checkpoint may have to be saved to the same disk."""
    room = shutil.disk_usage(folder).free // spare.ranks_on_host()
    if spare.is_kept_in_memory(folder):
        room = min(room, spare.free_physical_memory())
    return int(_SPILLED_SHARE_OF_DISK * room)


def _close(file: IO[bytes], owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            file.truncate(0)  # a forked data loader holds the file open, and would hold its space
    file.close()
