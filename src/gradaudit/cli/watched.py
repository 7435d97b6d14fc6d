"""A script or a program under a watch, with the processes that it starts.

Each process that trains has a watch of its own. This one, the root, writes the job's last report.
Standard output stays the script's.
"""

import atexit
import multiprocessing
import os
from dataclasses import replace
from io import StringIO
from pathlib import Path

from rich.console import Console

from gradaudit.cli.job import Job, Options, outer_job
from gradaudit.cli.job_files import JobFiles
from gradaudit.cli.job_report import guard_failures
from gradaudit.cli.outcome import Outputs
from gradaudit.cli.process_reports import new_folder
from gradaudit.cli.process_watch import ProcessWatch
from gradaudit.cli.program import Program
from gradaudit.cli.script import Ending, Script
from gradaudit.cli.unfollowed import Unfollowed
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.errors import UsageError
from gradaudit.report.output_files import OutputFile
from gradaudit.report.printable import printable
from gradaudit.report.report import Report
from gradaudit.report.sizes import parse_size
from gradaudit.report.standard_error import tell
from gradaudit.report.storage import is_stream
from gradaudit.views import terminal
from gradaudit.watching.options import capture_folder, parse_action, require_valid_every
from gradaudit.watching.run_header import launched_rank, new_run


class WatchedJob:
    def __init__(
        self,
        target: Script | Program,
        outputs: Outputs,
        every: int | None,
        max_memory: str | None,
        guard: str | None,
        trust: list[str] | None,
        capture: Path | None,
    ) -> None:
        require_valid_every(every)
        action = None if guard is None else parse_action(guard)
        options = Options(every, parse_size(max_memory), action, trust, capture_folder(capture))
        if (outer := outer_job()) is not None:
            options = options.within(outer.options)
        self._target, self._outputs = target, outputs
        self._job = Job(
            options,
            Acceptance(None, options.trust, trusts_packages=options.action is None),
            new_run(target.command),
            root=os.getpid(),
            rank=launched_rank(),
            folder=new_folder(),
            outer_folder=None if outer is None else outer.folder,
            json=_shared_path(outputs.json),
            html=_shared_path(outputs.html),
        )
        self.files = JobFiles(self._job, outputs.json, outputs.html)
        self.was_stopped = False  # by the guard, in any process
        self.guard_failures: list[str] = []
        self._console = Console(stderr=True, highlight=False)

    def run(self) -> tuple[Report | None, Ending]:
        """There is no report in a process that the script has forked."""
        job, files = self._job, self.files
        unfinished = files.publish([], [], job.run)
        if _shared_path(self._outputs.sarif) is not None:
            self._save_sarif(unfinished)  # a run that is killed must not leave a clean one behind
        job.export()
        watch = ProcessWatch(job, files)
        if isinstance(self._target, Program):
            ending = self._target.run(meanwhile=Unfollowed(job.folder).look)
        else:
            ending = self._target.run()
        if os.getpid() != job.root:
            return None, ending
        watch.finish(ending.failure)
        self._let_children_end()
        processes, unwatched = files.processes(), files.folder.unwatched()
        files.folder.remove()
        self.was_stopped = any(each.was_stopped for each in processes)
        run = replace(job.run, finished=True, exception=ending.cause)
        report = files.publish(processes, unwatched, run)
        self._save_sarif(report)
        if not files.rank:
            self._show(report)
        if job.options.action is not None:
            self.guard_failures = guard_failures(processes, unwatched)
        if not ending.failed:  # else that is the news
            for failure in self.guard_failures:
                tell(f"gradaudit: the guard has failed: {printable(failure)}\n")
        return report, ending

    def _let_children_end(self) -> None:
        """Python's exit handlers join some children and kill others, so they come first."""
        will_be_joined = any(not child.daemon for child in multiprocessing.active_children())
        if will_be_joined or self.files.folder.any_is_running():
            atexit._run_exitfuncs()
            self.files.folder.wait_a_moment()

    def _save_sarif(self, report: Report) -> None:
        """A full disk or a deleted folder must not change how the script ends."""
        try:
            if self._outputs.sarif is not None:
                self._outputs.sarif.claim(self.files.rank)
            self._outputs.save_sarif(report)
        except (UsageError, OSError) as error:
            self.files.failure = str(error)
            tell(f"gradaudit: {printable(str(error))}\n")

    def _show(self, report: Report) -> None:
        text, console = StringIO(), self._console
        # Windows' old console takes colours through calls, and would print their codes.
        colours = console.color_system is not None and not console.legacy_windows
        terminal.show(report, Console(file=text, force_terminal=colours, highlight=False))
        tell(text.getvalue() + self._outputs.advice(report))


def _shared_path(file: OutputFile | None) -> str | None:
    """A name such as /dev/stdout means something else in each process, so it is not passed on."""
    return None if file is None or is_stream(file.path) else str(file.path)
