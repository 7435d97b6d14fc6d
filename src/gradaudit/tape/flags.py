"""Questions about tensors whose answers stay on the device, and are read in batches.

On a GPU each read waits for all work before it, and the GPU then waits for Python.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import accumulate, compress, islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from gradaudit.numerics import thresholds
from gradaudit.numerics.reductions import is_non_finite
from gradaudit.numerics.tensors import (
    as_integers,
    computable,
    dense,
    held_tensors,
    is_large_on_host,
    is_plain,
    same_bits,
)
from gradaudit.torch_api import private

_MOST_READ_UNREDUCED = 1024

T = TypeVar("T")
_USUAL_DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64}

Flag = Tensor | bool
"""A tensor stands for the question whether any of its elements is not zero."""

Inquiry = Generator[Flag | list[Flag], Any, T]
"""Code that yields a flag, or a list of them, wherever it would read one. It is sent the answer."""


def bits_differ(first: Tensor, second: Tensor) -> Flag:
    if is_large_on_host(first) or not are_alike(first, second):
        return not same_bits(first, second)
    return as_integers(first) != as_integers(second)


def may_differ(first: Tensor, second: Tensor) -> Flag:
    """Quicker than ``bits_differ``. It is also set for NaN, and takes -0.0 for 0.0."""
    if is_plain(first) and is_plain(second) and first.dtype is second.dtype:
        is_alike = first.shape == second.shape and first.device == second.device
        return elements_differ(first, second) if is_alike else True
    return not same_bits(first, second)


def elements_differ(first: Tensor, second: Tensor) -> Flag:
    """``may_differ``, for plain tensors that are known to match in all but their elements."""
    if first.dtype in _USUAL_DTYPES and not is_large_on_host(first):
        return torch.ne(first, second)
    return bits_differ(first, second)


def has_non_finite(tensor: Tensor | None) -> Flag:
    if tensor is None or tensor.is_cpu or not is_plain(tensor) or not tensor.numel():
        return is_non_finite(tensor)
    largest: Tensor = torch.linalg.vector_norm(computable(tensor), math.inf)
    return ~largest.isfinite()


def either(flags: Iterable[Flag]) -> Flag:
    """Return a flag that is set if any of these is. Those on the host are read at once."""
    masks = []
    for flag in flags:
        if not isinstance(flag, bool) and not (flag := as_small_mask(flag)).is_cpu:
            masks.append(flag)
        elif read_now(flag):
            return True
    return private.joined_flat([mask.to(masks[0].device) for mask in masks]) if masks else False


def read_now(flag: Flag) -> bool:
    if isinstance(flag, bool):
        return flag
    if is_plain(flag) and flag.numel():
        return bool(flag.bool().view(torch.uint8).max())  # several times faster than any()
    return bool(flag.any())


def read_together(flags: Iterable[Flag]) -> list[bool]:
    """With one read for each device. Each flag is reduced as it comes, so none piles up."""
    answers: list[bool] = []
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    for position, flag in enumerate(flags):
        answers.append(flag is True)
        if not isinstance(flag, bool):
            mask = as_small_mask(flag)
            by_device.setdefault(mask.device, {})[position] = mask
    for masks in by_device.values():
        tensors = list(masks.values())
        elements = private.joined_flat(tensors).cpu().numpy()
        starts = list(accumulate(map(Tensor.numel, tensors[:-1]), initial=0))
        found = np.logical_or.reduceat(elements, starts).tolist()
        for position, answer in zip(masks, found, strict=True):
            answers[position] = answer
    return answers


def select(items: Iterable[T], flag_of: Callable[[T], Flag | None]) -> list[T]:
    """Return the items whose flag is set, with one read for each device. None is not set."""
    items = list(items)
    flags = (False if flag is None else flag for flag in map(flag_of, items))
    return list(compress(items, read_together(flags)))


def answered_now(inquiry: Inquiry[T]) -> T:
    """For a path that is too rare to be worth batching."""
    try:
        asked = next(inquiry)
        while True:
            asked = inquiry.send(_answer_to(asked, map(read_now, _flags_in(asked))))
    except StopIteration as end:
        result: T = end.value
        return result


def side_by_side(inquiries: Iterable[Inquiry[T]]) -> Inquiry[list[T]]:
    """Run several inquiries as one, in as many rounds as the longest takes alone."""
    given = list(inquiries)
    answers: dict[Inquiry[T], Any] = dict.fromkeys(given)
    results: dict[Inquiry[T], T] = {}
    while answers:
        questions = {}
        for inquiry, answer in answers.items():
            try:
                questions[inquiry] = inquiry.send(answer)
            except StopIteration as end:
                results[inquiry] = end.value
        read = iter((yield [flag for asked in questions.values() for flag in _flags_in(asked)]))
        answers = {inquiry: _answer_to(asked, read) for inquiry, asked in questions.items()}
    return [results[inquiry] for inquiry in given]


def _flags_in(asked: Flag | list[Flag]) -> list[Flag]:
    return asked if isinstance(asked, list) else [asked]


def _answer_to(asked: Flag | list[Flag], read: Iterator[bool]) -> bool | list[bool]:
    return list(islice(read, len(asked))) if isinstance(asked, list) else next(read)


def _is_read_at_once(flag: Flag) -> bool:
    return isinstance(flag, bool) or is_large_on_host(flag)


class Inquiries:
    """Runs many side by side, so that one read answers the next question of each."""

    def __init__(self, most_elements: int) -> None:
        self._most_elements, self._elements = most_elements, 0
        self._waiting: list[tuple[Inquiry[None], int, Flag | list[Flag]]] = []

    def start(self, inquiry: Inquiry[None], elements_held: int = 0) -> None:
        """``elements_held`` counts what it keeps alive while it waits, beside its flag."""
        self._advance(inquiry, elements_held, None)
        while self._elements > self._most_elements:
            self._answer()

    def finish(self) -> None:
        while self._waiting:
            self._answer()

    def _advance(self, inquiry: Inquiry[None], held: int, answer: object) -> None:
        try:
            asked = inquiry.send(answer)
            while all(map(_is_read_at_once, flags := _flags_in(asked))):
                asked = inquiry.send(_answer_to(asked, map(read_now, flags)))
        except StopIteration:
            return
        self._waiting.append((inquiry, held, asked))
        self._elements += max(sum(f.numel() for f in flags if isinstance(f, Tensor)), held)

    def _answer(self) -> None:
        waiting, self._waiting, self._elements = self._waiting, [], 0
        read = iter(read_together(flag for *_, asked in waiting for flag in _flags_in(asked)))
        for inquiry, held, asked in waiting:
            self._advance(inquiry, held, _answer_to(asked, read))


class AnyFlag:
    """Gathers flags, where it matters only whether any is set."""

    def __init__(self) -> None:
        self._is_set = False
        # Masks of one shape are joined without a view of each.
        self._masks: dict[tuple[torch.device, torch.Size], list[Tensor]] = {}
        self._reduced: dict[torch.device, list[Tensor]] = {}
        self._elements = 0

    def add(self, flag: Flag) -> None:
        if isinstance(flag, bool):
            self._is_set = self._is_set or flag
            return
        self._masks.setdefault((flag.device, flag.shape), []).append(flag)
        self._elements += flag.numel()
        if self._elements > thresholds.ELEMENTS_IN_DOUBT[0]:
            self._reduce()

    def read(self) -> bool:
        self._reduce()
        return self._is_set or any(bool(masks[0]) for masks in self._reduced.values())

    def _reduce(self) -> None:
        for (device, shape), masks in self._masks.items():
            joined = [torch.cat(masks)] if shape and len(masks) > 1 else masks
            self._reduced.setdefault(device, []).extend(joined)
        for masks in self._reduced.values():
            masks[:] = [private.joined_flat(masks).any()]
        self._masks, self._elements = {}, 0


def as_small_mask(flag: Tensor) -> Tensor:
    """To copy a few elements to the host takes less than to start a reduction."""
    if held_tensors(flag):  # NumPy cannot read a wrapper
        return torch.tensor(bool(flag.any()), device="cpu")
    is_mask = flag.dtype is torch.bool and flag.layout is torch.strided
    if is_mask and 0 < flag.numel() <= _MOST_READ_UNREDUCED:
        return flag
    return dense(flag).any()


def are_alike(first: Tensor, second: Tensor) -> bool:
    """Whether they are ordinary real tensors that match element by element."""
    return (
        first.dtype is second.dtype
        and is_plain(first)
        and is_plain(second)
        and first.shape == second.shape
        and first.device == second.device
        and not (first.dtype.is_complex or first.is_neg() or second.is_neg())
    )
