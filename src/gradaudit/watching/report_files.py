"""Keeps a watch's report on disk while it runs."""

import time

from gradaudit.report.errors import UsageError
from gradaudit.report.output_files import OutputFile
from gradaudit.report.report import Report

_SAVE_TIME_SHARE, _SECONDS_BETWEEN_SAVES = 0.001, 30.0  # the report on disk is never older


class ReportFiles:
    def __init__(self, json: OutputFile | None = None, html: OutputFile | None = None) -> None:
        self.failure = ""  # of the last save
        self._json, self._html = json, html
        self._next_save = 0.0

    @property
    def earlier(self) -> Report | None:
        """The report of the watch that had the path before, which a resumed run carries on."""
        return None if self._json is None else self._json.earlier

    @property
    def are_wanted(self) -> bool:
        return self._json is not None or self._html is not None

    @property
    def has_json(self) -> bool:
        return self._json is not None

    @property
    def is_due(self) -> bool:
        """So that a killed run loses little, saving takes a fixed share of the time."""
        return self.are_wanted and time.monotonic() >= self._next_save

    def claim(self, rank: int | None) -> None:
        for file in filter(None, (self._json, self._html)):
            file.claim(rank)

    def release(self) -> None:
        for file in filter(None, (self._json, self._html)):
            file.release()

    def save(self, report: Report, rank: int | None) -> None:
        start = time.monotonic()
        self.write(report, rank)
        end = time.monotonic()
        gap = (end - start) / _SAVE_TIME_SHARE
        self._next_save = end + min(gap, _SECONDS_BETWEEN_SAVES)

    def write(self, report: Report, rank: int | None) -> None:
        """Write the file, and only note a failure: a full disk must not stop the training."""
        self.failure = ""
        self.claim(rank)
        for file, render in ((self._json, report.to_json), (self._html, report.to_html)):
            try:
                if file is not None:
                    file.write(render())
            except (UsageError, OSError) as error:
                self.failure = str(error)
