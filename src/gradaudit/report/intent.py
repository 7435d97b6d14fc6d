"""Marking a mismatch as deliberate, in the code that makes it."""

import sys
from collections.abc import Callable
from contextlib import ContextDecorator
from threading import get_ident

from gradaudit.report.errors import UsageError

_reasons: dict[int, list[str]] = {}
listeners: list[Callable[[str, bool], None]] = []
"""Called with the reason and True on each entry, and with False on each exit."""


class intended(ContextDecorator):
    """Accept the mismatches that are caused inside this block or function.

    They are still reported, with severity ``"intended"`` and this reason.
    """

    def __init__(self, reason: str) -> None:
        if not isinstance(reason, str) or not reason.strip():
            raise UsageError('intended() needs a reason, as in intended("straight-through")')
        self.reason = reason

    def __enter__(self) -> None:
        if _heard():
            for listener in listeners:
                listener(self.reason, True)
            _reasons.setdefault(get_ident(), []).append(self.reason)

    def __exit__(self, *exception: object) -> None:
        if _heard() and _reasons.get(get_ident()):
            for listener in listeners:
                listener(self.reason, False)
            _reasons[get_ident()].pop()


def _heard() -> bool:
    """Compiled code must not depend on whether anyone listens, or it would recompile."""
    torch = sys.modules.get("torch")
    return not (torch and torch.compiler.is_compiling()) and bool(listeners)


def current_reason() -> str | None:
    stack = _reasons.get(get_ident())
    return stack[-1] if stack else None


def stop_listening(listener: Callable[[str, bool], None]) -> None:
    listeners.remove(listener)
    if not listeners:
        _reasons.clear()
