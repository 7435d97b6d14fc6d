"""A program that removes a job's folder once its own standard input has been closed.

The job holds the other end of that pipe, so the folder goes even if the job is killed.
This file stands alone, so that it starts quickly.
"""

import shutil
import signal
import subprocess
import sys

# A scheduler or a terminal sends these to every process of the job.
_OUTLIVED_SIGNALS = {"SIGHUP", "SIGINT", "SIGTERM", "SIGBREAK"}
_WAIT = "--wait"


def start(folder: str, pipe: int, *options: str) -> "subprocess.Popen[bytes]":
    """Start this program apart from the terminal, with the reading end of the pipe."""
    return subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, folder, *options],
        stdin=pipe,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )


def _main(folder: str, *options: str) -> None:
    for number in signal.Signals:
        if number.name in _OUTLIVED_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
    if _WAIT in options:
        sys.stdin.buffer.read()
        shutil.rmtree(folder, ignore_errors=True)
    else:  # leave it to a child of our own, since the script may wait for all of its children
        start(folder, sys.stdin.fileno(), _WAIT)


if __name__ == "__main__":
    _main(*sys.argv[1:])
