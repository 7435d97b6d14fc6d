"""Keeps a watch's report on disk, and carries an earlier one on after a resume."""

import time
from contextlib import suppress
from pathlib import Path

from gradaudit.numerics import thresholds
from gradaudit.report.errors import UsageError
from gradaudit.report.report import Report
from gradaudit.report.storage import for_rank, write_text


class ReportFiles:
    """A watch's report that is already at the JSON path is kept as ``NAME.previous.json``."""

    def __init__(self, json: Path | None = None, html: Path | None = None) -> None:
        self.earlier: Report | None = None
        self.failure = ""  # of the last save
        self._json, self._html = json, html
        self._begun: set[int] = set()  # the ranks under whose name we have written
        self._next_save = 0.0

    @property
    def are_wanted(self) -> bool:
        return self._json is not None or self._html is not None

    @property
    def is_due(self) -> bool:
        """So that a killed run loses little, saving takes a fixed share of the time."""
        return self.are_wanted and time.monotonic() >= self._next_save

    def begin(self, rank: int | None) -> None:
        """From now on, no file of an earlier run may pass for this one's."""
        if (rank or 0) in self._begun:
            return
        self._begun.add(rank or 0)
        if self._json is not None:
            self._set_earlier_aside(for_rank(self._json, rank))
        for path in filter(None, (self._json, self._html)):
            with suppress(OSError):
                if for_rank(path, rank).is_file():
                    for_rank(path, rank).resolve().unlink()

    def save(self, report: Report, rank: int | None) -> None:
        start = time.monotonic()
        self.begin(rank)
        self.write(report, rank)
        end = time.monotonic()
        gap = (end - start) / thresholds.SAVE_TIME_SHARE
        self._next_save = end + min(gap, thresholds.SECONDS_BETWEEN_SAVES)

    def write(self, report: Report, rank: int | None) -> None:
        """A full disk or a deleted folder must not stop the training."""
        self.failure = ""
        for path, render in ((self._json, report.to_json), (self._html, report.to_html)):
            try:
                if path is not None:
                    write_text(for_rank(path, rank), render())
            except (UsageError, OSError) as error:
                self.failure = str(error)

    def _set_earlier_aside(self, path: Path) -> None:
        previous = previous_path(path)
        # A run that died before its first step does not push out the one before it.
        for candidate in (path, previous):
            with suppress(UsageError, OSError, RecursionError):
                earlier = Report.load(candidate) if candidate.is_file() else None
                if earlier is not None and earlier.coverage.steps:
                    self.earlier = earlier
                    candidate.resolve().replace(previous)
                    return


def previous_path(path: Path) -> Path:
    return path.with_suffix(f".previous{path.suffix}")
