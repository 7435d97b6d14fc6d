"""Ties autograd's device threads to the thread that called backward.

On an accelerator, autograd runs a backward on a thread of its own while the caller waits. That
thread's stack holds none of the user's lines, so the caller's stack is read in their place.
"""

import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from torch.autograd.graph import _engine_run_backward

from gradaudit.torch_api.private import in_backward

_CALLS_THE_ENGINE = _engine_run_backward.__code__


class Caller(NamedTuple):
    """A thread that waits for a backward, and the frame in which it waits."""

    thread: int
    frame: FrameType


def waiting_caller() -> Caller | None:
    """Return the caller for which this device thread works, or None on any other thread.

    While several threads are inside a backward it cannot be told which, and there is none.
    """
    if not in_backward() or not _is_foreign(threading.current_thread()):
        return None
    innermost = sys._current_frames()
    callers = [
        Caller(thread.ident, frame)
        for thread in threading.enumerate()
        if thread.ident in innermost and not _is_foreign(thread)
        if (frame := _engine_call_around(innermost[thread.ident])) is not None
    ]
    return callers[0] if len(callers) == 1 else None


def is_working_for(thread: int) -> bool:
    """Return whether this is that thread, or a device thread that runs its backward."""
    if threading.get_ident() == thread:
        return True
    caller = waiting_caller()
    return caller is not None and caller.thread == thread


def call_stack() -> Iterator[FrameType]:
    """Yield the calling frames, innermost first. On a device thread the caller's come last."""
    yield from _frames_from(sys._getframe().f_back)
    if (caller := waiting_caller()) is not None:
        yield from _frames_from(caller.frame)


def _is_foreign(thread: threading.Thread) -> bool:
    """Return whether C++ started the thread, as it does autograd's."""
    return isinstance(thread, threading._DummyThread)


def _engine_call_around(innermost: FrameType) -> FrameType | None:
    """A caller runs the host's part of a backward itself, so it may be deeper than that call."""
    return next((f for f in _frames_from(innermost) if f.f_code is _CALLS_THE_ENGINE), None)


def _frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
