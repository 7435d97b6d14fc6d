"""Marking a mismatch as deliberate, in the code that makes it."""

from collections.abc import Callable
from contextlib import ContextDecorator
from threading import get_ident

from gradaudit.findings.errors import UsageError

# Plain containers, by thread: torch.compile can trace these, but not a ContextVar.
_reasons: dict[int, list[str]] = {}
listeners: list[Callable[[str], None]] = []
"""Called on each entry. A recording listens, to hear of marks made during backward."""


class intended(ContextDecorator):
    """Accept the mismatches that are caused inside this block or function.

    They are still reported, with severity ``"intended"`` and this reason.
    """

    def __init__(self, reason: str) -> None:
        if not isinstance(reason, str) or not reason.strip():
            raise UsageError('intended() needs a reason, as in intended("straight-through")')
        self.reason = reason

    def __enter__(self) -> None:
        if listeners:
            _reasons.setdefault(get_ident(), []).append(self.reason)
            for listener in listeners:
                listener(self.reason)

    def __exit__(self, *exception: object) -> None:
        if listeners and _reasons.get(get_ident()):
            _reasons[get_ident()].pop()


def current_reason() -> str | None:
    stack = _reasons.get(get_ident())
    return stack[-1] if stack else None


def stop_listening(listener: Callable[[str], None]) -> None:
    listeners.remove(listener)
    if not listeners:
        _reasons.clear()
