"""The watch of one process of a job. A process that never trains leaves no trace."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import wraps
from typing import TYPE_CHECKING, Any

from gradaudit.cli.compared_process import record_this_process
from gradaudit.cli.first_sign import FirstSign
from gradaudit.cli.job import Job, decode
from gradaudit.cli.job_files import JobFiles
from gradaudit.cli.pool_worker import PoolWorker
from gradaudit.cli.process_end import ProcessEnd
from gradaudit.cli.script import Script
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.printable import printable
from gradaudit.report.report import InconsistentGradientError, Report
from gradaudit.report.standard_error import tell
from gradaudit.report.unchecked import Unchecked
from gradaudit.views import wording
from gradaudit.watching.run_header import launched_rank

if TYPE_CHECKING:
    from gradaudit.watching.session import Watch


class ProcessWatch:
    """The watch begins when the process makes its first optimizer, or first calls a model."""

    current: "ProcessWatch | None" = None

    def __init__(self, job: Job, files: JobFiles, may_inherit: bool = False) -> None:
        """``may_inherit`` says that the process may be handed an optimizer that it did not make."""
        self._job, self._files, self._process = job, files, os.getpid()
        self._run = replace(job.run)
        self._watch: Watch | None = None
        self._unchecked = Unchecked()
        self._patches = ExitStack()
        self._pool_worker = PoolWorker(lambda: self.finish(None))
        self._first_sign = FirstSign(self._start, may_inherit)
        if ProcessWatch.current is None and hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_follow_fork)
        ProcessWatch.current = self

    def finish(self, failure: type[BaseException] | None) -> None:
        if os.getpid() == self._process and not self._run.finished:
            with self._pool_worker.termination_deferred():
                self._finish(failure)

    def _finish(self, failure: type[BaseException] | None) -> None:
        self._first_sign.close()
        with self._patches:
            if self._watch is not None:
                with suppress(InconsistentGradientError):  # a guard's, for an error that shows last
                    self._watch.__exit__(failure)
        self._run.finished, self._run.exception = True, failure.__name__ if failure else ""
        if self._watch is not None and self._watch._has_stopped:
            self._files.was_stopped = True  # even if the script has caught the exception
            self._files.save(self._watch.report, self._watch.rank)
        elif self._unchecked.items:
            self._save_without_watch()

    def _start(self, optimizer: Any, has_trained: bool) -> Callable[..., None] | None:
        options = self._job.options
        # A guard that cannot begin must not let the script train unguarded.
        with nullcontext() if options.action else self._unchecked.guard("the whole run"):
            from gradaudit.live.inventory import Inventory
            from gradaudit.tape.origin import mark_audit_boundary
            from gradaudit.torch_api.patches import Patch, applied
            from gradaudit.watching.session import Watch

            mark_audit_boundary(Script.__module__)
            mark_audit_boundary("multiprocessing.process")
            self._pool_worker.attach()
            self._patches.enter_context(applied({Patch.AUTOGRAD_BACKWARD: self._noting_training}))
            self._files.has_trained = has_trained
            given = options.every, self._announce, self._files, options.max_memory
            of_the_job = self._job.acceptance, options.action, self._run, options.capture
            watch = Watch(Inventory(None, None), *given, *of_the_job)
            self._files.has_applied_a_step = lambda: watch._has_applied_a_step
            self._watch = watch._start(0, optimizer)
        if self._watch is None:
            self._save_without_watch()
            return None
        return self._watch._monitor.calls.enter_module

    def _noting_training(self, original: Callable[..., None]) -> Callable[..., None]:
        """A process that dies in its first backward has begun to train."""

        @wraps(original)
        def backward(*args: Any, **kwargs: Any) -> None:
            is_first = not self._files.has_trained and os.getpid() == self._process
            if is_first and self._watch is not None:
                self._files.has_trained = True
                self._files.write(Report(run=self._run), self._watch.rank)
            original(*args, **kwargs)

        return backward

    def _announce(self, finding: Finding) -> None:
        """Say at once what was found. An error that stops the job is left to the report."""
        when = wording.when(finding)
        if self._job.options.action == "stop" and finding.severity is Severity.ERROR:
            line = f"the guard has found an error at {when}, and stops the training"
        else:
            line = f"{finding.severity}[{finding.rule}] at {when}: {finding.message}"
        tell(printable(f"gradaudit: {line}") + "\n")

    def _save_without_watch(self) -> None:
        self._files.has_trained = True  # for all we know
        self._files.save(
            Report(unchecked=list(self._unchecked.items), run=self._run), launched_rank()
        )


def follow_this_process(encoded_job: str) -> None:
    """For a process that the job has started, unless it is itself a ``gradaudit run``."""
    job = decode(encoded_job)
    if not isinstance(job, Job):
        record_this_process(job)
    elif ProcessWatch.current is None:
        may_inherit = "multiprocessing" in " ".join(sys.orig_argv)
        ProcessWatch(job, JobFiles.of_child(job), may_inherit)
        ProcessEnd(_finish_current)


def _follow_fork() -> None:
    """The parent's watch lets everything pass in its child."""
    parent = ProcessWatch.current
    if parent is not None:
        parent._first_sign.close()
        ProcessWatch(parent._job, JobFiles.of_child(parent._job), may_inherit=True)
        ProcessEnd(_finish_current)


def _finish_current(failure: type[BaseException] | None) -> None:
    if ProcessWatch.current is not None:
        ProcessWatch.current.finish(failure)
