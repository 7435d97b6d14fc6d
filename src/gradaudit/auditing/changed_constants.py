"""Compares two tapes of one loss, to find the constants that differ between them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradaudit.numerics.reductions import finite
from gradaudit.numerics.tensors import same_bits
from gradaudit.tape.graph import Kind, Op, Tape, Value


@dataclass
class Change:
    """An operation of the first tape, with the constants that another run gave it."""

    op: Op
    twin: Op
    tensors: dict[Value, Tensor]
    numbers: bool  # whether its Python arguments differ


def changes_between(tape: Tape, other: Tape) -> Iterator[Change]:
    twins, live = dict(_keyed(other)), set(tape.live)
    for key, op in _keyed(tape):
        twin = twins.get(key)
        if twin is None or op not in live or len(twin.inputs) != len(op.inputs):
            continue
        tensors = {
            ours: theirs.data
            for ours, theirs in zip(op.inputs, twin.inputs, strict=True)
            if ours.op is None and theirs.op is None and ours not in tape.foreign
            if ours.data is not None and theirs.data is not None
            if not _same(ours.data, theirs.data)
        }
        numbers = python_numbers(op) != python_numbers(twin)
        if tensors or numbers:
            yield Change(op, twin, tensors, numbers)


def real_part(change: Change) -> Change | None:
    """The change in real numbers alone. None if there is none, or if a whole number changed."""
    tensors = {v: t for v, t in change.tensors.items() if v.continuous and v.shape == t.shape}
    ours, theirs = python_numbers(change.op), python_numbers(change.twin)
    if len(ours) != len(theirs):
        return None
    for old, new in zip(ours, theirs, strict=True):
        if old != new and not (isinstance(old, float) and isinstance(new, float)):
            return None
    return replace(change, tensors=tensors) if change.numbers or tensors else None


def _keyed(tape: Tape) -> Iterator[tuple[object, Op]]:
    """Names for operations that hold from run to run, even if a branch adds others."""
    seen: Counter[object] = Counter()
    for op in tape.ops:
        if op.kind is not Kind.WEIGHT:
            place = (op.traits.name, op.origin.instruction())
            seen[place] += 1
            yield (place, seen[place]), op


def same_program(first: Tape, second: Tape) -> bool:
    return [op.kind for op in first.live] == [op.kind for op in second.live]


def _same(first: Tensor, second: Tensor) -> bool:
    plain = first.layout is torch.strided and second.layout is torch.strided
    return (plain and first.is_set_to(second)) or same_bits(first, second)


def python_numbers(op: Op) -> list[Any]:
    flat = [x for a in (*op.args, *op.kwargs.values()) for x in (a if isinstance(a, list) else [a])]
    return [x for x in flat if isinstance(x, int | float) and x == x]


def applied_if(change: Change, wanted: bool) -> Change:
    """The change itself, or the same operation left as it was."""
    if wanted:
        return change
    return Change(change.op, change.op, {v: finite(v.recorded) for v in change.tensors}, False)
