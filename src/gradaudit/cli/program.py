"""Runs a launcher or another program, and stands in for it: its signals, and its exit status."""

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

_FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
_SHELL_SCRIPT_OR_BINARY = re.compile(rb"#![^\n]*\b(ba|da|k|z)?sh\b|.*\0", re.DOTALL)
_HEADER_BYTES = 256
_SECONDS_BETWEEN_LOOKS = 0.5  # importing torch takes longer


def is_program(name: str) -> bool:
    """What Python could run is a script. So is any file that is named without a folder."""
    path = Path(name)
    if name.startswith("-") or path.suffix in (".py", ".pyc") or shutil.which(name) is None:
        return False
    if os.sep not in name:
        return not path.is_file() and not (path / "__main__.py").is_file()
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    return bool(_SHELL_SCRIPT_OR_BINARY.match(header)) and not zipfile.is_zipfile(path)


class Program:
    def __init__(self, arguments: list[str]) -> None:
        self.command = arguments
        self._process: subprocess.Popen[bytes] | None = None
        self._early_signals: list[int] = []
        self._was_interrupted = False

    def run(self, meanwhile: Callable[[], None]) -> Ending:
        """The handlers stay when it has ended, so that a late signal does not cost the report."""
        for name in _FORWARDED:
            number = signal.Signals[name]
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup; it is inherited
                signal.signal(number, self._forward)
        try:
            self._process = subprocess.Popen(self.command, close_fds=False)
        except OSError as error:
            raise UsageError(f"cannot run {self.command[0]}: {error.strerror}") from None
        for early in self._early_signals:
            self._process.send_signal(early)
        while (status := self._process.poll()) is None:
            meanwhile()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_BETWEEN_LOOKS)
        return Ending(signal=-status) if status < 0 else Ending(SystemExit(status))

    def _forward(self, number: int, _: object) -> None:
        if self._process is None:
            self._early_signals.append(number)
        elif number == signal.SIGINT and not self._was_interrupted and _is_in_foreground():
            # The terminal has sent Ctrl-C to the program too. A second would cut its cleanup short.
            self._was_interrupted = True
        else:
            self._process.send_signal(number)


def end_by_signal(number: int) -> None:
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    raise SystemExit(128 + number)  # the first process of a container survives its own signal


def _is_in_foreground() -> bool:
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
