"""Decides how much of what gradaudit keeps may stay in memory, and spills the oldest."""

import math
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradaudit.numerics import random_pool, thresholds
from gradaudit.numerics.tensors import HostBacked, copy_of, has_overlaps, is_dense_block, is_plain
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.memory import heap, offload, spare
from gradaudit.tape.memory.cards import read_card
from gradaudit.tape.memory.handles import Parked, SpillableTensor, StoredTensor
from gradaudit.tape.memory.spill import DiskFullError, SpillFile
from gradaudit.torch_api import private

PARTS_OF_A_BUDGET = 3  # stored tensors take one part; the analysis needs the rest
_USUAL_HOST_BUDGET = 2 * 2**30  # or half of what the process holds, if that is more
SMALLEST_SPILLED_BYTES = 4096  # the record of an operation is as large
_BYTES_OF_A_RECORD, LEAST_FOR_RECORDS = 2048, 256 * 2**20
BYTES_BEFORE_MEASURING = 4 * 2**20  # under the default budget
SPILLED_FOR_A_BYTE_OF_HOLES = 256  # the heap may grow by more where much is spilled
_MEASUREMENTS_PER_CAPACITY = 8  # of what is free, while a budget fills
_BYTES_FOR_AN_ELEMENT_IN_DOUBT = 32  # its operands wait too

# A run may soon take this many times what it has now. Its recorded peak is no bound: a loop can
# reset it, and a later batch can be longer.
_GROWTH_OF_A_RUN = 2
# The most that is kept on a card while nothing could free it for an operator that fails.
_UNATTENDED_SHARE_OF_A_CARD = 1 / 32
# Of the largest tensor: to judge a fault takes several samples of it, some in float64.
_TENSORS_IN_A_DISPUTE = 64


@dataclass
class _Resident:
    """What is kept on one device."""

    handles: OrderedDict[int, weakref.ref[SpillableTensor]] = field(default_factory=OrderedDict)
    bytes: int = 0
    largest: int = 0  # of all that were ever kept
    capacity: int = 0
    until_measured: int = 0  # the bytes that may come before the capacity is worked out again
    # On an accelerator:
    expected: int = 0  # what the run's next piece of work may allocate
    least_spare: float = math.inf  # the lowest reading, so that a reset peak is not forgotten
    is_full: bool = False  # the analysis may not fit beside the run


class MemoryBudget:
    """One for each audit or watch. ``limit`` holds on each device, and on the host.

    ``is_attended`` tells whether a recording sees the run's operators. It can then spill
    everything for one that runs out of memory, and so more may stay on an accelerator.
    """

    def __init__(
        self, limit: int | None = None, is_attended: Callable[[], bool] = lambda: True
    ) -> None:
        self.limit, self._is_attended = limit, is_attended
        self.reserved: dict[torch.device, int] = {}  # for what the run has yet to allocate
        self._resident: dict[torch.device, _Resident] = {}
        self._file: weakref.ref[SpillFile] | None = None
        self._least_in_use = 0  # of the host's memory, since the heap's holes were last returned
        self._is_on_a_card = False
        self._lock = threading.RLock()  # each device's backward runs on a thread of its own

    @property
    def is_spilling(self) -> bool:
        return self._open_file() is not None

    @property
    def is_on_a_card(self) -> bool:
        """Whether anything has been stored from an accelerator since the run last had it all."""
        return self._is_on_a_card

    @property
    def has_a_full_card(self) -> bool:
        """Whether the analysis may not fit beside the run on some accelerator."""
        return any(map(self._is_full, self._resident))

    def copy(self, tensor: Tensor) -> StoredTensor:
        """Keep the tensor's present contents."""
        if tensor.requires_grad:
            tensor = tensor.detach()
        size = tensor.numel() * tensor.element_size()
        if not is_plain(tensor):
            return StoredTensor(copy_of(tensor))
        if size < SMALLEST_SPILLED_BYTES:
            return StoredTensor(tensor.clone())
        if not is_dense_block(tensor):
            is_full = not tensor.is_cpu and self._is_full(tensor.device)
            return self.keep(offload.packed_on_host(tensor) if is_full else tensor.clone())
        with self._lock:
            if self._make_room(tensor.device, size):
                return self._count(SpillableTensor(tensor.clone(), self))
            handle = SpillableTensor(tensor, self)
            handle.spill(was_borrowed=True)  # straight from the user's memory
            return handle

    def keep(self, tensor: Tensor) -> StoredTensor:
        """Take over a tensor that nothing will write to."""
        if tensor.numel() * tensor.element_size() < SMALLEST_SPILLED_BYTES:
            return StoredTensor(tensor)
        if isinstance(tensor, HostBacked):
            return self._keep_offloaded(tensor)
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

    def expect(self, device: torch.device, size: int) -> None:
        """The run is about to allocate up to this much. Spill what could be in its way."""
        resident = self._resident.get(device)
        if resident is None or device.type == "cpu":
            return
        with self._lock:
            resident.expected = size
            resident.until_measured -= size
            if resident.bytes:
                self._make_room(device, 0)

    def give_way(self) -> None:
        """The run takes over. Measure each accelerator again, and spill what no longer fits."""
        for device, resident in self._on_cards().items():
            resident.until_measured = -1
            self.expect(device, 0)
            if resident.is_full or resident.capacity - resident.bytes < random_pool.POOL_BYTES:
                random_pool.forget_pools()
        self._is_on_a_card = any(resident.bytes for resident in self._on_cards().values())

    def workspace(self) -> AbstractContextManager[None]:
        """Surround our own arithmetic. On a full accelerator it then overflows to the host."""
        if not self.has_a_full_card or offload.has_workspace():
            return nullcontext()
        return private.beneath_other_modes(offload.Workspace(self._largest, self._make_way), None)

    def most_records(self) -> int:
        """A tape's own records cannot be spilled, so a forward that never ends must be cut off."""
        allowed = max(self.limit or _USUAL_HOST_BUDGET, LEAST_FOR_RECORDS)
        return allowed // _BYTES_OF_A_RECORD

    def most_elements_in_doubt(self) -> int:
        """How much of the analysis may wait for one read from the device."""
        least = min((r.capacity for r in self._resident.values()), default=self.limit or math.inf)
        low, high = thresholds.ELEMENTS_IN_DOUBT
        return int(min(max(least / _BYTES_FOR_AN_ELEMENT_IN_DOUBT, low), high))

    def spill_all(self) -> None:
        with self._lock:
            # The host last, since the others spill to it.
            for device in sorted(self._resident, key=lambda device: device.type == "cpu"):
                self._spill_down_to(self._resident[device], 0)
                self._resident[device].until_measured = 0
            self.return_holes()
        if self._on_cards():
            random_pool.forget_pools()

    def return_holes(self) -> None:
        heap.return_holes()
        self._least_in_use = spare.resident_memory()

    def require_room_to_work(self, beyond_the_usual: int = 0) -> None:
        """Where the host runs out, a process may be killed instead of getting an exception."""
        host = torch.device("cpu")
        needed = thresholds.TENSORS_AT_WORK * self._largest(host) + beyond_the_usual
        if needed > thresholds.BYTES_BETWEEN_MEASUREMENTS and needed > spare.free_memory(host):
            self.spill_all()
            if needed > spare.free_memory(host):
                raise UncheckedError("a recorded loss: too little memory is free to analyse it")

    def park(self, data: Tensor) -> Parked:
        if data.device.type != "cpu":
            with self._lock:
                has_room = self._make_room(torch.device("cpu"), data.nbytes)
                data = data.host if isinstance(data, HostBacked) else data.cpu()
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

    def _is_full(self, device: torch.device) -> bool:
        return device in self._resident and self._resident[device].is_full

    def _largest(self, device: torch.device) -> int:
        return self._resident[device].largest if device in self._resident else 0

    def _make_way(self) -> None:
        with self._lock:
            for resident in self._on_cards().values():
                self._spill_down_to(resident, 0)

    def _on_cards(self) -> dict[torch.device, _Resident]:
        return {device: kept for device, kept in self._resident.items() if device.type != "cpu"}

    def _keep_offloaded(self, tensor: HostBacked) -> StoredTensor:
        if not is_dense_block(tensor.host):
            if has_overlaps(tensor):
                return StoredTensor(tensor)
            tensor = offload.packed_on_host(tensor)
        with self._lock:
            self._make_room(tensor.device, tensor.nbytes)
            handle = SpillableTensor(tensor, self)
            handle.spill()
            return handle

    def _count(self, handle: SpillableTensor) -> SpillableTensor:
        resident = self._resident[handle.device]
        resident.handles[id(handle)] = weakref.ref(handle)
        resident.bytes += handle.nbytes
        return handle

    def _make_room(self, device: torch.device, size: int) -> bool:
        """False for a tensor so large that it would push out most of the others."""
        resident = self._resident.get(device)
        if resident is None:
            resident = self._resident[device] = self._before_any_measurement(device)
        is_new_largest = False
        if device.type != "cpu":
            self._is_on_a_card, is_new_largest = True, size > resident.largest
        resident.largest = max(resident.largest, size)
        resident.until_measured -= size
        if resident.until_measured < 0 or is_new_largest:
            self._measure(device, resident)
        fits = 2 * size <= resident.capacity
        self._spill_down_to(resident, resident.capacity - (size if fits else 0))
        return fits

    def _measure(self, device: torch.device, resident: _Resident) -> None:
        """Stored tensors get a part of the budget: the rest is for those that are worked on."""
        room, most = spare.spare_memory(device), math.inf
        between = thresholds.BYTES_BETWEEN_MEASUREMENTS
        reserved = self.reserved.get(device, 0) + thresholds.TENSORS_AT_WORK * resident.largest
        if (card := read_card(device)) is not None:
            resident.least_spare = min(resident.least_spare, room)
            run = card.used - resident.bytes
            room = int(min(resident.least_spare, card.size - _GROWTH_OF_A_RUN * run))
            reserved += resident.expected
            resident.is_full = room < _TENSORS_IN_A_DISPUTE * resident.largest
            share = int(_UNATTENDED_SHARE_OF_A_CARD * card.size)
            between, most = min(between, share), math.inf if self._is_attended() else share
        budget = min(room - reserved, math.inf if self.limit is None else self.limit)
        if device.type == "cpu":
            self._return_holes_if_grown(resident.capacity)
            if self.limit is None:  # others use the host too, and its disk cache serves as well
                usual = max(_USUAL_HOST_BUDGET, spare.resident_memory() // 2)
                budget = min(budget, usual)
        resident.capacity = int(min(max(budget, 0) // PARTS_OF_A_BUDGET, most))
        often = resident.capacity // _MEASUREMENTS_PER_CAPACITY
        resident.until_measured = max(often, between)

    def _before_any_measurement(self, device: torch.device) -> _Resident:
        if self.limit is not None or self.reserved or device.type != "cpu":
            return _Resident()
        # To ask the system takes time, and a small audit keeps less than any margin would allow.
        capacity = _USUAL_HOST_BUDGET // PARTS_OF_A_BUDGET
        return _Resident(capacity=capacity, until_measured=BYTES_BEFORE_MEASURING)

    def _return_holes_if_grown(self, capacity: int) -> None:
        in_use = spare.resident_memory()
        if (file := self._open_file()) is not None:
            # Each return walks all holes, so a long tape, which leaves many, waits for more.
            for_length = min(file.size // SPILLED_FOR_A_BYTE_OF_HOLES, capacity)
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
