"""Lets an audit or a diff suspend the watches that are running around it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

suspenders: list[Callable[[], AbstractContextManager[None]]] = []
"""Each running watch leaves here a way to suspend it."""


@contextmanager
def unwatched() -> Iterator[None]:
    """An audit inside a watched run is not one of its steps."""
    with ExitStack() as stack:
        for suspend in list(suspenders):
            stack.enter_context(suspend())
        yield
