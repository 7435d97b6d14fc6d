"""Saves one process's report in the job's folder, and with it the report of the whole job."""

import os
from collections.abc import Callable
from pathlib import Path

from gradaudit.cli.job import Job
from gradaudit.cli.job_report import guard_failures, merge
from gradaudit.cli.process_reports import ProcessReport, ProcessReports, new_name
from gradaudit.report.output_files import OutputFile, SharedFile
from gradaudit.report.report import Report, Run
from gradaudit.watching.report_files import ReportFiles


class JobFiles(ReportFiles):
    """Whichever process has news writes the job's report, so no thread has to look for any."""

    def __init__(self, job: Job, json: OutputFile | None, html: OutputFile | None) -> None:
        super().__init__(json, html)
        self._is_root = os.getpid() == job.root
        self.has_trained = self.was_stopped = False
        self.has_applied_a_step: Callable[[], bool] = lambda: False
        self.folder = ProcessReports(job.folder)
        self._job, self._name = job, new_name()
        self._own: ProcessReport | None = None
        if self._is_root and job.outer_folder is not None:
            ProcessReports(job.outer_folder).mark_as_running()

    @staticmethod
    def of_child(job: Job) -> "JobFiles":
        json = None if job.json is None else SharedFile(Path(job.json), keeps_earlier=True)
        return JobFiles(job, json, None if job.html is None else SharedFile(Path(job.html)))

    @property
    def are_wanted(self) -> bool:
        return True

    @property
    def is_due(self) -> bool:
        return super().is_due or not self.has_trained

    @property
    def rank(self) -> int | None:
        """The rank under whose name the job's report is written."""
        return self._own.rank if self._is_root and self._own is not None else self._job.rank

    def release(self) -> None:
        """The files outlive this process's watch: the command holds them until the job ends."""

    def write(self, report: Report, rank: int | None) -> None:
        self.has_trained = self.has_trained or bool(report.coverage.steps)
        self._own = ProcessReport(report, os.getpid(), rank, self.was_stopped)
        self._own.has_applied_a_step = self.has_applied_a_step()
        if not self._own.is_finished and report.refused:  # it may be killed before it can say so
            self._own.was_stopped = report.refused[-1].outcome == "stopped"
        if self.has_trained:
            if not self._is_root:  # nothing waits for the root
                self.folder.mark_as_running()
            self.folder.write(self._name, self._own)
        # Once the folder is gone, the job's last report has been written.
        has_reader = self._is_root or (self.has_trained and self.folder.exists)
        if has_reader and (super().are_wanted or self._job.outer_folder is not None):
            self.publish(self.processes(), self.folder.unwatched(), self._job.run)

    def processes(self) -> list[ProcessReport]:
        """Those that have trained. If none has, this one's watch says what was missing."""
        others = self.folder.read(without=self._name)
        if self._own is None or (others and not self.has_trained):
            return others
        return [self._own, *others]

    def publish(self, processes: list[ProcessReport], unwatched: list[str], run: Run) -> Report:
        job, report = self._job, merge(processes, unwatched, run)
        super().write(report, self.rank)
        has_news = self.has_trained or unwatched or any(p is not self._own for p in processes)
        if job.outer_folder is not None and has_news:
            was_stopped = any(each.was_stopped for each in processes)
            has_applied = any(each.has_applied_a_step for each in processes)
            whole = ProcessReport(report, job.root, self.rank, was_stopped, has_applied)
            if run.finished and job.options.action is not None:
                whole.guard_failures = guard_failures(processes, unwatched)
            name = f"{Path(job.folder).name}-{job.root}.json"
            ProcessReports(job.outer_folder).write(name, whole)
        return report
