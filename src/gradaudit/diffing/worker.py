"""Runs a step that a file controls, such as a chat template, with limits on time and memory.

Such a step may loop inside one call into C, which only the end of a process interrupts.
"""

import faulthandler
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from gradaudit.report.errors import UsageError
from gradaudit.report.failures import is_out_of_memory, raise_if_from_signal_handler

WORKER_BYTES = 2**31

_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; import gradaudit.diffing.worker as w; w.serve()"
_ENDED_BY_THE_TIMER = -signal.SIGPROF if hasattr(signal, "SIGPROF") else 1
# Windows has no such limit for a process to set, and macOS does not hold a process to it.
_SYSTEM_LIMITS_MEMORY = sys.platform == "linux"
_SECONDS_BETWEEN_LOOKS = 0.02  # at the memory, of which a process can fill some 100 MB in that time
_OUT_OF_MEMORY = f"needs more than the limit of {WORKER_BYTES >> 30} GiB of memory"


class LimitError(UsageError):
    """The step passed a limit."""


class StepError(UsageError):
    """The step raised an exception. The worker can go on."""


class Worker:
    """Calls ``function``, given as "module:name", in a process that starts with the first call.

    ``what`` begins each message. ``without`` names modules that would only slow the start.
    """

    def __init__(
        self, function: str, what: str, seconds: float, without: Sequence[str] = ()
    ) -> None:
        self._function, self._what, self._seconds, self._without = function, what, seconds, without
        self._process: subprocess.Popen[bytes] | None = None
        self._passed_memory_limit = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()

    def call(self, *arguments: object) -> Any:
        is_new = self._process is None
        process = self._process = self._process or _start()
        assert process.stdin is not None and process.stdout is not None
        try:
            if is_new:
                self._limit_memory(pickle.load(process.stdout))
            pickle.dump((self._function, self._without, self._seconds, arguments), process.stdin)
            process.stdin.flush()
            failure, result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise_if_from_signal_handler(error)  # a timeout is an OSError, and the worker lives
            status = process.wait()
            if self._passed_memory_limit.is_set():
                problem = _OUT_OF_MEMORY
            elif status == _ENDED_BY_THE_TIMER:
                problem = f"does not end within the limit of {self._seconds:g} seconds"
            else:
                problem = f"ended the process that ran it, with status {status}"
            raise LimitError(f"{self._what} {problem}") from None
        if failure is not None:
            raise failure(f"{self._what} {result}")
        return result

    def _limit_memory(self, process_id: int) -> None:
        """Where the system sets no limit, have a thread end the process when it passes ours."""
        if _SYSTEM_LIMITS_MEMORY:
            return
        import psutil

        def watch_until_its_end() -> None:
            with suppress(psutil.Error):
                process = psutil.Process(process_id)
                while process.memory_info().rss <= WORKER_BYTES:
                    time.sleep(_SECONDS_BETWEEN_LOOKS)
                    if not process.is_running():
                        return
                self._passed_memory_limit.set()
                process.kill()

        threading.Thread(target=watch_until_its_end, daemon=True).start()


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-I", "-c", _PROGRAM, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        # Each thread's stack and buffers would count toward the memory.
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    )


def serve() -> None:
    """The other process. It ends when its input does."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints is no answer
    if sys.platform == "linux":
        with suppress(ImportError, ValueError, OSError):  # a limit may be lower already
            import resource

            resource.setrlimit(resource.RLIMIT_DATA, (WORKER_BYTES,) * 2)
    # In a virtual environment on Windows, the process that was started is only our parent.
    answers.write(pickle.dumps(os.getpid()))
    answers.flush()
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        answers.write(_answer(*pickle.load(requests)))
        answers.flush()


def _answer(name: str, without: Sequence[str], seconds: float, arguments: Sequence[Any]) -> bytes:
    sys.modules.update(dict.fromkeys(without))  # type: ignore[arg-type]
    try:
        function = pkgutil.resolve_name(name)
        _set_timer(seconds)
        return pickle.dumps((None, function(*arguments)))
    except LimitError as error:
        return pickle.dumps((LimitError, str(error)))
    except Exception as error:
        if is_out_of_memory(error):
            return pickle.dumps((LimitError, _OUT_OF_MEMORY))
        return pickle.dumps((StepError, f"failed: {type(error).__name__}: {error}"))
    finally:
        _set_timer(0)


def _set_timer(seconds: float) -> None:
    """End this process after so much CPU time, which a busy machine does not use up. 0 cancels."""
    if sys.platform != "win32" and hasattr(signal, "setitimer"):
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:  # Windows has only the clock
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()
