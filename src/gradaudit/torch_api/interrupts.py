"""Keeps Ctrl-C from landing inside gradaudit's own bookkeeping, such as the restore of weights.

Within ``interrupts_deferred``, a signal's handler runs at once if the user's code is running.
Otherwise it waits for the next operator or the end of the block. So our own code meets a
``KeyboardInterrupt`` only where it calls out, as it meets any other exception.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
Handler = Callable[[int, FrameType | None], Any]

_OUR_PREFIX = __name__.partition(".")[0] + "."
# SIGINT is first to be taken over and last to be given back, since it raises by default.
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_waiting: dict[int, Handler] = {}


class _HandlerRaised(BaseException):
    """Carries a handler's exception past the guards that would take it for a failure of ours."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _Deferring:
    """Stands in for one signal's handler."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler
        self.active = True

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self.active:
            self.handler(number, frame)
        elif _is_interruptible(frame):
            _run_handler(self.handler, number, frame)
        else:
            _waiting[number] = self.handler


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    ours: dict[int, _Deferring] = {}
    try:
        if threading.current_thread() is threading.main_thread():  # no other runs handlers
            for number in _SIGNALS:
                present = signal.getsignal(number)
                already_deferred = isinstance(present, _Deferring) and present.active
                if callable(present) and not already_deferred:
                    ours[number] = _Deferring(present)
                    signal.signal(number, ours[number])
        yield
    except _HandlerRaised as raised:
        if not ours:
            raise
        raise raised.error from None
    finally:
        try:
            for key, stand_in in reversed(ours.items()):
                stand_in.active = False  # in case the user's code has chained it
                original = stand_in.handler
                if signal.getsignal(key) is stand_in:
                    signal.signal(key, original)
        finally:
            while ours and _waiting:
                key, handler = _waiting.popitem()
                handler(key, None)


def call_interruptibly(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call code that is not ours, from a place that is ready for any exception."""
    if _waiting:
        deliver_interrupts()
    return function(*args, **kwargs)


def deliver_interrupts() -> None:
    """Run the handler of a signal that is waiting, if any is."""
    if _waiting and threading.current_thread() is threading.main_thread():
        number, handler = _waiting.popitem()
        _run_handler(handler, number, None)


def _run_handler(handler: Handler, number: int, frame: FrameType | None) -> None:
    try:
        handler(number, frame)
    except Exception as error:
        raise _HandlerRaised(error) from None


def _is_interruptible(frame: FrameType | None) -> bool:
    """Whether the innermost frame of ours is that of ``call_interruptibly``."""
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_OUR_PREFIX):
            return frame.f_code is call_interruptibly.__code__
        frame = frame.f_back
    return False
