"""Small tensors whose numbers the host reads later, so that it need not wait for a device now.

All that are under way travel to the host in one copy. To read one before it has arrived is never
wrong: it only waits.
"""

import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradaudit.numerics.joined_copies import Arrival, sent_to_host

Numbers = NDArray[np.floating]

_MOST_UNSENT = 256
_unsent: list["weakref.ref[Reading]"] = []


class Reading:
    """Nothing may write to the tensor afterwards."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._numbers = tensor, np.empty(0, dtype=np.float32)
        self._arrival: Arrival | None = None
        self._is_read = False
        if reads_are_free(tensor):
            self._read()
        else:
            _unsent.append(weakref.ref(self))
            if len(_unsent) > _MOST_UNSENT:
                send_readings()

    @property
    def numbers(self) -> Numbers:
        if not self._is_read:
            if self._arrival is None:
                send_readings()
            assert self._arrival is not None
            self._arrival.wait()
            self._read()
        return self._numbers

    def __float__(self) -> float:
        return float(self.numbers.item())

    def _read(self) -> None:
        is_in_numpy = self._tensor.dtype in (torch.float32, torch.float64)
        self._numbers = (self._tensor if is_in_numpy else self._tensor.float()).numpy(force=True)
        self._is_read = True


def send_readings() -> Arrival:
    """Start the copy of all that are still on a device, and return at once."""
    readings = [each for reference in _unsent if (each := reference()) is not None]
    on_host, arrival = sent_to_host(each._tensor for each in readings)
    for reading, tensor in zip(readings, on_host, strict=True):
        reading._tensor, reading._arrival = tensor, arrival
    _unsent.clear()
    return arrival


def reads_are_free(tensor: Tensor) -> bool:
    return tensor.is_cpu
