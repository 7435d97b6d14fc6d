"""Keeps a tape's many short-lived objects from setting off Python's slowest collections."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_RARELY = 1000
_OBJECTS_OF_A_TAPE = 50_000


@contextmanager
def young_collections_only() -> Iterator[None]:
    """A full collection walks every imported library, and can outlast a small model's audit."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], _OBJECTS_OF_A_TAPE), _RARELY, usual[2])
    try:
        yield
    finally:
        if usual[1] != _RARELY == gc.get_threshold()[1]:  # else it is not ours to put back
            gc.set_threshold(*usual)
