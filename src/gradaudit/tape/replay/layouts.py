"""Gives a replayed kernel its inputs in the memory layout that it was called with.

A cast or any arithmetic makes a tensor dense, and a GPU's kernels insist on their layout: efficient
attention wants each row of a mask padded to a multiple of 16 bytes, and a grouped product wants
one operand by columns.
"""

from collections.abc import Sequence
from functools import lru_cache

from torch import Tensor

from gradaudit.numerics.tensors import is_plain, with_strides
from gradaudit.tape.graph import Value

ALIGNMENT = 16
"""In elements. Kernels ask for strides that are multiples of 16 bytes at most."""

_LAYOUTS_REMEMBERED = 4096


def in_recorded_layout(tensor: Tensor, value: Value) -> Tensor:
    """Return the tensor, or a differentiable copy of it that is laid out as the value was."""
    recorded = value.stride
    if recorded is None or not is_plain(tensor):
        return tensor
    given = tensor.stride()
    if given == recorded or tensor.shape != value.shape or not tensor.numel():
        return tensor
    wanted = _with_small_gaps(value.shape, recorded)
    if all(a == b or size == 1 for a, b, size in zip(given, wanted, value.shape, strict=True)):
        return tensor
    return with_strides(tensor, wanted).copy_(tensor)


@lru_cache(maxsize=_LAYOUTS_REMEMBERED)
def _with_small_gaps(shape: Sequence[int], stride: tuple[int, ...]) -> tuple[int, ...]:
    """Return strides with the same order of dimensions and the same alignment.

    Gaps shrink, or one row of the logits would take the memory of all. Elements that shared memory,
    as after ``expand``, may differ in a replay, so each gets its own.
    """
    strides, covered = list(stride), 1
    # An expanded dimension goes outermost, where it leaves the other strides as they were.
    innermost_first = sorted(range(len(shape)), key=lambda dim: (not stride[dim], stride[dim]))
    for dim in innermost_first:
        if shape[dim] > 1:
            gap = (stride[dim] - covered) % ALIGNMENT if stride[dim] > covered else 0
            strides[dim] = covered + gap
            covered = strides[dim] * shape[dim]
    return tuple(strides)
