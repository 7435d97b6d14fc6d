"""What the callbacks of all frameworks share."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from gradaudit.integrations.metrics import Metrics, MetricsWriter
from gradaudit.report.errors import UsageError
from gradaudit.report.failures import raise_if_from_signal_handler
from gradaudit.report.printable import printable
from gradaudit.report.report import InconsistentGradientError, Report
from gradaudit.report.standard_error import tell
from gradaudit.watching.options import Action, parse_action
from gradaudit.watching.session import Watch, guard, watch

Logger = Callable[[Metrics], None]
"""Writes to one of the trainer's loggers, at the trainer's present step."""


class WatchingCallback:
    """Takes the keyword arguments of ``gradaudit.watch``. ``guard`` makes it a guard's action."""

    def __init__(self, *, guard: Action | None = None, **options: Any) -> None:
        self._action, self._options = None if guard is None else parse_action(guard), options
        self._watch: Watch | None = None
        self._loggers: list[Logger] = []
        self._writer = MetricsWriter(0)
        self._progress_written: object = None

    @property
    def report(self) -> Report:
        if self._watch is None:
            raise UsageError("there is no report before training has begun")
        return self._watch.report

    def _start(
        self, model: Any, optimizers: Any, first_step: int, loggers: Iterable[Logger]
    ) -> None:
        self._stop(RuntimeError)  # a run that crashed, if any
        earlier = None if self._watch is None else self._watch.report
        begin = watch if self._action is None else partial(guard, action=self._action)
        self._watch = begin(model, optimizers, **self._options)._start(first_step, earlier=earlier)
        self._loggers, self._writer = list(loggers), MetricsWriter(first_step)
        self._progress_written = None

    def _stop(self, failure: type[BaseException] | None = None) -> None:
        """End the watch, and give the loggers what only the end has shown.

        A guard that applied no step raises, or the script would go on to save an untrained model.
        """
        watch = self._watch
        try:
            if watch is not None and watch._stack is not None:
                watch.__exit__(failure)
                if failure is None and watch._has_applied_nothing:
                    raise InconsistentGradientError(watch.report)
        finally:
            self._write(is_logging_step=True)
            self._loggers = []

    def _checkpoint(self) -> None:
        if self._watch is not None and self._watch._stack is not None:
            self._watch.checkpoint()

    def _write(self, is_logging_step: bool) -> None:
        """Write what is new. A report is costly to make, so else only the counts are repeated."""
        if self._watch is None or not self._loggers:
            return
        if self._watch._progress != self._progress_written:
            self._progress_written = self._watch._progress
            metrics = self._writer.news(self._watch.report)
        elif is_logging_step:
            metrics = Metrics(self._writer.counts)
        else:
            return
        for logger in list(self._loggers):
            try:
                logger(metrics)
            except Exception as error:
                raise_if_from_signal_handler(error)
                self._loggers.remove(logger)
                why = printable(f"{type(error).__name__}: {error}")
                tell(f"gradaudit: a logger has failed ({why}); the training goes on\n")
