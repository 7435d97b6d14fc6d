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
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from gradaudit.numerics import thresholds
from gradaudit.report.errors import UsageError
from gradaudit.report.failures import is_out_of_memory, raise_if_from_signal_handler

_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; import gradaudit.diffing.worker as w; w.serve()"
_ENDED_BY_THE_TIMER = 1 if sys.platform == "win32" else -signal.SIGPROF
_OUT_OF_MEMORY = f"needs more than the limit of {thresholds.WORKER_BYTES >> 30} GiB of memory"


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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()

    def call(self, *arguments: object) -> Any:
        process = self._process = self._process or _start()
        assert process.stdin is not None and process.stdout is not None
        try:
            pickle.dump((self._function, self._without, self._seconds, arguments), process.stdin)
            process.stdin.flush()
            failure, result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise_if_from_signal_handler(error)  # a timeout is an OSError, and the worker lives
            if process.wait() == _ENDED_BY_THE_TIMER:
                problem = f"does not end within the limit of {self._seconds:g} seconds"
            else:
                problem = f"ended the process that ran it, with status {process.returncode}"
            raise LimitError(f"{self._what} {problem}") from None
        if failure is not None:
            raise failure(f"{self._what} {result}")
        return result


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
    with suppress(ImportError, ValueError, OSError):  # Windows, or a limit that is lower already
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (thresholds.WORKER_BYTES,) * 2)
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
    if sys.platform != "win32":
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:  # Windows has only the clock
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()
