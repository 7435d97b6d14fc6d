"""Runs a launcher or another program, and stands in for it: its signals, and its exit status."""

import ctypes
import os
import re
import shutil
import signal
import subprocess
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gradaudit.cli.script import Ending
from gradaudit.report.errors import UsageError

_FORWARDED = {"SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGBREAK"}
_PYTHON_SUFFIXES = (".py", ".pyc", ".pyw", ".pyz")
_SHELL_SCRIPT_OR_BINARY = re.compile(rb"#![^\n]*\b(ba|da|k|z)?sh\b|.*\0", re.DOTALL)
_HEADER_BYTES = 256
_SECONDS_BETWEEN_LOOKS = 0.5  # importing torch takes longer


def is_program(name: str) -> bool:
    """What Python could run is a script. So is any file that is named without a folder.

    On Windows a suffix such as ``.bat`` always makes a program.
    """
    path = Path(name)
    if name.startswith("-") or path.suffix.lower() in _PYTHON_SUFFIXES:
        return False
    if (found := find_program(name)) is None:
        return False
    if path.suffix.lower() in _program_suffixes():
        return True
    if path.name == name or not path.is_file():
        return not path.is_file() and not (path / "__main__.py").is_file()
    with Path(found).open("rb") as file:
        header = file.read(_HEADER_BYTES)
    return bool(_SHELL_SCRIPT_OR_BINARY.match(header)) and not zipfile.is_zipfile(found)


def find_program(name: str) -> str | None:
    """Find a program as a shell does. Windows by itself would prefer the folder of this Python."""
    if Path(name).name == name:
        return shutil.which(name)
    files = (name + suffix for suffix in ("", *_program_suffixes()))
    return next((f for f in files if os.access(f, os.X_OK) and Path(f).is_file()), None)


def _program_suffixes() -> list[str]:
    """Those that Windows takes for programs, and lets a command leave out."""
    listed = os.environ.get("PATHEXT", "").lower().split(";")
    return [suffix for suffix in listed if suffix and suffix not in _PYTHON_SUFFIXES]


class Program:
    def __init__(self, arguments: list[str]) -> None:
        self.command = arguments
        self._process: subprocess.Popen[bytes] | None = None
        self._early_signals: list[int] = []
        self._was_interrupted = False

    def run(self, meanwhile: Callable[[], None]) -> Ending:
        """The handlers stay when it has ended, so that a late signal does not cost the report."""
        for number in signal.Signals:
            # One that is ignored, as under nohup, is inherited.
            if number.name in _FORWARDED and signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._forward)
        name = self.command[0]
        try:
            self._process = subprocess.Popen(
                self.command, executable=find_program(name), close_fds=False
            )
        except OSError as error:
            raise UsageError(f"cannot run {name}: {error.strerror}") from None
        for early in self._early_signals:
            self._process.send_signal(early if _can_send_signals() else signal.SIGTERM)
        while (status := self._process.poll()) is None:
            meanwhile()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_BETWEEN_LOOKS)
        if status < 0:
            return Ending(signal=-status)
        # Windows gives the status of a crash as an unsigned number, and takes only a signed one.
        return Ending(SystemExit(ctypes.c_int32(status).value))

    def _forward(self, number: int, _: object) -> None:
        if self._process is None:
            self._early_signals.append(number)
        elif number == signal.SIGINT and not self._was_interrupted and _is_in_foreground():
            # The terminal has sent Ctrl-C to the program too. A second would cut its cleanup short.
            self._was_interrupted = True
        elif _can_send_signals() or number == signal.SIGTERM:
            self._process.send_signal(number)


def end_by_signal(number: int) -> None:
    with suppress(OSError):  # SIGKILL has no handler
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    raise SystemExit(128 + number)  # the first process of a container survives its own signal


def _can_send_signals() -> bool:
    """Windows can only terminate. Its console gives Ctrl-C and Ctrl-Break to every process."""
    return hasattr(signal, "SIGKILL")


def _is_in_foreground() -> bool:
    if not hasattr(os, "tcgetpgrp") or not hasattr(os, "getpgrp"):
        return False
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return bool(os.tcgetpgrp(terminal.fileno()) == os.getpgrp())
    except OSError:
        return False
