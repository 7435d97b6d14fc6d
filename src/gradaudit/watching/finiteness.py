"""Asks whether tensors are finite, without waiting for their device."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from gradaudit.numerics.joined_copies import Arrival, sent_to_host
from gradaudit.numerics.tensors import computable, is_freed, stored_entries
from gradaudit.torch_api import private
from gradaudit.torch_api.distributed import finished_inner


class Finiteness:
    """A question that has been put. ``non_finite`` waits for the answer unless it ``is_known``."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._non_finite: list[int] = []
        self._magnitudes: list[tuple[list[int], Tensor]] = []
        self._arrival: Arrival | None = None  # once the answer has been sent to the host
        on_devices: dict[torch.device, dict[int, Tensor]] = {}
        for position, tensor in enumerate(map(numbers_of, tensors)):
            if reads_are_free(tensor):
                self._non_finite += [position] if _is_non_finite(tensor) else []
            elif tensor.numel() and not tensor.is_meta:
                on_devices.setdefault(tensor.device, {})[position] = tensor
        for group in on_devices.values():
            self._magnitudes.append((list(group), private.largest_magnitudes([*group.values()])))

    @property
    def is_known(self) -> bool:
        return not self._magnitudes

    def non_finite(self) -> list[int]:
        """Return the positions of the tensors that hold a NaN or an infinity."""
        while self._magnitudes:
            if self._arrival is not None:
                self._arrival.wait()
            positions, magnitudes = self._magnitudes.pop()
            sizes = zip(positions, magnitudes.tolist(), strict=True)
            self._non_finite += [position for position, size in sizes if not math.isfinite(size)]
        return sorted(self._non_finite)


def send_answers(
    questions: Iterable[Finiteness], others: Sequence[Tensor] = ()
) -> tuple[list[Tensor], Arrival]:
    """Start one copy of all the answers to the host, and return ``others`` from the same copy."""
    unsent = [q for q in dict.fromkeys(questions) if any(not m.is_cpu for _, m in q._magnitudes)]
    sent, arrival = sent_to_host([*(m for q in unsent for _, m in q._magnitudes), *others])
    on_host = iter(sent)
    for question in unsent:
        question._magnitudes = [(positions, next(on_host)) for positions, _ in question._magnitudes]
        question._arrival = arrival
    return list(on_host), arrival


def reads_are_free(tensor: Tensor) -> bool:
    return tensor.is_cpu


def numbers_of(tensor: Tensor) -> Tensor:
    """Return what this process stores of a tensor, in a form that any reduction takes."""
    is_usual = type(tensor) in (Parameter, Tensor) and tensor.layout is torch.strided
    if is_usual and tensor.itemsize > 1 and tensor.untyped_storage().nbytes():
        return tensor  # this runs for every parameter on every step
    tensor = finished_inner(tensor)
    return tensor.new_empty(0) if is_freed(tensor) else computable(stored_entries(tensor))


def _is_non_finite(tensor: Tensor) -> bool:
    """Return whether it holds a NaN or an infinity.

    A sum is the CPU's fastest pass, but it can overflow where no element does.
    """
    return not math.isfinite(abs(tensor.sum().item())) and not tensor.isfinite().all()
