"""A sign of life on the terminal, for an audit that takes more than a few seconds."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

SECONDS_BEFORE_PROGRESS = 3.0

_shown: list[Progress] = []


@contextmanager
def progress_on_terminal() -> Iterator[None]:
    """The line goes when the block ends. Nothing is ever written to a file or a pipe."""
    if _shown or sys.stderr is None or sys.stderr.closed or not sys.stderr.isatty():
        yield
        return
    progress = Progress(
        SpinnerColumn(),
        TimeElapsedColumn(),
        TextColumn("gradaudit: {task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    progress.add_task("starting", total=None)
    timer = threading.Timer(SECONDS_BEFORE_PROGRESS, progress.start)
    timer.start()
    _shown.append(progress)
    try:
        yield
    finally:
        _shown.clear()
        timer.cancel()
        timer.join()
        if progress.live.is_started:
            progress.stop()


def show_progress(doing: str) -> None:
    for progress in _shown:
        progress.update(progress.task_ids[0], description=doing)
