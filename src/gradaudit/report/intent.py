"""Marking a mismatch as deliberate, in the code that makes it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator
from dataclasses import dataclass, replace
from threading import get_ident

from gradaudit.report.errors import UsageError


@dataclass(frozen=True)
class Mark:
    """An ``intended`` block, and the module that wrote it."""

    reason: str
    module: str
    file: str
    outer: "Mark | None" = None  # the block around it

    def with_outer_ones(self) -> Iterator["Mark"]:
        mark: Mark | None = self
        while mark is not None:
            yield mark
            mark = mark.outer


_innermost: dict[int, Mark | None] = {}  # by thread
listeners: list[Callable[[Mark], None]] = []
"""Called just before each entry and each exit of a block."""


class intended(ContextDecorator):
    """Accept the mismatches that are caused inside this block or function.

    They are still reported, with severity ``"intended"`` and this reason. Whether a mark counts
    depends on the module that wrote it, and on ``trust``.
    """

    def __init__(self, reason: str) -> None:
        if not isinstance(reason, str) or not reason.strip():
            raise UsageError('intended() needs a reason, as in intended("straight-through")')
        self.reason = reason
        self._mark = None if _is_compiling() else _written_by_the_caller(reason)

    def __enter__(self) -> None:
        if _has_listeners() and self._mark is not None:
            mark = replace(self._mark, outer=current_mark())
            for listener in listeners:
                listener(mark)
            _innermost[get_ident()] = mark

    def __exit__(self, *exception: object) -> None:
        if _has_listeners() and self._mark is not None and (mark := current_mark()) is not None:
            for listener in listeners:
                listener(mark)
            _innermost[get_ident()] = mark.outer


def _written_by_the_caller(reason: str) -> Mark:
    namespace = sys._getframe(2).f_globals
    return Mark(reason, namespace.get("__name__", ""), namespace.get("__file__") or "")


def _is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.compiler.is_compiling())


def _has_listeners() -> bool:
    """Compiled code must not depend on whether anyone listens, or it would recompile."""
    return not _is_compiling() and bool(listeners)


def current_mark(within: int | None = None) -> Mark | None:
    """Return this thread's innermost block.

    ``within`` names a thread whose backward this one runs. Its blocks enclose this thread's own.
    """
    own = _innermost.get(get_ident())
    return own if within is None else within_mark(own, _innermost.get(within))


def within_mark(mark: Mark | None, outer: Mark | None) -> Mark | None:
    """Return ``mark`` as it would be if ``outer`` enclosed all of its blocks."""
    return outer if mark is None else replace(mark, outer=within_mark(mark.outer, outer))


def stop_listening(listener: Callable[[Mark], None]) -> None:
    listeners.remove(listener)
    if not listeners:
        _innermost.clear()
