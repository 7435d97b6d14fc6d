"""``watch`` and ``guard``: the audit and the cheap checks over a whole training run."""

import atexit
import os
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, redirect_stderr
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import ClassVar, Literal

from torch import nn
from torch.optim import Optimizer

from gradaudit.distributed.job import attach_to_job, current_rank
from gradaudit.live.inventory import Inventory
from gradaudit.report.acceptance import Acceptance, AcceptEntries
from gradaudit.report.errors import GradientWarning, UsageError
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.output_files import OutputFile, require_replaceable
from gradaudit.report.report import InconsistentGradientError, Report, Run
from gradaudit.report.settings import unknown_name
from gradaudit.report.sizes import parse_size
from gradaudit.report.standard_error import tell
from gradaudit.report.trust import TrustedModules
from gradaudit.tape.origin import Origin
from gradaudit.torch_api.interrupts import interrupts_deferred
from gradaudit.watching.hooks import Hooks
from gradaudit.watching.monitor import Monitor
from gradaudit.watching.options import Action, capture_folder, parse_action, require_valid_every
from gradaudit.watching.report_files import ReportFiles
from gradaudit.watching.resume import continue_from
from gradaudit.watching.run_header import NO_STEP_APPLIED, UNFINISHED, new_run, now
from gradaudit.watching.run_log import RunLog
from gradaudit.watching.verdict import Decision, StepVerdict

OnFinding = Literal["warn", "raise"] | Callable[[Finding], object]
_DECIMALS = 3  # of the seconds in a report
_STOPPED_IN_A_JOB = "the guard has stopped the training; gradaudit's report follows at the end"


def watch(
    model: nn.Module | Iterable[nn.Module],
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    *,
    every: int | None = None,
    on_finding: OnFinding = "warn",
    path: str | os.PathLike[str] | None = None,
    max_memory: int | str | None = None,
    accept: AcceptEntries = None,
    trust: TrustedModules = None,
    capture: str | os.PathLike[str] | None = None,
) -> "Watch":
    """Watch the training loop inside a ``with`` block, without changing what it computes.

    By default the first steps and then random ones are audited, within a time budget; ``every=n``
    runs every check on each n-th step. ``on_finding`` is ``"warn"``, ``"raise"`` (for errors; it
    warns of the rest) or a function that gets each new ``Finding``. ``path`` keeps the report on
    disk, with digests of the weights. What does not fit in ``max_memory`` goes to a temporary
    file. ``trust`` names the modules whose ``intended`` marks count; by default all do.
    ``capture`` names a folder for the steps with the first errors or a spike; see ``load_step``.
    """
    inventory, files = _inventory(model, optimizer), _files(path)
    given = inventory, every, on_finding, files, max_memory, Acceptance(accept, trust)
    return Watch(*given, capture=capture_folder(capture))


def guard(
    model: nn.Module | Iterable[nn.Module],
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    action: Action = "stop",
    *,
    every: int | None = None,
    on_finding: OnFinding = "warn",
    path: str | os.PathLike[str] | None = None,
    max_memory: int | str | None = None,
    accept: AcceptEntries = None,
    trust: TrustedModules = None,
    capture: str | os.PathLike[str] | None = None,
) -> "Watch":
    """A watch that keeps a step with an error, or one that it cannot judge, from the weights.

    On an error, ``"stop"`` raises ``InconsistentGradientError``, ``"skip"`` leaves the update out,
    and ``"drop"`` cuts the faulty term and applies the rest, or skips if it cannot. Twenty steps
    held back in a row raise under any action. ``report.refused`` lists the steps. A block in which
    none was applied is never consistent, and warns at its end, or raises if ``on_finding`` is
    ``"raise"``. By default the ``intended`` marks of installed packages do not count. The other
    arguments are ``watch``'s.
    """
    inventory, files = _inventory(model, optimizer), _files(path)
    acceptance = Acceptance(accept, trust, trusts_packages=False)
    given = inventory, every, on_finding, files, max_memory, acceptance, parse_action(action)
    return Watch(*given, capture=capture_folder(capture))


def _inventory(model: object, optimizer: object) -> Inventory:
    if model is None:
        raise UsageError("model must be a torch Module or several, not None")
    return Inventory(model, optimizer)


def _files(path: str | os.PathLike[str] | None) -> ReportFiles:
    if path is None:
        return ReportFiles()
    with interrupts_deferred():  # a handler's TimeoutError would pass for a failure to read
        require_replaceable(path)
    return ReportFiles(OutputFile(Path(path), keeps_earlier=True))


class Watch:
    """A watch in progress or finished. ``report`` is up to date at any time."""

    _started: ClassVar[Callable[[], "Watch | None"]] = staticmethod(lambda: None)

    def __init__(
        self,
        inventory: Inventory,
        every: int | None,
        on_finding: OnFinding,
        files: ReportFiles,
        max_memory: int | str | None,
        acceptance: Acceptance,
        action: Action | None = None,
        run: Run | None = None,
        capture: Path | None = None,
    ) -> None:
        require_valid_every(every)
        if not callable(on_finding) and on_finding not in ("warn", "raise"):
            raise UsageError(unknown_name("on_finding", on_finding, ("warn", "raise")))
        acceptance.aliases = inventory.aliases
        self._log, limit = RunLog(acceptance), parse_size(max_memory)
        options = every, limit, action, on_finding == "raise", capture, files.has_json
        self._monitor = Monitor(inventory, self._log, *options)
        self._on_finding, self._files = on_finding, files
        self._run = run or new_run(sys.argv)
        self._is_in_job = run is not None  # of gradaudit run, which shows the report and fails
        self._stack: ExitStack | None = None
        self._final: Report | None = None
        self._earlier: Report | None = None  # of the run that this one may resume
        self._process, self._began = os.getpid(), time.perf_counter()
        self._audits_saved = self._unchecked_saved = 0
        self._has_stopped = False  # a guard has raised

    @property
    def rank(self) -> int | None:
        return current_rank() if self._log.rank is None else self._log.rank

    @property
    def report(self) -> Report:
        if self._final is not None:
            return self._final
        report = self._monitor.report()
        if first_step := self._monitor.scheduler.first_step:
            continue_from(self._files.earlier or self._earlier, report, first_step)
        seconds, own = time.perf_counter() - self._began, self._monitor.work.seconds
        seconds, own = round(seconds, _DECIMALS), round(min(own, seconds), _DECIMALS)
        report.run = replace(self._run, updated=now(), seconds=seconds, own_seconds=own)
        if not report.run.finished:
            report.unchecked.append(UNFINISHED)
        elif self._has_applied_nothing:
            report.unchecked.append(NO_STEP_APPLIED)
        self._log.acceptance.note_unmatched(report)
        return report

    @property
    def _has_applied_a_step(self) -> bool:
        return self._log.first_applied is not None

    @property
    def _is_an_idle_guard(self) -> bool:
        """Whether it is a guard that has neither let a step through nor raised."""
        is_guard = self._monitor.action is not None
        return is_guard and not (self._has_applied_a_step or self._has_stopped)

    @property
    def _has_applied_nothing(self) -> bool:
        has_trained = bool(self._monitor.optimizers.steps or self._log.audited_steps)
        return has_trained and self._is_an_idle_guard

    @property
    def _progress(self) -> object:
        """A value that changes with each audit, finding, unchecked item and refusal."""
        log = self._log
        unchecked = len(log.unchecked.items), len(self._monitor.pending_items())
        counts = log.audited_steps, len(log.findings), len(log.refused)
        return *counts, *unchecked, self._final is None

    def start(self) -> "Watch":
        """Begin without a ``with`` block, as in a notebook, and go on until ``stop``.

        It stops the last watch that was begun this way, since its cell may have been run again.
        """
        earlier = Watch._started()
        if earlier is not None and earlier is not self and earlier._stack is not None:
            tell("gradaudit: the watch that was started earlier has been stopped\n")
            earlier.__exit__(SystemExit)
        Watch._started = weakref.ref(self._start())
        return self

    def stop(self) -> Report:
        """End the watch, as the end of its ``with`` block would, and return the report."""
        if self._stack is None and self._final is None:
            raise UsageError("this watch has not been started")
        self.__exit__(None)
        return self.report

    def checkpoint(self) -> None:
        """Add the digests of the weights as they are now, so that ``verify`` knows this checkpoint.

        Every rank must call it. Without ``path`` it does nothing.
        """
        if self._stack is None:
            raise UsageError("checkpoint() must be called while the watch runs")
        if self._monitor.snapshots is not None:
            self._monitor.take_snapshot("checkpoint")
            self._save()

    def __enter__(self) -> "Watch":
        return self._start()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        stack, self._stack = self._stack, None
        if stack is None or os.getpid() != self._process:
            return
        with stack:
            self._monitor.finish()
            self._log.notices.tell_now()
            self._save()  # in case this process is killed while it waits for others
            self._run.finished, self._run.exception = True, kind.__name__ if kind else ""
            is_patient = kind is None or self._has_stopped
            self._final = self._monitor.peers.merge(lambda: self.report, is_patient)
            self._save()
        if kind is None:
            self._announce(self._monitor.decide_afterwards(StepVerdict()))
            if self._is_an_idle_guard:
                self._say_nothing_was_applied()

    def _say_nothing_was_applied(self) -> None:
        if self._on_finding == "raise" and self._has_applied_nothing:
            raise InconsistentGradientError(self.report)
        if not self._is_in_job:
            seen, refused = self._monitor.optimizers.steps, len(self._log.refused)
            _warn(f"the guard applied no step: it saw {seen:,}, and refused {refused:,}")

    def _start(
        self, first_step: int = 0, optimizer: Optimizer | None = None, earlier: Report | None = None
    ) -> "Watch":
        """Attach to torch, and plan the first step.

        A callback knows the ``first_step`` of a resumed run, and maybe the ``earlier`` report.
        ``gradaudit run`` knows the first optimizer.
        """
        if self._stack is not None or self._final is not None:
            raise UsageError("a watch can be entered only once; call watch() again")
        monitor, self._earlier, self._began = self._monitor, earlier, time.perf_counter()
        with ExitStack() as stack:  # which undoes a start that fails halfway
            with interrupts_deferred():
                patches = ExitStack()
                stack.callback(interrupts_deferred()(patches.close))
                Hooks(monitor, self._deliver).attach(patches)
                attach_to_job(monitor, self._deliver, patches)
                stack.callback(monitor.detach)
                stack.callback(interrupts_deferred()(self._files.release))
                self._files.claim(self.rank)
            atexit.register(self._abandon)
            stack.callback(atexit.unregister, self._abandon)
            if (on_disk := self._files.earlier) is not None:
                monitor.earlier_steps = on_disk.coverage.steps or 0
            monitor.begin(first_step, optimizer)
            self._save()
            self._stack = stack.pop_all()
        return self

    def _abandon(self) -> None:
        self.__exit__(SystemExit)

    def _deliver(self, decision: Decision) -> None:
        """Save and announce what is new, where an exception can reach the user's loop."""
        if self._files.are_wanted:
            self._save_if_due()
        try:
            self._announce(decision)
        except InconsistentGradientError:
            self._monitor.error_raised()
            raise

    def _announce(self, decision: Decision) -> None:
        """Warn of each new finding or pass it to the user's function. Raise if the run must end."""
        log, raises = self._log, self._on_finding == "raise"
        must_raise = decision.kind == "stop" or (raises and log.has_unannounced_error)
        log.has_unannounced_error = False
        self._has_stopped |= decision.kind == "stop"
        while log.unannounced:
            finding = log.unannounced.pop(0)
            if finding.severity is Severity.INTENDED:
                continue
            is_raised = raises or self._monitor.action == "stop"
            if callable(self._on_finding):
                self._on_finding(finding)
            elif not is_raised or finding.severity is not Severity.ERROR:
                _warn(str(Report([finding])).rpartition("\n\n")[0])
        log.notices.tell_if_due()
        if must_raise:
            summary = _STOPPED_IN_A_JOB if self._is_in_job else ""
            raise InconsistentGradientError(self.report, summary)

    def _save_if_due(self) -> None:
        log = self._log
        # An audit costs far more than a save, so each audited step ends with one.
        is_step_over = not self._monitor.scheduler.backwards
        has_audited = is_step_over and log.audited_steps > self._audits_saved
        has_news = log.unannounced or len(log.unchecked.items) > self._unchecked_saved
        if has_audited or has_news or self._files.is_due:
            self._audits_saved = log.audited_steps if has_audited else self._audits_saved
            self._unchecked_saved = len(log.unchecked.items)
            self._save()

    def _save(self) -> None:
        files = self._files
        if not files.are_wanted or os.getpid() != self._process:
            return
        had_failed = bool(files.failure)
        with interrupts_deferred(), self._log.unchecked.guard("the saved report"):
            files.save(self.report, self.rank)
        if files.failure and not had_failed:
            tell(f"gradaudit: {files.failure}; the training goes on\n")


def _warn(text: str) -> None:
    """Warn at the user's line, through their filters. A full or closed stream does no harm."""
    file, line = Origin.here().line() or ("sys", 1)  # as Python names a place beyond the stack
    with redirect_stderr(StringIO()) as shown:
        warnings.warn_explicit(f"gradaudit: {text}", GradientWarning, file, line, module=__name__)
    tell(shown.getvalue())
