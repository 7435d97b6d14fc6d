"""The files that reports are written to. None replaces a user's file, or a live run's report."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradaudit.report.busy_files import retry_while_busy
from gradaudit.report.errors import UsageError
from gradaudit.report.report import Report
from gradaudit.report.standard_error import tell
from gradaudit.report.storage import is_stream, require_writable, write_text
from gradaudit.report.text_files import open_text, read_json

if TYPE_CHECKING:
    from filelock import BaseFileLock

_HEAD_CHARACTERS = 1024  # enough for a page's title, and spares us reading a checkpoint
_OUR_PAGE = re.compile(r"<!doctype html>.*<title>gradaudit: ", re.DOTALL)


def require_replaceable(path: str | os.PathLike[str]) -> None:
    """Raise unless a report may be written to the path. Call it before the work begins."""
    require_writable(path)
    if Path(path).suffix == ".py":
        raise UsageError(f"refusing to write a report over the Python file {path}")
    if not is_replaceable(Path(path)):
        raise UsageError(
            f"refusing to write over {path}, which is not a gradaudit report; "
            "choose another name, or delete the file"
        )


def is_replaceable(path: Path) -> bool:
    """Whether the path is free, empty, a stream, or a file that gradaudit has written."""
    if is_stream(path):
        return True
    try:
        with open_text(path) as file:
            head = file.read(_HEAD_CHARACTERS)
        if head.lstrip().startswith("{"):
            return _is_our_json(read_json(path))
    except UsageError:
        return not os.path.exists(path)  # noqa: PTH110 (it never raises)
    return not head or bool(_OUR_PAGE.match(head))


def _is_our_json(document: Any) -> bool:
    match document:
        case {"format_version": int(), "verdict": str(), "findings": list()}:
            return True
        case {"runs": [{"tool": {"driver": {"name": "gradaudit"}}}]}:  # SARIF
            return True
        case {"experiment": str(), "audit": audit}:  # a result of the lab
            return _is_our_json(audit)
        case {"passed": bool(), **experiments} if experiments:
            return all(map(_is_our_json, experiments.values()))
    return False


class OutputFile:
    """One run's file. A lock beside it, which ends with the process, keeps other runs off.

    If the wanted path is taken, the run writes to ``NAME.2.json`` or the next free number.
    With ``keeps_earlier``, a watch's report that was at the path moves to ``NAME.previous.json``.
    """

    def __init__(self, path: Path, keeps_earlier: bool = False) -> None:
        self.path = self._given = path.absolute()
        self.earlier: Report | None = None
        self._keeps_earlier = keeps_earlier
        self._wanted: Path | None = None  # by the last claim, for its rank
        self._lock: BaseFileLock | None = None
        self._process = os.getpid()

    def claim(self, rank: int | None = None) -> None:
        """Take the rank's path, and clear it, so that no earlier file passes for this run's."""
        if is_stream(self._given):
            return
        wanted = _beside(self._given, f"rank{rank}") if rank else self._given
        if wanted != self._wanted:
            self._wanted = wanted
            if not self._move_to(wanted):
                self._move_aside(wanted)
        elif self.path != wanted and not os.path.lexists(wanted):
            self._move_to(wanted)  # as when its holder turns out to be another rank of this job

    def write(self, text: str) -> None:
        """Replace the file, unless the user's code has put one of its own there."""
        if not is_replaceable(self.path):
            self._move_aside(self._wanted or self.path)
        write_text(self.path, text)

    def release(self) -> None:
        """Let other runs have the path. A forked child leaves that to its parent."""
        lock, self._lock = self._lock, None
        if lock is not None and os.getpid() == self._process:
            _unlock(lock)

    def _move_aside(self, wanted: Path) -> None:
        why = "is in use by another run" if is_replaceable(wanted) else "is not a gradaudit report"
        for path in _numbered(wanted):
            # Never an old one: that may be all that is left of a run which has just ended.
            if not os.path.lexists(path) and self._move_to(path):
                tell(f"gradaudit: {wanted} {why}, so this run writes {path}\n")
                return

    def _move_to(self, path: Path) -> bool:
        """Make the path this run's, unless it is taken."""
        from filelock import FileLock, Timeout  # it is slow to import

        target = Path(os.path.realpath(path))
        lock = FileLock(target.with_name(f".{target.name}.lock"), thread_local=False)
        try:
            if target.parent.exists():  # else the lock would bring a deleted folder back
                lock.acquire(blocking=False)
        except Timeout:
            return False
        except OSError:  # what keeps us from locking will show, with its cause, when we write
            pass
        if not is_replaceable(path):
            _unlock(lock)
            return False
        if self._lock is not None:
            _remove(self.path)
        self.release()
        self.path, self._lock = path, lock
        if self._keeps_earlier:
            self._set_earlier_aside()
        _remove(path)
        return True

    def _set_earlier_aside(self) -> None:
        """A run that died before its first step does not push out the one before it."""
        previous = _previous(self.path)
        for candidate in (self.path, previous):
            if (earlier := _report_with_steps(candidate)) is not None:
                self.earlier = earlier
                with suppress(OSError):
                    retry_while_busy(partial(candidate.resolve().replace, previous))
                return


class SharedFile(OutputFile):
    """A file that another process of the same job has claimed."""

    def claim(self, rank: int | None = None) -> None:
        if self._keeps_earlier and self._wanted is None:
            self._wanted, self.earlier = self.path, _report_with_steps(_previous(self.path))

    def write(self, text: str) -> None:
        if is_replaceable(self.path):
            write_text(self.path, text)


def _beside(path: Path, name: str) -> Path:
    return path.with_suffix(f".{name}{path.suffix}")


def _numbered(path: Path) -> Iterator[Path]:
    return (_beside(path, str(number)) for number in count(2))


def _previous(path: Path) -> Path:
    previous = _beside(path, "previous")
    if is_replaceable(previous):
        return previous
    return next(filter(is_replaceable, _numbered(previous)))


def _report_with_steps(path: Path) -> Report | None:
    if is_stream(path):
        return None
    try:
        report = Report.load(path)
    except UsageError:
        return None
    return report if report.coverage.steps else None


def _remove(path: Path) -> None:
    if is_replaceable(path):
        with suppress(OSError):
            retry_while_busy(path.resolve().unlink)


def _unlock(lock: "BaseFileLock") -> None:
    if lock.is_locked:
        with suppress(OSError):  # Windows keeps an open file, and there release() deletes it
            Path(lock.lock_file).unlink()
        lock.release()
