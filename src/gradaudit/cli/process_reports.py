"""The job's folder, in which each process that trains keeps a report of its own."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from gradaudit.cli.startup import remove_job_folder
from gradaudit.cli.startup.sitecustomize import UNWATCHED_SUFFIX
from gradaudit.report.errors import UsageError
from gradaudit.report.report import Report
from gradaudit.report.storage import write_text
from gradaudit.report.text_files import open_bytes

if TYPE_CHECKING:
    from filelock import BaseFileLock

# A rank that ends with its parent needs a moment for its last report. No other is worth a wait.
_SECONDS_TO_FINISH = 5.0
_POLL_SECONDS = 0.02
# This file is there until the job ends. Windows keeps the folder while any file in it is open.
_JOB_IS_ON = "job-is-on"

_held_locks: dict[Path, "BaseFileLock"] = {}  # a lock is released when nothing refers to it


@dataclass
class ProcessReport:
    report: Report
    process: int
    rank: int | None = None
    was_stopped: bool = False  # by its guard
    has_applied_a_step: bool = False  # under its guard
    guard_failures: list[str] = field(default_factory=list)  # of a whole job inside this one

    @property
    def is_finished(self) -> bool:
        return self.report.run is not None and self.report.run.finished

    @property
    def title(self) -> str:
        return f"process {self.process}" if self.rank is None else f"rank {self.rank}"


def new_folder() -> str:
    """A temporary folder that goes with this process, even if it is killed."""
    folder = tempfile.mkdtemp(prefix="gradaudit-")
    Path(folder, _JOB_IS_ON).touch()
    reading, _held_until_the_end = os.pipe()
    remove_job_folder.start(folder, reading).wait()
    os.close(reading)
    return folder


def new_name() -> str:
    """Names sort by time, and differ even if a process number is used again."""
    return f"{time.time_ns()}-{os.getpid()}.json"


class ProcessReports:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    @property
    def exists(self) -> bool:
        return (self._folder / _JOB_IS_ON).exists()

    def remove(self) -> None:
        with suppress(OSError):
            (self._folder / _JOB_IS_ON).unlink()
        shutil.rmtree(self._folder, ignore_errors=True)

    def mark_as_running(self) -> None:
        """Take this process's lock, which every system releases when the process ends."""
        path = self._lock_path(os.getpid())
        if path not in _held_locks and self.exists:
            _held_locks[path] = lock = _new_lock(path)
            with suppress(OSError):  # then the job does not wait for this process
                lock.acquire(blocking=False)

    def write(self, name: str, own: ProcessReport) -> None:
        """On a full disk the file is empty or unfinished, and so the job is inconclusive."""
        document = vars(own) | {"report": own.report.to_json()}
        with suppress(UsageError, OSError):
            (self._folder / name).touch()
            write_text(self._folder / name, msgspec.json.encode(document).decode())

    def read(self, without: str = "") -> list[ProcessReport]:
        paths = sorted(path for path in self._files(".json") if path.name != without)
        return [_read(path) for path in paths]

    def unwatched(self) -> list[str]:
        """An unchecked item for each kind of process that could not be followed."""
        if not self.exists:
            return [f"other processes: {self._folder}, which held their reports, was deleted"]
        items = set()
        for path in self._files(UNWATCHED_SUFFIX):
            with suppress(OSError):
                items.add(path.read_text(encoding="utf-8") or "a process: it was not followed")
        return sorted(items)

    def any_is_running(self) -> bool:
        others = [each for each in self.read() if each.process != os.getpid()]
        return any(not each.is_finished and self._is_running(each.process) for each in others)

    def wait_a_moment(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        while self.any_is_running() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _is_running(self, process: int) -> bool:
        path = self._lock_path(process)
        if not path.exists():
            return False
        try:
            with _new_lock(path).acquire(blocking=False):
                return False
        except OSError as error:
            return isinstance(error, TimeoutError)

    def _lock_path(self, process: int) -> Path:
        return self._folder / f"{process}.lock"

    def _files(self, suffix: str) -> list[Path]:
        try:
            return [path for path in self._folder.iterdir() if path.suffix == suffix]
        except OSError:
            return []


def _new_lock(path: Path) -> "BaseFileLock":
    from filelock import FileLock  # it is slow to import

    return FileLock(path, thread_local=False)


def _read(path: Path) -> ProcessReport:
    try:
        with open_bytes(path) as file:
            document = msgspec.json.decode(file.read())
        return ProcessReport(**document | {"report": Report.load(document["report"])})
    except (OSError, UsageError, msgspec.DecodeError):
        process = int(path.stem.rpartition("-")[2])
        return ProcessReport(Report(unchecked=[f"process {process}: its report is lost"]), process)
