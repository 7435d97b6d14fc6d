"""Decides how much of what gradaudit keeps may stay in memory, and spills the oldest."""

import math
import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.tensors import copy_of, has_overlaps, is_dense_block, is_plain
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.memory import heap, spare
from gradaudit.tape.memory.handles import Parked, SpillableTensor, StoredTensor
from gradaudit.tape.memory.spill import DiskFullError, SpillFile


@dataclass
class _Resident:
    """What is kept on one device."""

    handles: OrderedDict[int, weakref.ref[SpillableTensor]] = field(default_factory=OrderedDict)
    bytes: int = 0
    largest: int = 0  # of all that were ever kept
    capacity: int = 0
    until_measured: int = 0  # the bytes that may come before the capacity is worked out again


class MemoryBudget:
    """One for each audit or watch. ``limit`` holds on each device, and on the host."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.reserved: dict[torch.device, int] = {}  # for what the run has yet to allocate
        self._resident: dict[torch.device, _Resident] = {}
        self._file: weakref.ref[SpillFile] | None = None
        self._least_in_use = 0  # of the host's memory, since the heap's holes were last returned
        self._lock = threading.RLock()  # each device's backward runs on a thread of its own

    @property
    def is_spilling(self) -> bool:
        return self._open_file() is not None

    def copy(self, tensor: Tensor) -> StoredTensor:
        """Keep the tensor's present contents."""
        if tensor.requires_grad:
            tensor = tensor.detach()
        size = tensor.numel() * tensor.element_size()
        if not is_plain(tensor):
            return StoredTensor(copy_of(tensor))
        if size < thresholds.SMALLEST_SPILLED_BYTES:
            return StoredTensor(tensor.clone())
        if not is_dense_block(tensor):
            return self.keep(tensor.clone())
        with self._lock:
            if self._make_room(tensor.device, size):
                return self._count(SpillableTensor(tensor.clone(), self))
            handle = SpillableTensor(tensor, self)
            handle.spill(was_borrowed=True)  # straight from the user's memory
            return handle

    def keep(self, tensor: Tensor) -> StoredTensor:
        """Take over a tensor that nothing will write to."""
        if tensor.numel() * tensor.element_size() < thresholds.SMALLEST_SPILLED_BYTES:
            return StoredTensor(tensor)
        if not is_dense_block(tensor):
            if not is_plain(tensor) or has_overlaps(tensor):
                return StoredTensor(tensor)
            tensor = tensor.resolve_conj().resolve_neg().contiguous()
        with self._lock:
            has_room = self._make_room(tensor.device, tensor.nbytes)
            handle = SpillableTensor(tensor, self)
            if has_room:
                return self._count(handle)
            handle.spill()
            return handle

    def has_room_for(self, tensor: Tensor) -> bool:
        """Whether it could be kept without pushing out another."""
        resident = self._resident.get(tensor.device)
        return resident is None or resident.bytes + 2 * tensor.nbytes <= resident.capacity

    def most_records(self) -> int:
        """A tape's own records cannot be spilled, so a forward that never ends must be cut off."""
        allowed = max(self.limit or thresholds.USUAL_HOST_BUDGET, thresholds.LEAST_FOR_RECORDS)
        return allowed // thresholds.BYTES_OF_A_RECORD

    def most_elements_in_doubt(self) -> int:
        """How much of the analysis may wait for one read from the device."""
        least = min((r.capacity for r in self._resident.values()), default=self.limit or math.inf)
        low, high = thresholds.ELEMENTS_IN_DOUBT
        return int(min(max(least / thresholds.BYTES_FOR_AN_ELEMENT_IN_DOUBT, low), high))

    def spill_all(self) -> None:
        with self._lock:
            # The host last, since the others spill to it.
            for device in sorted(self._resident, key=lambda device: device.type == "cpu"):
                self._spill_down_to(self._resident[device], 0)
                self._resident[device].until_measured = 0
            self.return_holes()

    def return_holes(self) -> None:
        heap.return_holes()
        self._least_in_use = spare.resident_memory()

    def require_room_to_work(self, beyond_the_usual: int = 0) -> None:
        """Where the host runs out, a process may be killed instead of getting an exception."""
        host = torch.device("cpu")
        largest = self._resident[host].largest if host in self._resident else 0
        needed = thresholds.TENSORS_AT_WORK * largest + beyond_the_usual
        if needed > thresholds.BYTES_BETWEEN_MEASUREMENTS and needed > spare.free_memory(host):
            self.spill_all()
            if needed > spare.free_memory(host):
                raise UncheckedError("a recorded loss: too little memory is free to analyse it")

    def park(self, data: Tensor) -> Parked:
        if data.device.type != "cpu":
            with self._lock:
                has_room = self._make_room(torch.device("cpu"), data.nbytes)
                data = data.cpu()
                if has_room:
                    return self._count(SpillableTensor(data, self))
        file = self._open_file()
        if file is None:
            file = SpillFile()
            self._file = weakref.ref(file)
        return file.write(data)

    def readmit(self, handle: SpillableTensor) -> bool:
        """Whether a tensor that has been loaded may stay. Loading must work on a full disk too."""
        with self._lock:
            try:
                has_room = self._make_room(handle.device, handle.nbytes)
            except DiskFullError:
                return False
            if has_room:
                self._count(handle)
            return has_room

    def forget(self, handle: SpillableTensor) -> None:
        with self._lock:
            resident = self._resident[handle.device]
            if resident.handles.pop(id(handle), None) is not None:
                resident.bytes -= handle.nbytes

    def _count(self, handle: SpillableTensor) -> SpillableTensor:
        resident = self._resident[handle.device]
        resident.handles[id(handle)] = weakref.ref(handle)
        resident.bytes += handle.nbytes
        return handle

    def _make_room(self, device: torch.device, size: int) -> bool:
        """False for a tensor so large that it would push out most of the others."""
        resident = self._resident.get(device)
        if resident is None:
            resident = self._resident[device] = self._before_any_measurement()
        resident.largest = max(resident.largest, size)
        resident.until_measured -= size
        if resident.until_measured < 0:
            if device.type == "cpu":
                self._return_holes_if_grown(resident.capacity)
            resident.capacity = self._capacity(device, resident.largest)
            often = resident.capacity // thresholds.MEASUREMENTS_PER_CAPACITY
            resident.until_measured = max(often, thresholds.BYTES_BETWEEN_MEASUREMENTS)
        fits = 2 * size <= resident.capacity
        self._spill_down_to(resident, resident.capacity - (size if fits else 0))
        return fits

    def _before_any_measurement(self) -> _Resident:
        if self.limit is not None or self.reserved:
            return _Resident()
        # To ask the system takes time, and a small audit keeps less than any margin would allow.
        capacity = thresholds.USUAL_HOST_BUDGET // thresholds.PARTS_OF_A_BUDGET
        return _Resident(capacity=capacity, until_measured=thresholds.BYTES_BEFORE_MEASURING)

    def _return_holes_if_grown(self, capacity: int) -> None:
        in_use = spare.resident_memory()
        if (file := self._open_file()) is not None:
            # Each return walks all holes, so a long tape, which leaves many, waits for more.
            for_length = min(file.size // thresholds.SPILLED_FOR_A_BYTE_OF_HOLES, capacity)
            allowed = max(capacity // 4, for_length, thresholds.LEAST_TRIMMED)
            if in_use > self._least_in_use + allowed:
                self.return_holes()
        self._least_in_use = min(self._least_in_use, in_use)

    def _open_file(self) -> SpillFile | None:
        return None if self._file is None else self._file()

    def _spill_down_to(self, resident: _Resident, target: int) -> None:
        while resident.bytes > target and resident.handles:
            oldest = next(iter(resident.handles.values()))()
            if oldest is None:  # it is being collected, and is about to leave by itself
                return
            oldest.spill()
            self.forget(oldest)

    def _capacity(self, device: torch.device, largest: int) -> int:
        """A part of the budget: the rest is for the tensors that the analysis is working on."""
        reserved = self.reserved.get(device, 0) + thresholds.TENSORS_AT_WORK * largest
        budget = spare.spare_memory(device) - reserved
        if self.limit is not None:
            budget = min(budget, self.limit)
        elif device.type == "cpu":  # others use the host too, and its disk cache serves as well
            budget = min(budget, max(thresholds.USUAL_HOST_BUDGET, spare.resident_memory() // 2))
        return max(budget, 0) // thresholds.PARTS_OF_A_BUDGET
