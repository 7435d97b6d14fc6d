"""``watch``: the audit and the cheap checks over a whole training run."""

import atexit
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from typing import Literal

from torch import nn
from torch.optim import Optimizer

from gradaudit.numerics import thresholds
from gradaudit.report.acceptance import Acceptance, AcceptEntries, unknown_name
from gradaudit.report.errors import GradientWarning, UsageError
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.report import InconsistentGradientError, Report
from gradaudit.report.storage import for_rank, require_writable, write_text
from gradaudit.torch_api.interrupts import interrupts_deferred
from gradaudit.watching.attachment import Attachment
from gradaudit.watching.inventory import Inventory
from gradaudit.watching.loop import Loop
from gradaudit.watching.memory_limit import parse_size
from gradaudit.watching.run_log import RunLog

OnFinding = Literal["warn", "raise"] | Callable[[Finding], object]
Save = Callable[[Report, int | None], None]


def watch(
    model: nn.Module | Iterable[nn.Module],
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    *,
    every: int | None = None,
    on_finding: OnFinding = "warn",
    path: str | os.PathLike[str] | None = None,
    max_memory: int | str | None = None,
    accept: AcceptEntries = None,
) -> "Watch":
    """Watch the training loop inside a ``with`` block, without changing what it computes.

    By default the first steps and then random ones are audited, within a time budget; ``every=n``
    runs every check on each n-th step. ``on_finding`` is ``"warn"``, ``"raise"`` (for errors; it
    warns of the rest) or a function that gets each new ``Finding``. ``path`` keeps the report on
    disk. A step whose tape would pass ``max_memory`` bytes is left unchecked.
    """
    if model is None:
        raise UsageError("model must be a torch Module or several, not None")
    save: Save | None = None
    if path is not None:
        require_writable(path)
        target = Path(path).absolute()

        def save(report: Report, rank: int | None) -> None:
            write_text(for_rank(target, rank), report.to_json())

    return Watch(Inventory(model, optimizer), every, on_finding, save, max_memory, accept)


class Watch:
    """A watch in progress or finished. ``report`` is up to date at any time."""

    def __init__(
        self,
        inventory: Inventory,
        every: int | None,
        on_finding: OnFinding,
        save: Save | None,
        max_memory: int | str | None,
        accept: AcceptEntries,
    ) -> None:
        if every is not None and (
            not isinstance(every, int) or isinstance(every, bool) or every < 1
        ):
            raise UsageError(f"every must be a whole number of steps, at least 1, not {every!r}")
        if not callable(on_finding) and on_finding not in ("warn", "raise"):
            raise UsageError(unknown_name("on_finding", on_finding, ("warn", "raise")))
        self.failed = False  # then the other ranks are not waited for
        self._log = RunLog(Acceptance(accept))
        self._loop = Loop(inventory, self._log, every, parse_size(max_memory))
        self._on_finding, self._save = on_finding, save
        self._stack: ExitStack | None = None
        self._final: Report | None = None
        self._process, self._saved_at = os.getpid(), 0.0

    @property
    def rank(self) -> int | None:
        launched = os.environ.get("RANK", "")
        if self._log.rank is None and launched.isdigit() and "TORCHELASTIC_RUN_ID" in os.environ:
            return int(launched)  # before the script has made its process group
        return self._log.rank

    @property
    def report(self) -> Report:
        if self._final is not None:
            return self._final
        loop = self._loop
        return self._log.report(loop.steps, loop.sizes, loop.ledger.entries)

    def __enter__(self) -> "Watch":
        if self._stack is not None or self._final is not None:
            raise UsageError("a watch can be entered only once; call watch() again")
        with ExitStack() as stack:  # which undoes a start that fails halfway
            with interrupts_deferred():
                stack.enter_context(Attachment(self._loop, self._deliver))
                stack.callback(self._loop.detach)
            atexit.register(self._abandon)
            stack.callback(atexit.unregister, self._abandon)
            if self._save is not None and threading.current_thread() is threading.main_thread():
                self._save_on_termination(stack)
            self._write()
            if not self._loop.inventory.open_ended:
                self._loop.begin_step()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        stack, self._stack = self._stack, None
        if stack is None or os.getpid() != self._process:
            return
        loop = self._loop
        with stack:
            loop.finish()
            self._write()
            final = None
            if loop.ranks is not None:
                with loop.guarded():
                    final = loop.ranks.merged(
                        lambda: self.report, patient=kind is None and not self.failed
                    )
            self._final = final or self.report
            self._write()
        if kind is None:
            self._deliver()

    def _abandon(self) -> None:
        self.__exit__(SystemExit)

    def _deliver(self) -> None:
        fresh = self._log.fresh
        if (
            fresh
            or time.monotonic() - self._saved_at > thresholds.SECONDS_BETWEEN_SAVES
            or self._loop.steps <= thresholds.FIRST_AUDITED_STEPS
        ):
            self._write()
        while fresh:
            finding = fresh.pop(0)
            if finding.severity is Severity.INTENDED:
                continue
            if callable(self._on_finding):
                self._on_finding(finding)
            elif self._on_finding == "raise" and finding.severity is Severity.ERROR:
                raise InconsistentGradientError(self.report)
            else:
                text = str(Report([finding])).rpartition("\n\n")[0]
                warnings.warn(f"gradaudit: {text}", GradientWarning, stacklevel=2)

    def _write(self) -> None:
        self._saved_at = time.monotonic()
        if self._save is not None and os.getpid() == self._process:
            with self._loop.guarded():
                self._save(self.report, self.rank)

    def _save_on_termination(self, stack: ExitStack) -> None:
        previous = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL

        def handler(number: int, frame: FrameType | None) -> None:
            self._write()
            if callable(previous):
                previous(number, frame)
            elif previous == signal.SIG_DFL:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        def restore() -> None:
            if signal.getsignal(signal.SIGTERM) is handler:
                signal.signal(signal.SIGTERM, previous)

        signal.signal(signal.SIGTERM, handler)
        stack.callback(restore)
