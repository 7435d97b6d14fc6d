"""Measures many small black boxes on an accelerator, with a few waits for all of them.

A measurement reads dozens of numbers, and each depends on the last. So it runs on host copies of
a box's tensors. The function itself runs only on its own device: at all points that the boxes are
expected to ask for, at once.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar, cast

import torch
from torch import Tensor

from gradaudit.numerics.black_box import BlackBox, Outcome
from gradaudit.numerics.joined_copies import moved_together
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.probes import measure, points_along_probes
from gradaudit.numerics.tensors import memory_of
from gradaudit.report.unchecked import UncheckedError

_MOST_ELEMENTS = 2**17  # of one tensor; some forty copies of it may wait together

T = TypeVar("T", Tensor, Tensor | None)
_Point = tuple[list[Tensor], Precision]
_Results = dict[object, list[Tensor] | None]  # by point; None where the function has failed


class _NotEvaluatedError(UncheckedError):
    """A measurement has asked for a point at which the function has not run yet."""


def is_small(box: BlackBox) -> bool:
    return all(tensor.numel() <= _MOST_ELEMENTS for tensor in (*box.inputs, *box.sampler.recorded))


def agreeing(boxes: Sequence[BlackBox]) -> list[BlackBox]:
    """Return those whose claims agree with differences. The others may be right as well."""
    tensors = _on_host([group for box in boxes for group in _tensors_of(box)])
    pending = [_HostCopy(box, *(next(tensors) for _ in _tensors_of(box))) for box in boxes]
    found = []
    for points_of in (_HostCopy.centres, _HostCopy.usual_steps, _HostCopy.all_steps):
        _evaluate([(copy, point) for copy in pending for point in points_of(copy)])
        outcomes = {copy: copy.outcome() for copy in pending}
        found += [copy.original for copy in pending if outcomes[copy] is Outcome.AGREES]
        pending = [copy for copy in pending if outcomes[copy] is None]
    return found


class _HostCopy:
    """A box whose function looks up what the original's has returned."""

    def __init__(self, original: BlackBox, *tensors: list[Tensor | None]) -> None:
        inputs, recorded, grad_outputs, claimed = tensors
        self.original = original
        self.results: _Results = {}
        self._indices = list(range(len(inputs)))
        self._box = BlackBox(
            partial(_look_up, original, self.results),  # a bound method would make a cycle
            cast("list[Tensor]", inputs),
            cast("list[Tensor]", recorded),
            grad_outputs,
            claimed,
            original.rounding,
        )

    def centres(self) -> list[_Point]:
        precisions = filter(partial(_device_has, self.original), Precision)
        return [
            ([precision.cast(x) for x in self._box.inputs], precision) for precision in precisions
        ]

    def usual_steps(self) -> Iterable[_Point]:
        return points_along_probes(self._box, self._indices, on_ladder=False)

    def all_steps(self) -> Iterable[_Point]:
        return points_along_probes(self._box, self._indices, on_ladder=True)

    def outcome(self) -> Outcome | None:
        """Return None if the measurement needs more points."""
        try:
            return measure(self._box, self._indices).measurement.outcome
        except _NotEvaluatedError:
            return None


def _device_has(box: BlackBox, precision: Precision) -> bool:
    tensors = (*box.inputs, *box.sampler.recorded)
    return all(precision.on(tensor.device) is precision for tensor in tensors)


def _look_up(
    original: BlackBox, results: _Results, inputs: list[Tensor], precision: Precision
) -> list[Tensor]:
    key = _key((inputs, precision))
    if key not in results and _device_has(original, precision):
        raise _NotEvaluatedError
    if (outputs := results.get(key)) is None:
        raise ValueError("the function does not take these inputs")
    return outputs


def _evaluate(requests: list[tuple[_HostCopy, _Point]]) -> None:
    """Run each function at its point, with one copy to each device and one back."""
    arguments = [list(inputs) for _, (inputs, _) in requests]
    places: dict[torch.device, list[tuple[list[Tensor], int]]] = {}
    for (copy, _), inputs in zip(requests, arguments, strict=True):
        for index, original in enumerate(copy.original.inputs):
            places.setdefault(original.device, []).append((inputs, index))
    for device, own in places.items():
        sent = moved_together((inputs[index] for inputs, index in own), device)
        for (inputs, index), tensor in zip(own, sent, strict=True):
            inputs[index] = tensor
    results = [
        copy.original.sampler.evaluate(inputs, precision)
        for (copy, (_, precision)), inputs in zip(requests, arguments, strict=True)
    ]
    on_host = _on_host([outputs or [] for outputs in results])
    for (copy, point), outputs in zip(requests, on_host, strict=True):
        copy.results[_key(point)] = outputs or None


def _tensors_of(box: BlackBox) -> list[Sequence[Tensor | None]]:
    return [box.inputs, box.sampler.recorded, box.sampler.grad_outputs, box.claimed]


def _on_host(groups: Sequence[Sequence[T]]) -> Iterator[list[T]]:
    moved = iter(moved_together(t for group in groups for t in group if t is not None))
    return ([tensor if tensor is None else next(moved) for tensor in group] for group in groups)


def _key(point: _Point) -> object:
    inputs, precision = point
    blocks = [tensor.resolve_conj().resolve_neg().contiguous() for tensor in inputs]
    return precision, *(bytes(memory_of(block)) for block in blocks)
