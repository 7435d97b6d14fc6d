"""Finds, in Linux's /proc, the descendants that have loaded torch without joining the job.

A shell script can start such a Python, as by ``PYTHONPATH=src python train.py``.
"""

import os
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from gradaudit.cli.startup import sitecustomize
from gradaudit.report.standard_error import tell

_TIME_SHARE = 0.01  # of one core; a large host has thousands of processes to read


class Unfollowed:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._told: set[str] = set()
        self._marked: set[Path] = set()
        self._next_look = 0.0

    def look(self) -> None:
        if sys.platform != "linux" or time.monotonic() < self._next_look:
            return
        start = time.thread_time()
        self._mark_new_ones()
        self._next_look = time.monotonic() + (time.thread_time() - start) / _TIME_SHARE

    def _mark_new_ones(self) -> None:
        for process in _descendants() - self._marked:
            with suppress(OSError):  # it has ended, or is another user's
                program, *arguments = _words(process / "cmdline")
                why = _why_unfollowed(arguments, _words(process / "environ"))
                if why and b"libtorch_python" in (process / "maps").read_bytes():
                    sitecustomize.mark_unwatched(self._folder, program, why)
                    self._marked.add(process)
                    if why not in self._told:  # now, and not after hours of training
                        self._told.add(why)
                        tell(f"gradaudit: a process is neither watched nor guarded: {why}\n")


def _why_unfollowed(arguments: list[str], variables: list[str]) -> str:
    if sitecustomize.skips_this_file(arguments):
        return sitecustomize.ISOLATED
    environment = dict(variable.split("=", 1) for variable in variables if "=" in variable)
    if not environment and len(variables) > 1:
        return ""  # a process that sets its own title writes over its environment
    if sitecustomize.JOB_VARIABLE not in environment or sitecustomize.path_variables(environment):
        return "its PYTHONPATH or its whole environment was replaced; extend it instead"
    return ""


def _descendants() -> set[Path]:
    children = defaultdict(list)
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[1]
            children[parent.decode()].append(process)
    found = children.pop(str(os.getpid()), [])
    for process in found:
        found += children.pop(process.name, [])
    return set(found)


def _words(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).split("\0")
