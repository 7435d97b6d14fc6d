"""Lets a worker of ``multiprocessing.Pool`` finish its report, though the pool ends it by SIGTERM.

The handler is in place only between tasks. In a task it could wait on native code for ever.
"""

import multiprocessing
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_NO_MORE_TASKS = pickle.dumps(None)


class PoolWorker:
    def __init__(self, finish: Callable[[], None]) -> None:
        self._finish = finish
        self._is_finishing = self._was_terminated = False

    def attach(self) -> None:
        """Does nothing in any other kind of process."""
        process: Any = multiprocessing.current_process()
        pool = sys.modules.get("multiprocessing.pool")
        if pool is None or getattr(process, "_target", None) is not pool.worker:
            return
        tasks, results = process._args[0]._reader, process._args[1]._writer
        receive, send = tasks.recv_bytes, results.send_bytes

        def receive_task() -> Any:
            task = receive()
            if task != _NO_MORE_TASKS and signal.getsignal(signal.SIGTERM) == self._terminate:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            return task

        def send_result(result: bytes) -> None:
            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                signal.signal(signal.SIGTERM, self._terminate)
            send(result)

        tasks.recv_bytes, results.send_bytes = receive_task, send_result

    @contextmanager
    def termination_deferred(self) -> Iterator[None]:
        self._is_finishing = True
        try:
            yield
        finally:
            self._is_finishing = False
            if self._was_terminated:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)

    def _terminate(self, *_: object) -> None:
        self._was_terminated = True
        if not self._is_finishing:
            with self.termination_deferred():
                self._finish()
