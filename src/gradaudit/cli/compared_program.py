"""Starts one of the programs of ``gradaudit compare``, and ends it once its steps are stored."""

import os
import shlex
import signal
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import IO

from gradaudit.cli.job import variables_for
from gradaudit.cli.program import find_program, is_program
from gradaudit.cli.startup.sitecustomize import UNWATCHED_SUFFIX
from gradaudit.comparing.launch import Launch, ProgramError
from gradaudit.report.command_line import without_attached_values, without_values
from gradaudit.report.errors import UsageError
from gradaudit.report.printable import printable
from gradaudit.report.standard_error import tell

_LINES_KEPT, _LONGEST_LINE = 40, 4096
_SECONDS_BETWEEN_LOOKS, _SECONDS_TO_END = 0.05, 10.0


class ComparedProgram:
    """``command`` is whatever ``gradaudit run`` takes, as one string."""

    def __init__(self, command: str, role: str) -> None:
        self._role, self._runs = role, 0
        words = _words_of(command, role)
        self.shown = " ".join(without_values(words))
        self.files = [Path(word) for word in words if word.endswith(".py")]
        self._line = words if is_program(words[0]) else [sys.executable, *words]
        if self._line is not words and words[0] != "-m" and not Path(words[0]).exists():
            name = without_attached_values(words[0])
            raise UsageError(f"there is no file {name}, and no such program on PATH")

    def run(self, launch: Launch) -> None:
        again = " again, to measure its rounding" if self._runs else ""
        tell(f"gradaudit: running the {self._role}{again}\n")
        self._runs += 1
        launch.begin()
        process = self._start(launch)
        output: deque[bytes] = deque(maxlen=_LINES_KEPT)
        reader = threading.Thread(target=_read, args=(process.stdout, output), daemon=True)
        reader.start()
        try:
            while (status := process.poll()) is None and not launch.is_done:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS_BETWEEN_LOOKS)
        finally:
            _kill(process)
            launch.end()
            reader.join(_SECONDS_TO_END)  # the pipe closes with the last of its processes
        lines = b"".join(list(output)).decode(errors="backslashreplace").splitlines()
        if status and not launch.is_done:
            how = f"status {status}" if status > 0 else f"signal {-status}"
            raise ProgramError(f"the {self._role} has failed with {how}", lines[-_LINES_KEPT:])
        for path in launch.folder.glob(f"*{UNWATCHED_SUFFIX}"):
            tell(f"gradaudit: not seen: {printable(path.read_text(encoding='utf-8'))}\n")

    def _start(self, launch: Launch) -> "subprocess.Popen[bytes]":
        try:
            return subprocess.Popen(
                self._line,
                executable=find_program(self._line[0]),
                env=os.environ | variables_for(launch, str(launch.folder)),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(f"cannot run {self._line[0]}: {error.strerror}") from None


def _words_of(command: str, role: str) -> list[str]:
    words = shlex.shlex(command, posix=True)
    words.whitespace_split, words.commenters = True, ""
    words.escape = words.escape.replace(os.sep, "")  # on Windows a backslash is part of a path
    try:
        found = list(words)
    except ValueError as error:
        raise UsageError(f"cannot read the {role}'s command: {str(error).lower()}") from None
    if not found:
        raise UsageError(f"the {role}'s command is empty")
    return found


def _read(pipe: IO[bytes], lines: deque[bytes]) -> None:
    with pipe:
        while line := pipe.readline(_LONGEST_LINE):
            lines.append(line)


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """Without warning, since a trainer that is asked to stop may write a checkpoint first."""
    if hasattr(os, "killpg") and hasattr(signal, "SIGKILL"):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
