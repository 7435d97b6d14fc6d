"""Who may listen to torch now. Two listeners would take each other's work for the user's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Each is called when another comes or goes.
_listeners: list[Callable[[], None]] = []


@contextmanager
def taken(on_change: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Be one of the listeners until the block ends."""
    _listeners.append(on_change)
    try:
        _tell_others(on_change)
        yield
    finally:
        _listeners.remove(on_change)
        _tell_others(on_change)


def is_only(listener: Callable[[], None]) -> bool:
    return _listeners == [listener]


def _tell_others(listener: Callable[[], None]) -> None:
    for other in list(_listeners):
        if other != listener:
            other()
