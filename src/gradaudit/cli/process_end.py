"""Detects the end of a process whose main code is not ours to call."""

import atexit
import sys
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn


class ProcessEnd:
    """Calls ``finish`` after the last thread and before the exit handlers, with what has failed.

    A child of multiprocessing runs no exit handlers, but it waits for its threads as Python does.
    A rank that has failed must know it, so as not to wait for the others.
    """

    def __init__(self, finish: Callable[[type[BaseException] | None], None]) -> None:
        self._finish = finish
        self._failure: type[BaseException] | None = None
        threads: Any = threading
        threads._shutdown = self._then_finish(threads._shutdown)
        sys.exit = self._noting_failure(sys.exit)
        atexit.register(finish, None)  # if torch is first imported after the main code has ended

    def _then_finish(self, wait_for_threads: Callable[[], None]) -> Callable[[], None]:
        def shutdown() -> None:
            caller = sys._getframe().f_back  # multiprocessing, or none
            has_failed = caller is not None and caller.f_locals.get("exitcode")
            failure = getattr(sys, "last_type", self._failure)
            wait_for_threads()
            self._finish(failure or (SystemExit if has_failed else None))

        return shutdown

    def _noting_failure(self, leave: Callable[[Any], NoReturn]) -> Any:
        @wraps(leave)
        def exit(status: object = None, /) -> NoReturn:
            if threading.current_thread() is threading.main_thread():
                handled = sys.exc_info()[0]
                self._failure = None if status in (None, 0) else handled or SystemExit
            leave(status)

        return exit
