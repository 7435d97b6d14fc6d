"""Sorts sizes into the classes on which a kernel's faults usually depend."""

from collections.abc import Sequence

_LARGEST_TINY_SIZE = 4  # shorter than the taps of a filter, or the tail that a chunk hands on
_LARGEST_BLOCK = 256


def size_classes(shape: Sequence[int]) -> tuple[int, ...]:
    """Return for each dimension its size if that is tiny, and else the largest block that fits.

    The second is negative. It changes whenever a size leaves a remainder by a new power of two.
    """
    return tuple(n if n <= _LARGEST_TINY_SIZE else -min(n & -n, _LARGEST_BLOCK) for n in shape)
