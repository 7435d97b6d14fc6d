"""Keeps signals from landing inside gradaudit's own bookkeeping, such as the restore of weights.

Within ``interrupts_deferred``, a signal's handler runs at once if the user's code is running.
Otherwise it waits for the next operator or the end of the block. So our own code meets a
``KeyboardInterrupt`` only where it calls out. What any other handler raises, such as a timeout,
passes through our code as a ``BaseException``, and is itself again when it leaves the block.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
Handler = Callable[[int, FrameType | None], Any]

_OUR_PREFIX = __name__.partition(".")[0] + "."
# SIGINT is first to be taken over and last to be given back, since it raises by default.
_SIGNALS = (signal.SIGINT, *sorted(signal.valid_signals() - {signal.SIGINT}))
_waiting: dict[int, Handler] = {}
_raised_in_users_code: list[Exception] = []  # by handlers, within the present block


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
        elif frame is None or not _is_interruptible(frame):
            _waiting[number] = self.handler
        elif frame.f_globals.get("__name__", "").startswith((_OUR_PREFIX, "torch.")):
            _run_handler(self.handler, number, frame)
        else:
            _run_in_users_code(self.handler, number, frame)


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Stand in for each signal handler that is written in Python, for the length of the block."""
    stand_ins = _new_stand_ins()
    if not stand_ins:
        yield
        return
    try:
        with ExitStack() as undo:  # a handler that is back may raise before the others are
            for number, stand_in in stand_ins.items():
                undo.callback(_give_back, number, stand_in)
                signal.signal(number, stand_in)
            yield
    except _HandlerRaised as raised:
        raise raised.error from None
    finally:
        _raised_in_users_code.clear()
        _run_waiting_handlers()


def _new_stand_ins() -> dict[int, _Deferring]:
    if threading.current_thread() is not threading.main_thread():  # no other runs handlers
        return {}
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    return {
        number: _Deferring(handler)
        for number, handler in handlers.items()
        if callable(handler) and not (isinstance(handler, _Deferring) and handler.active)
    }


def _give_back(number: int, stand_in: _Deferring) -> None:
    original = stand_in.handler
    if signal.getsignal(number) is stand_in:
        signal.signal(number, original)
    stand_in.active = False  # in case the user's code has chained it


def _run_waiting_handlers() -> None:
    """Run them all, even if one raises."""
    if _waiting:
        number, handler = _waiting.popitem()
        try:
            handler(number, sys._getframe())
        finally:
            _run_waiting_handlers()


def call_interruptibly(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call code that is not ours, from a place that is ready for any exception."""
    if _waiting:
        deliver_interrupts()
    try:
        return function(*args, **kwargs)
    except Exception as error:
        if _began_in_handler(error):
            raise _HandlerRaised(error) from None
        raise


def deliver_interrupts() -> None:
    """Run the handler of a signal that is waiting, if any is."""
    if _waiting and threading.current_thread() is threading.main_thread():
        number, handler = _waiting.popitem()
        _run_handler(handler, number, sys._getframe())


def _run_handler(handler: Handler, number: int, frame: FrameType | None) -> None:
    try:
        handler(number, frame)
    except Exception as error:
        raise _HandlerRaised(error) from None


def _run_in_users_code(handler: Handler, number: int, frame: FrameType) -> None:
    """Let the exception be itself, since a loss may catch its own timeout."""
    try:
        handler(number, frame)
    except Exception as error:
        _raised_in_users_code.append(error)
        raise


def _began_in_handler(error: BaseException | None) -> bool:
    """Whether a handler raised this exception, or one that led to it."""
    while error is not None and not any(error is raised for raised in _raised_in_users_code):
        error = error.__context__
    return error is not None


def _is_interruptible(frame: FrameType | None) -> bool:
    """Whether the innermost frame of ours is that of ``call_interruptibly``."""
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_OUR_PREFIX):
            return frame.f_code is call_interruptibly.__code__
        frame = frame.f_back
    return False
